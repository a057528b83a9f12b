"""Reading and assigning a model's parameters and graph."""

import copy
import pickle

import numpy as np
import pytest
import torch

from gender_torch.hmm import HMM, GaussianMixture
from tests.support.hmms import build_random_hmm, make_generator
from tests.support.lattices import assert_close

SKIP_MASK = torch.ones(4, 4, dtype=torch.bool).triu().tril(2)


@pytest.mark.parametrize("graph", ["left_to_right", "ergodic"])
@pytest.mark.parametrize("kind", ["diagonal", "full"])
@pytest.mark.parametrize("convert", [lambda x: x.detach(), lambda x: x.detach().numpy(), torch.Tensor.tolist])
def test_assigning_every_parameter_copies_the_model(graph, kind, convert):
    source, target = build_random_hmm(kind, graph), build_random_hmm(kind, graph, seed=1)
    parameters = list(target.parameters())
    target.transitions, target.initial = convert(source.transitions), convert(source.initial)
    for name in ("weights", "means", "covariances"):
        setattr(target.emission, name, convert(getattr(source.emission, name)))
    frames = source.sample(20, generator=make_generator()).frames
    assert_close(target(frames), source(frames))
    assert all(old is new for old, new in zip(parameters, target.parameters(), strict=True))
    names = {
        "logits",
        "allowed",
        *(f"emission.{name}" for name in ("logits", "means", "log_variances", "variance_floor")),
    }
    assert target.state_dict().keys() - {"emission.shear"} == names


@pytest.mark.parametrize(
    ("kind", "name", "values", "message"),
    [
        ("diagonal", "transitions", np.eye(3), r"shape \(2, 2\)"),
        ("diagonal", "transitions", [[0.5, 0.5], [0.5, 0.4]], r"transitions\[1\] must sum to 1, got 0.9"),
        ("diagonal", "initial", np.log([0.5, 0.5]), "not logarithms"),
        ("diagonal", "initial", [1, 1], "sum to 1"),
        ("diagonal", "emission.weights", [[1], [2]], r"weights\[1\]"),
        ("diagonal", "emission.means", [[0, 0], [0, np.nan]], "finite"),
        ("diagonal", "emission.means", [0, 0], r"\(2, 1, 2\) or \(2, 2\)"),
        ("diagonal", "emission.means", torch.nn.Parameter(torch.zeros(2)), "shape"),
        ("diagonal", "emission.covariances", [[1, 1], [1, 0]], r"covariances\[1, 0\] must be positive"),
        ("full", "emission.covariances", [[[1, 2], [2, 1]]] * 2, "positive definite"),
        ("full", "emission.covariances", [[[1, 0.5], [0, 1]]] * 2, "symmetric"),
        ("codebook", "emission.covariances", np.ones((2, 2)), "fixed"),
        ("categorical", "emission.probabilities", np.ones((2, 5)), "sum to 1"),
    ],
)
def test_invalid_values_are_refused_and_change_nothing(kind, name, values, message):
    hmm = build_random_hmm(kind, state_count=2, mixture_size=1)
    expected, (module_name, _, attribute) = copy.deepcopy(hmm.state_dict()), name.rpartition(".")
    with pytest.raises(ValueError, match=message):
        setattr(hmm.get_submodule(module_name), attribute, values)
    assert_close(hmm.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "statement",
    [
        "x[0] = 1",
        "x[:1][0] = 1",
        "x *= 2",
        "x.zero_()",
        "x.data.fill_(1)",
        "x.detach().view(-1)[0] += 1",
        "next(iter(x)).zero_()",
        "torch.mul(x, 2, out=x)",
        "torch.nn.init.zeros_(x)",
        "x.numpy()[0] = 1",
        "np.asarray(x)[0] = 1",
    ],
)
def test_editing_a_computed_value_in_place_raises(statement):
    hmm, categorical = build_random_hmm(), build_random_hmm("categorical").emission
    for values in (
        hmm.transitions,
        hmm.initial,
        hmm.emission.weights,
        hmm.emission.covariances,
        categorical.probabilities,
    ):
        with pytest.raises((RuntimeError, ValueError), match="read-only"):
            exec(statement, {"x": values, "torch": torch, "np": np})


def test_copies_and_results_of_a_computed_value_are_ordinary_tensors():
    values = build_random_hmm().transitions
    for result in values.clone(), values * 1, copy.deepcopy(values), pickle.loads(pickle.dumps(values)):
        assert type(result) is torch.Tensor and torch.equal(result, values)
    np.array(values.numpy())[0] = 1
    assert repr(values) == repr(values.clone()) and f"{values.sum(1)[0]:.1f} {values[0, 0]:.0%}".startswith("1.0")
    assert_close(torch.vmap(lambda x: values @ x)(torch.eye(3)), values.T)


def test_baum_welch_keeps_assigned_zeros():
    hmm = build_random_hmm("categorical", state_count=2)
    hmm.transitions, hmm.initial = [[0.5, 0.5], [1, 0]], [0, 1]
    hmm.emission.probabilities = [[0.2] * 5, [0.5, 0.5, 0, 0, 0]]
    hmm.fit(hmm.sample(200, generator=make_generator()).frames, passes=3, initialize=False)
    assert hmm.transitions[1].tolist() == [1, 0] and hmm.initial.tolist() == [0, 1]
    assert not hmm.emission.probabilities[1, 2:].any()
    with pytest.raises(ValueError, match="no sequence has a legal path"):
        hmm.fit([4, 4, 4], initialize=False)


def test_rows_that_sum_to_one_remove_the_exit_until_it_is_assigned_again():
    hmm = build_random_hmm(graph="left_to_right", state_count=2)
    original = hmm.transitions
    hmm.transitions = [[0.5, 0.5], [0, 1]]
    assert hmm.get_min_frame_count() == 1 and not hmm.get_log_weights()[2].any()
    hmm.transitions = original
    assert hmm.get_min_frame_count() == 2
    with pytest.raises(ValueError, match=r"transitions\[0\]"):
        hmm.transitions = [[0.5, 0.4], [0, 1]]


def test_a_mask_with_skips_is_learned():
    source = HMM(GaussianMixture(4, 1, 1), graph=SKIP_MASK)
    source.emission.means = [[0], [10], [20], [30]]
    frames, states = source.sample(12, sample_count=200, generator=make_generator())
    hmm = HMM(GaussianMixture(4, 2, 1), graph=SKIP_MASK.numpy())
    hmm.fit(frames)
    assert torch.equal(hmm.transitions > 0, SKIP_MASK) and hmm.get_min_frame_count() == 3
    assert torch.equal(hmm.viterbi(frames).path, states)
    assert (states.diff() == 2).any() and (states[:, 0] == 0).all() and (states[:, -1] == 3).all()


@pytest.mark.parametrize(
    ("mask", "entries", "exits"),
    [
        ([[1, 1], [1, 0]], [1, 1], [0, 0]),
        ([[1, 0, 1], [0, 1, 1], [0, 0, 1]], [1, 1, 0], [0, 0, 1]),
        ([[1, 1, 1], [1, 1, 0], [0, 1, 0]], [0, 1], [1, 0]),
    ],
)
def test_a_mask_determines_the_entry_and_exit_states(mask, entries, exits):
    hmm = build_random_hmm(graph=np.array(mask, bool), state_count=len(entries))
    assert (hmm.initial > 0).tolist() == entries and (hmm.transitions.sum(1) < 0.999).tolist() == exits


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("linear", "left_to_right, ergodic"),
        (np.ones((2, 2)), "boolean mask"),
        (np.ones((4, 4), bool), r"shape \(4, 4\)"),
        (np.array([[0, 0], [1, 1]], bool), "out of state 0"),
        (np.ones((3, 3), bool), "entry to exit"),
    ],
)
def test_invalid_graphs_are_refused(graph, message):
    with pytest.raises(ValueError, match=message):
        build_random_hmm(graph=graph, state_count=2)
