# @package _global_
# The packaged model's first phase, which also trains its speech detector. Requires `data.path` and `detector.music`.
defaults:
  - /detector_trainer_defaults
  - override /model: hybrid
  - _self_

data:
  path: ???
  where: {split: train}
  test_fraction: 0
  dev_fraction: 0.07

features:
  sample_rate: 16000
  bands: 128

model:
  steps: 22000
  reuse: 4
  flipped_fraction: 0.4
  raised_fraction: 0.38
  duration_exponent: 0.7
  network: {channels: [16, 32, 32], width: 128, dilations: [1, 2], stride: 2}

detector:
  steps: 12000
