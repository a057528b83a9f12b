"""The CPU kernel for diagonal Gaussians against the torch reference, and stacked models against single ones."""

from copy import deepcopy
from unittest import mock

import pytest
import torch

from gender_torch.hmm import GaussianMixture, densities
from gender_torch.hmm.model import stack_log_weights
from gender_torch.tensors import native_code
from tests.support.hmms import build_random_hmm, make_generator
from tests.support.lattices import assert_close


@pytest.fixture
def run_kernel(monkeypatch):
    """The spied launcher, with the kernel selected for scoring any number of frames."""
    monkeypatch.setattr(densities, "MIN_KERNEL_DENSITY_COUNT", 0)
    monkeypatch.setattr(densities, "should_defer", lambda *_: False)
    monkeypatch.setattr(native_code, "run_kernel", mock.Mock(wraps=native_code.run_kernel))
    return native_code.run_kernel


@pytest.mark.parametrize(
    ("frame_count", "state_count", "mixture_size", "dim"),
    [(0, 2, 2, 3), (1, 1, 1, 1), (17, 3, 1, 8), (5000, 5, 2, 26), (100, 2, 37, 33), (40, 7, 3, 256)],
)
@pytest.mark.parametrize("offset", [0, 300])
@torch.no_grad()
def test_the_kernel_equals_the_float64_reference(frame_count, state_count, mixture_size, dim, offset, run_kernel):
    mixture = build_random_hmm(state_count=state_count, mixture_size=mixture_size, dim=dim).emission
    mixture.means.div_(dim**0.5).add_(offset)
    frames = mixture.sample(torch.arange(frame_count) % state_count, make_generator()).T.contiguous().T
    occupancy = (20 * torch.randn(state_count, frame_count, generator=make_generator())).softmax(0).T
    reference, tolerance = deepcopy(mixture).double(), 1e-3 if offset else 2e-5
    expected = reference(frames), reference.compute_statistics(frames, occupancy.double())
    assert not run_kernel.called
    assert_close(mixture(frames), expected[0], rtol=tolerance / 10, atol=tolerance)
    scale = expected[1][..., :1] + 1
    assert_close(
        mixture.compute_statistics(frames, occupancy) / scale, expected[1] / scale, rtol=tolerance, atol=10 * tolerance
    )
    assert run_kernel.call_count == 3


@torch.no_grad()
def test_nan_and_zero_weights_affect_no_other_score(run_kernel):
    mixture, frames = build_random_hmm().emission, torch.randn(40, 2, generator=make_generator())
    mixture.weights, frames[17, 1] = [[0, 1], [1, 0], [0.5, 0.5]], torch.nan
    actual = mixture(frames)
    assert run_kernel.called and actual[17].isnan().all()
    assert_close(actual, deepcopy(mixture).double()(frames), equal_nan=True, rtol=1e-5, atol=1e-5)


def test_statistics_do_not_depend_on_the_thread_count(run_kernel, monkeypatch):
    hmm, results = build_random_hmm(), []
    frames, states = hmm.sample(20_000, generator=make_generator())
    for thread_count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        results.append(hmm.emission.compute_statistics(frames, torch.eye(3)[states]))
        assert run_kernel.call_args.args[2] == thread_count
    assert torch.equal(*results)


@pytest.mark.parametrize("kind", ["diagonal", "full", "codebook"])
@pytest.mark.parametrize("frame_count", [0, 50])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_stacked_models_equal_each_model(kind, frame_count, has_gradient, run_kernel):
    hmms = [build_random_hmm(kind, graph, seed=len(graph)) for graph in ("ergodic", "left_to_right")]
    frames = torch.randn(frame_count, 2, generator=make_generator())
    with torch.set_grad_enabled(has_gradient):
        actual = GaussianMixture.stack([hmm.emission for hmm in hmms])(frames), *stack_log_weights(hmms)
    assert run_kernel.called == (kind == "diagonal" and not has_gradient)
    expected = [*map(torch.stack, zip(*((hmm.emission(frames), *hmm.get_log_weights()) for hmm in hmms), strict=True))]
    assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    if has_gradient:
        parameters = [hmms[1].emission.means, hmms[0].logits]
        gradients = (torch.autograd.grad(x[0].sum() + x[1][0].sum(), parameters) for x in (actual, expected))
        assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_stack_stays_differentiable_after_a_call_without_gradients():
    compute_scores = GaussianMixture.stack([build_random_hmm().emission])
    with torch.no_grad():
        compute_scores(torch.zeros(3, 2))
    assert compute_scores(torch.zeros(3, 2)).requires_grad
