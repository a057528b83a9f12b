# HTK's MFCC_E_D: mel cepstra with energy and deltas.
defaults:
  - /mfcc_feature_defaults
  - _self_

sample_rate: null  # the corpus's most common rate, up to 16000
