# Pre-emphasized waveform segments.
defaults:
  - /segments_feature_defaults
  - _self_

hop: ${.size}
