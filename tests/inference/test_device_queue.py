"""The queue of an accelerator, with the CPU or the meta device in its place."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gender_torch.inference import device_queue
from gender_torch.inference.device_queue import DeviceQueue
from gender_torch.inference.scheduling import copy_classifier
from gender_torch.models.serialization import load_classifier
from gender_torch.tensors.transfer import Download, Transfer
from tests.support.devices import GOLDEN_DIRECTORY, build_kind_classifier

TIMEOUT = 30
META = torch.device("meta")


@pytest.fixture
def classifier():
    return load_classifier(GOLDEN_DIRECTORY / "packaged.safetensors").freeze_classes()


@pytest.fixture
def consumer():
    """An executor whose thread is blocked until `start()`, so that requests accumulate."""
    start_event = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(start_event.wait, TIMEOUT)
        executor.start = start_event.set
        yield executor
        start_event.set()


def generate_clips(count):
    return [np.random.default_rng(seed).standard_normal(4000, np.float32) for seed in range(count)]


def record_batch_sizes(classifier, max_clip_count=100, error=None):
    """Return the list of the clip counts of later batches. Those over `max_clip_count` raise `error`."""
    batch_sizes, original = [], classifier.compute_frame_emissions

    def compute_frame_emissions(clips, detector_clips):
        batch_sizes.append(len(clips))
        if len(clips) > max_clip_count:
            raise error
        return original(clips, detector_clips)

    classifier.compute_frame_emissions = compute_frame_emissions
    return batch_sizes


def run_requests(queue, consumer, clips):
    futures = [queue.submit([clip], []) for clip in clips]
    consumer.start()
    return [future.result(TIMEOUT) for future in futures]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling")]
)
def test_out_of_memory_halves_the_batch_and_loses_no_request(classifier, consumer, error):
    clips = generate_clips(8)
    with torch.no_grad():
        expected = [classifier.compute_frame_emissions([torch.from_numpy(clip)]) for clip in clips]
    batch_sizes = record_batch_sizes(classifier, 2, error)
    actual = run_requests(DeviceQueue(classifier, consumer), consumer, clips)
    assert batch_sizes == [8, 4, 2, 2, 2, 2]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_another_error_reaches_every_request_of_the_batch(classifier, consumer):
    record_batch_sizes(classifier, 1, error := RuntimeError("illegal address"))
    queue = DeviceQueue(classifier, consumer)
    futures = [queue.submit([clip], []) for clip in generate_clips(2)]
    consumer.start()
    assert [future.exception(TIMEOUT) for future in futures] == [error, error]
    assert queue.submit(generate_clips(1), []).result(TIMEOUT) is not None


def test_batch_size_follows_free_memory(classifier, consumer, monkeypatch):
    monkeypatch.setattr(Transfer, "get_free_byte_count", lambda _: 6_000_000)  # for 37 frames; a clip has 12
    batch_sizes = record_batch_sizes(classifier)
    run_requests(DeviceQueue(classifier, consumer), consumer, generate_clips(7))
    assert batch_sizes == [3, 3, 1]


def test_submit_blocks_while_the_queue_is_full(classifier, consumer, monkeypatch):
    monkeypatch.setattr(device_queue, "MAX_REQUEST_COUNT", 2)
    queue, clips = DeviceQueue(classifier, consumer), generate_clips(1)
    queue.submit(clips, []), queue.submit(clips, [])
    with ThreadPoolExecutor(1) as producer:
        submission = producer.submit(queue.submit, clips, [])
        with pytest.raises(TimeoutError):
            submission.result(0.1)
        consumer.start()
        assert submission.result(TIMEOUT).result(TIMEOUT).lengths.tolist() == [12]


def test_each_batch_is_awaited_once_after_the_next_is_launched(classifier, consumer, monkeypatch):
    calls = []

    def start_download(_, tensors):
        calls.append(f"launch {(index := sum('launch' in call for call in calls))}")
        event = SimpleNamespace(query=lambda: False, synchronize=lambda: calls.append(f"wait {index}"))
        return Download(list(tensors), event)

    monkeypatch.setattr(Transfer, "start_download", start_download)
    queue = DeviceQueue(classifier, consumer)
    queue.max_frame_count = 24
    run_requests(queue, consumer, generate_clips(6))
    assert calls == ["launch 0", "launch 1", "wait 0", "launch 2", "wait 1", "wait 2"]


class OperationRecorder(TorchDispatchMode):
    """Records the FFT sizes on the meta device, and the calls that block on CUDA although meta tensors allow them.

    Any call that reads a value, such as `item`, `nonzero` or `cpu`, raises on the meta device.
    """

    def __init__(self):
        super().__init__()
        self.blocking_calls, self.fft_shapes = [], set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name, options = function.__name__.partition(".")[0], options or {}
        if name == "_to_copy" and arguments[0].is_cpu and options.get("device") == META:
            self.blocking_calls += [] if options.get("non_blocking") else [name]
        elif name == "segment_reduce" and not options.get("unsafe"):
            self.blocking_calls.append(name)
        elif name == "_fft_r2c":
            self.fft_shapes.add(tuple(arguments[0].shape))
        return function(*arguments, **options)


def record_operations(classifier, sample_counts):
    classifier = classifier.to(META)
    with torch.no_grad(), OperationRecorder() as recorder:
        classifier.compute_frame_emissions([torch.empty(count, device=META) for count in sample_counts])
    return recorder


@pytest.mark.parametrize("name", ["packaged", "chmm_mfcc", "f0"])
def test_computing_a_batch_never_synchronizes(name, classifier):
    model = load_classifier(GOLDEN_DIRECTORY / f"{name}.safetensors")
    model.set_detector(classifier.detector)
    assert record_operations(model, [8000, 20_000]).blocking_calls == []


def test_a_detector_of_kinds_never_synchronizes():
    assert record_operations(build_kind_classifier(), [8000, 20_000]).blocking_calls == []


def test_batches_of_different_sizes_share_an_fft_plan():
    model = load_classifier(GOLDEN_DIRECTORY / "packaged.safetensors")
    first, second = (record_operations(model, counts).fft_shapes for counts in ([1_400_000], [900_000, 1_234_567]))
    assert first == second == {(8192, 512)}


def test_a_copy_leaves_the_original_on_its_device():
    original = load_classifier(GOLDEN_DIRECTORY / "hybrid.safetensors")
    copied = copy_classifier(original, torch.device("cpu"))
    copied.to(META)
    assert {value.device.type for value in (*original.parameters(), *original.buffers())} == {"cpu"}
    assert {value.device for value in (*copied.parameters(), *copied.buffers())} == {META}
