"""Power spectra, mel filters and linear prediction, shared by the feature sets and by augmentation."""

import math

import torch
from torch import Tensor, nn

from gender_torch.features.config import CepstralConfig, FormantsConfig, LinearPredictionConfig, PitchConfig
from gender_torch.features.framing import Features

FULL_SCALE = 32768.0  # HTK's floors are on the scale of 16-bit integers
MIN_POWER = 1e-20  # below any recording's power; prevents log(0) and division by zero


def compute_power_spectrum(frames: Tensor, fft_size: int | None = None) -> Tensor:
    """Return |FFT|² (..., fft_size // 2 + 1) of `frames` (..., sample_count), zero-padded to `fft_size`."""
    spectrum = torch.fft.rfft(frames, fft_size)
    return (spectrum * spectrum.conj()).real


def convert_hertz_to_mel(frequencies: Tensor) -> Tensor:
    """Return 1127·ln(1 + f / 700) for each of `frequencies` in Hz."""
    return 1127 * (frequencies / 700).log1p()


def convert_decibels_to_nats(decibels: float) -> float:
    """Return the natural logarithm of the power ratio that is `decibels` dB."""
    return decibels / 10 * math.log(10)


def build_triangular_filters(bin_positions: Tensor, filter_count: int) -> Tensor:
    """Return the weights (bin_count, filter_count) of half-overlapping triangles that span positions 0 to 1.

    `bin_positions` (bin_count,) locate the FFT bins on the scale on which the triangles are equally spaced.
    """
    return (1 - (bin_positions[:, None] * (filter_count + 1) - torch.arange(1, filter_count + 1)).abs()).relu()


def compute_autocorrelation(power: Tensor, order: int) -> Tensor:
    """Return lags 0 to `order` (order + 1, frame_count) of the spectra `power` (frame_count, bin_count)."""
    return torch.fft.irfft(power)[:, : order + 1].T


def compute_prediction_error_filter(correlation: Tensor, config: LinearPredictionConfig) -> Tensor:
    """Return the coefficients of A(z) for the autocorrelation `correlation`; both are (order + 1, frame_count).

    This is the Levinson-Durbin recursion, regularized by `config`.
    """
    correlation = (correlation / (correlation[0] * (1 + config.noise_floor) + 1e-10)).contiguous()
    polynomial, error = torch.ones_like(correlation[:1]), torch.ones_like(correlation[0])
    for step in range(1, len(correlation)):
        reflection = -(polynomial.flip(0) * correlation[1 : step + 1]).sum(0) / error
        reflection = reflection.clamp(-config.max_reflection, config.max_reflection)
        polynomial = nn.functional.pad(polynomial, (0, 0, 0, 1))
        polynomial, error = polynomial + reflection * polynomial.flip(0), error * (1 - reflection.square())
    return polynomial


class HammingFeatures(Features):
    """Features of frames that are pre-emphasized individually and multiplied by a Hamming window, as in HTK.

    `fft_size` is large enough that the autocorrelation does not wrap around within `max_lag` samples.
    """

    taper: Tensor

    def __init__(
        self, config: CepstralConfig | PitchConfig | FormantsConfig, dim: int, preemphasis: float, max_lag: int = 0
    ) -> None:
        super().__init__(config, config.sample_rate, config.window_ms, config.hop_ms, dim)
        self.preemphasis, self.fft_size = preemphasis, 1 << (self.window + max_lag - 1).bit_length()
        taper = torch.hamming_window(self.window, periodic=False) * FULL_SCALE
        self.register_buffer("taper", nn.functional.pad(taper, (0, self.fft_size - self.window)), persistent=False)

    def compute_tapered_frames(self, samples: Tensor, size: int) -> Tensor:
        """Return the frames (frame_count, size) of `samples` (sample_count,), zero-padded from the window to `size`."""
        padded = nn.functional.pad(samples, (1, size - self.window))
        emphasized = torch.sub(padded[1:], padded[:-1], alpha=self.preemphasis)
        taper = self.taper[:size].to(samples)
        frames = emphasized.unfold(0, size, self.hop) * taper
        frames[:, 0] = self.split_frames(samples)[:, 0] * (taper[0] * (1 - self.preemphasis))
        return frames

    def compute_power(self, samples: Tensor) -> Tensor:
        """Return the power spectra (frame_count, fft_size // 2 + 1) of `samples` (sample_count,)."""
        return compute_power_spectrum(self.compute_tapered_frames(samples, self.fft_size))

    def fit_all_pole_model(self, samples: Tensor, order: int, config: LinearPredictionConfig) -> Tensor:
        """Return `compute_prediction_error_filter` of the frames of `samples` (sample_count,), in `config`'s dtype."""
        if not config.use_float64:
            return compute_prediction_error_filter(compute_autocorrelation(self.compute_power(samples), order), config)
        samples = (samples.cpu() if samples.is_mps else samples).double()  # MPS has no float64
        frames = self.compute_tapered_frames(samples, self.window)  # for so few lags, products beat a float64 FFT
        lags = [torch.linalg.vecdot(frames[:, lag:], frames[:, : self.window - lag]) for lag in range(order + 1)]
        return compute_prediction_error_filter(torch.stack(lags), config)

    def compute_log_energy(self, samples: Tensor) -> Tensor:
        """Return the log energy (frame_count,) of `samples` (sample_count,), before pre-emphasis and windowing."""
        return 2 * (torch.linalg.vector_norm(self.split_frames(samples), dim=1) * FULL_SCALE).clamp(min=1e-10).log()
