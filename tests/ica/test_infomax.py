import math

import numpy as np
import pytest
import scipy.stats
import torch

from gender_torch.errors import InputError
from gender_torch.features.ica import FilterEnergies, Segments
from gender_torch.ica import Infomax, SegmentPool, measures
from gender_torch.ica.infomax import CONVERGENCE_TOLERANCE
from gender_torch.ica.outliers import find_source_events, shrink_outliers
from gender_torch.ica.segments import sample_stratified_rows
from gender_torch.models.bases import ICAEmission
from tests.support.ica import EXPONENTS, generate_mixtures, generate_noise


def build_random_model():
    model = Infomax(5).double()
    model.load_state_dict(
        {"filters": generate_noise(5, 5, seed=2), "exponents": EXPONENTS, "mean": generate_noise(5, seed=3)}
    )
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fit_recovers_mixing_and_exponents(dtype, device):
    x, mixing = generate_mixtures()
    x = (x + 3).to(device, dtype)
    model = Infomax(5).fit(x, steps=1500)
    assert model.basis.dtype == dtype and model.gradient_norm(x) < CONVERGENCE_TOLERANCE
    model = model.cpu().double()
    recovered = (model.filters.detach() @ mixing).abs()
    order = recovered.argmax(0)
    torch.testing.assert_close(recovered[order], torch.eye(5).double(), atol=0.04, rtol=0)
    torch.testing.assert_close(model.exponents[order], EXPONENTS, atol=0, rtol=0.06)


def test_default_settings_separate_many_sub_gaussian_sources():
    sources = (torch.rand(20_000, 16, generator=torch.Generator().manual_seed(0)) - 0.5) * math.sqrt(12)
    mixing = generate_noise(16, 16)
    recovered = (Infomax(16).fit(sources @ mixing.T).filters.detach() @ mixing).abs()
    recovered /= recovered.amax(0)
    torch.testing.assert_close(recovered[recovered.argmax(0)], torch.eye(16), atol=0.04, rtol=0)


def test_laplace_prior_is_fixed_and_has_lower_likelihood():
    x, _ = generate_mixtures()
    laplace, adaptive = (Infomax(5, prior).fit(x, steps=500) for prior in ("laplace", "generalized_gaussian"))
    assert laplace.exponents.tolist() == [1] * 5
    assert adaptive.log_prob(x).mean() > laplace.log_prob(x).mean() + 0.2


def test_log_prob_matches_scipy():
    model, x = build_random_model(), generate_noise(3, 7, 5, dtype=torch.float64)
    filters, q = model.filters.detach(), EXPONENTS.numpy()
    distribution = scipy.stats.gennorm(q, scale=1 / scipy.stats.gennorm(q).std())
    expected = torch.from_numpy(distribution.logpdf((x - model.mean) @ filters.T)).sum(-1) + filters.det().abs().log()
    torch.testing.assert_close(model.log_prob(x), expected)


def test_natural_gradient_matches_autograd():
    model, x = build_random_model(), generate_noise(200, 5, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(model.log_prob(x).mean(), model.filters)
    torch.testing.assert_close(model.natural_gradient(x), gradient @ model.filters.T @ model.filters)


def test_likelihood_and_update_are_differentiable():
    model, x = build_random_model(), generate_noise(6, 5, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(model.log_prob, x)
    assert torch.autograd.gradcheck(model.natural_gradient, x)


def test_zero_source_has_finite_likelihood_and_gradient():
    model = build_random_model().float()
    x = model.mean[None].clone().requires_grad_()
    model.log_prob(x).backward()
    assert x.grad.abs().max() == 0 and model.natural_gradient(x).isfinite().all()


def test_order_and_sign_do_not_depend_on_the_seed():
    x, _ = generate_mixtures()
    first, second = (Infomax(5).fit(x, steps=1500, seed=seed).basis for seed in (1, 2))
    torch.testing.assert_close(first, second, atol=0.06, rtol=0)
    assert not torch.equal(first, second)


def test_small_learning_rate_is_not_reported_as_convergence():
    x, _ = generate_mixtures()
    assert Infomax(5).fit(x, steps=200, rate=1e-6).gradient_norm(x) > 5 * CONVERGENCE_TOLERANCE


def test_step_does_not_synchronize_with_device():
    model = Infomax(8).to("meta")  # has no data, so any read raises
    model.step(torch.empty(100, 8, device="meta"), torch.empty((), device="meta"), refit=True)
    assert model.filters.is_meta


def test_distributed_step_matches_single_process():
    x, statistics = generate_mixtures(1000)[0], []
    combined, first, second = (build_random_model() for _ in range(3))
    combined.step(x, 0.03, refit=True)
    first.step(x[:500], 0.03, True, lambda value: statistics.append(value.clone()) or value)
    second.step(x[500:], 0.03, True, lambda value: (value + statistics.pop(0)) / 2)
    torch.testing.assert_close(second.state_dict(), combined.state_dict())


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        (generate_noise(500, 2) @ generate_noise(2, 5), {}, "span 2 of 5 dimensions"),
        (generate_noise(500, 5).fill_diagonal_(math.nan), {}, "NaN"),
        (generate_noise(4, 5), {}, "more than 5 rows"),
        (generate_noise(500, 5), {"rate": 1e30}, "diverged"),
    ],
)
def test_fit_rejects_invalid_input_with_cause(x, options, cause):
    with pytest.raises(InputError, match=cause):
        Infomax(5).fit(x, steps=50, **options)


def compute_expected_segments(*parts):
    emphasized = [part[1:] - 0.95 * part[:-1] for part in parts]
    return torch.cat([x.unfold(0, 16, 1) for x in emphasized]) / torch.cat(emphasized).square().mean().sqrt()


def test_pool_has_every_segment_and_none_that_spans_two_clips():
    clips = [
        generate_noise(100),
        generate_noise(9),
        generate_noise(0),
        1e-4 * generate_noise(17, seed=1),
        generate_noise(50, seed=2),
    ]
    expected = torch.cat([compute_expected_segments(clip) for clip in clips if len(clip) > 16])
    torch.testing.assert_close(sample_stratified_rows(SegmentPool(clips, 16, 0.95)), expected)


@pytest.mark.parametrize("level", [0.0, 0.01])
def test_pool_excludes_digital_silence(level):
    before, after, silence = generate_noise(60), generate_noise(40, seed=1), torch.full((30,), level)
    pool = SegmentPool([silence, torch.cat([silence, before, silence, after, silence])], 16, 0.95)
    torch.testing.assert_close(sample_stratified_rows(pool), compute_expected_segments(before, after))


def test_gabor_spans_match_closed_form():
    t, sigma = torch.arange(256.0), 12
    gabor = ((-((t - 100) ** 2) / (4 * sigma**2)).exp() * (2 * math.pi * 0.2 * t).cos())[:, None]
    assert measures.time_span(gabor).item() == pytest.approx(2 * 1.96 * sigma, abs=1.5)
    for level in (0.05, 0.5):
        width = 2 * math.sqrt(-2 * math.log(level)) / (4 * math.pi * sigma)
        assert measures.frequency_span(gabor, level).item() == pytest.approx(width, rel=0.02)
    assert measures.compute_center_time(gabor).item() == pytest.approx(100.5, abs=0.01)
    assert measures.compute_center_frequency(gabor).item() == pytest.approx(0.2, abs=1e-4)


def test_frequency_span_uses_only_largest_peak():
    cosines = measures.build_cosine_basis(64) * torch.hann_window(64)[:, None]
    alone, both = cosines[:, [10]], cosines[:, [10]] + 0.8 * cosines[:, [40]]
    torch.testing.assert_close(measures.frequency_span(both), measures.frequency_span(alone))


def test_envelope_peak_count_and_skewness():
    t = torch.arange(64.0)
    compute_gaussian = lambda center: (-((t - center) ** 2) / 30).exp()  # noqa: E731
    shapes = torch.stack([compute_gaussian(32), compute_gaussian(16) + 0.7 * compute_gaussian(48), (-t / 6).exp()], 1)
    assert measures.count_envelope_peaks(shapes * (1.5 * t).cos()[:, None]).tolist() == [1, 2, 1]
    assert measures.compute_skewness(shapes)[[0, 2]].tolist() == pytest.approx([0, 2], abs=0.05)


def test_kurtoses_match_scipy():
    x = generate_noise(1000, 3, dtype=torch.float64) ** 3 + 2
    assert measures.compute_kurtoses(measures.compute_raw_moments(x)).tolist() == pytest.approx(
        scipy.stats.kurtosis(x.numpy())
    )


def test_sparse_approximation_keeps_the_largest_functions():
    basis = measures.build_cosine_basis(8) * torch.arange(1, 9)
    coefficients = torch.tensor([[0.0, 3, 0.1, 0, 0, 0, -2, 0]])
    reconstructed = measures.compute_sparse_approximation(coefficients @ basis.T, basis, 2)
    torch.testing.assert_close(reconstructed[0], 3 * basis[:, 1] - 2 * basis[:, 6])


@pytest.mark.parametrize("sample_rate", [8000, 11025, 22050, 44100])
def test_segment_features_match_pool_segments(sample_rate):
    clip = generate_noise(16 * 20 + 1)
    values, _ = Segments(sample_rate, size=16, hop=16).packed([clip])
    torch.testing.assert_close(values, compute_expected_segments(clip)[::16])


def test_filter_energies_match_convolution():
    features, clip = FilterEnergies(size=8), generate_noise(1000)
    features.filters.copy_(generate_noise(8, 8, seed=1))
    frames = (clip[1:] - 0.95 * clip[:-1]).unfold(0, 199, 80)
    energies = torch.conv1d(frames[:, None], features.filters[:, None]).square().mean(2)
    torch.testing.assert_close(features.packed([clip])[0], (energies / energies.mean()).log(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("features", [Segments(), FilterEnergies()])
def test_features_are_invariant_to_gain_and_batch_and_finite_on_silence(features):
    clip = generate_noise(2000)
    values, lengths = features.packed([torch.zeros(900), generate_noise(5), 1e-3 * clip, generate_noise(700, seed=1)])
    assert values.isfinite().all()
    torch.testing.assert_close(values.split(lengths.tolist())[2], features.packed([clip])[0])


def compute_separation_error(model, mixing):
    """The largest gain of an interfering source, relative to that of the recovered one."""
    gains = (model.filters.detach().double() @ mixing).abs().sort(1, descending=True).values
    return float((gains[:, 1] / gains[:, 0]).max())


@pytest.mark.parametrize("method", ["forward", "log_prob", "natural_gradient", "gradient_norm", "start", "fit"])
@pytest.mark.parametrize("shape", [(4, 200), (6, 8), (200, 1), (8,)])
def test_wrong_last_dimension_is_rejected(method, shape):
    with pytest.raises(InputError, match=str(shape[0])):
        getattr(Infomax(4), method)(generate_noise(*shape))


@pytest.mark.parametrize("scale", [1e3, 1e10])
def test_column_scales_do_not_affect_separation(scale):
    x, mixing = generate_mixtures(20_000)
    scales = torch.tensor([scale, 1 / scale, 1, 1, 1], dtype=torch.float64)
    model = Infomax(5).fit((x * scales).float(), steps=600)
    assert compute_separation_error(model, scales[:, None] * mixing) < 0.05


@pytest.mark.parametrize("value", [0.0, 0.1, 1e6 / 3])
def test_constant_column_is_rank_deficient(value):
    with pytest.raises(InputError, match="4 of 5"):
        Infomax(5).fit(generate_noise(500, 5).index_fill(1, torch.tensor([2]), value))


@pytest.mark.parametrize(
    ("row_count", "column_count", "scale"), [(1, 5, 1e4), (1, 1, 1e9), (400, 5, 100), (50, 1, 1e4)]
)
def test_outliers_do_not_affect_the_fit(row_count, column_count, scale):
    x, mixing = generate_mixtures(20_000)
    x = x.float()
    x[:row_count, :column_count] = scale * generate_noise(row_count, column_count)
    original = x.clone()
    model = Infomax(5).fit(x, steps=600)
    assert compute_separation_error(model, mixing) < 0.05
    assert model.mean.abs().max() < 0.1
    torch.testing.assert_close(model.exponents.sort().values.double(), EXPONENTS, atol=0, rtol=0.15)
    assert torch.equal(x, original)


def test_heavy_tails_are_not_outliers():
    x = generate_noise(20_000, 3) ** 3
    assert shrink_outliers(x)[0] is x


@pytest.mark.parametrize(("background", "dim"), [(0.0, 3), (0.02, 5)])  # the last two sources are sub-Gaussian
def test_events_of_a_rare_source_are_not_outliers(background, dim):
    mixtures, mixing = generate_mixtures(20_000)
    sources = torch.linalg.solve(mixing, mixtures.T).T.float()[:, :dim]
    mixing = mixing[:dim, :dim]
    is_active = torch.arange(20_000) % 50 == 0
    sources[:, 0] = math.sqrt(50) * generate_noise(20_000, seed=1) * (is_active + background)
    x = sources @ mixing.T.float()
    assert len(shrink_outliers(x)[1]) > 200
    gains = (Infomax(dim).fit(x, steps=600).filters.detach().double() @ mixing).abs()
    crosstalk = (gains[:, 0] / gains.amax(1)).sort().values
    assert crosstalk[-1] == 1 and crosstalk[-2] < 0.01


def test_outliers_of_random_direction_are_not_events_in_two_dimensions():
    assert not find_source_events(100 * generate_noise(400, 2), 20_000).any()


@pytest.mark.parametrize("method", ["forward", "inverse_transform", "log_prob", "natural_gradient"])
@pytest.mark.parametrize("model_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_have_the_array_type_and_float_width_of_the_input(method, model_dtype, dtype):
    x, function = generate_noise(7, 5, dtype=dtype), getattr(build_random_model().to(model_dtype), method)
    expected = getattr(build_random_model(), method)(x.double()).to(dtype)
    torch.testing.assert_close(function(x), expected, rtol=1e-3, atol=1e-4)
    array = x.flip(0).numpy()[::-1]  # a view with a negative stride
    array.flags.writeable = False
    np.testing.assert_array_equal(function(array), function(x).detach().numpy(), strict=True)


def test_fit_takes_arrays_and_rejects_text():
    x = generate_mixtures(500)[0]
    expected = Infomax(5).fit(x, steps=20)
    model = Infomax(5).fit(np.asfortranarray(x.numpy().astype(">f8")), steps=20)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert model.gradient_norm(x.numpy()) == expected.gradient_norm(x)
    with pytest.raises(InputError):
        model.fit(np.full((500, 5), "a"))


def test_inverse_transform_inverts_the_model():
    model, x = build_random_model(), generate_noise(3, 7, 5, dtype=torch.float64)
    torch.testing.assert_close(model.inverse_transform(model(x)), x)


@pytest.mark.parametrize(("dim", "noise_level"), [(8, 0.0), (20, 0.01)])
def test_fewer_components_recover_the_sources_of_a_subspace(dim, noise_level):
    mixtures, mixing = generate_mixtures(20_000)
    embedding = torch.linalg.qr(generate_noise(dim, 5, seed=4)).Q
    x = mixtures.float() @ embedding.T + 3 + noise_level * generate_noise(20_000, dim, seed=5)
    model = Infomax(dim, components=5).fit(x, steps=600)
    assert compute_separation_error(model, embedding.double() @ mixing) < 0.05
    assert model.basis.shape == (dim, 5) and model.gradient_norm(x) < CONVERGENCE_TOLERANCE
    torch.testing.assert_close(model.inverse_transform(model(x)), x, atol=1e-3 + 6 * noise_level, rtol=0)
    complete = Infomax(5).fit(x @ embedding, steps=600)
    assert model.log_prob(x).mean().item() == pytest.approx(complete.log_prob(x @ embedding).mean().item(), abs=0.01)
    with pytest.raises(InputError, match="5"):
        model.inverse_transform(x)


@pytest.mark.parametrize("components", [0, 5, 1.5])
def test_invalid_component_count_is_rejected(components):
    with pytest.raises(InputError, match="components"):
        Infomax(4, components=components)


def test_stacked_emissions_match_each_log_prob():
    models = [build_random_model() for _ in range(6)]
    for seed, model in enumerate(models):
        model.filters.data += generate_noise(5, 5, seed=seed)
        model.exponents += seed / 10
    frames, score_frames = (
        generate_noise(1100, 5, dtype=torch.float64),
        ICAEmission.stack(list(map(ICAEmission, models))),
    )
    torch.testing.assert_close(score_frames(frames), torch.stack([ICAEmission(model)(frames) for model in models]))
    assert score_frames(frames[:0]).shape == (6, 0, 1)
