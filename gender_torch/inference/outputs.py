"""The last stage: class indices and scores become labelled results. No other stage knows about genders."""

from collections.abc import Iterable, Sequence

import numpy as np

from gender_torch import LABELS
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.inference.results import (
    ERROR,
    FEMALE,
    NO_SPEECH,
    PROBABILITY_DECIMALS,
    TIME_DECIMALS,
    AnyPrediction,
    AnyTurn,
    LabelPrediction,
    Prediction,
    RecordingScores,
    Result,
    get_result_types,
    has_gender_labels,
)
from gender_torch.inference.segmentation import TurnSpan
from gender_torch.models.calibration import Calibration


def build_result(
    scores: RecordingScores, spans: Sequence[TurnSpan], labels: Sequence[str], calibration: Calibration
) -> Result:
    """Return the turns and the prediction of one recording, from its `scores` and decoded `spans`.

    `labels` name the classes. They select the result types, as in `get_result_types`.
    """
    turns = build_turns(scores, spans, labels, calibration)
    return Result(scores, turns, _build_prediction(scores, turns, labels, calibration))


def build_turns(
    scores: RecordingScores,
    spans: Sequence[TurnSpan],
    labels: Sequence[str],
    calibration: Calibration,
    first_step: int = 0,
) -> list[AnyTurn]:
    """Return the turns of `build_result`. `first_step` is the step of the recording at which `scores` begin."""
    path, step_count = scores.utterance.name, len(scores.frame_counts)

    def get_seconds(step: int) -> float:
        offset = (first_step + step) * scores.step_seconds if step < step_count else scores.duration
        return round((scores.utterance.start or 0) + offset, TIME_DECIMALS)

    turn_type = get_result_types(labels).turn

    def build_turn(span: TurnSpan) -> AnyTurn:
        start, end = get_seconds(span.start), get_seconds(span.end)
        if span.class_index is None:
            return turn_type(path, start, end, NO_SPEECH, None, span.non_speech_kind)
        probability = _compute_probability(scores, slice(span.start, span.end), span.class_index, labels, calibration)
        return turn_type(path, start, end, labels[span.class_index], probability)

    return list(map(build_turn, spans))


def merge_channel_results(
    downmix_result: Result, channel_results: Iterable[Result], labels: Sequence[str], calibration: Calibration
) -> Result:
    """Pool the `channel_results` that have speech, or return `downmix_result` if fewer than two have any.

    Animals and some music pass the talker detector's test for voicing, but not the model's speech detector.
    """
    parts = tuple(result for result in channel_results if result.scores.frame_counts.any())
    if len(parts) < 2:
        return downmix_result
    scores, turns = downmix_result.scores, [turn for part in parts for turn in part.turns]
    summary = ", ".join(f"channel {part.scores.utterance.channel} {part.prediction.label}" for part in parts)
    message = "; ".join(filter(None, [f"different talkers, scored by channel: {summary}", scores.message]))
    scores = scores._replace(
        log_scores=np.sum([part.scores.log_scores for part in parts], 0),
        frame_counts=np.sum([part.scores.frame_counts for part in parts], 0),
        diagnostic=Diagnostic(DiagnosticCode.MULTIPLE_TALKERS, scores.utterance.name, message),
    )
    return Result(scores, turns, _build_prediction(scores, turns, labels, calibration), parts)


def _build_prediction(
    scores: RecordingScores, turns: Sequence[AnyTurn], labels: Sequence[str], calibration: Calibration
) -> AnyPrediction:
    label, probability = ERROR if scores.failed else NO_SPEECH, None
    if scores.frame_counts.any():
        class_index = int(scores.log_scores.sum(0).argmax())
        label = labels[class_index]
        probability = _compute_probability(scores, slice(None), class_index, labels, calibration)
    speech_turns = [turn for turn in turns if turn[-1] is not None]
    if has_gender_labels(labels):
        female_seconds, male_seconds = (_sum_seconds(x for x in speech_turns if x.label == gender) for gender in LABELS)
        return Prediction(scores.utterance.name, label, probability, female_seconds, male_seconds, scores.message)
    label_seconds, speech_seconds = (
        _sum_seconds(x for x in speech_turns if x.label == label),
        _sum_seconds(speech_turns),
    )
    return LabelPrediction(scores.utterance.name, label, probability, label_seconds, speech_seconds, scores.message)


def _sum_seconds(turns: Iterable[AnyTurn]) -> float:
    return round(sum((turn.end - turn.start for turn in turns), 0.0), TIME_DECIMALS)


def _compute_probability(
    scores: RecordingScores, steps: slice, class_index: int, labels: Sequence[str], calibration: Calibration
) -> float | None:
    """Return the probability over `steps` of `female` if `labels` are the two genders, and else of `class_index`."""
    if not (frame_count := scores.frame_counts[steps].sum()):
        return None
    probabilities = calibration.compute_probabilities(scores.log_scores[steps].sum(0), frame_count)
    index = labels.index(FEMALE) if has_gender_labels(labels) else class_index
    return round(float(probabilities[index]), PROBABILITY_DECIMALS)
