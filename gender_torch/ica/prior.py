"""The generalized Gaussian of unit variance, p(s) = exp(−c|s|^q)/Z, with one exponent q per source.

q = 2 is Gaussian and q = 1 is Laplace; a source is super-Gaussian below 2 and sub-Gaussian above it.
`sources` is (dim, row_count) throughout, and `exponents` is (dim,).
"""

import math

import torch
from torch import Tensor

EXPONENT_RANGE = (0.1, 10.0)  # the range of q
SMOOTHING = 0.01  # ε of a gradient step, in standard deviations: for q < 1 the score is singular at 0
MIN_MAGNITUDE = 1e-12  # of a source whose logarithm is taken


def compute_smoothed_power(sources: Tensor, exponents: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return (s² + ε²)^(q/2) for ε = `smoothing`, by log2 and exp2, which are much faster than `pow`."""
    floor = sources.new_full((), smoothing**2 + torch.finfo(sources.dtype).tiny)
    return torch.addcmul(floor, sources, sources).log2_().mul_(exponents[:, None] / 2).exp2_()


def compute_log_steepness(exponents: Tensor) -> Tensor:
    """Return log c (dim,), where c = [Γ(3/q)/Γ(1/q)]^(q/2)."""
    return ((3 / exponents).lgamma() - (1 / exponents).lgamma()) * exponents / 2


def compute_density_terms(exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Return c (..., dim) and Σᵢ log Zᵢ (...) for `exponents` (..., dim), with Z = 2Γ(1 + 1/q)/c^(1/q)."""
    log_c = compute_log_steepness(exponents)
    return log_c.exp(), (math.log(2) + (1 + 1 / exponents).lgamma() - log_c / exponents).sum(-1)


def compute_log_density(sources: Tensor, exponents: Tensor) -> Tensor:
    """Return Σᵢ log p(sᵢ) (row_count,)."""
    steepness, log_normalizer = compute_density_terms(exponents)
    return -steepness @ compute_smoothed_power(sources, exponents) - log_normalizer


def compute_score(sources: Tensor, exponents: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return s|s|^(q − 2) (dim, row_count), which is φ = −∂log p/∂s without the factor c·q."""
    return compute_smoothed_power(sources, exponents - 2, smoothing) * sources


def compute_moments(sources: Tensor, exponents: Tensor) -> Tensor:
    """Return E|s|^q and its first two derivatives in q (3, dim), the statistics that `refit_prior` needs."""
    logs = sources.abs().clamp_min_(MIN_MAGNITUDE).log_()
    powers = (logs * (exponents[:, None] / math.log(2))).exp2_()
    return torch.stack([powers.mean(1), powers.mul_(logs).mean(1), powers.mul_(logs).mean(1)])


def refit_prior(moments: Tensor, exponents: Tensor, gain: float | Tensor) -> tuple[Tensor, Tensor]:
    """Return the exponents after a Newton step scaled by `gain`, and each source's maximum-likelihood scale factor.

    `moments` is from `compute_moments`. With a = 1/q and K(q) = log E|s|^q, the log-likelihood at the optimal scale
    is a·log a − a·K − a − log Γ(1 + a) + constant. The optimal scale has c·q·E|s|^q = 1.
    """
    q, a = exponents, 1 / exponents
    k, k1 = moments[0].log(), moments[1] / moments[0]
    k2 = moments[2] / moments[0] - k1**2
    slope = a.log() - (1 + a).digamma() - k + q * k1
    trigamma = (1 + a).polygamma(1)
    # Far from the maximum the curvature can vanish or change sign; its expectation never does.
    curvature = torch.maximum(trigamma - q + q**3 * k2, ((1 + q) * trigamma - q) / 2)
    new_exponents = (q / (1 + gain * (q * slope / curvature).clamp(-0.4, 0.7))).clamp(*EXPONENT_RANGE)
    k = k + (new_exponents - q) * k1 + (new_exponents - q) ** 2 * k2 / 2
    return new_exponents, (-(compute_log_steepness(new_exponents) + new_exponents.log() + k) / new_exponents).exp()
