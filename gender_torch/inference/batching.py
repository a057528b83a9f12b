"""The third stage: chunks of many recordings are grouped into batches, and their scores are collected by recording."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from gender_torch import audio
from gender_torch.features.silence import join_spans, locate_frames
from gender_torch.inference.chunking import Chunk, ChunkLayout, RecordingEnd
from gender_torch.inference.results import RecordingScores
from gender_torch.models.classifier import FrameScores, SequenceClassifier
from gender_torch.tensors.device import DevicePolicy
from gender_torch.tensors.packing import batch_by_size

TASK_BYTE_COUNT = 4 << 20
MAX_TASK_ITEM_COUNT = 128

ScoredChunk = tuple[Chunk, np.ndarray]  # with its step sums, as `sum_steps` returns them


class Batch(NamedTuple):
    """Chunks, and the classifier's input: the samples of each chunk that has a frame, without digital silence."""

    chunks: Sequence[Chunk]
    signal_spans: dict[int, np.ndarray]  # by chunk index, in the order of `clips`
    clips: list[np.ndarray]
    detector_clips: list[np.ndarray]  # `clips` at the detector's sample rate; empty if that is the classifier's


def build_tasks[T](
    items: Iterable[T], get_byte_count: Callable[[T], int], get_multiplier: Callable[[], int] = lambda: 1
) -> Iterator[list[T]]:
    """Group `items` into tasks for worker threads, of about `get_multiplier()` × `TASK_BYTE_COUNT` bytes.

    The first tasks have 1, 4, 16, … items, so that the first results arrive early.
    """
    max_counts = (min(4 ** min(index, 16), MAX_TASK_ITEM_COUNT * get_multiplier()) for index in count())
    return batch_by_size(items, lambda item: get_byte_count(item) // get_multiplier(), TASK_BYTE_COUNT, max_counts)


def get_batch_frame_count(classifier: SequenceClassifier, policy: DevicePolicy) -> int:
    """Return the number of frames that `classifier` scores at once under `policy`. It falls with classes × states."""
    score_count = len(classifier.labels) * classifier.hmms[0].states
    frame_count = round(policy.inference_batch_seconds * classifier.features.frame_rate)
    return max(1, min(frame_count, policy.inference_score_count // score_count))


def build_batches(chunks: Iterable[Chunk], sample_count: int) -> Iterator[list[Chunk]]:
    """Group `chunks` into batches, each of which ends when it has `sample_count` samples."""
    return batch_by_size(chunks, lambda chunk: len(chunk.samples), sample_count)


def prepare_batch(chunks: Sequence[Chunk], classifier: SequenceClassifier) -> Batch:
    """Return the input of `classifier` for `chunks`."""
    batch, features, detector = Batch(chunks, {}, [], []), classifier.features, classifier.detector
    for index, chunk in enumerate(chunks):
        spans = features.find_signal_spans(chunk.samples)
        if features.count_frames(len(clip := join_spans(chunk.samples, spans))):
            batch.signal_spans[index] = spans
            batch.clips.append(clip)
    if detector is not None and (detector_rate := detector.features.sample_rate) != features.sample_rate:
        batch.detector_clips.extend(audio.resample(clip, features.sample_rate, detector_rate) for clip in batch.clips)
    return batch


def sum_steps(batch: Batch, scores: FrameScores | None, layout: ChunkLayout) -> list[ScoredChunk]:
    """Return each chunk of `batch` with the sums (class_count + 1 + kind_count, step_count) of its frames' `scores`.

    The rows are the log scores, the speech frames, and the probabilities of the kinds. Digital silence adds nothing.
    `scores` is None if the batch has no clips.
    """
    features, frames_per_step = layout.features, layout.frames_per_step
    frame_counts = [features.count_frames(len(chunk.samples)) for chunk in batch.chunks]
    step_bounds = np.cumsum([0, *(-(-frame_count // frames_per_step) for frame_count in frame_counts)])
    sums = np.zeros((layout.class_count + 1 + layout.kind_count, step_bounds[-1]))
    if scores is not None:
        lengths = scores.lengths.numpy()
        starts = lengths.cumsum() - lengths
        frame_indices = np.arange(lengths.sum()) - starts.repeat(lengths)  # within each frame's chunk
        clip_rows = zip(batch.signal_spans.items(), starts.tolist(), lengths.tolist(), strict=True)
        for (index, spans), start, length in clip_rows:
            if length < frame_counts[index]:
                frame_indices[start : start + length] = locate_frames(spans, length, features.window, features.hop)
        steps = frame_indices // frames_per_step + step_bounds[list(batch.signal_spans)].repeat(lengths)
        first_rows = np.concatenate([[True], steps[1:] != steps[:-1]]).nonzero()[0]
        tables = scores.log_scores.numpy().T, scores.is_speech.numpy()[None], scores.kind_probabilities.numpy().T
        sums[:, steps[first_rows]] = np.add.reduceat(np.concatenate(tables), first_rows, 1, np.float64)
    bounds = step_bounds.tolist()
    return [(chunk, sums[:, bounds[index] : bounds[index + 1]]) for index, chunk in enumerate(batch.chunks)]


def collect_scores(scored_chunks: Iterable[ScoredChunk], layout: ChunkLayout) -> Iterator[RecordingScores]:
    """Yield each recording's scores after the last of its `scored_chunks`."""
    recording_sums = []
    for chunk, step_sums in scored_chunks:
        recording_sums.append(step_sums)
        if chunk.end is not None:
            yield build_scores(recording_sums, chunk.end, layout)
            recording_sums = []


def build_scores(step_sums: Sequence[np.ndarray], end: RecordingEnd, layout: ChunkLayout) -> RecordingScores:
    """Join the `step_sums` that `sum_steps` gave for the chunks of the recording that `end` describes."""
    has_failed = end.diagnostic is not None and end.diagnostic.is_error
    sums, class_count = step_sums[0][:, :0] if has_failed else np.concatenate(step_sums, 1), layout.class_count
    kind_counts = sums[class_count + 1 :].T if layout.kind_count else None
    return RecordingScores(
        end.utterance, layout.step_seconds, sums[:class_count].T, sums[class_count], *end[1:], kind_counts=kind_counts
    )
