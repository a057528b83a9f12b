"""The HMM's methods on a GPU give the CPU's results."""

import copy

import pytest
import torch

from gender_torch.hmm import HMM, force_align
from tests.support.hmms import build_random_hmm, make_generator
from tests.support.lattices import assert_close

pytestmark = pytest.mark.cuda
DEVICE = "cuda"


def compute_outputs(hmm, sequences):
    hmm.transitions, hmm.initial = hmm.transitions.cpu().numpy(), hmm.initial
    outputs = [hmm(sequences), hmm.posteriors(sequences), hmm.sample_paths(sequences, generator=make_generator())]
    outputs += [force_align({"a": hmm}, sequences[0], "aa").score, HMM.concatenate([hmm, hmm])(sequences)]
    return [*outputs, hmm.sample(300, generator=make_generator()), hmm.fit(sequences, passes=2)]


@pytest.mark.parametrize("graph", ["left_to_right", "ergodic"])
@pytest.mark.parametrize("kind", ["diagonal", "full", "categorical"])
def test_every_method_equals_the_cpu(kind, graph):
    hmm = build_random_hmm(kind, graph).double()
    sequences = [hmm.sample(length, generator=make_generator(length)).frames.numpy() for length in (40, 600, 90)]
    actual = compute_outputs(copy.deepcopy(hmm).to(DEVICE), sequences)
    assert actual[0].device.type == DEVICE
    assert_close(actual, compute_outputs(hmm, sequences), rtol=1e-5, atol=1e-5)


def test_a_baum_welch_pass_does_not_synchronize():
    hmm = build_random_hmm(graph="left_to_right").to(DEVICE)
    batches = list(hmm.build_batches(hmm.sample(150, sample_count=100).frames))
    before = hmm.accumulate_statistics(batches)  # compiles and verifies the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        hmm.update_parameters(hmm.accumulate_statistics(batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hmm.accumulate_statistics(batches).log_likelihood > before.log_likelihood
