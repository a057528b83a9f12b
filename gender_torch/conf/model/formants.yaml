# @package _global_
# One full-covariance Gaussian on three formants for each gender.
defaults:
  - chmm
  - override /features: formants
  - _self_

model:
  states: 1
  graph: ergodic
  mixtures: 1
  covariance: full
