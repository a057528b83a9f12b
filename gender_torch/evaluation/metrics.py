"""A recognizer's errors on labelled recordings. `no_speech` counts as an error; unreadable recordings are skipped."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gender_torch import LABELS
from gender_torch.corpora import Utterance
from gender_torch.corpora.labels import are_labels_speakers, sort_labels
from gender_torch.inference.results import ERROR, NO_SPEECH, AnyPrediction, Prediction, Result, has_gender_labels

BOOTSTRAP_SAMPLE_COUNT = 2000
MAX_BOOTSTRAP_CELL_COUNT = 1 << 22  # of the multiplicities that are drawn at once
CALIBRATION_BIN_COUNT = 10
DURATION_BIN_EDGES = (0, 1, 3, 10, 30)  # seconds
MAX_AUTOMATIC_GROUP_COUNT = 50  # a column with more distinct values is tabulated only on request
MIN_CONTRADICTION_PROBABILITY = 0.9  # a speaker's mean probability of the other label
MAX_SUSPECT_RECORDING_COUNT = 50


class Trial(NamedTuple):
    """A labelled utterance, and the prediction for it."""

    utterance: Utterance
    prediction: AnyPrediction
    duration: float  # seconds

    @classmethod
    def from_result(cls, result: Result) -> "Trial":
        """Keep the parts of `result` that metrics need, without its frame scores.

        One reference label cannot describe talkers of different classes on separate channels, so that is an error.
        """
        prediction = result.prediction
        if len({part.prediction.label for part in result.channel_results}) > 1:
            classes = "both genders" if isinstance(prediction, Prediction) else "different classes"
            message = f"its channels have talkers of {classes}; select one with a channel column or --channel"
            prediction = type(prediction)(prediction.path, ERROR, None, *prediction[3:5], message)
        return cls(result.scores.utterance, prediction, result.scores.duration)

    @property
    def reference_label(self) -> str:
        return self.utterance.reference_label

    @property
    def is_incorrect(self) -> bool:
        return self.prediction.label != self.reference_label

    @property
    def other_label_probability(self) -> float:
        """The predicted label's probability if it is incorrect, and else that of all others; 0.5 without speech."""
        probability = self.prediction.probability
        return 0.5 if probability is None else probability if self.is_incorrect else 1 - probability


@dataclass(frozen=True)
class GroupMetrics:
    count: int
    error: float


@dataclass(frozen=True)
class SpeakerMetrics:
    gender: str | None
    count: int
    error: float


@dataclass(frozen=True)
class SuspectRecording:
    """A recording whose predicted `label` differs from its `reference_label`."""

    path: str
    speaker: str | None
    reference_label: str
    label: str
    probability: float | None  # of `female` for a model of the two genders, and otherwise of `label`
    other_count: int  # the speaker's other recordings
    other_correct_count: int  # those of them that were predicted correctly


@dataclass(frozen=True)
class RecognitionMetrics:
    """Rates are fractions, or None where there is nothing to count."""

    labels: tuple[str, ...]  # the model's classes
    error: float | None
    balanced_error: float | None
    female_error: float | None
    male_error: float | None
    count: int
    intervals: dict[str, tuple[float, float]]  # by the name of the rate
    calibration_error: float | None
    confusion: dict[str, dict[str, int]]  # by reference label, then by predicted label; zeros only for genders
    per_class: dict[str, GroupMetrics]  # by reference label
    per_speaker: dict[str, SpeakerMetrics]
    by: dict[str, dict[str, GroupMetrics]]  # by column, then by value
    contradicted: list[str]  # keys of `per_speaker`
    suspect_recordings: list[SuspectRecording]  # the most likely mislabelled first
    skipped: dict[str, str]  # the cause for each recording

    @property
    def has_gender_labels(self) -> bool:
        return has_gender_labels(self.labels)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `metrics.json`, whose keys depend on `has_gender_labels`."""
        values = asdict(self)
        for key in (
            ("labels", "per_class") if self.has_gender_labels else ("female_error", "male_error", "contradicted")
        ):
            del values[key]
        if self.has_gender_labels:
            values["suspect_recordings"] = [
                {"p_female" if key == "probability" else key: value for key, value in suspect.items()}
                for suspect in values["suspect_recordings"]
            ]
        return values


def compute_metrics(
    trials: Sequence[Trial],
    columns: Collection[str] = (),
    skipped: Mapping[str, str] | None = None,
    labels: Sequence[str] = LABELS,
) -> RecognitionMetrics:
    """Compute the metrics of `trials`, which a model of the classes `labels` predicted.

    `columns` are manifest columns to tabulate however many values they have. `skipped` maps further recordings, such
    as unusable training data, to the cause.
    """
    scored = [trial for trial in trials if not trial.prediction.failed]
    failures = {trial.prediction.path: trial.prediction.message for trial in trials if trial.prediction.failed}
    is_gender = has_gender_labels(labels)
    by_speaker = _group_by_speaker(scored) if is_gender else _group_trials(scored, lambda x: x.utterance.speaker_key)
    by_speaker = dict(sorted(by_speaker.items()))
    by_class = _group_trials(scored, lambda trial: trial.reference_label)
    per_class = {
        label: GroupMetrics(len(by_class[label]), _compute_error_rate(by_class[label]))
        for label in sort_labels(by_class)
    }
    class_errors = {label: group.error for label, group in per_class.items()}
    is_by_recording = not is_gender and are_labels_speakers([trial.utterance for trial in scored])
    units = [[trial] for trial in scored] if is_by_recording else list(by_speaker.values())
    return RecognitionMetrics(
        labels=tuple(labels),
        error=_compute_error_rate(scored) if scored else None,
        balanced_error=sum(class_errors.values()) / len(class_errors) if scored else None,
        female_error=class_errors.get("female"),
        male_error=class_errors.get("male"),
        count=len(scored),
        intervals=_compute_bootstrap_intervals(units, per_class, LABELS if is_gender else ()),
        calibration_error=_compute_calibration_error(scored),
        confusion=_count_predictions(by_class, labels),
        per_class=per_class,
        per_speaker={
            name: SpeakerMetrics(
                group[0].reference_label if is_gender else group[0].utterance.gender,
                len(group),
                _compute_error_rate(group),
            )
            for name, group in by_speaker.items()
        },
        by={
            column: {value: GroupMetrics(len(group), _compute_error_rate(group)) for value, group in groups.items()}
            for column, groups in _group_by_columns(scored, columns, is_gender).items()
        },
        contradicted=[
            name
            for name, group in (by_speaker.items() if is_gender else ())
            if sum(trial.other_label_probability for trial in group) / len(group) >= MIN_CONTRADICTION_PROBABILITY
        ],
        suspect_recordings=_rank_suspect_recordings(by_speaker.values()),
        skipped={**(skipped or {}), **failures},
    )


def list_confusions(confusion: Mapping[str, Mapping[str, int]], max_count: int) -> list[tuple[str, str, int]]:
    """Return the `max_count` most frequent errors of `confusion`, as (reference label, predicted label, count)."""
    cells = ((reference, label, count) for reference, counts in confusion.items() for label, count in counts.items())
    return heapq.nlargest(max_count, (cell for cell in cells if cell[0] != cell[1] and cell[2]), lambda cell: cell[2])


def _count_predictions(by_class: Mapping[str, list[Trial]], labels: Sequence[str]) -> dict[str, dict[str, int]]:
    """Return a row for each of `labels` and each other reference label."""
    zeros = dict.fromkeys((*LABELS, NO_SPEECH), 0) if has_gender_labels(labels) else {}
    return {
        reference: zeros | dict(Counter(trial.prediction.label for trial in by_class.get(reference, ())).most_common())
        for reference in sort_labels({*labels, *by_class})
    }


def _group_trials(trials: Iterable[Trial], get_key: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[get_key(trial)].append(trial)
    return groups


def _group_by_speaker(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """Without speaker IDs, a file counts as one speaker, or as two if its spans have both labels."""
    speakers: dict[str, list[Trial]] = {}
    for name, group in _group_trials(trials, lambda trial: trial.utterance.speaker_key).items():
        parts = _group_trials(group, lambda trial: trial.reference_label)
        speakers |= {name: group} if len(parts) == 1 else {f"{name} ({label})": part for label, part in parts.items()}
    return speakers


def _group_by_columns(
    trials: Sequence[Trial], requested: Collection[str], is_gender: bool
) -> dict[str, dict[str, list[Trial]]]:
    groupings = {"duration": _group_trials(sorted(trials, key=lambda trial: trial.duration), _get_duration_bin)}
    for column in dict.fromkeys(
        [*([] if is_gender else ["gender"]), *(x for trial in trials for x in trial.utterance.columns)]
    ):
        values = [(x.utterance.gender if column == "gender" else x.utterance.columns.get(column)) or "" for x in trials]
        is_label_column = not is_gender and values == [trial.reference_label for trial in trials]
        is_automatic = not is_label_column and 1 < len(set(values)) <= min(MAX_AUTOMATIC_GROUP_COUNT, len(trials) - 1)
        if column in requested or is_automatic:
            groups: dict[str, list[Trial]] = {value: [] for value in sorted(set(values))}
            for trial, value in zip(trials, values, strict=True):
                groups[value].append(trial)
            groupings[f"{column} column" if column in groupings else column] = groups
    return groupings


def _get_duration_bin(trial: Trial) -> str:
    for low, high in pairwise(DURATION_BIN_EDGES):
        if trial.duration < high:
            return f"{low} to {high} s"
    return f"{DURATION_BIN_EDGES[-1]} s or more"


def _count_errors(trials: Iterable[Trial]) -> int:
    return sum(trial.is_incorrect for trial in trials)


def _compute_error_rate(trials: Sequence[Trial]) -> float:
    return _count_errors(trials) / len(trials)


def _rank_suspect_recordings(speakers: Iterable[list[Trial]]) -> list[SuspectRecording]:
    """Rank by the other label's probability × the smoothed accuracy on the speaker's other recordings.

    The second factor separates a misfiled recording from a voice that the model consistently misclassifies.
    """
    candidates = []
    for group in speakers:
        counts = len(group) - 1, len(group) - _count_errors(group)  # other recordings, and the correct ones
        candidates += [
            (trial.other_label_probability * (counts[1] + 1) / (counts[0] + 2), trial, counts)
            for trial in group
            if trial.is_incorrect and trial.prediction.probability is not None
        ]
    return [
        SuspectRecording(
            trial.prediction.path,
            trial.utterance.speaker,
            trial.reference_label,
            trial.prediction.label,
            trial.prediction.p_female if isinstance(trial.prediction, Prediction) else trial.prediction.probability,
            *counts,
        )
        for _, trial, counts in heapq.nlargest(MAX_SUSPECT_RECORDING_COUNT, candidates, key=lambda item: item[0])
    ]


def _compute_bootstrap_intervals(
    units: Sequence[list[Trial]], per_class: Mapping[str, GroupMetrics], strata: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Return 95 % intervals that resample `units`, such as speakers, whose errors are correlated.

    If `strata` lists classes, each unit has one, and each class is resampled separately and gets its own interval.
    """
    if not units:
        return {}
    generator = np.random.default_rng(0)
    if strata:
        totals = {
            f"{label}_error": _resample_sums(rows, generator)
            for label in strata
            if (rows := [(_count_errors(unit), len(unit)) for unit in units if unit[0].reference_label == label])
        }
        rates = {name: error_counts / trial_counts for name, (error_counts, trial_counts) in totals.items()}
        if totals:
            error_counts, trial_counts = np.sum(list(totals.values()), 0)
            rates |= {"balanced_error": np.mean(list(rates.values()), 0), "error": error_counts / trial_counts}
    else:
        # The balanced error is the error with each trial weighted by the inverse of its class's size.
        weighted_rows = []
        for unit in units:
            weights = np.array([1 / per_class[trial.reference_label].count for trial in unit])
            weighted_rows.append(
                (_count_errors(unit), len(unit), weights @ [x.is_incorrect for x in unit], weights.sum())
            )
        sums = _resample_sums(weighted_rows, generator)
        rates = {"balanced_error": sums[2] / sums[3], "error": sums[0] / sums[1]}
    return {name: tuple(np.quantile(values, [0.025, 0.975]).tolist()) for name, values in rates.items()}


def _resample_sums(rows: Sequence[tuple[float, ...]], generator: np.random.Generator) -> np.ndarray:
    """Return the column sums (column_count, BOOTSTRAP_SAMPLE_COUNT) of `rows`, resampled with replacement."""
    unique_rows, frequencies = np.unique(rows, axis=0, return_counts=True)  # far fewer than there are speakers
    block_size = max(1, MAX_BOOTSTRAP_CELL_COUNT // len(unique_rows))
    sizes = (min(block_size, BOOTSTRAP_SAMPLE_COUNT - start) for start in range(0, BOOTSTRAP_SAMPLE_COUNT, block_size))
    return np.concatenate([generator.multinomial(len(rows), frequencies / len(rows), x) @ unique_rows for x in sizes]).T


def _compute_calibration_error(trials: Sequence[Trial]) -> float | None:
    """Return the expected calibration error of `p_female`, or else of `probability`, over bins of equal width."""
    pairs = [
        (trial.prediction.p_female, trial.reference_label == "female")
        if isinstance(trial.prediction, Prediction)
        else (trial.prediction.probability, not trial.is_incorrect)
        for trial in trials
        if trial.prediction.probability is not None
    ]
    if not pairs:
        return None
    probabilities, outcomes = np.array(pairs).T
    bin_indices = np.minimum(CALIBRATION_BIN_COUNT * probabilities, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bin_indices, probabilities - outcomes)).sum() / len(pairs))
