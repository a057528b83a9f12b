import math

import pytest
import torch

from gender_torch.ica import coding, measures
from gender_torch.ica.coding import TransformCodec
from tests.support.ica import generate_noise

SKEWED_BASIS = (torch.eye(4) + 0.8) * torch.tensor([1, -2, 0.5, 3])


def measure_codec(basis, step, training, test):
    reconstruction, bit_counts = TransformCodec(basis, step).fit(training).code_segments(test)
    return bit_counts.mean().item() / len(basis), (test - reconstruction).square().mean().item()


@pytest.mark.parametrize("basis", [measures.build_cosine_basis(4), SKEWED_BASIS], ids=["orthogonal", "skewed"])
def test_independent_sources_are_coded_a_quarter_bit_above_the_shannon_bound_in_any_basis(basis):
    training, test = (generate_noise(20_000, 4, seed=seed) @ basis.T for seed in (0, 1))
    rate, distortion = measure_codec(basis, 0.1, training, test)
    shannon_rate = basis.det().abs().log2().item() / 4 - math.log2(distortion) / 2
    assert rate - shannon_rate == pytest.approx(math.log2(math.pi * math.e / 6) / 2, abs=0.03)


def test_code_lengths_satisfy_the_kraft_equality():
    codec = TransformCodec(SKEWED_BASIS, 0.01).fit(generate_noise(500, 4) ** 3)
    indices = torch.arange(-coding.MAX_MAGNITUDE, coding.MAX_MAGNITUDE + 1)
    lengths = codec.code_lengths[:, coding._build_symbol_tables()[0][indices.abs()]]
    assert (2 ** -lengths.double()).sum(1).tolist() == pytest.approx([1] * 4, abs=1e-4)


def test_entropy_models_do_not_adapt_to_the_coded_segments():
    test = generate_noise(5000, 4, seed=1)
    matched, mismatched = (
        measure_codec(torch.eye(4), 0.1, gain * generate_noise(5000, 4), test)[0] for gain in (1, 0.1)
    )
    assert matched + 2 < mismatched < math.inf
