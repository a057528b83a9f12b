# @package _global_
# One vector quantization codebook for each gender.
defaults:
  - chmm
  - _self_

model:
  states: 1
  graph: ergodic
  mixtures: 64
  covariance: codebook
  tolerance: 0.1
