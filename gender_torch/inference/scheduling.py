"""Decides where each batch is scored: in the thread that decoded it, on an idle core, or on an accelerator."""

import copy
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from gender_torch.concurrency import WorkerPool, raise_if_cancelled
from gender_torch.inference.batching import Batch, ScoredChunk, get_batch_frame_count, prepare_batch, sum_steps
from gender_torch.inference.chunking import Chunk, ChunkLayout
from gender_torch.inference.device_queue import DeviceQueue
from gender_torch.models.classifier import FrameEmissions, FrameScores, SequenceClassifier
from gender_torch.tensors.device import ACCELERATOR_POLICY, CPU_POLICY, is_accelerator, select_device

# Scoring time on the CPU, divided by the thread count, after which a job moves to CUDA. The first is about what it
# takes to create a context and load the libraries, once in a process; the second covers copying the model.
MIN_PROCESS_SECONDS, MIN_JOB_SECONDS = 2.0, 0.1
MAX_RELATIVE_ERROR = 0.01  # of the emission scores on CUDA, above which a job stays on the CPU
DEVICE_READ_AHEAD_COUNT = 3  # batches of one decoder thread that may be in the device's queue while it decodes

logger = logging.getLogger(__name__)


@dataclass
class CudaHistory:
    """What the jobs of this process have learned about moving to CUDA."""

    cpu_seconds: float = 0.0
    is_unusable: bool = False


_history = CudaHistory()


class BatchScheduler:
    """Scores the batches of one job with `classifier`, for up to `worker_count` decoder threads. Close it afterwards.

    With `may_use_cuda`, a classifier on the CPU is copied to CUDA in the background once the job has proved long.
    """

    def __init__(
        self, classifier: SequenceClassifier, layout: ChunkLayout, worker_count: int | None, may_use_cuda: bool
    ) -> None:
        self.worker_count = worker_count or torch.get_num_threads()
        self.batch_sample_count = get_batch_frame_count(classifier, CPU_POLICY) * classifier.features.hop
        self._source, self._classifier, self._layout = classifier, classifier.freeze_classes(), layout
        self._pool, self._consumer, self._lock = WorkerPool(self.worker_count), WorkerPool(1), threading.Lock()
        self._queue = DeviceQueue(self._classifier, self._consumer) if is_accelerator(classifier.device) else None
        self._cpu_classifier = None if self._queue else self._classifier
        self._may_use_cuda, self._is_closed = may_use_cuda and not self._queue, False
        self._decoder_count, self._cpu_seconds = 0, 0.0

    def get_task_size_multiplier(self) -> int:
        """Return `DevicePolicy.task_size_multiplier` of the device that is now in use."""
        return (ACCELERATOR_POLICY if self._queue else CPU_POLICY).task_size_multiplier

    def has_idle_worker(self) -> bool:
        """Return whether fewer than `worker_count` threads are in `score_batches`."""
        return self._decoder_count < self.worker_count

    def score_batches(self, batches: Iterable[Sequence[Chunk]], may_read_ahead: bool = True) -> Iterator[ScoredChunk]:
        """Yield the chunks of `batches` in order, with their step sums. Several threads may call this at once.

        With `may_read_ahead`, later batches are decoded while an accelerator or idle cores score earlier ones.
        """
        pending: deque[Callable[[], list[ScoredChunk]]] = deque()
        with self._lock:
            self._decoder_count += 1
        try:
            for chunks in batches:
                raise_if_cancelled()
                idle_count = (self.worker_count - self._decoder_count) // self._decoder_count
                if queue := self._queue:
                    pending.append(self._submit_to_device(queue, chunks))
                    read_ahead_count = DEVICE_READ_AHEAD_COUNT if may_read_ahead else 0
                elif may_read_ahead and idle_count > 0 and (pending or chunks[-1].end is None):
                    pending.append(self._pool.submit(self._score_on_cpu, chunks).result)
                    read_ahead_count = idle_count + 2
                else:
                    pending.append(self._score_on_cpu(chunks).copy)
                    read_ahead_count = 0
                while len(pending) > read_ahead_count:
                    yield from pending.popleft()()
            while pending:
                yield from pending.popleft()()
        finally:
            with self._lock:
                self._decoder_count -= 1

    def close(self) -> None:
        """End the job, without waiting for its threads."""
        self._is_closed = True
        self._pool.close()
        self._consumer.close(cancel_futures=False)

    def _score_on_cpu(self, chunks: Sequence[Chunk]) -> list[ScoredChunk]:
        batch = prepare_batch(chunks, self._classifier)
        return sum_steps(batch, self._score_frames(batch) if batch.clips else None, self._layout)

    @torch.inference_mode()
    def _score_frames(self, batch: Batch) -> FrameScores:
        start_time = time.perf_counter()
        scores = (self._cpu_classifier or self._classifier).score_frames(*_convert_clips(batch))
        if self._may_use_cuda:
            self._add_cpu_seconds((time.perf_counter() - start_time) / self.worker_count)
        return scores

    def _submit_to_device(self, queue: DeviceQueue, chunks: Sequence[Chunk]) -> Callable[[], list[ScoredChunk]]:
        batch = prepare_batch(chunks, self._classifier)
        if not batch.clips:
            return sum_steps(batch, None, self._layout).copy
        future = queue.submit(batch.clips, batch.detector_clips)
        return lambda: sum_steps(batch, self._wait_for_scores(batch, future), self._layout)

    def _wait_for_scores(self, batch: Batch, future: "Future[FrameEmissions | None]") -> FrameScores:
        if (frames := future.result()) is not None:
            return self._classifier.distribute_scores(frames)
        with self._lock:  # the device is out of memory
            if self._cpu_classifier is None:
                self._cpu_classifier = copy_classifier(self._source, torch.device("cpu"))
        return self._score_frames(batch)

    def _add_cpu_seconds(self, seconds: float) -> None:
        with self._lock:
            self._cpu_seconds += seconds
            _history.cpu_seconds += seconds
            is_long = self._cpu_seconds >= MIN_JOB_SECONDS and _history.cpu_seconds >= MIN_PROCESS_SECONDS
            if is_long and self._may_use_cuda and not _history.is_unusable and not self._is_closed:
                self._may_use_cuda = False
                threading.Thread(target=self._start_cuda, name="start_cuda").start()

    def _start_cuda(self) -> None:
        """Set `_queue` once the device has scored a clip as the CPU does, so no batch waits for libraries to load."""
        try:
            _history.is_unusable = not is_accelerator(device := select_device(None))
            if _history.is_unusable or self._is_closed:
                return
            queue = DeviceQueue(copy_classifier(self._source, device), self._consumer)
            sample_count = self._layout.chunk_hop + self._layout.features.window
            noise = np.random.default_rng(0).standard_normal(sample_count, np.float32)
            batch = prepare_batch([Chunk(noise)], self._classifier)
            if (frames := queue.submit(batch.clips, batch.detector_clips).result()) is not None:
                with torch.inference_mode():
                    expected = self._classifier.compute_frame_emissions(*_convert_clips(batch)).log_emissions
                # A mean, because a feature such as F0 can jump in a few frames from rounding alone.
                if not (frames.log_emissions - expected).abs().mean() <= MAX_RELATIVE_ERROR * expected.abs().mean():
                    raise RuntimeError("its emission scores differ from the CPU's")
                self._queue = queue
        except Exception as error:  # a driver, a full device or an unsupported GPU: each raises its own type
            if not self._is_closed:  # which makes `submit` raise
                _history.is_unusable = True
                logger.warning("CUDA cannot be used, so the job stays on the CPU: %s", str(error).partition("\n")[0])


def _convert_clips(batch: Batch) -> tuple[list[torch.Tensor], list[torch.Tensor] | None]:
    return list(map(torch.from_numpy, batch.clips)), list(map(torch.from_numpy, batch.detector_clips)) or None


def copy_classifier(classifier: SequenceClassifier, device: torch.device) -> SequenceClassifier:
    """Return `freeze_classes` of a copy of `classifier` on `device`. It allocates nothing on the original's device."""
    copies: dict[int, object] = {id(buffer): buffer.to(device) for buffer in classifier.buffers()}
    copies |= {id(value): torch.nn.Parameter(value.detach().to(device), False) for value in classifier.parameters()}
    return copy.deepcopy(classifier, copies).freeze_classes()
