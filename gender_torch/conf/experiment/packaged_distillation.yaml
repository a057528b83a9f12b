# @package _global_
# The packaged model's second phase: soft labels, mostly on unshifted voices. Requires `model.init`.
defaults:
  - packaged
  - _self_

model:
  init: ???
  steps: 9000
  rate: 0.025
  soft_labels: p_female
  natural_fraction: 0.6
  flipped_fraction: 0.04
  raised_fraction: 0.5

detector:
  steps: 0
