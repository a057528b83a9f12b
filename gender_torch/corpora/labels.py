"""Class labels from any column of a corpus."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gender_torch import LABELS
from gender_torch.corpora.readers.headings import PRIMARY_NAMES
from gender_torch.corpora.record import GENDER_COLUMN, Utterance, normalize_column_name
from gender_torch.errors import InputError

_UNKNOWN_GENDERS = {"-", "?", "n/a", "na", "nan", "none", "null", "u", "unknown", "unspecified", "do_not_wish_to_say"}


def parse_label_column(heading: str) -> str:
    """Return the normalized name of the label column `heading`. Every synonym of `gender` becomes `gender`."""
    if not (name := normalize_column_name(heading)):
        raise InputError(f"the label column '{heading}' must have a letter or digit in its name")
    return GENDER_COLUMN if name in PRIMARY_NAMES[GENDER_COLUMN] else name


def assign_label(utterance: Utterance, column: str) -> Utterance:
    """Return `utterance` with the value of its `column` as its class. Its `gender` is female, male or None."""
    gender = utterance.gender if utterance.gender in LABELS else None
    if column == GENDER_COLUMN:
        label = None if gender or utterance.gender in _UNKNOWN_GENDERS else utterance.gender
    elif column in utterance.columns:
        label = utterance.columns[column]
    else:
        label = utterance.speaker if column in PRIMARY_NAMES["speaker"] else None
    if label and label != utterance.speaker:
        label = unicodedata.normalize("NFC", label.strip("\0"))  # fixed-width exports pad with NUL
    return utterance._replace(gender=gender, label=label or None)


def list_labels(utterances: Collection[Utterance]) -> tuple[str, ...]:
    """Return the classes of `utterances` in natural order. A corpus of genders always has both."""
    if not any(utterance.label for utterance in utterances):
        return LABELS
    return tuple(sort_labels({utterance.reference_label for utterance in utterances}))


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort `labels` so that `s2` precedes `s10`."""
    return sorted(labels, key=lambda label: (re.sub("[0-9]+", lambda match: match[0].zfill(20), label), label))


def are_labels_speakers(utterances: Collection[Utterance]) -> bool:
    """Return whether each class of `utterances` is one speaker, as in speaker identification."""
    if not any(utterance.label for utterance in utterances):
        return False
    pairs = {(utterance.reference_label, utterance.speaker) for utterance in utterances}
    labels, speakers = (set(values) for values in zip(*pairs, strict=True))
    return None not in speakers and len(labels) == len(speakers) == len(pairs)


def match_labels(utterances: Iterable[Utterance], labels: Sequence[str]) -> list[Utterance]:
    """Give each of `utterances` the spelling in `labels` of its class, if exactly one differs only in letter case."""
    spellings = group_by_folded_case(labels)
    return [
        utterance._replace(label=matches[0])
        if utterance.label and len(matches := spellings.get(utterance.label.casefold(), [])) == 1
        else utterance
        for utterance in utterances
    ]


def group_by_folded_case(labels: Iterable[str]) -> dict[str, list[str]]:
    """Return `labels` by their case-folded text."""
    spellings = defaultdict(list)
    for label in labels:
        spellings[label.casefold()].append(label)
    return spellings
