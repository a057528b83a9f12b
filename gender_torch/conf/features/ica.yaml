# Log energies of ICA filters learned from the training speech.
defaults:
  - /ica_feature_defaults
