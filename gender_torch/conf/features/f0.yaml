# Log fundamental frequency of voiced frames.
defaults:
  - /f0_feature_defaults
