"""Corpora and manifests, read into `Utterance` records, and their train, dev and test splits."""

from gender_torch.corpora.download import download_librispeech
from gender_torch.corpora.labels import list_labels
from gender_torch.corpora.reading import is_collection, iter_utterances, read_corpus, read_utterance
from gender_torch.corpora.record import Corpus, Utterance
from gender_torch.corpora.splits import Splits, exclude_speakers, select, split

__all__ = [
    "Corpus",
    "Splits",
    "Utterance",
    "download_librispeech",
    "exclude_speakers",
    "is_collection",
    "iter_utterances",
    "list_labels",
    "read_corpus",
    "read_utterance",
    "select",
    "split",
]
