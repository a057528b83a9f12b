"""Closed-set speaker identification errors, by the duration of the test excerpts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class DurationResult(NamedTuple):
    """One method's result on the excerpts of one duration."""

    seconds: float
    excerpt_count: int
    error: float | None  # a fraction of the excerpts
    standard_error: float | None  # with speakers as the independent units


def count_errors(scores: Tensor, speaker_index: int, frame_count: int) -> tuple[int, int]:
    """Return the numbers of errors and of excerpts when `scores` are cut into excerpts of `frame_count` frames.

    `scores` (total_frame_count, speaker_count) are the log-likelihoods of speech by the speaker at `speaker_index`.
    """
    if len(scores) < frame_count:
        return 0, 0
    decisions = scores.unfold(0, frame_count, frame_count).sum(2).argmax(1)
    return int((decisions != speaker_index).sum()), len(decisions)


def summarize_errors(seconds: float, speaker_counts: Sequence[tuple[int, int]]) -> DurationResult:
    """Pool each speaker's result of `count_errors` in `speaker_counts`, for excerpts of `seconds`."""
    error_counts, excerpt_counts = torch.tensor(speaker_counts, dtype=torch.float64).T
    total, speaker_count = int(excerpt_counts.sum()), int(excerpt_counts.count_nonzero())
    if not total:
        return DurationResult(seconds, 0, None, None)
    error = float(error_counts.sum()) / total
    deviation = float((error_counts - error * excerpt_counts).norm()) / total
    standard_error = deviation * math.sqrt(speaker_count / (speaker_count - 1)) if speaker_count > 1 else None
    return DurationResult(seconds, total, error, standard_error)


def build_metrics(results: Mapping[str, Sequence[DurationResult]], speaker_count: int) -> dict[str, Any]:
    """Return the content of `metrics.json` for `results` by method. `error` is ICA's mean over the durations."""
    errors = [result.error for result in results["ica"] if result.error is not None]
    methods = {method: [result._asdict() for result in items] for method, items in results.items()}
    return {"error": sum(errors) / len(errors) if errors else None, "speaker_count": speaker_count, "methods": methods}
