# @package _global_
# Tran and Sharma's protocol on TI-46, with its predefined sessions. Requires `data.path`.
defaults:
  - override /model: chmm

detector: none
features:
  sample_rate: 12500
data:
  path: ???
  dev_fraction: 0
