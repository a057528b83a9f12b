# @package _global_
# Speaker identification by ICA likelihood and by GMMs on MFCCs. Requires `data.path`.
defaults:
  - /speakers_study_defaults
  - override /model: ica

data:
  path: ???
  test_fraction: 0  # recordings are held out, not speakers
