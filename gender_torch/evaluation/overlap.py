"""Separate the speakers that a model was trained or tuned on from those that are new to it.

A model file stores a set of truncated SHA-256 digests. They depend on file contents and speaker IDs but not on paths,
so they identify a corpus that was moved or renamed. Speaker IDs alone do not identify speakers, because unrelated
corpora reuse IDs such as `s1`: an ID counts only if there is evidence that the corpus is the training corpus.

A model whose classes are speakers is tested on its training speakers, so each recording then counts as a speaker.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cache
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from gender_torch import LABELS, audio
from gender_torch.corpora import Utterance
from gender_torch.corpora.labels import are_labels_speakers
from gender_torch.corpora.record import parse_split
from gender_torch.evaluation.metrics import RecognitionMetrics, Trial, compute_metrics

DIGEST_BYTE_COUNT = 8
BLOCK_COUNT, BLOCK_BYTE_COUNT = 8, 8192  # the blocks cover all of a file that is not larger than their product
MIN_GLOBAL_ID_LENGTH = 24  # characters; IDs this long are hashes or UUIDs, which unrelated corpora do not share
MAX_NEIGHBOR_FILE_COUNT = 10_000

SpeakerIdScope = Literal["auto", "shared", "distinct"]  # whether IDs mean the same as in the training corpus
SpeakerIdentity = tuple[str | None, str]  # gender if that is the class, speaker key


class SpeakerSubset(StrEnum):
    UNSEEN = auto()
    SEEN = auto()
    ALL = auto()  # the model's training data is unknown


class Overlap(NamedTuple):
    seen_speakers: frozenset[SpeakerIdentity]
    ambiguous_speakers: frozenset[SpeakerIdentity]  # counted as unseen, although the ID occurs in the training data
    is_by_recording: bool = False  # whether the model's classes are speakers

    def is_seen(self, utterance: Utterance) -> bool:
        identity = get_speaker_identity(_use_name_as_speaker(utterance) if self.is_by_recording else utterance)
        return identity in self.seen_speakers


@dataclass(frozen=True)
class Evaluation:
    """`headline` covers the speakers of `subset`, except that its skipped and suspect recordings cover all."""

    subset: SpeakerSubset
    headline: RecognitionMetrics
    seen: RecognitionMetrics | None  # None if no seen speaker was scored
    is_by_recording: bool = False  # as in `Overlap`

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON output of `evaluate`."""
        return self.headline.to_dict() | {"subset": self.subset, "seen": self.seen and self.seen.to_dict()}


def compute_file_digest(path: str) -> bytes | None:
    """Return the size and the checksums of evenly spaced blocks of the file at `path`, or None if it is unreadable."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            length, checksums = min(BLOCK_BYTE_COUNT, -(-size // BLOCK_COUNT)), []
            for index in range(BLOCK_COUNT):
                file.seek(index * (size - length) // (BLOCK_COUNT - 1))
                checksums.append(zlib.crc32(file.read(length)))  # SHA-256 is four times slower on many processors
    except OSError:
        return None
    return struct.pack(f"<Q{BLOCK_COUNT}I", size, *checksums) if size else None


def compute_training_digests(
    trained: Collection[Utterance], held_out: Iterable[Utterance] = (), inherited: bytes | None = None
) -> bytes:
    """Return the sorted, concatenated digests that a model file stores about its training data.

    Args:
        trained: The utterances that the model was trained or tuned on.
        held_out: The test utterances, which only serve to recognize the corpus.
        inherited: The digests of the model from which training started.
    """
    digests, get_file_digest = _split_digests(inherited or b""), cache(compute_file_digest)
    if are_labels_speakers(trained):
        digests.add(_hash_values("labels are speakers"))
    for utterance in trained:
        if file_digest := get_file_digest(utterance.path):
            digests |= {
                _hash_values("corpus", file_digest),
                _hash_values("trained", file_digest, *_get_span(utterance)),
            }
            digests.add(_hash_speaker(utterance) if utterance.speaker else _hash_values("no speaker", file_digest))
            if any(_get_span(utterance)):
                digests.add(_hash_values("partly trained", file_digest))
    for utterance in held_out:
        if file_digest := get_file_digest(utterance.path):
            digests.add(_hash_values("corpus", file_digest))
    return b"".join(sorted(digests))


def find_overlap(
    training_digests: bytes,
    evaluated: Sequence[Utterance],
    corpus_utterances: Sequence[Utterance],
    id_scope: SpeakerIdScope = "auto",
) -> Overlap:
    """Find the speakers of `evaluated` that occur in a model's training data.

    Args:
        training_digests: The result of `compute_training_digests` for the model.
        evaluated: The utterances to be scored.
        corpus_utterances: All splits of the corpus, including `evaluated`.
        id_scope: Whether equal speaker IDs denote the same speaker; `auto` decides from the recordings.
    """
    digests, get_file_digest = _split_digests(training_digests), cache(compute_file_digest)
    if _hash_values("labels are speakers") in digests:
        trained = (_use_name_as_speaker(x) for x in evaluated if _is_trained(x, get_file_digest, digests))
        return Overlap(frozenset(map(get_speaker_identity, trained)), frozenset(), is_by_recording=True)
    speakers = set(map(get_speaker_identity, evaluated))
    seen: set[SpeakerIdentity] = set()
    for utterance in corpus_utterances:
        identity = get_speaker_identity(utterance)
        if identity in speakers and identity not in seen and _is_trained(utterance, get_file_digest, digests):
            seen.add(identity)
    matched = {get_speaker_identity(utterance) for utterance in evaluated if _hash_speaker(utterance) in digests} - seen
    if not matched or id_scope == "distinct":
        return Overlap(frozenset(seen), frozenset())
    paths = chain((utterance.path for utterance in corpus_utterances), _find_neighbor_files(evaluated))
    if id_scope == "shared" or any(_hash_values("corpus", get_file_digest(path)) in digests for path in paths):
        return Overlap(frozenset(seen | matched), frozenset())
    ambiguous = {identity for identity in matched if len(identity[1]) < MIN_GLOBAL_ID_LENGTH}
    return Overlap(frozenset(seen | (matched - ambiguous)), frozenset(ambiguous))


def get_speaker_identity(utterance: Utterance) -> SpeakerIdentity:
    """Return the key of `utterance` in the sets of an `Overlap`."""
    return None if utterance.label else utterance.gender, utterance.speaker_key


def evaluate_trials(
    trials: Sequence[Trial], overlap: Overlap | None, columns: Collection[str] = (), labels: Sequence[str] = LABELS
) -> Evaluation:
    """Compute the metrics of `trials`, separately for the seen speakers of `overlap` (None if unknown) and the rest.

    `columns` and `labels` are the arguments of `compute_metrics`.
    """
    pooled = compute_metrics(trials, columns, labels=labels)
    if overlap is None:
        return Evaluation(SpeakerSubset.ALL, pooled, None)
    partitions: dict[bool, list[Trial]] = {False: [], True: []}
    for trial in trials:
        if trial.prediction.path not in pooled.skipped:
            partitions[overlap.is_seen(trial.utterance)].append(trial)
    if not partitions[True]:
        return Evaluation(SpeakerSubset.UNSEEN, pooled, None, overlap.is_by_recording)
    if not partitions[False]:
        return Evaluation(SpeakerSubset.SEEN, pooled, pooled, overlap.is_by_recording)
    unseen, seen = (compute_metrics(partition, columns, labels=labels) for partition in partitions.values())
    headline = replace(unseen, skipped=pooled.skipped, suspect_recordings=pooled.suspect_recordings)
    return Evaluation(SpeakerSubset.UNSEEN, headline, replace(seen, suspect_recordings=[]), overlap.is_by_recording)


def _use_name_as_speaker(utterance: Utterance) -> Utterance:
    return utterance._replace(speaker=utterance.name)


def _split_digests(digests: bytes) -> set[bytes]:
    return {digests[offset : offset + DIGEST_BYTE_COUNT] for offset in range(0, len(digests), DIGEST_BYTE_COUNT)}


def _hash_values(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()[:DIGEST_BYTE_COUNT]


def _hash_speaker(utterance: Utterance) -> bytes:
    return _hash_values("speaker", get_speaker_identity(utterance)[0], utterance.speaker)


def _get_span(utterance: Utterance) -> tuple[int, int, int]:
    """Return the start and end in milliseconds, and the one-based channel; each is 0 if it is not restricted."""
    channel_number = 0 if utterance.channel is None else utterance.channel + 1
    return round(1000 * (utterance.start or 0)), round(1000 * (utterance.end or 0)), channel_number


def _is_trained(utterance: Utterance, get_file_digest: Callable[[str], bytes | None], digests: set[bytes]) -> bool:
    """Return whether training included `utterance`, or a part of its file that may have the same speaker."""
    file_digest, span = get_file_digest(utterance.path), _get_span(utterance)
    keys = [("trained", file_digest, *span), ("trained", file_digest, 0, 0, 0), ("no speaker", file_digest)]
    if not (utterance.speaker and any(span)):
        keys.append(("partly trained", file_digest))
    return any(_hash_values(*key) in digests for key in keys)


def _find_neighbor_files(utterances: Iterable[Utterance]) -> Iterable[str]:
    """Yield audio files below the common directory of `utterances`, or its parent if it is named after a split."""
    directory = os.path.commonpath({os.path.dirname(os.path.abspath(utterance.path)) for utterance in utterances})
    parent, name = os.path.split(directory)
    yield from islice(
        audio.find(parent if name.isalpha() and parse_split(name) else directory), MAX_NEIGHBOR_FILE_COUNT
    )
