# Log mel spectra.
defaults:
  - /mel_feature_defaults
