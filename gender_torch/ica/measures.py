"""The shape of basis functions in time and frequency, and the sparseness of their sources.

`basis` is (size, function_count), one function per column, and each measure is (function_count,).
Times are in samples and frequencies in cycles per sample.
"""

import math

import torch
from torch import Tensor

FFT_OVERSAMPLING = 16  # spectral points per DFT bin


def build_cosine_basis(size: int) -> Tensor:
    """Return the orthonormal DCT-II (size, size), a real-valued substitute for the Fourier basis."""
    basis = torch.outer(torch.arange(size) + 0.5, torch.arange(size) * math.pi / size).cos()
    return basis / basis.norm(dim=0)


def compute_spectra(basis: Tensor) -> Tensor:
    """Return the power spectra (bin_count, function_count) from 0 to the Nyquist frequency, with peaks of 1."""
    power = torch.fft.rfft((basis / basis.abs().amax(0)), FFT_OVERSAMPLING * len(basis), dim=0).abs().square()
    return power / power.amax(0)


def isolate_largest_peak(basis: Tensor, level: float = 0.05) -> Tensor:
    """Return the power spectra, zeroed outside the contiguous region around the maximum that is above `level`."""
    power = compute_spectra(basis)
    region_indices = (power < level).cumsum(0)
    return power * (power >= level) * (region_indices == region_indices.gather(0, power.argmax(0, keepdim=True)))


def compute_envelopes(basis: Tensor) -> Tensor:
    """Return the analytic signals' magnitudes (size, function_count), with peaks of 1."""
    spectrum = torch.fft.rfft(basis, 4 * len(basis), dim=0)
    spectrum[[0, -1]] /= 2
    envelope = torch.fft.ifft(spectrum, 4 * len(basis), dim=0)[: len(basis)].abs()
    return envelope / envelope.amax(0)


def compute_centroid(weights: Tensor) -> Tensor:
    """Return the mean row index of each column of `weights` (row_count, function_count)."""
    return torch.arange(len(weights)).to(weights) @ weights / weights.sum(0)


def compute_center_time(basis: Tensor) -> Tensor:
    """Return the centroid of the power over time."""
    return compute_centroid(basis.square()) + 0.5


def compute_center_frequency(basis: Tensor) -> Tensor:
    """Return the centroid of the largest spectral peak."""
    return compute_centroid(isolate_largest_peak(basis)) / (FFT_OVERSAMPLING * len(basis))


def time_span(basis: Tensor, fraction: float = 0.95) -> Tensor:
    """Return the length of the shortest window that contains `fraction` of the power."""
    cumulative_power = torch.nn.functional.pad(basis.T.double().square().cumsum(1), (1, 0)).contiguous()
    ends = torch.searchsorted(cumulative_power, cumulative_power + fraction * cumulative_power[:, -1:])
    spans = ends - torch.arange(cumulative_power.shape[1], device=basis.device)
    return spans.where(ends <= len(basis), len(basis)).amin(1).to(basis.dtype)


def frequency_span(basis: Tensor, level: float = 0.05) -> Tensor:
    """Return the width of the largest spectral peak at `level` times its power."""
    return isolate_largest_peak(basis, level).count_nonzero(0) / (FFT_OVERSAMPLING * len(basis))


def count_envelope_peaks(basis: Tensor) -> Tensor:
    """Count the rises of the envelope above half its maximum, with hysteresis down to a quarter."""
    peak_counts = is_in_peak = basis.new_zeros(basis.shape[1], dtype=torch.bool)
    for level in compute_envelopes(basis):
        peak_counts = peak_counts + ((level >= 0.5) & ~is_in_peak).to(basis.dtype)
        is_in_peak = level >= torch.where(is_in_peak, 0.25, 0.5)
    return peak_counts


def compute_skewness(basis: Tensor) -> Tensor:
    """Return the skewness of the power over time: 0 if symmetric, positive for a fast attack and a slow decay."""
    power = basis.square() / basis.square().sum(0)
    offsets = torch.arange(len(basis)).to(basis)[:, None] - compute_centroid(power)
    return (power * offsets**3).sum(0) / (power * offsets**2).sum(0).clamp_min(1e-12) ** 1.5


def compute_raw_moments(sources: Tensor) -> Tensor:
    """Return E[s], E[s²], E[s³] and E[s⁴] (4, dim) of `sources` (row_count, dim)."""
    squares = sources.square()
    return torch.stack([m.mean(0) for m in (sources, squares, squares * sources, squares.square())])


def compute_kurtoses(moments: Tensor) -> Tensor:
    """Return the excess kurtoses E[(s − s̄)⁴]/σ⁴ − 3 (dim,) from the raw `moments` (4, dim)."""
    m1, m2, m3, m4 = moments
    return (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / (m2 - m1**2) ** 2 - 3


def compute_sparse_approximation(x: Tensor, basis: Tensor, coefficient_count: int) -> Tensor:
    """Reconstruct each segment of `x` (row_count, size) from its `coefficient_count` largest coefficients.

    The functions are not orthogonal, so the selected coefficients are refitted by least squares.
    """
    functions = (basis / basis.norm(dim=0)).double()
    largest_indices = torch.linalg.solve(functions, x.double().T).T.abs().topk(coefficient_count).indices
    selected = functions.T[largest_indices].mT
    return (selected @ torch.linalg.lstsq(selected, x.double()[..., None]).solution)[..., 0].to(x.dtype)
