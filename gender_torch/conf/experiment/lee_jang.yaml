# @package _global_
# Lee and Jang's protocol on TIMIT. Requires `data.path`.
defaults:
  - override /model: ica

data:
  path: ???
  where: {sentence_type: sx}
  speakers: 7       # from TRAIN, if the corpus has splits
  per_speaker: 4
  test_fraction: 0  # if it has none, the remaining sentences are held out
