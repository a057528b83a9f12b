"""The fourth stage: step scores are decoded into turns, for any number of classes."""

import heapq
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from gender_torch.hmm.packed import PackedLattice, decode_paths
from gender_torch.inference.results import RecordingScores
from gender_torch.models.config import KINDS, SILENCE, SegmentationConfig

DEFAULT_MIN_TURN_SECONDS = DEFAULT_MIN_PAUSE_SECONDS = 1.0
MAX_LATTICE_CLASS_COUNT = 100  # the lattice's cost is quadratic in the classes
STEP_COUNT_TOLERANCE = 1e-6  # for rounding in seconds / step_seconds


class TurnSpan(NamedTuple):
    """The steps [start, end) of a recording."""

    start: int
    end: int
    class_index: int | None  # None if there is no speech
    non_speech_kind: str | None = None  # `MUSIC`, `NOISE` or `SILENCE`; None for speech, and with a binary detector


def decode_turns(
    recordings: Sequence[RecordingScores],
    config: SegmentationConfig,
    logit_scale: float,
    min_turn: float,
    min_pause: float,
) -> list[list[TurnSpan]]:
    """Return for each of `recordings` the turns that partition its steps. Adjacent turns differ in class or kind.

    `logit_scale` multiplies log scores so that one second of speech gives its calibrated logit. A turn shorter than
    `min_turn` seconds is merged with its neighbors, and a pause shorter than `min_pause` seconds stays in its turn.
    """
    paths = decode_class_indices(recordings, config, logit_scale)
    return [_build_turns(scores, path, min_turn, min_pause) for scores, path in zip(recordings, paths, strict=True)]


def find_speech_regions(scores: RecordingScores, min_pause: float) -> list[tuple[int, int]]:
    """Return the step ranges [start, end) of speech that are separated by at least `min_pause` seconds."""
    if not len(speech_steps := scores.frame_counts.nonzero()[0]):
        return []
    first, end, pause_steps = int(speech_steps[0]), int(speech_steps[-1]) + 1, _count_pause_steps(scores, min_pause)
    if end - first - len(speech_steps) < pause_steps:  # all gaps together are shorter than a pause
        return [(first, end)]
    gaps = (speech_steps[1:] - speech_steps[:-1] - 1 >= pause_steps).nonzero()[0]
    return list(zip([first, *speech_steps[gaps + 1].tolist()], [*(speech_steps[gaps] + 1).tolist(), end], strict=True))


def count_final_steps(scores: RecordingScores, min_pause: float) -> int:
    """Return the last step at which speech gives way to a pause of at least `min_pause` seconds, or 0."""
    last_end = len(scores.frame_counts) - _count_pause_steps(scores, min_pause)
    return max((end for _, end in find_speech_regions(scores, min_pause) if end <= last_end), default=0)


def decode_class_indices(
    recordings: Sequence[RecordingScores], config: SegmentationConfig, logit_scale: float
) -> list[np.ndarray]:
    """Return each recording's class indices (step_count,), −1 between speech regions, by Viterbi.

    The graph has one state for each class. The arguments are those of `decode_turns`.
    """
    offsets = list(accumulate((len(scores.frame_counts) for scores in recordings), initial=0))
    log_scores = np.concatenate([scores.log_scores.T for scores in recordings], 1)  # (class_count, step_count)
    max_logit, penalty = config.max_logit_per_second * recordings[0].step_seconds, config.switch_penalty_nats
    logits = np.maximum(logit_scale * (log_scores - log_scores.max(0)), -max_logit)  # 0 for each step's best class
    path, regions = np.full(offsets[-1], -1), []
    for offset, scores in zip(offsets, recordings, strict=False):
        for start, end in find_speech_regions(scores, config.reset_pause_seconds):
            steps = slice(offset + start, offset + end)
            totals = logits[:, steps].sum(1)
            if totals[best_index := totals.argmax()] > -penalty:  # no path that changes class can score as much
                path[steps] = best_index
            elif len(logits) > MAX_LATTICE_CLASS_COUNT:
                path[steps] = _decode_many_classes(logits[:, steps].T.copy(), penalty)
            else:
                regions.append((steps.start, end - start))
    if regions:
        starts, lengths = torch.tensor(regions).T
        emissions = torch.from_numpy(np.ascontiguousarray((logits - logits.mean(0)).T))
        transitions, uniform = penalty * (torch.eye(len(logits)) - 1)[None], torch.zeros(1, len(logits))
        lattice = PackedLattice(emissions, starts, lengths, transitions, uniform, uniform)
        path = np.maximum(path, decode_paths(lattice).numpy())
    return [path[start:end] for start, end in pairwise(offsets)]


def _decode_many_classes(logits: np.ndarray, penalty: float) -> list[int]:
    """Viterbi on `logits` (step_count, class_count) in linear time: a change always comes from the best class."""
    totals, history = np.zeros(logits.shape[1]), []
    for step_logits in logits:
        change_total = totals[best_index := int(totals.argmax())] - penalty
        history.append((best_index, totals < change_total))
        totals = np.maximum(totals, change_total) + step_logits
    path = [int(totals.argmax())]
    for best_index, is_change in history[:0:-1]:
        path.append(best_index if is_change[path[-1]] else path[-1])
    return path[::-1]


def merge_short_turns(boundaries: list[int], class_indices: list[int], min_length: float) -> list[int]:
    """Return the `boundaries` that remain after merging the turns shorter than `min_length` steps, shortest first.

    Turn i is [boundaries[i], boundaries[i + 1]) and has `class_indices[i]`. A short turn between two turns of one
    class joins both. Between turns of different classes it joins the longer.
    """
    ends, starts = dict(pairwise(boundaries)), {end: start for start, end in pairwise(boundaries)}
    class_by_start = dict(zip(boundaries, class_indices, strict=False))
    queue = sorted((end - start, start, end) for start, end in ends.items())
    while queue and queue[0][0] < min_length and len(ends) > 1:
        _, start, end = heapq.heappop(queue)
        if ends.get(start) != end:  # already merged
            continue
        new_start, new_end = starts.get(start, start), ends.get(end, end)
        if new_start < start and end < new_end and class_by_start[new_start] != class_by_start[end]:
            new_start, new_end = (new_start, end) if start - new_start >= new_end - end else (start, new_end)
        if new_start == start:
            class_by_start[start] = class_by_start[end]
        for boundary in {start, end} - {new_start, new_end}:
            del ends[boundary], starts[boundary]
        ends[new_start], starts[new_end] = new_end, new_start
        heapq.heappush(queue, (new_end - new_start, new_start, new_end))
    return [*sorted(ends), boundaries[-1]]


def _count_pause_steps(scores: RecordingScores, seconds: float) -> float:
    return max(1, seconds / scores.step_seconds - STEP_COUNT_TOLERANCE)


def _build_turns(scores: RecordingScores, path: np.ndarray, min_turn: float, min_pause: float) -> list[TurnSpan]:
    min_turn_steps = min_turn / scores.step_seconds - STEP_COUNT_TOLERANCE
    spans, previous_end = [], 0
    for region_start, region_end in find_speech_regions(scores, min_pause):
        speech_steps = region_start + scores.frame_counts[region_start:region_end].nonzero()[0]
        classes, boundaries = path[speech_steps], [region_start, region_end]
        if len(changes := (classes[1:] != classes[:-1]).nonzero()[0]):
            pause_middles = (speech_steps[changes] + 1 + speech_steps[changes + 1]) // 2
            boundaries[1:1] = pause_middles.tolist()
            boundaries = merge_short_turns(boundaries, [*classes[changes].tolist(), int(classes[-1])], min_turn_steps)
        spans.append(TurnSpan(previous_end, region_start, None))
        for start, end in pairwise(boundaries):
            spans.append(TurnSpan(start, end, int(scores.log_scores[start:end].sum(0).argmax())))
        previous_end = region_end
    spans.append(TurnSpan(previous_end, len(scores.frame_counts), None))

    turns: list[TurnSpan] = []
    for span in spans:
        if span.start < span.end:
            continues_turn = turns and turns[-1].class_index == span.class_index
            turns.append(span._replace(start=turns.pop().start) if continues_turn else span)
    if scores.kind_counts is None:
        return turns
    return [part for turn in turns for part in _split_by_kind(turn, scores.kind_counts, min_turn_steps)]


def _split_by_kind(span: TurnSpan, kind_counts: np.ndarray, min_length: float) -> list[TurnSpan]:
    """Divide a `span` without speech into music, noise and silence, of at least `min_length` steps if possible."""
    if span.class_index is not None:
        return [span]
    counts = kind_counts[span.start : span.end, 1:]
    kinds = 1 + np.where(counts.any(1), counts.argmax(1), KINDS.index(SILENCE) - 1)  # digital silence has no frames
    boundaries = [0, *((kinds[1:] != kinds[:-1]).nonzero()[0] + 1).tolist(), len(kinds)]
    boundaries = merge_short_turns(boundaries, kinds[boundaries[:-1]].tolist(), min_length)
    parts: list[TurnSpan] = []
    for start, end in pairwise(boundaries):
        part = TurnSpan(span.start + start, span.start + end, None, KINDS[np.bincount(kinds[start:end]).argmax()])
        continues_part = parts and parts[-1].non_speech_kind == part.non_speech_kind
        parts.append(part._replace(start=parts.pop().start) if continues_part else part)
    return parts
