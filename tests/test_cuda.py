"""Everything that runs on a GPU, against the CPU."""

import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch

import gender_torch
from gender_torch import audio
from gender_torch.corpora import demo
from gender_torch.hmm import HMM, GaussianMixture, log_likelihood, posteriors
from gender_torch.hmm.backends.selection import select_backend
from gender_torch.hmm.packed import PackedLattice, compute_log_likelihood
from gender_torch.ica import Infomax, SegmentPool, infomax
from gender_torch.models.serialization import MODEL_FILE_NAME, save_model
from tests.support.ica import generate_mixtures
from tests.support.lattices import (
    GRAPHS,
    assert_close,
    build_random_lattice,
    compute_all_outputs,
    compute_model_outputs,
)

pytestmark = pytest.mark.cuda
DEVICE = "cuda"

RECOGNIZERS = [
    "model=chmm",
    "model=chmm model.covariance=full features=lpcc",
    "model=chmm model.training=mmi model.mmi.steps=5",
    "model=gmm",
    "model=vq",
    "model=f0",
    "model=formants",
    "model=ica_classifier model.steps=300",
    "model=hybrid model.steps=5",
]


def move_to_device(*tensors):
    return [x.to(DEVICE) for x in tensors]


@pytest.mark.parametrize("frame_count", [50, 2000])
def test_the_kernels_pass_their_verification(frame_count):
    emissions, *graph = move_to_device(*build_random_lattice("dense", 1, frame_count, 5, dtype=torch.float32))
    lattice = PackedLattice(emissions[0], torch.tensor([0]), torch.tensor([frame_count]), *graph)
    for is_viterbi in (False, True):
        assert "Kernels" in type(select_backend(lattice, is_viterbi, "auto")).__name__


def test_more_sequences_than_the_device_runs_at_once():
    lengths = torch.randint(13, (70_000,), generator=torch.Generator().manual_seed(0))
    inputs = build_random_lattice("band", len(lengths), 12, 4)
    assert_close(compute_all_outputs(*move_to_device(*inputs), lengths), compute_all_outputs(*inputs, lengths))


@pytest.mark.parametrize("graph", GRAPHS)
def test_few_long_sequences_beside_short_ones(graph):
    inputs, lengths = build_random_lattice(graph, 3, 20_000, 4, graph != "band"), torch.tensor([9000, 50, 20_000])
    actual = compute_all_outputs(*move_to_device(*inputs), lengths)
    assert_close(actual, compute_all_outputs(*inputs, lengths), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("graph", GRAPHS)
def test_long_float32_sequences_stay_close_to_float64_without_a_scan(graph, monkeypatch):
    monkeypatch.setattr("gender_torch.hmm.backends.cuda.SCAN_LAUNCH_COST", 10**9)
    emissions, transitions, initial, _ = build_random_lattice(graph, 1, 100_000, 5, dtype=torch.float32)
    emissions -= 60
    expected = posteriors(emissions.double(), transitions, initial)
    assert_close(posteriors(*move_to_device(emissions, transitions, initial)), expected, atol=1e-3, rtol=0)


def test_rows_past_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB on the device")
    emissions, transitions, initial, final = build_random_lattice("dense", 1, 9, 8, dtype=torch.float32)
    expected = log_likelihood(emissions, transitions, initial, final=final)
    row_count, storage = 330_000_000, torch.empty(8 * 330_000_000, device=DEVICE)
    for table in (storage.view(row_count, 8), storage.view(8, row_count).T):
        table[-9:] = emissions[0].to(DEVICE)
        spans = torch.tensor([row_count - 9]), torch.tensor([9])
        lattice = PackedLattice(table, *spans, *move_to_device(transitions[None], initial, final[None]))
        assert_close(compute_log_likelihood(lattice), expected, atol=1e-4, rtol=1e-5)


def test_the_lattice_never_synchronizes():
    inputs = move_to_device(*build_random_lattice("left_to_right", 4, 50, 5, dtype=torch.float32))[:3]
    lengths = torch.tensor([50, 9, 0, 30])
    expected = posteriors(*inputs, lengths=lengths)  # compiles and verifies
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = posteriors(*inputs, lengths=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("graph", ["dense", "left_to_right"])
def test_the_reference_runs_on_the_device(graph):
    inputs, lengths = build_random_lattice(graph, 3, 400, 4), torch.tensor([400, 7, 130])
    actual = compute_all_outputs(*move_to_device(*inputs), lengths, "reference")
    assert_close(actual, compute_all_outputs(*inputs, lengths))


@pytest.mark.parametrize("covariance", ["diagonal", "full", "codebook"])
def test_baum_welch_takes_the_same_passes(covariance):
    torch.manual_seed(0)
    clips = [torch.randn(n, 6) + torch.linspace(0, 5, n)[:, None] for n in range(20, 120)]
    model = HMM(GaussianMixture(4, 2, 6, covariance))
    model.initialize(clips)
    actual, expected = (
        each.fit(clips, passes=4, tolerance=0, initialize=False) for each in (copy.deepcopy(model).to(DEVICE), model)
    )
    assert actual == pytest.approx(expected, abs=1e-3)


def test_tf32_and_autocast_change_no_likelihood():
    expected = compute_model_outputs(DEVICE)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with torch.autocast(DEVICE):
            actual = compute_model_outputs(DEVICE)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    torch.testing.assert_close(actual, expected)


def test_a_replayed_graph_takes_the_steps_that_the_cpu_takes():
    x = generate_mixtures(2000)[0]
    model = Infomax(5).double().start(x)
    on_device, generator = copy.deepcopy(model).to(DEVICE), torch.Generator(DEVICE)
    with mock.patch.object(infomax, "replay_cuda_graph", wraps=infomax.replay_cuda_graph) as replay:
        on_device.run_gradient_steps(x.to(DEVICE), range(3, 63), 80, 500, 0.03, generator.manual_seed(0))
    generator.manual_seed(0)
    rows = torch.cat([torch.randint(len(x), (10, 500), generator=generator, device=DEVICE) for _ in range(6)])
    for at, index in enumerate(rows.cpu(), 3):
        model.step(x[index], 0.03 * (1 - at / 80), refit=at % 10 == 9)
    assert_close(on_device.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-5)
    assert replay.call_count == 1


def test_ica_reaches_the_likelihood_that_the_cpu_reaches():
    x = generate_mixtures()[0].float()
    actual, expected = (Infomax(5).fit(each, steps=1000).log_prob(each).mean() for each in (x.to(DEVICE), x))
    assert_close(actual, expected, atol=0.005, rtol=0)


def test_segments_are_drawn_alike():
    clips, index = [torch.randn(n) for n in (100, 3000, 70)], torch.arange(0, 2900, 7)
    actual = SegmentPool(clips, 64, 0.95, DEVICE).index_select(0, index.to(DEVICE))
    assert torch.equal(actual.cpu(), SegmentPool(clips, 64, 0.95).index_select(0, index))


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return [each.path for each in demo.generate(tmp_path_factory.mktemp("voices")).utterances[::9]]


def assert_same_predictions(location, sources):
    on_device, on_cpu = gender_torch.load(location, DEVICE), gender_torch.load(location, "cpu")
    assert on_device.device.type == DEVICE
    for actual, expected in zip(on_device.predict(sources), on_cpu.predict(sources), strict=True):
        assert expected.label != "error" and actual.p_female == pytest.approx(expected.p_female, abs=0.03)
    return on_device, on_cpu


@pytest.mark.parametrize("overrides", RECOGNIZERS)
def test_a_recognizer_trained_on_the_device_answers_alike_on_the_cpu(overrides, train, voices, tmp_path):
    run_directory = train(tmp_path, *overrides.split(), "detector=none", f"trainer.accelerator={DEVICE}")
    assert_same_predictions(run_directory, voices)


def test_training_gives_the_likelihood_of_the_cpu_whose_model_loads_on_the_device(train, voices, tmp_path):
    on_device, on_cpu = (
        train(tmp_path / name, "detector=none", f"trainer.accelerator={device}")
        for name, device in (("on_device", DEVICE), ("on_cpu", "cpu"))
    )
    actual, expected = (
        json.loads((each / "metrics.json").read_text())["log_likelihood"] for each in (on_device, on_cpu)
    )
    assert actual[-1] == pytest.approx(expected[-1], rel=0.01)
    save_model(assert_same_predictions(on_cpu, voices)[0].classifier, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == (on_cpu / MODEL_FILE_NAME).read_bytes()


def test_the_packaged_model(voices):
    on_device, on_cpu = assert_same_predictions(None, voices)
    samples = np.concatenate([audio.read(path, on_cpu.sample_rate).samples for path in voices])
    with torch.no_grad():
        batch = torch.from_numpy(samples)[None]
        frames = on_cpu.classifier.features.count_frames(len(samples))
        assert_close(on_device(batch.to(DEVICE)) / frames, on_cpu(batch) / frames, atol=0.01, rtol=0.01)
    assert on_device.segment(samples, on_cpu.sample_rate)[-1].end == on_cpu.segment(samples, on_cpu.sample_rate)[-1].end


def test_the_ica_experiment(train, tmp_path):
    gains = []
    for name, device in (("on_device", DEVICE), ("on_cpu", "cpu")):
        options = "model=ica", "gender=male", "model.size=16", "model.steps=800", f"trainer.accelerator={device}"
        metrics = json.loads((train(tmp_path / name, *options) / "metrics.json").read_text())["male"]
        gains.append(metrics["ica"]["log_likelihood"] - metrics["pca"]["log_likelihood"])
    assert gains[0] == pytest.approx(gains[1], rel=0.15) and gains[0] > 0
