"""Where batches are scored. The CPU stands in for the accelerator."""

import threading
from copy import deepcopy

import numpy as np
import pytest
import torch

import gender_torch
from gender_torch.errors import InputError
from gender_torch.inference import recognizer, scheduling
from gender_torch.inference.device_queue import DeviceQueue
from gender_torch.models.classifier import SequenceClassifier
from tests.support.devices import GOLDEN_DIRECTORY, SAMPLE_RATE, assert_same_predictions, build_varied_clips, read_words

MODEL_PATH = GOLDEN_DIRECTORY / "packaged.safetensors"
ACCELERATOR = torch.device("cpu", 0)


@pytest.fixture(scope="module")
def clips():
    return build_varied_clips()


@pytest.fixture(scope="module")
def expected(clips):
    return gender_torch.load(MODEL_PATH, "cpu").predict(clips, SAMPLE_RATE, jobs=1)


@pytest.fixture
def scoring_threads(monkeypatch):
    """The thread of each later call of the networks."""
    threads, original = [], SequenceClassifier.compute_frame_emissions

    def compute_frame_emissions(*arguments):
        threads.append(threading.current_thread())
        return original(*arguments)

    monkeypatch.setattr(SequenceClassifier, "compute_frame_emissions", compute_frame_emissions)
    return threads


@pytest.fixture
def automatic_model(monkeypatch):
    monkeypatch.setattr(scheduling, "_history", scheduling.CudaHistory())
    monkeypatch.setattr(scheduling, "is_accelerator", lambda device: device == ACCELERATOR)
    monkeypatch.setattr(scheduling, "select_device", lambda _: ACCELERATOR)
    return gender_torch.load(MODEL_PATH)


def predict_with_immediate_start(model, clips, monkeypatch):
    """Let the first batch start the accelerator, and wait for that before the next."""
    monkeypatch.setattr(scheduling, "MIN_PROCESS_SECONDS", 0)
    monkeypatch.setattr(scheduling, "MIN_JOB_SECONDS", 0)
    predictions = model.predict(iter(clips), SAMPLE_RATE, jobs=1)
    first = next(predictions)
    for thread in threading.enumerate():
        if thread.name == "start_cuda":
            thread.join()
    return [first, *predictions]


@pytest.mark.parametrize("jobs", [1, 4])
def test_one_thread_uses_the_accelerator(jobs, clips, expected, scoring_threads, monkeypatch):
    monkeypatch.setattr(scheduling, "is_accelerator", lambda _: True)
    thread_count = torch.get_num_threads()
    assert_same_predictions(gender_torch.load(MODEL_PATH, "cpu").predict(clips, SAMPLE_RATE, jobs=jobs), expected)
    assert len(set(scoring_threads)) == 1 and threading.current_thread() not in scoring_threads
    assert torch.get_num_threads() == thread_count


def test_a_batch_that_never_fits_the_device_is_scored_on_the_cpu(clips, expected, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(scheduling, "is_accelerator", lambda _: True)
    monkeypatch.setattr(DeviceQueue, "_run_classifier", raise_out_of_memory)
    assert_same_predictions(gender_torch.load(MODEL_PATH, "cpu").predict(clips, SAMPLE_RATE, jobs=2), expected)


def test_a_short_job_does_not_query_cuda(automatic_model, clips, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: calls.append("is_available"))
    monkeypatch.setattr(scheduling.BatchScheduler, "_start_cuda", lambda _: calls.append("start"))
    assert_same_predictions(gender_torch.load(MODEL_PATH).predict(clips[:1], SAMPLE_RATE), expected[:1])
    assert calls == []


def test_a_long_job_moves_to_the_accelerator(automatic_model, clips, expected, scoring_threads, monkeypatch):
    assert_same_predictions(predict_with_immediate_start(automatic_model, clips, monkeypatch), expected)
    assert scoring_threads[0] is threading.current_thread()
    assert len(scoring_threads) > 2 and threading.current_thread() not in scoring_threads[1:]


def test_a_job_stays_on_the_cpu_if_cuda_fails(automatic_model, clips, expected, scoring_threads, monkeypatch):
    def raise_input_error(_):
        raise InputError("device cuda cannot be used")

    monkeypatch.setattr(scheduling, "select_device", raise_input_error)
    assert_same_predictions(predict_with_immediate_start(automatic_model, clips, monkeypatch), expected)
    assert set(scoring_threads) == {threading.current_thread()} and scheduling._history.is_unusable


def test_a_job_stays_on_the_cpu_if_the_device_is_wrong(automatic_model, clips, expected, monkeypatch):
    def copy_with_wrong_weights(classifier, device, copy_classifier=scheduling.copy_classifier):
        wrong = deepcopy(classifier)
        wrong.encoder.head.weight.data *= -1
        return copy_classifier(wrong, device)

    monkeypatch.setattr(scheduling, "copy_classifier", copy_with_wrong_weights)
    assert_same_predictions(predict_with_immediate_start(automatic_model, clips, monkeypatch), expected)
    assert scheduling._history.is_unusable


def test_moving_the_module_ends_the_automatic_selection(monkeypatch):
    monkeypatch.setattr(recognizer, "select_device", lambda _: torch.device("meta"))
    model = gender_torch.load(MODEL_PATH)
    assert (model.device.type, model.classifier.device.type) == ("meta", "cpu")
    assert model.cpu().device.type == "cpu"


def test_idle_threads_score_one_long_recording(scoring_threads):
    model = gender_torch.load(MODEL_PATH, "cpu")
    samples = np.resize(np.concatenate(read_words()), 280 * model.sample_rate)
    actual = model.segment(samples, model.sample_rate, jobs=2)
    assert scoring_threads and threading.current_thread() not in scoring_threads
    assert_same_predictions(actual, model.segment(samples, model.sample_rate, jobs=1))
