"""Baum-Welch on an emission module that the package does not know."""

import numpy as np
import pytest
import torch
from torch import nn

from gender_torch.hmm import HMM, GaussianMixture, TrainableEmission


class Poisson(nn.Module):
    def __init__(self, states, dim):
        super().__init__()
        self.states, self.dim = states, dim
        self.register_buffer("rates", torch.ones(states, dim))

    def forward(self, frames):
        return torch.distributions.Poisson(self.rates).log_prob(frames[..., None, :]).sum(-1)

    def compute_statistics(self, frames, occupancy):
        return occupancy.T @ nn.functional.pad(frames, (1, 0), value=1)

    def update_parameters(self, statistics):
        self.rates.copy_(statistics[:, 1:] / statistics[:, :1])


RATES = torch.tensor([[2.0, 20], [15, 3]])


@pytest.mark.parametrize("graph", ["left_to_right", "ergodic"])
def test_custom_emission_recovers_its_parameters(graph):
    generator = torch.Generator().manual_seed(0)
    sequences = [torch.poisson(RATES.repeat_interleave(torch.tensor([n, 20]), 0), generator) for n in range(3, 60)]
    hmm = HMM(Poisson(2, 2), graph=graph)
    history = hmm.fit(sequences, passes=4, tolerance=0)
    assert (np.diff(history) > -1e-5).all()
    torch.testing.assert_close(hmm.emission.rates[hmm.emission.rates[:, 0].argsort()], RATES, rtol=0.05, atol=0)


@pytest.mark.parametrize("emission", [Poisson(2, 3), GaussianMixture(2, 2, 3)], ids=["Poisson", "Gaussian"])
def test_statistics_add_over_batches_and_are_zero_without_any(emission):
    assert isinstance(emission, TrainableEmission)
    hmm, sequences = HMM(emission), list(torch.arange(90.0).remainder(4).view(3, 10, 3))
    parts = [hmm.accumulate_statistics(hmm.build_batches(part)) for part in (sequences[:1], sequences[1:], [])]
    expected = hmm.accumulate_statistics(hmm.build_batches(sequences))
    for first, second, empty, total in zip(*parts, expected, strict=True):
        torch.testing.assert_close(first + second, total, rtol=1e-5, atol=1e-5)
        assert empty.shape == total.shape
        assert not empty.any()


def test_fit_names_the_missing_members():
    with pytest.raises(TypeError, match="Linear has no states, dim, compute_statistics, update_parameters"):
        HMM(nn.Linear(2, 3), 3).fit(torch.zeros(9, 2))
