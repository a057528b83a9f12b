"""The public lattice functions: shapes, derivatives and transforms. `test_backend_contract.py` checks their values."""

import itertools
import subprocess
import sys

import pytest
import torch

from gender_torch.hmm import HMM, GaussianMixture, log_likelihood, posteriors, viterbi
from tests.support.lattices import GRAPHS, assert_close, build_random_lattice

LENGTHS = torch.tensor([5, 4])


def compute_viterbi_score(*arguments, **options):
    return viterbi(*arguments, **options).score


FUNCTIONS = [log_likelihood, posteriors, compute_viterbi_score]


def bind_lengths(function, lengths=LENGTHS, **options):
    return lambda e, t, i, f: function(e, t, i, final=f, lengths=lengths, **options)


@pytest.mark.parametrize("graph", GRAPHS[:5])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradcheck_in_all_four_inputs(graph, function):
    inputs = [x.requires_grad_() for x in build_random_lattice(graph, 2, 5, 3)]
    assert torch.autograd.gradcheck(bind_lengths(function), inputs, check_forward_ad=graph == "dense")


@pytest.mark.parametrize("function", [log_likelihood, posteriors])
def test_second_derivatives_equal_finite_differences(function):
    inputs = [x.requires_grad_() for x in build_random_lattice("dense", 2, 5, 2)]
    assert torch.autograd.gradgradcheck(bind_lengths(function), inputs)


def test_hessians_through_posteriors_agree_and_are_not_zero():
    emissions, *weights = build_random_lattice("dense", 2, 5, 2)

    def compute_loss(emissions):
        return bind_lengths(posteriors)(emissions, *weights)[:, 1, 0].sum()

    expected = torch.autograd.functional.hessian(compute_loss, emissions)
    assert expected.abs().max() > 1e-3
    assert_close(torch.func.hessian(compute_loss)(emissions), expected)
    assert_close(torch.func.jacrev(torch.func.grad(compute_loss))(emissions), expected)


def compute_value_and_gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    value = function(*inputs)
    return value, torch.autograd.grad(value.square().sum(), inputs)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_func_grad_equals_autograd(function):
    inputs, function = build_random_lattice("band", 2, 5, 3), bind_lengths(function)
    actual = torch.func.grad(lambda *x: function(*x).square().sum(), (0, 1, 2, 3))(*inputs)
    assert_close(actual, compute_value_and_gradients(function, inputs)[1])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("in_dims", [(0, None, 0), (None, 0, None)])
def test_vmap_of_values_and_gradients_equals_a_loop(function, in_dims):
    emissions, transitions, initial, final = build_random_lattice("dense", 2, 5, 3)

    def compute_loss(emissions, transitions, lengths):
        value = function(emissions, transitions, initial, final=final, lengths=lengths)
        return value.square().sum(), value

    compute_outputs = torch.func.grad(compute_loss, (0, 1), has_aux=True)
    variants = [(emissions, -emissions), (transitions, transitions.T), (LENGTHS, LENGTHS - 2)]
    arguments = [pair[0] if dim is None else torch.stack(pair) for pair, dim in zip(variants, in_dims, strict=True)]
    gradients, values = torch.vmap(compute_outputs, in_dims)(*arguments)
    for index in range(2):
        expected = compute_outputs(*(x if dim is None else x[index] for x, dim in zip(arguments, in_dims, strict=True)))
        assert_close(((gradients[0][index], gradients[1][index]), values[index]), expected)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_compiled_graph_equals_eager_execution(function):
    inputs, function = build_random_lattice("left_to_right", 2, 5, 3), bind_lengths(function)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(compute_value_and_gradients(compiled, inputs), compute_value_and_gradients(function, inputs))


@pytest.mark.parametrize("function", [log_likelihood, posteriors, viterbi])
@pytest.mark.parametrize(("batch_shape", "lengths"), [((), None), ((), 4), ((2, 3), None), ((2,), [6, 0])])
def test_the_shortcut_for_small_batches_equals_the_general_path(function, batch_shape, lengths):
    emissions, transitions, initial, final = build_random_lattice("band", 6, 6, 3, dtype=torch.float32)
    emissions = emissions[: torch.Size(batch_shape).numel()].reshape(*batch_shape, 6, 3)
    options = {"final": final, "lengths": None if lengths is None else torch.tensor(lengths)}
    expected = function(emissions, transitions.T, initial[0], **options, backend="numba")
    torch.testing.assert_close(function(emissions, transitions.T, initial[0], **options), expected, atol=0, rtol=0)


def test_leading_axes_broadcast():
    emissions, transitions, initial, _ = build_random_lattice("dense", 2, 6, 3, is_shared=False)
    emissions, lengths = torch.stack([*emissions, -emissions[0]])[:, None], torch.tensor([[6], [2], [4]])
    totals = log_likelihood(emissions, transitions, initial, lengths=lengths)
    assert viterbi(emissions, transitions, initial, lengths=lengths).path.shape == (3, 2, 6)
    for i, j in itertools.product(range(3), range(2)):
        assert_close(totals[i, j], log_likelihood(emissions[i, 0, : lengths[i, 0]], transitions[j], initial[j]))


def test_concatenated_sequences_are_scored_and_fitted_separately():
    torch.manual_seed(0)
    hmm, sequences, lengths = HMM(GaussianMixture(3, 2, 4)), [torch.randn(n, 4) for n in (9, 5, 7)], [9, 5, 7]
    frames = torch.cat(sequences)
    assert_close(hmm(frames, lengths), torch.stack([hmm(x) for x in sequences]))
    assert_close(hmm.posteriors(frames, lengths), torch.cat([hmm.posteriors(x) for x in sequences]))
    scores, paths = zip(*map(hmm.viterbi, sequences), strict=True)
    assert_close(tuple(hmm.viterbi(frames, lengths)), (torch.stack(scores), torch.cat(paths)))
    assert hmm.fit(frames, lengths, passes=2) == hmm.fit(sequences, passes=2)
    for method in (hmm, hmm.fit):
        with pytest.raises(ValueError, match="sum to"):
            method(frames, [9, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transitions": torch.zeros(4, 4)}, "transitions"),
        ({"final": torch.zeros(4)}, "final"),
        ({"initial": torch.zeros(3, device="meta")}, "device"),
        ({"lengths": torch.tensor(6)}, "lengths"),
        ({"lengths": torch.tensor(-1)}, "lengths"),
        ({"lengths": torch.tensor(2.0)}, "lengths"),
        ({"backend": "fortran"}, "backend"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    arguments = {"emissions": torch.zeros(5, 3), "transitions": torch.zeros(3, 3), "initial": torch.zeros(3)}
    with pytest.raises(ValueError, match=message):
        log_likelihood(**arguments | options)


def test_importing_loads_only_torch():
    others = "{'lightning', 'hydra', 'soundfile', 'torchaudio', 'matplotlib', 'safetensors', 'numba', 'llvmlite'}"
    code = f"import sys, gender_torch.hmm, gender_torch.ica; sys.exit(len({others} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
