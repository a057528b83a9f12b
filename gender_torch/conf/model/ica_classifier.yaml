# @package _global_
# One ICA density of waveform segments for each gender.
defaults:
  - /features: segments
  - /ica_classifier_model_defaults
