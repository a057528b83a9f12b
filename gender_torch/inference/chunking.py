"""The second stage: recordings of any length are decoded into chunks, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gender_torch import audio
from gender_torch.corpora import Utterance
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.features.framing import Features
from gender_torch.inference.sources import Recording
from gender_torch.models.classifier import SequenceClassifier

_NO_SAMPLES = np.zeros(0, np.float32)


class RecordingEnd(NamedTuple):
    """What is known about a recording once it has been decoded."""

    utterance: Utterance
    duration: float  # seconds
    diagnostic: Diagnostic | None
    talker_channels: tuple[audio.TalkerChannel, ...] = ()


class Chunk(NamedTuple):
    """Consecutive chunks of a recording overlap by window − hop samples, so that their frames are contiguous."""

    samples: np.ndarray  # (sample_count,), float32; empty in the last chunk of a failed recording
    end: RecordingEnd | None = None  # set in the last chunk of each recording
    is_provisional: bool = False  # part of a downmix whose channels may yet prove to carry different talkers


class ChunkLayout(NamedTuple):
    """A classifier's chunk and step sizes, in its own samples and frames."""

    features: Features
    min_frame_count: int
    frames_per_step: int
    chunk_hop: int  # samples between the starts of chunks
    max_chunk_ratio: float
    class_count: int
    kind_count: int

    @classmethod
    def from_classifier(cls, classifier: SequenceClassifier) -> "ChunkLayout":
        features, config = classifier.features, classifier.config.segmentation
        frames_per_step = max(1, round(config.step_seconds * features.sample_rate / features.hop))
        chunk_hop = config.chunk_step_count * frames_per_step * features.hop
        min_frame_count, counts = classifier.get_min_frame_count(), (len(classifier.labels), classifier.kind_count)
        return cls(features, min_frame_count, frames_per_step, chunk_hop, config.max_chunk_ratio, *counts)

    @property
    def step_seconds(self) -> float:
        return self.frames_per_step * self.features.hop / self.features.sample_rate


def read_chunks(
    recordings: Iterable[Recording], layout: ChunkLayout, has_idle_worker: Callable[[], bool] = lambda: False
) -> Iterator[Chunk]:
    """Lazily yield the chunks of each of `recordings` in turn. Every recording has at least its last chunk.

    If `has_idle_worker()` is true when a recording is opened, its decoding may use a second thread, and its chunks
    are not marked as provisional.
    """
    for recording in recordings:
        utterance, diagnostic = recording.utterance, recording.error
        if diagnostic is None:
            try:
                yield from _read_recording(recording, layout, has_idle_worker())
                continue
            except audio.AudioError as error:
                diagnostic = Diagnostic(DiagnosticCode.UNREADABLE, utterance.name, error.cause)
        yield Chunk(_NO_SAMPLES, RecordingEnd(utterance, 0, diagnostic))


def check_frame_count(path: str, frame_count: int, min_frame_count: int) -> Diagnostic | None:
    """Return the error for the clip `path` if `frame_count` is below `min_frame_count`."""
    if frame_count >= min_frame_count:
        return None
    message = f"too short: {frame_count} frames, where the model needs {min_frame_count}"
    return Diagnostic(DiagnosticCode.TOO_SHORT, path, message)


def _read_recording(recording: Recording, layout: ChunkLayout, may_use_thread: bool) -> Iterator[Chunk]:
    utterance, features, warning = recording.utterance, layout.features, None
    if isinstance(recording.content, np.ndarray):
        remainder, sample_count = yield from _split_blocks([recording.content], layout)
        talkers = tuple(recording.talker_samples)
    else:
        detector = audio.TalkerDetector() if recording.get_selected_channel() is None else None
        with recording.open_stream(features.sample_rate, detector, may_use_thread) as stream:
            remainder, sample_count = yield from _split_blocks(stream, layout, None if may_use_thread else detector)
            if note := stream.note or utterance.check_span_end(sample_count / features.sample_rate):
                warning = Diagnostic(DiagnosticCode.DECODER_WARNING, utterance.name, note)
        talkers = tuple(detector.get_talker_channels()) if detector else ()
    error = check_frame_count(utterance.name, features.count_frames(sample_count), layout.min_frame_count)
    end = RecordingEnd(utterance, sample_count / features.sample_rate, error or warning, talkers)
    yield Chunk(_NO_SAMPLES if error else remainder, end)


def _split_blocks(
    blocks: Iterable[np.ndarray], layout: ChunkLayout, detector: audio.TalkerDetector | None = None
) -> Generator[Chunk, None, tuple[np.ndarray, int]]:
    """Yield all chunks but the last, and return the last one's samples and the total sample count."""
    overlap = layout.features.window - layout.features.hop
    buffer: deque[np.ndarray] = deque()
    buffered_count = total_count = 0
    for block in blocks:
        buffer.append(block)
        buffered_count, total_count = buffered_count + len(block), total_count + len(block)
        while buffered_count >= layout.max_chunk_ratio * layout.chunk_hop + overlap:
            samples = _take_samples(buffer, layout.chunk_hop + overlap)
            buffer.appendleft(samples[layout.chunk_hop :])
            buffered_count -= layout.chunk_hop
            yield Chunk(samples, None, detector is not None and not detector.has_common_speech())
    return _take_samples(buffer, buffered_count) if buffered_count else _NO_SAMPLES, total_count


def _take_samples(buffer: deque[np.ndarray], sample_count: int) -> np.ndarray:
    """Remove and return the first `sample_count` samples of the blocks in `buffer`."""
    parts = []
    while sample_count:
        parts.append((block := buffer.popleft())[:sample_count])
        if len(block) > sample_count:
            buffer.appendleft(block[sample_count:])
        sample_count -= len(parts[-1])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
