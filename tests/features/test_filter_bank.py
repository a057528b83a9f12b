import pytest
import torch

from gender_torch.features import filter_bank
from gender_torch.features.framing import Features
from gender_torch.features.ica import FilterEnergies
from tests.support.ica import generate_noise


def build_features(**settings):
    features = FilterEnergies(**settings)
    features.filters.copy_(generate_noise(features.dim, features.dim, seed=1))
    return features


@pytest.mark.parametrize("settings", [{}, {"size": 32, "hop_ms": 0.9}, {"size": 45, "window_ms": 70}, {"size": 150}])
def test_kernel_matches_matrix_products(settings, monkeypatch):
    monkeypatch.setattr(filter_bank, "MAX_BLOCK_COUNT", 3)
    features = build_features(**settings)
    silence, window = torch.zeros(700), features.window
    clips = [generate_noise(5000), generate_noise(0), generate_noise(window), generate_noise(window - 1), silence]
    clips.append(torch.cat([generate_noise(500), silence, 0.01 * generate_noise(900)]))
    assert filter_bank.FilterBank.from_tensors(features.filters, clips) is not None
    torch.testing.assert_close(features.packed(clips), Features.packed(features, clips), atol=2e-3, rtol=0)


def test_samples_that_require_a_gradient_get_one():
    clip = generate_noise(500).requires_grad_()
    build_features().packed([clip])[0].square().sum().backward()
    assert clip.grad.abs().max() > 0
