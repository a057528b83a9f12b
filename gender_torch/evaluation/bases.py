"""The metrics by which the Fourier, PCA and ICA bases of speech are compared."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gender_torch.ica import Infomax, measures
from gender_torch.ica.infomax import CONVERGENCE_TOLERANCE
from gender_torch.ica.prior import compute_density_terms


class Statistics(NamedTuple):
    log_likelihood: float  # nats per sample
    kurtoses: Tensor  # (source_count,)


@dataclass(frozen=True)
class BasisMetrics:
    """Means over the basis functions, except where a comment differs."""

    time_span_ms: float
    frequency_span_hz: float
    half_power_hz: float
    kurtosis: float | None  # geometric mean of the positive kurtoses
    log_likelihood: float  # nats per sample
    median_exponent: float  # of the source priors
    envelope_peaks: float
    skewness: float
    absolute_skewness: float
    bandwidth_correlation: float  # between center frequency and half-power bandwidth
    half_power_hz_low: float  # over the first half of the functions
    half_power_hz_high: float  # over the second half


@dataclass(frozen=True)
class BasisComparison:
    """The metrics of one gender's ICA basis and of its two baselines."""

    fourier: BasisMetrics
    pca: BasisMetrics
    ica: BasisMetrics
    pca_held_out_log_likelihood: float | None
    ica_held_out_log_likelihood: float | None
    gradient_norm: float  # of the ICA basis

    @property
    def converged(self) -> bool:
        return self.gradient_norm < CONVERGENCE_TOLERANCE

    def to_dict(self) -> dict[str, Any]:
        """Return this gender's entry in `metrics.json`."""
        convergence = {"gradient_norm": self.gradient_norm, "converged": self.converged}
        return {
            "fourier": asdict(self.fourier),
            "pca": asdict(self.pca) | {"held_out_log_likelihood": self.pca_held_out_log_likelihood},
            "ica": asdict(self.ica) | {"held_out_log_likelihood": self.ica_held_out_log_likelihood} | convergence,
        }


def compute_log_likelihood(model: Infomax, sample: Tensor) -> float:
    """Return the mean log-likelihood of `sample` (segment_count, dim) under `model`, in nats per audio sample."""
    return compute_statistics(model, sample).log_likelihood


@torch.no_grad()
def compute_statistics(model: Infomax, sample: Tensor) -> Statistics:
    """Return the log-likelihood of `sample` (segment_count, dim) under `model`, and the kurtosis of each source."""
    moments = model.compute_source_moments(sample, include_raw=True)
    steepness, log_normalizer = compute_density_terms(model.exponents.double())
    log_likelihood = model.compute_log_determinant() - steepness @ moments[0] - log_normalizer
    return Statistics(float(log_likelihood) / model.dim, measures.compute_kurtoses(moments[3:]))


@torch.no_grad()
def build_fourier_basis(sample: Tensor, prior: str) -> Infomax:
    """Return the cosine basis, with source priors of the family `prior` fitted to `sample` (segment_count, dim)."""
    model = Infomax(sample.shape[1], prior).to(sample)
    model.filters.copy_(measures.build_cosine_basis(model.dim).T)
    return model.fit_source_priors(sample)


def compute_basis_metrics(model: Infomax, sample: Tensor, sample_rate: int) -> BasisMetrics:
    """Measure the basis of `model` on `sample` (segment_count, dim), which is audio at `sample_rate`."""
    basis = model.basis.detach().cpu()
    log_likelihood, kurtoses = compute_statistics(model, sample)
    positive_kurtoses = kurtoses[kurtoses > 0]
    centers, bandwidths = measures.compute_center_frequency(basis), measures.frequency_span(basis, 0.5)
    skewness = measures.compute_skewness(basis)
    return BasisMetrics(
        time_span_ms=float(measures.time_span(basis).mean()) * 1000 / sample_rate,
        frequency_span_hz=float(measures.frequency_span(basis).mean()) * sample_rate,
        half_power_hz=float(bandwidths.mean()) * sample_rate,
        kurtosis=float(positive_kurtoses.log().mean().exp()) if len(positive_kurtoses) else None,
        log_likelihood=log_likelihood,
        median_exponent=float(model.exponents.median()),
        envelope_peaks=float(measures.count_envelope_peaks(basis).mean()),
        skewness=float(skewness.mean()),
        absolute_skewness=float(skewness.abs().mean()),
        bandwidth_correlation=float(torch.stack([centers, bandwidths]).corrcoef()[0, 1].nan_to_num()),
        half_power_hz_low=float(bandwidths[: len(bandwidths) // 2].mean()) * sample_rate,
        half_power_hz_high=float(bandwidths[len(bandwidths) // 2 :].mean()) * sample_rate,
    )


def compare_bases(
    fourier: BasisMetrics,
    pca: Infomax,
    ica: Infomax,
    sample: Tensor,
    held_out_sample: Tensor | None,
    sample_rate: int,
    gradient_norm: float,
) -> BasisComparison:
    """Measure one gender's `pca` and `ica` bases.

    Args:
        fourier: The metrics of the cosine basis, which all genders share.
        pca: The basis from which training started.
        ica: The learned basis.
        sample: Training segments (segment_count, dim).
        held_out_sample: Segments (segment_count, dim) that were not trained on, if there are any.
        sample_rate: That of the segments.
        gradient_norm: The relative gradient of `ica` on `sample`.
    """
    pca_metrics, ica_metrics = (compute_basis_metrics(model, sample, sample_rate) for model in (pca, ica))
    pca_held_out, ica_held_out = (
        None if held_out_sample is None else compute_log_likelihood(model, held_out_sample) for model in (pca, ica)
    )
    return BasisComparison(fourier, pca_metrics, ica_metrics, pca_held_out, ica_held_out, gradient_norm)
