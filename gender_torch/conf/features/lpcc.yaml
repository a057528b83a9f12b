# Linear prediction cepstra with energy and deltas.
defaults:
  - /lpcc_feature_defaults
  - _self_

sample_rate: null  # the corpus's most common rate, up to 16000
