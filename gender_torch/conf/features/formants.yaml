# The first three formant frequencies of voiced frames.
defaults:
  - /formants_feature_defaults
