# @package _global_
# Rate-distortion curves of the DCT, PCA and ICA bases on held-out speakers. Requires `data.path`.
defaults:
  - /coding_study_defaults
  - override /model: ica

data:
  path: ???

model:
  preemphasis: 0  # so that the SNR is that of the waveform
