# Downloads LibriSpeech's dev-clean subset into `data.path`.
defaults:
  - local
  - _self_

path: data
download: dev-clean
