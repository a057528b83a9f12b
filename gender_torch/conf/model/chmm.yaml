# @package _global_
# Tran and Sharma's recognizer: one Gaussian-mixture HMM for each gender.
defaults:
  - /features: mfcc
  - /chmm_model_defaults
