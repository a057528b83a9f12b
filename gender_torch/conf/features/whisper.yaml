# Discriminant directions of a pretrained Whisper encoder's first layers. Downloading it needs the extra `whisper`.
defaults:
  - /whisper_feature_defaults
