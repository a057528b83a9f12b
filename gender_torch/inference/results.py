"""What inference returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np

from gender_torch import LABELS
from gender_torch.audio import TalkerChannel
from gender_torch.corpora import Utterance
from gender_torch.diagnostics import Diagnostic
from gender_torch.models.config import SPEECH

NO_SPEECH, ERROR = "no_speech", "error"  # labels of results that have no class
FEMALE = LABELS[0]
PROBABILITY_DECIMALS, TIME_DECIMALS = 6, 3


class RecordingScores(NamedTuple):
    """The frame scores of one recording, summed over steps of `step_seconds`. A failed recording has no steps."""

    utterance: Utterance
    step_seconds: float
    log_scores: np.ndarray  # (step_count, class_count); only differences between classes are meaningful
    frame_counts: np.ndarray  # (step_count,), of speech
    duration: float = 0  # seconds
    diagnostic: Diagnostic | None = None
    talker_channels: tuple[TalkerChannel, ...] = ()  # the channels that seem to carry different talkers
    kind_counts: np.ndarray | None = None  # (step_count, kind_count), expected frames; None with a binary detector

    @property
    def failed(self) -> bool:
        return self.diagnostic is not None and self.diagnostic.is_error

    @property
    def message(self) -> str:
        return "" if self.diagnostic is None else self.diagnostic.message


class _KindAttribute:
    """Gives the named tuple of a turn the attribute `kind`, which unpacking and comparison ignore."""

    _non_speech_kind: str | None = None

    @property
    def kind(self) -> str | None:
        """`speech`, `music`, `noise` or `silence`; None without speech, if the model's detector has no kinds."""
        return self._non_speech_kind if cast("AnyTurn", self)[-1] is None else SPEECH

    def _set_kind(self, kind: str | None) -> Self:
        if kind not in (None, SPEECH):  # other turns need no instance dictionary
            self._non_speech_kind = kind
        return self

    def _replace(self, /, **changes: Any) -> Self:
        return type(self)(**cast("AnyTurn", self)._asdict() | {"kind": self.kind} | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, kind={self.kind!r})"


class _TurnFields(NamedTuple):
    path: str
    start: float
    end: float
    label: str
    p_female: float | None


class Turn(_KindAttribute, _TurnFields):  # type: ignore[misc]
    """A span of a recording with one label and `kind`. Times are in seconds from the start of the file."""

    def __new__(
        cls, path: str, start: float, end: float, label: str, p_female: float | None, kind: str | None = None
    ) -> Self:
        return tuple.__new__(cls, (path, start, end, label, p_female))._set_kind(kind)

    @property
    def probability(self) -> float | None:
        """The probability of `label`; None without speech."""
        return _get_label_probability(self.label, self.p_female)


class _LabelTurnFields(NamedTuple):
    path: str
    start: float
    end: float
    label: str
    probability: float | None  # of `label`; None without speech


class LabelTurn(_KindAttribute, _LabelTurnFields):  # type: ignore[misc]
    """The `Turn` of a model whose labels are not the two genders."""

    def __new__(
        cls, path: str, start: float, end: float, label: str, probability: float | None, kind: str | None = None
    ) -> Self:
        return tuple.__new__(cls, (path, start, end, label, probability))._set_kind(kind)


class Prediction(NamedTuple):
    """How a recording's voice sounds, relative to the training labels."""

    path: str
    label: str
    p_female: float | None
    female_seconds: float
    male_seconds: float
    message: str

    @property
    def probability(self) -> float | None:
        """The probability of `label`; None without speech."""
        return _get_label_probability(self.label, self.p_female)

    @property
    def failed(self) -> bool:
        return self.label == ERROR


class LabelPrediction(NamedTuple):
    """The `Prediction` of a model whose labels are not the two genders."""

    path: str
    label: str
    probability: float | None  # of `label`; None unless that is a class, which may itself be named `error`
    label_seconds: float  # of the turns with `label`
    speech_seconds: float  # of all turns with a class
    message: str

    @property
    def failed(self) -> bool:
        return self.label == ERROR and self.probability is None


AnyTurn = Turn | LabelTurn
AnyPrediction = Prediction | LabelPrediction


class ResultTypes(NamedTuple):
    """The classes of one model's results."""

    turn: type[AnyTurn]
    prediction: type[AnyPrediction]


GENDER_TYPES, LABEL_TYPES = ResultTypes(Turn, Prediction), ResultTypes(LabelTurn, LabelPrediction)


def has_gender_labels(labels: Sequence[str]) -> bool:
    """Return whether a model's `labels` are `female` and `male`, and no other."""
    return len(labels) == len(LABELS) and set(labels) == set(LABELS)


def get_result_types(labels: Sequence[str]) -> ResultTypes:
    """Return the classes of the results of a model with `labels`."""
    return GENDER_TYPES if has_gender_labels(labels) else LABEL_TYPES


def _get_label_probability(label: str, p_female: float | None) -> float | None:
    return p_female if p_female is None or label == FEMALE else round(1 - p_female, PROBABILITY_DECIMALS)


class Result(NamedTuple):
    """Everything computed for one recording.

    If its channels carry different talkers, `channel_results` has one result for each of those channels. `scores`
    and `prediction` then pool them, and `turns` lists their turns, channel by channel.
    """

    scores: RecordingScores
    turns: list[AnyTurn]
    prediction: AnyPrediction
    channel_results: "tuple[Result, ...]" = ()

    @property
    def parts(self) -> "tuple[Result, ...]":
        """The results whose turns each partition one timeline: those of the talkers' channels, or this one."""
        return self.channel_results or (self,)


class TurnBatch(NamedTuple):
    """Consecutive turns of one recording or channel, which later audio will not change."""

    utterance: Utterance
    turns: list[AnyTurn]
