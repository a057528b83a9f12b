"""The records that every reader produces, and the canonical forms of their values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Self

from gender_torch.diagnostics import Diagnostic, DiagnosticCode

GENDER_COLUMN = "gender"
METADATA_FIELDS = ("speaker", "gender", "split")
MAX_SPAN_OVERRUN_SECONDS = 1.0  # allows for rounded times; a larger overrun suggests another unit or file
_GENDER_ALIASES = {
    **dict.fromkeys(["f", "w", "female", "females", "woman", "women", "female_feminine"], "female"),
    **dict.fromkeys(["m", "male", "males", "man", "men", "male_masculine"], "male"),
}
_TRAIN_TOKENS = {"train", "training", "trn"}
_DEV_TOKENS = {"dev", "devel", "development"}
_VALIDATION_TOKENS = {"val", "valid", "validation"}
_TEST_TOKENS = {"test", "testing", "tst", "eval", "evaluation"}
_SPLIT_TOKENS = _TRAIN_TOKENS | _DEV_TOKENS | _VALIDATION_TOKENS | _TEST_TOKENS
_HELD_OUT_TOKENS = _VALIDATION_TOKENS | {"cv", "heldout", "holdout", "held", "hold"}
# In `train_no_dev` and `train_plus_dev`, the token after the operator does not name the split.
_SET_OPERAND = re.compile(r"[^a-z](no|non|not|wo|without|minus|except|excl|excluding|and|plus|with)[^a-z]+[a-z]+")


class Utterance(NamedTuple):
    """An audio file, or one span or channel of it, with its metadata."""

    path: str
    gender: str | None = None
    speaker: str | None = None
    split: str | None = None  # train, dev or test
    start: float | None = None  # seconds
    end: float | None = None
    channel: int | None = None  # zero-based
    columns: Mapping[str, str] = {}  # may be shared between utterances, so it must not be mutated
    error: str | None = None  # why the entry has no readable audio; `path` then identifies the entry
    row: Mapping[str, str] | None = None  # the table's cells by their original headings, if read with `keep_rows`
    label: str | None = None  # the value of the corpus's label column, unless that is a female or male `gender`

    @classmethod
    def from_error(cls, location: str, error: str) -> Self:
        """Build the record of a table entry at `location` that names no audio file, so that it can be reported."""
        return cls(f"{location} ({error})", error=error)

    @property
    def name(self) -> str:
        """The path, then any span and channel, as in `call.sph#t=1.5,4&channel=1`. Unique in a corpus."""
        parts = []
        if self.start is not None or self.end is not None:
            parts.append(f"t={self.start or 0:.15g}" + ("" if self.end is None else f",{self.end:.15g}"))
        if self.channel is not None:
            parts.append(f"channel={self.channel}")
        return f"{self.path}#{'&'.join(parts)}" if parts else self.path

    @property
    def reference_label(self) -> str:
        """The class of the utterance: its `label`, or else its `gender`, or else the empty string."""
        return self.label or self.gender or ""

    @property
    def speaker_key(self) -> str:
        """The speaker, or the path if there is none, so that all spans of a file count as one speaker."""
        return self.speaker or self.path

    def check_span_end(self, duration: float) -> str:
        """Return a message if the `duration` seconds that were decoded stop short of `end`, and otherwise ""."""
        audio_end = (self.start or 0) + duration
        if self.end is None or self.end <= audio_end + MAX_SPAN_OVERRUN_SECONDS:
            return ""
        return f"the span ends at {self.end:g} s, but the audio ends at {audio_end:.2f} s"

    def get_column(self, heading: str) -> str | None:
        """Return the value of the column `heading`, ignoring case and punctuation, or None if it is absent."""
        name = normalize_column_name(heading)
        for row_heading, cell in (self.row or {}).items():
            if normalize_column_name(row_heading) == name:
                return cell
        return getattr(self, name) if name in METADATA_FIELDS else self.columns.get(name)


@dataclass
class Corpus:
    """The utterances read from `path`, with a record of what was excluded."""

    path: str
    layout: str
    utterances: list[Utterance] = field(default_factory=list)
    excluded_row_counts: Counter[str] = field(default_factory=Counter)  # reason -> row count
    notes: list[Diagnostic] = field(default_factory=list)
    synthetic: bool = False
    keep_rows: bool = False  # whether readers retain duplicate rows, and set `Utterance.row`
    deselected_speakers: frozenset[str] = frozenset()  # speakers whose utterances `select` removed
    label_column: str | None = None  # its values are the classes; None selects the genders female and male

    @property
    def is_labelled_by_gender(self) -> bool:
        return self.label_column in (None, GENDER_COLUMN)

    def add_note(self, code: DiagnosticCode, message: str) -> None:
        """Append a diagnostic about the whole corpus to `notes`."""
        self.notes.append(Diagnostic(code, self.path, message))


@lru_cache(maxsize=1024)
def parse_gender(text: str) -> str | None:
    """Return `female` or `male` for their aliases, None for blank `text`, and any other value in lower case."""
    text = unicodedata.normalize("NFKC", text).strip().rstrip(".").lower()
    return _GENDER_ALIASES.get(text, text or None)


@lru_cache(maxsize=1024)
def parse_split(name: str, *, allow_prefix: bool = False) -> str | None:
    """Return the split (`train`, `dev` or `test`) that `name` denotes, or None.

    In a compound name the held-out part takes precedence: `train_dev`, `train_cv10` and `test_dev93` are dev sets,
    and `train_no_dev` is a training set. The first token must be a split, unless `allow_prefix` admits names such
    as `voxceleb1_test`.
    """
    tokens = re.split(r"[^a-z]+", _SET_OPERAND.sub("", name.lower()))
    if not allow_prefix and tokens[0] not in _SPLIT_TOKENS:
        return None
    if _DEV_TOKENS.intersection(tokens):
        return "dev"
    if _TEST_TOKENS.intersection(tokens):
        return "test"
    for index, token in enumerate(tokens):
        if token in _TRAIN_TOKENS:
            return "dev" if _HELD_OUT_TOKENS.intersection(tokens[index:]) else "train"
    return "dev" if _VALIDATION_TOKENS.intersection(tokens) else None


@lru_cache(maxsize=1024)
def normalize_column_name(heading: str) -> str:
    """Normalize a column `heading`: `Speaker ID` and `speaker-id` both become `speaker_id`."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def format_names(names: Iterable[str], max_count: int = 10) -> str:
    """Format the first `max_count` of the sorted `names` for a message, with the count of the remainder."""
    names = sorted(names)
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
