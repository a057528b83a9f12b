# @package _global_
# Lee and Jang's ICA basis functions, which are not a recognizer.
defaults:
  - /ica_model_defaults
