"""Inference on a GPU, against the CPU."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gender_torch
from gender_torch.inference import scheduling
from gender_torch.inference.batching import prepare_batch
from gender_torch.inference.chunking import Chunk
from gender_torch.inference.device_queue import DeviceQueue
from gender_torch.models.serialization import PACKAGED_MODEL_PATH, load_classifier
from tests.support.devices import GOLDEN_DIRECTORY, SAMPLE_RATE, assert_same_predictions, build_varied_clips, read_words

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
GOLDEN_NAMES = ["packaged", "chmm_mfcc", "chmm_lpcc_full", "chmm_ica", "ica_classifier", "vq", "f0", "formants"]
MODEL_PATHS = {"default": PACKAGED_MODEL_PATH} | {
    name: GOLDEN_DIRECTORY / f"{name}.safetensors" for name in GOLDEN_NAMES
}


@pytest.fixture(scope="module")
def long_clips():
    """About an hour of distinct clips of 30 s, so that a mix-up between batches changes the predictions."""
    words, generator = read_words(), np.random.default_rng(0)
    return [
        np.resize(np.concatenate([words[i] for i in generator.integers(20, size=3)]), 30 * SAMPLE_RATE + index)
        for index in range(120)
    ]


def assert_same_probabilities(actual, expected):
    """A frame at the detector's threshold may fall on either side, which moves the seconds of a few turns."""
    actual, expected = ([row.p_female for row in rows] for rows in (actual, expected))
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", MODEL_PATHS)
def test_predictions_match_those_of_the_cpu(name):
    clips = build_varied_clips()
    actual, expected = (gender_torch.load(MODEL_PATHS[name], x).predict(clips, SAMPLE_RATE) for x in (CUDA, "cpu"))
    assert_same_probabilities(actual, expected)
    assert_same_predictions(actual[10:12], expected[10:12])


@pytest.mark.parametrize("name", MODEL_PATHS)
def test_the_event_of_a_batch_is_its_only_synchronization(name, monkeypatch):
    classifier, waits = load_classifier(MODEL_PATHS[name]), []
    classifier.set_detector(load_classifier().detector)
    classifier = scheduling.copy_classifier(classifier, CUDA)
    batch = prepare_batch([Chunk(clip) for clip in read_words()], classifier)
    with ThreadPoolExecutor(1) as consumer:
        queue = DeviceQueue(classifier, consumer)
        expected = queue.submit(batch.clips, batch.detector_clips).result()  # compiles and verifies any kernel
        original = torch.cuda.Event.synchronize

        def synchronize(event):
            torch.cuda.set_sync_debug_mode("default")
            waits.append(original(event))
            torch.cuda.set_sync_debug_mode("error")

        monkeypatch.setattr(torch.cuda.Event, "synchronize", synchronize)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = queue.submit(batch.clips, batch.detector_clips).result()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1 and actual.log_emissions.is_pinned()
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_many_threads_share_a_bounded_batch(long_clips, monkeypatch):
    monkeypatch.setattr("gender_torch.inference.device_queue.get_batch_frame_count", lambda *_: 1)
    model, peak_byte_counts = gender_torch.load(device=CUDA), []
    expected = gender_torch.load(device="cpu").predict(long_clips, SAMPLE_RATE)
    for jobs in (1, 16):
        torch.cuda.reset_peak_memory_stats()
        assert_same_probabilities(model.predict(long_clips, SAMPLE_RATE, jobs=jobs), expected)
        peak_byte_counts.append(torch.cuda.max_memory_allocated())
    assert peak_byte_counts[1] < 1.5 * peak_byte_counts[0]


def test_out_of_memory_loses_nothing(long_clips):
    model = gender_torch.load(device=CUDA)
    expected = model.predict(long_clips, SAMPLE_RATE, jobs=16)
    torch.cuda.empty_cache()
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 60e6) / torch.cuda.mem_get_info()[1])
    try:
        actual = model.predict(long_clips, SAMPLE_RATE, jobs=16)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count
    assert_same_probabilities(actual, expected)


def test_a_long_job_moves_to_cuda_and_leaves_the_model_on_the_cpu(long_clips, monkeypatch):
    monkeypatch.setattr(scheduling, "_history", scheduling.CudaHistory(scheduling.MIN_PROCESS_SECONDS))
    monkeypatch.setattr(scheduling, "MIN_JOB_SECONDS", 0)
    model, clips = gender_torch.load(), long_clips[:20]
    predictions = model.predict(iter(clips), SAMPLE_RATE, jobs=1)
    first = next(predictions)
    for thread in threading.enumerate():
        if thread.name == "start_cuda":
            thread.join()
    allocation_count = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert_same_probabilities([first, *predictions], gender_torch.load(device="cpu").predict(clips, SAMPLE_RATE))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocation_count
    assert model.classifier.device.type == "cpu"


def test_calling_the_default_model_uses_cuda():
    model = gender_torch.load()
    scores = model(torch.from_numpy(read_words()[0])[None], None, SAMPLE_RATE)
    assert scores.is_cuda and model.classifier.device.type == "cuda"


def test_a_short_job_creates_no_context():
    path = GOLDEN_DIRECTORY.parents[1] / "htk/wav/male_one.wav"
    code = f"import gender_torch, torch; gender_torch.load().predict({str(path)!r}); exit(torch.cuda.is_initialized())"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
