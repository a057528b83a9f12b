# @package _global_
# A convolutional encoder whose outputs give the emission scores of one HMM for each gender.
defaults:
  - /features: mel
  - /hybrid_model_defaults
