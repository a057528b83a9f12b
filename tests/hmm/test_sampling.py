"""Samples of paths and frames follow their exact distributions."""

import itertools

import pytest
import torch
from torch import nn

from gender_torch.hmm import HMM, posteriors, sample_paths, sampling
from gender_torch.hmm.backends import cpu_calls
from tests.support.hmms import build_random_hmm, make_generator
from tests.support.lattices import GRAPHS, assert_close, build_random_lattice


def draw_paths(inputs, lengths, sample_count, backend):
    options = {"final": inputs[3], "lengths": lengths, "sample_count": sample_count, "backend": backend}
    return sample_paths(*inputs[:3], generator=make_generator(), **options)


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_path_frequencies_equal_the_enumerated_posterior(graph, backend):
    emissions, transitions, initial, final = build_random_lattice(graph, 1, 4, 3)
    inputs, paths = (
        (emissions[0] / 3, transitions, initial[0], final),
        torch.tensor([*itertools.product(range(3), repeat=4)]),
    )
    scores = inputs[0][torch.arange(4), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    expected = (scores + initial[0, paths[:, 0]] + final[paths[:, -1]]).softmax(0)
    counts = (draw_paths(inputs, None, 20_000, backend) @ torch.tensor([27, 9, 3, 1])).bincount(minlength=81)
    assert_close(counts / 20_000, expected, atol=0.012, rtol=0)
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("state_count", "dtype", "is_shared"),
    [(1, torch.float64, True), (7, torch.float32, False), (19, torch.float32, True)],
)
def test_the_kernel_draws_the_paths_of_the_reference(graph, state_count, dtype, is_shared, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_BLOCK_VALUE_COUNT", 20_000)
    monkeypatch.setattr(cpu_calls, "MIN_PARALLEL_SCORE_COUNT", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    inputs, lengths = (
        build_random_lattice(graph, 5, 40, state_count, is_shared, dtype),
        torch.tensor([40, 0, 1, 23, 40]),
    )
    inputs[0][4, 5], inputs[0][3, 23:] = -torch.inf, torch.nan
    actual = draw_paths(inputs, lengths, 3, "numba")
    assert torch.equal(actual, draw_paths(inputs, lengths, 3, "reference"))
    assert (actual[:, [1, 4]] == -1).all() and (actual[:, 3, 23:] == -1).all() and (actual[:, 3, :23] >= 0).all()


@pytest.mark.parametrize("sample_count", [None, 3])
def test_the_shortcut_for_small_batches_draws_the_same_paths(sample_count):
    emissions, transitions, initial, final = build_random_lattice("dense", 3, 20, 3)
    arguments = (emissions, transitions, initial[0], final), torch.tensor([20, 0, 7]), sample_count
    assert torch.equal(draw_paths(*arguments, "auto"), draw_paths(*arguments, "reference"))


@pytest.mark.parametrize("graph", ["dense", "left_to_right"])
def test_long_sequences_are_sampled_in_chunks_with_the_same_result(graph):
    inputs, lengths = build_random_lattice(graph, 3, 3000, 3), torch.tensor([3000, 7, 900])
    actual = draw_paths(inputs, lengths, 2, "reference")
    assert torch.equal(actual, draw_paths(inputs, lengths, 2, "numba"))
    occupancy = posteriors(*inputs[:3], final=inputs[3], lengths=lengths)[0]
    assert (occupancy.gather(1, actual[:, 0].T) > 1e-7).all()


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize(("batch_size", "frame_count", "sample_count"), [(0, 4, 2), (2, 0, 2), (2, 1, 2), (2, 4, 0)])
def test_empty_axes_are_kept(backend, batch_size, frame_count, sample_count):
    paths = draw_paths(build_random_lattice("dense", batch_size, frame_count, 3), None, sample_count, backend)
    assert paths.shape == (sample_count, batch_size, frame_count)


@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_samples_have_the_transitions_and_moments_of_the_model(kind):
    hmm = build_random_hmm(kind)
    frames, states = hmm.sample(30, sample_count=3000, generator=make_generator())
    counts = (states[:, :-1] * 3 + states[:, 1:]).flatten().bincount().view(3, 3)
    assert_close(counts / counts.sum(1, keepdim=True), hmm.transitions, atol=0.01, rtol=0)
    assert_close(states[:, 0].bincount() / 3000, hmm.initial, atol=0.03, rtol=0)
    weights, means, covariances = hmm.emission.weights, hmm.emission.means.detach(), hmm.emission.covariances
    squares = (covariances if kind == "full" else covariances.diag_embed()) + means[..., None] * means[..., None, :]
    for state in range(3):
        values = frames[states == state]
        assert_close(values.mean(0), weights[state] @ means[state], atol=0.08, rtol=0)
        expected = (weights[state, :, None, None] * squares[state]).sum(0)
        assert_close(values.T @ values / len(values), expected, atol=0.15, rtol=0.03)


def test_symbols_follow_their_probabilities():
    hmm = build_random_hmm("categorical", state_count=2)
    hmm.emission.probabilities = [[0, 0.25, 0, 0.75, 0], [0.5, 0, 0.1, 0, 0.4]]
    symbols, states = hmm.sample(40_000, generator=make_generator())
    counts = (states * 5 + symbols).bincount().view(2, 5)
    assert_close(counts / counts.sum(1, keepdim=True), hmm.emission.probabilities, atol=0.012, rtol=0)
    assert torch.equal(counts == 0, hmm.emission.probabilities == 0)


def test_a_left_to_right_sample_of_any_length_is_a_legal_path():
    hmm = build_random_hmm(graph="left_to_right")
    for frame_count in (3, 5000):
        frames, states = hmm.sample(frame_count, generator=make_generator())
        assert states.unique_consecutive().tolist() == [0, 1, 2] and frames.shape == (frame_count, 2)
        assert torch.equal(frames, hmm.sample(frame_count, generator=make_generator()).frames)


def test_impossible_samples_are_refused():
    with pytest.raises(ValueError, match="at least 3"):
        build_random_hmm(graph="left_to_right").sample(2)
    with pytest.raises(ValueError, match="no path of frame_count=3"):
        build_random_hmm(graph=[[False, True], [False, False]], state_count=2).sample(3)
    with pytest.raises(ValueError, match="sample_count"):
        build_random_hmm().sample(3, sample_count=-1)
    with pytest.raises(TypeError, match="Linear"):
        HMM(nn.Linear(2, 3), 3).sample(5)
