# @package _global_
# One mixture of 64 Gaussians for each gender.
defaults:
  - chmm
  - _self_

model:
  states: 1
  graph: ergodic
  mixtures: 64
