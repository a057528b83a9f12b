"""The CPU kernel agrees with the torch implementation."""

import pytest
import torch

from gender_torch.ica import Infomax, SegmentPool, cpu, measures, prior
from gender_torch.ica.segments import sample_stratified_rows
from tests.support.ica import generate_noise


@pytest.mark.parametrize(("dim", "components", "thread_count"), [(16, 16, 1), (21, 21, 3), (40, 7, 2), (64, 64, 1)])
@pytest.mark.parametrize("is_pool", [False, True])
def test_statistics_and_update_match_torch(dim, components, thread_count, is_pool, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    clips = [generate_noise(dim + count, seed=count) ** 3 for count in (1, 90, 2, 300, 35)]
    data = SegmentPool(clips, dim, 0.9) if is_pool else generate_noise(400, dim + 3)[:, :dim]
    filters, mean = generate_noise(components, dim, seed=1) / dim**0.5, generate_noise(dim, seed=2)
    exponents = torch.linspace(*prior.EXPONENT_RANGE, components)
    kernel = cpu.StatisticsKernel.from_tensors(data, 999, filters, mean, exponents)
    kernel.indices.remainder_(data.shape[0])
    sources, exponents = filters.double() @ (data.index_select(0, kernel.indices) - mean).double().T, exponents.double()
    expected = prior.compute_score(sources, exponents, prior.SMOOTHING) @ sources.T
    moments = torch.cat([prior.compute_moments(sources, exponents), measures.compute_raw_moments(sources.T)])
    for with_moments in (True, False):
        kernel.accumulate_products(with_moments)
        products = kernel.products.sum(0)
        assert ((products - expected).abs() < 1e-5 * expected.abs().amax(1, keepdim=True)).all()
    torch.testing.assert_close(kernel.compute_moments(), moments, rtol=1e-4, atol=1e-5)

    model = Infomax(dim, components=components).requires_grad_(False)
    model.load_state_dict({"filters": filters, "mean": mean, "exponents": exponents})
    model._update_filters(products, 0.03)
    kernel.accumulate_products(with_moments=False)
    kernel.update_filters(0.03)
    torch.testing.assert_close(filters, model.filters)


def test_steps_match_torch(monkeypatch):
    pool = SegmentPool([generate_noise(3000) ** 3], 16, 0.95)

    def run_steps():
        model = Infomax(16).start(sample_stratified_rows(pool))
        model.run_gradient_steps(pool, range(12), 12, 300, 0.01, torch.Generator().manual_seed(0))
        return model.state_dict()

    actual = run_steps()
    monkeypatch.setattr(cpu, "find_launcher", lambda kernel: None)
    expected = run_steps()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
    assert not torch.equal(actual["filters"], expected["filters"])
