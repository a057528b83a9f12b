"""Independent shifts of a voice's harmonics and formants, applied to power spectra.

Frequencies are fractions of the Nyquist frequency. Spectra are (clip_count, frame_count, bin_count).
"""

import math

import torch
from torch import Tensor

from gender_torch.features.config import LinearPredictionConfig, LogMelConfig
from gender_torch.features.mel import LogMel
from gender_torch.features.spectra import (
    MIN_POWER,
    compute_autocorrelation,
    compute_power_spectrum,
    compute_prediction_error_filter,
)
from gender_torch.tensors.device import get_device_policy

MAX_FREQUENCY = LogMelConfig.max_nyquist_fraction
MIN_ENVELOPE_HERTZ = 200  # below this the envelope models F0 rather than the vocal tract


def reflect_frequencies(frequencies: Tensor, bandwidth: Tensor | float) -> Tensor:
    """Reflect `frequencies` at `bandwidth`. The resampler's roll-off above it would reveal a downward shift."""
    return (bandwidth - (bandwidth - frequencies).abs()).abs().clamp_max(1 - 1e-6)


def compute_pitch_shifted_spectra(
    features: LogMel, samples: Tensor, pitch_scale: Tensor, bandwidth: Tensor | float = MAX_FREQUENCY
) -> Tensor:
    """Return spectra of `samples` (clip_count, sample_count), frequency-scaled by `pitch_scale` (clip_count, 1).

    A window `pitch_scale` times as long, evaluated at f / `pitch_scale`, is equivalent to resampling at constant tempo.
    Stretching only the spectrum would widen the harmonics, an artifact that a network could learn.
    `bandwidth` (clip_count, 1) is the highest frequency that each clip contains.
    """
    size = 2 * features.fft_size
    time = (torch.arange(size, device=samples.device) - size / 2) / (features.window * pitch_scale)
    tapers = (math.pi * time.clamp(-0.5, 0.5)).cos().square()[:, None]
    sources = torch.linspace(0, 1, features.fft_size // 2 + 1, device=samples.device) / pitch_scale
    sources = reflect_frequencies(sources, bandwidth)[:, None] * features.fft_size
    block_size = max(1, get_device_policy(samples.device).augmentation_sample_count // samples.shape[1])
    blocks = []
    for block, taper, source in zip(*(x.split(block_size) for x in (samples, tapers, sources)), strict=True):
        power = compute_power_spectrum(block.unfold(1, size, features.hop) * taper)
        lower_bins, upper_bins = (power.gather(2, (source.long() + k).expand(-1, power.shape[1], -1)) for k in (0, 1))
        blocks.append(lower_bins.lerp_(upper_bins, source.frac()))
    return torch.cat(blocks)


def get_envelope_order(features: LogMel) -> int:
    """Return the order of the all-pole envelope: a formant in each kilohertz, the glottis and the channel."""
    return 4 + features.sample_rate // 1000


def compute_inverse_envelope_series(features: LogMel, samples: Tensor) -> Tensor:
    """Map `samples` (clip_count, sample_count) to the cosine series (clip_count, frame_count, order + 1) of |A|².

    1 / |A|² is the frame's all-pole envelope.
    """
    window_length, order = features.window // 2, get_envelope_order(features)
    margin = features.fft_size - window_length // 2
    emphasized = (samples[:, 1:] - 0.9 * samples[:, :-1])[:, margin - 1 : samples.shape[1] - margin]
    spectrum = compute_power_spectrum(
        emphasized.unfold(1, window_length, features.hop) * torch.hann_window(window_length, device=samples.device),
        features.fft_size // 2,
    )
    power = spectrum.flatten(0, 1)
    correlation = compute_autocorrelation(power / (power.mean(1, keepdim=True) + MIN_POWER) + 1e-4, order)
    a = compute_prediction_error_filter(correlation, LinearPredictionConfig())
    series = [(a[k:] * a[: order + 1 - k]).sum(0) * (2 if k else 1) for k in range(order + 1)]
    return torch.stack(series, -1).unflatten(0, spectrum.shape[:2])


def compute_cosine_basis(frequencies: Tensor, order: int) -> Tensor:
    """Map `frequencies` (..., bin_count) to cos(πkf) (..., `order` + 1, bin_count)."""
    return (math.pi * frequencies[..., None, :] * torch.arange(order + 1, device=frequencies.device)[:, None]).cos()


def shift_pitch_and_formants(
    features: LogMel,
    samples: Tensor,
    pitch_scale: Tensor,
    formant_scale: Tensor,
    bandwidth: Tensor | float = MAX_FREQUENCY,
) -> Tensor:
    """Return the spectra of `samples` (clip_count, sample_count) with scaled harmonic and formant frequencies.

    `pitch_scale` and `bandwidth` are (clip_count, 1), and `formant_scale` (clip_count, bin_count).
    """
    series = compute_inverse_envelope_series(features, samples)
    bins = torch.linspace(0, 1, formant_scale.shape[1], device=samples.device)

    def evaluate_inverse_envelope(frequencies: Tensor) -> Tensor:
        frequencies = frequencies.clamp(2 * MIN_ENVELOPE_HERTZ / features.sample_rate, MAX_FREQUENCY)
        cosine_basis = compute_cosine_basis(frequencies, get_envelope_order(features))
        return (series @ cosine_basis).clamp_min_(1e-4).mul_(1.81 - 1.8 * cosine_basis[:, 1:2])  # de-emphasis

    source_inverse, target_inverse = (
        evaluate_inverse_envelope(reflect_frequencies(bins / pitch_scale, bandwidth)),
        evaluate_inverse_envelope(bins / formant_scale),
    )
    power = compute_pitch_shifted_spectra(features, samples, pitch_scale, bandwidth)
    return power.mul_(source_inverse).div_(target_inverse)
