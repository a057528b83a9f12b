"""The bounded queue between the decoder threads and the one thread that uses an accelerator."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gender_torch.inference.batching import get_batch_frame_count
from gender_torch.models.classifier import FrameEmissions, SequenceClassifier
from gender_torch.tensors.device import ACCELERATOR_POLICY
from gender_torch.tensors.transfer import Download, create_transfer, is_out_of_memory

MAX_REQUEST_COUNT = 64  # queued or running; about two device batches
FREE_MEMORY_FRACTION = 0.5  # that a batch may use
# Estimates of the device memory for one frame: the networks' activations, each sample's copies and spectra, and scores.
BYTES_PER_FRAME, BYTES_PER_WINDOW_SAMPLE, BYTES_PER_SCORE = 1 << 16, 32, 16


class Request(NamedTuple):
    samples: Tensor  # the clips and then the detector's clips, concatenated in host memory
    sample_counts: list[int]
    clip_count: int
    frame_count: int
    future: "Future[FrameEmissions | None]"


class RunningBatch(NamedTuple):
    requests: list[Request]
    lengths: Tensor  # (clip_count,)
    download: Download  # of the other fields of `FrameEmissions`


class DeviceQueue:
    """Runs `classifier.compute_frame_emissions` for many threads, in batches of the requests that are waiting.

    The consumer thread launches a batch before it waits for the previous one, so that copies overlap with kernels.
    That wait is the batch's only synchronization. Device memory does not depend on the number of threads.
    `consumer` is an executor with one thread. Shut it down without cancelling, so that queued requests still finish.
    """

    def __init__(self, classifier: SequenceClassifier, consumer: Executor) -> None:
        self._classifier, self._transfer = classifier, create_transfer(classifier.device)
        self._requests: deque[Request] = deque()  # other threads only append
        self._slots, self._consumer = threading.Semaphore(MAX_REQUEST_COUNT), consumer
        score_count = len(classifier.labels) * classifier.hmms[0].states
        frame_byte_count = (
            BYTES_PER_FRAME + BYTES_PER_WINDOW_SAMPLE * classifier.features.window + BYTES_PER_SCORE * score_count
        )
        self.max_frame_count = min(
            get_batch_frame_count(classifier, ACCELERATOR_POLICY),
            int(FREE_MEMORY_FRACTION * self._transfer.get_free_byte_count() / frame_byte_count),
        )

    def submit(
        self, clips: Sequence[np.ndarray], detector_clips: Sequence[np.ndarray]
    ) -> "Future[FrameEmissions | None]":
        """Queue `clips` and `detector_clips`, each (sample_count,), and block while the queue is full.

        The future's result is on the CPU. It is None if the device has no memory even for this request alone.
        """
        all_clips, future = [*clips, *detector_clips], Future[FrameEmissions | None]()
        sample_counts = [len(clip) for clip in all_clips]
        frame_count = sum(map(self._classifier.features.count_frames, sample_counts[: len(clips)]))
        self._slots.acquire()
        try:
            samples = self._transfer.allocate_host_buffer(sum(sample_counts))
            np.concatenate(all_clips, out=samples.numpy())
            self._requests.append(Request(samples, sample_counts, len(clips), frame_count, future))
            self._consumer.submit(self._process_requests)
        except BaseException:
            self._slots.release()
            raise
        future.add_done_callback(lambda _: self._slots.release())
        return future

    def _process_requests(self) -> None:
        running: deque[RunningBatch] = deque()
        while self._requests or running:
            if running and (len(running) > 1 or not self._requests or running[0].download.is_complete()):
                self._finish_batch(running.popleft())
            elif batch := self._launch_batch(self._take_requests()):
                running.append(batch)

    def _take_requests(self) -> list[Request]:
        requests = [self._requests.popleft()]
        frame_count = requests[0].frame_count
        while self._requests and (frame_count := frame_count + self._requests[0].frame_count) <= self.max_frame_count:
            requests.append(self._requests.popleft())
        return requests

    def _launch_batch(self, requests: list[Request]) -> RunningBatch | None:
        """Return None if `requests` failed, or were queued again for a smaller batch."""
        try:
            return self._run_classifier(requests)
        except BaseException as error:
            if not is_out_of_memory(error):
                _fail_requests(requests, error)
            elif len(requests) == 1:
                requests[0].future.set_result(None)
            else:
                self.max_frame_count = sum(request.frame_count for request in requests) // 2
                self._requests.extendleft(reversed(requests))
        return None

    @torch.inference_mode()
    def _run_classifier(self, requests: list[Request]) -> RunningBatch:
        clips: list[Tensor] = []
        detector_clips: list[Tensor] = []
        with self._transfer.select_device():
            uploads = self._transfer.upload_buffers([request.samples for request in requests])
            for request, samples in zip(requests, uploads, strict=True):
                parts = samples.split_with_sizes(request.sample_counts)
                clips += parts[: request.clip_count]
                detector_clips += parts[request.clip_count :]
            frames = self._classifier.compute_frame_emissions(clips, detector_clips)
            download = self._transfer.start_download(
                [frames.log_emissions, frames.is_speech, frames.kind_probabilities]
            )
        return RunningBatch(requests, frames.lengths, download)

    def _finish_batch(self, batch: RunningBatch) -> None:
        frame_counts = [request.frame_count for request in batch.requests]
        try:
            log_emissions, is_speech, kind_probabilities = batch.download.wait_for_tensors()
            fields = (
                log_emissions.split_with_sizes(frame_counts, 1),
                is_speech.split_with_sizes(frame_counts),
                batch.lengths.split_with_sizes([request.clip_count for request in batch.requests]),
                kind_probabilities.split_with_sizes(frame_counts),
            )
        except BaseException as error:
            _fail_requests(batch.requests, error)
        else:
            for request, *values in zip(batch.requests, *fields, strict=True):
                request.future.set_result(FrameEmissions(*values))


def _fail_requests(requests: Sequence[Request], error: BaseException) -> None:
    for request in requests:
        request.future.set_exception(error)
