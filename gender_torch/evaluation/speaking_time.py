"""Speaking time by label and kind, and an interval for the female share that allows for the model's errors.

The interval has a random part, which shrinks as turns are added, and a systematic part, which does not: a model's
errors on one archive are correlated, so their sum does not vanish over many recordings. docs/reports.md has the
formula, and `benchmarks/share_interval.py` fits the parameters and measures the coverage.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gender_torch.inference.results import AnyTurn
from gender_torch.models.config import MUSIC, NOISE, SILENCE, SPEECH

NORMAL_QUANTILE = 1.96  # two-sided, 95 %


class IntervalParameters(NamedTuple):
    expected_error_weight: float  # systematic error per second of expected mislabelled time
    confusion_rate: float  # systematic error per second of speech, whatever the model's confidence
    variance_weight: float  # multiplies the variance of independent turns
    boundary_seconds: float  # standard deviation of one turn's duration


INTERVAL_PARAMETERS = IntervalParameters(
    expected_error_weight=6, confusion_rate=0.04, variance_weight=0.5, boundary_seconds=1
)


@dataclass(frozen=True, slots=True)
class SpeakingTime:
    """Additive statistics of turns. The sum for several recordings gives the share and interval of their group."""

    female_seconds: float = 0.0
    male_seconds: float = 0.0
    no_speech_seconds: float = 0.0
    mislabelled_female_seconds: float = 0.0  # expected: Σ duration × (1 − p_female) over female turns
    mislabelled_male_seconds: float = 0.0  # expected: Σ duration × p_female over male turns
    label_variance: float = 0.0  # Σ duration² × p_female × (1 − p_female), in seconds²
    turn_count: int = 0  # of speech
    recording_count: int = 0
    music_seconds: float = 0.0  # these three are the parts of `no_speech_seconds` whose kind is known
    noise_seconds: float = 0.0
    silence_seconds: float = 0.0

    @classmethod
    def from_turns(cls, turns: Iterable[AnyTurn]) -> "SpeakingTime":
        """Return the statistics of the `turns` of one recording, from a model whose labels are the two genders."""
        female = male = no_speech = mislabelled_female = mislabelled_male = variance = 0.0
        turn_count = 0
        kind_seconds: defaultdict[str | None, float] = defaultdict(float)
        for turn in turns:
            duration, p_female = turn.end - turn.start, turn[-1]
            if p_female is None:
                no_speech += duration
                kind_seconds[turn.kind] += duration
                continue
            if turn.label == "female":
                female += duration
                mislabelled_female += duration * (1 - p_female)
            else:
                male += duration
                mislabelled_male += duration * p_female
            variance += duration**2 * p_female * (1 - p_female)
            turn_count += 1
        kinds = kind_seconds[MUSIC], kind_seconds[NOISE], kind_seconds[SILENCE]
        return cls(female, male, no_speech, mislabelled_female, mislabelled_male, variance, turn_count, 1, *kinds)

    def __add__(self, other: "SpeakingTime") -> "SpeakingTime":
        return SpeakingTime(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    @property
    def speech_seconds(self) -> float:
        return self.female_seconds + self.male_seconds

    @property
    def female_share(self) -> float | None:
        """Female seconds as a fraction of female and male seconds; None if there is no speech."""
        return self.female_seconds / self.speech_seconds if self.speech_seconds else None

    @property
    def female_share_interval(self) -> tuple[float, float] | tuple[None, None]:
        """The 95 % interval for the true `female_share` of these recordings."""
        return (None, None) if self.female_share is None else self.compute_interval(INTERVAL_PARAMETERS)

    def compute_interval(self, parameters: IntervalParameters) -> tuple[float, float]:
        """Return the interval for `female_share` under `parameters`. There must be speech."""
        female, male = self.female_seconds, self.male_seconds
        variance = parameters.variance_weight * self.label_variance + parameters.boundary_seconds**2 * self.turn_count
        random_error = NORMAL_QUANTILE * math.sqrt(variance)
        excess = parameters.expected_error_weight * self.mislabelled_female_seconds + parameters.confusion_rate * female
        deficit = parameters.expected_error_weight * self.mislabelled_male_seconds + parameters.confusion_rate * male
        low, high = female - math.hypot(excess, random_error), female + math.hypot(deficit, random_error)
        return max(0.0, low / (female + male)), min(1.0, high / (female + male))


class TurnCategory(NamedTuple):
    """What a turn contains. `kind` tells a class that is named `no_speech` from the absence of speech."""

    label: str
    kind: str | None

    @property
    def sort_key(self) -> tuple[bool, str, str]:
        """Orders the classes by name, and then the kinds of non-speech."""
        return self.kind != SPEECH, self.label, self.kind or ""


@dataclass(slots=True)
class LabelTime:
    """The seconds of each category that occurs in some turns, for any labels. `+=` adds another's in place."""

    seconds: dict[TurnCategory, float] = field(default_factory=dict)

    @classmethod
    def from_turns(cls, turns: Iterable[AnyTurn]) -> Self:
        """Return the totals of `turns`."""
        return cls()._add_seconds((TurnCategory(turn.label, turn.kind), turn.end - turn.start) for turn in turns)

    def __iadd__(self, other: Self) -> Self:
        return self._add_seconds(other.seconds.items())

    def _add_seconds(self, entries: Iterable[tuple[TurnCategory, float]]) -> Self:
        for category, seconds in entries:
            self.seconds[category] = self.seconds.get(category, 0.0) + seconds
        return self

    def sum_seconds(self, *kinds: str | None) -> float:
        """Return the total seconds of `kinds`."""
        return math.fsum(seconds for category, seconds in self.seconds.items() if category.kind in kinds)

    def compute_shares(self) -> dict[TurnCategory, float]:
        """Return each class's fraction of the speech seconds, largest first."""
        total = self.sum_seconds(SPEECH)
        shares = {x: seconds / total for x, seconds in self.seconds.items() if x.kind == SPEECH and total}
        return dict(sorted(shares.items(), key=lambda item: (-item[1], item[0].label)))
