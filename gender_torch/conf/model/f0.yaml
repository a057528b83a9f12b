# @package _global_
# One Gaussian on log F0 for each gender.
defaults:
  - chmm
  - override /features: f0
  - _self_

model:
  states: 1
  graph: ergodic
  mixtures: 1
