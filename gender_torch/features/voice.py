"""Pitch and formants, as log frequencies averaged over the neighboring voiced frames."""

import math
from typing import Any

import torch
from torch import Tensor

from gender_torch.features.config import FormantsConfig, PitchConfig
from gender_torch.features.spectra import (
    MIN_POWER,
    HammingFeatures,
    compute_power_spectrum,
    convert_decibels_to_nats,
)
from gender_torch.tensors.packing import compute_distance_from_max, get_row_bounds
from gender_torch.tensors.precision import get_accumulator_dtype

UNVOICED_WEIGHT = 1e-6  # keeps the weighted mean defined in a clip with no voiced frame


class VoicedFeatures(HammingFeatures):
    """The frame values are `dim` log frequencies, a flag for whether they were found, and the log energy."""

    config: PitchConfig | FormantsConfig

    def finalize_features(self, values: Tensor, lengths: Tensor) -> Tensor:
        voicing, device = self.config.voicing, values.device
        is_loud = compute_distance_from_max(values[:, -1], lengths) < convert_decibels_to_nats(voicing.energy_range_db)
        (starts, last_rows), rows = get_row_bounds(lengths, device), torch.arange(len(values), device=device)
        ends, context = last_rows + 1, round(voicing.context_seconds * self.sample_rate / self.hop)
        log_frequencies = values[:, :-2].to(get_accumulator_dtype(device))
        # Estimates at the edges of a vowel are outliers, which differ from those two frames away.
        neighbors = torch.stack([log_frequencies[(rows + offset).clamp(starts, last_rows)] for offset in (-2, 2)])
        is_stable = (neighbors - log_frequencies).abs().amax((0, 2)) < voicing.max_log_frequency_change
        weights = (values[:, -2] * is_loud * is_stable)[:, None] + UNVOICED_WEIGHT
        sums = torch.cat([log_frequencies * weights, weights], 1).cumsum(0)
        sums = torch.cat([sums.new_zeros(1, self.dim + 1), sums])
        local_sums = sums[torch.minimum(rows + context + 1, ends)] - sums[torch.maximum(rows - context, starts)]
        local_sums += (sums[ends] - sums[starts]) / (ends - starts)[:, None]  # the clip's mean, as one more frame
        return (local_sums[:, :-1] / local_sums[:, -1:]).to(values)


class Pitch(VoicedFeatures):
    """log F0, from the peak of the autocorrelation divided by the window's. The arguments are `PitchConfig`'s."""

    config: PitchConfig

    def __init__(self, sample_rate: int = PitchConfig.sample_rate, **settings: Any) -> None:
        config = PitchConfig(sample_rate, **settings)
        super().__init__(config, 1, preemphasis=0, max_lag=sample_rate // config.min_frequency)
        if self.window < 2 * sample_rate // config.min_frequency:
            raise ValueError(f"window_ms={config.window_ms} must span two periods of {config.min_frequency} Hz")

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        config = self.config
        min_lag, max_lag = self.sample_rate // config.max_frequency, self.sample_rate // config.min_frequency
        power = self.compute_power(samples)
        power[:, : 1 + config.min_frequency * self.fft_size // self.sample_rate] = 0  # DC and low-frequency noise
        window_correlation = torch.fft.irfft(torch.fft.rfft(self.taper).abs() ** 2)[: max_lag + 1]
        correlation = torch.fft.irfft(power)[:, : max_lag + 1] / window_correlation
        log_periods = torch.arange(min_lag, max_lag + 1, device=samples.device).log()
        normalized = correlation[:, min_lag:] / correlation[:, :1].clamp(min=MIN_POWER)
        # Multiples of the period correlate equally well, so longer periods are penalized.
        peaks, peak_indices = (normalized - config.period_penalty * (log_periods - log_periods[0])).max(1)
        log_frequencies = math.log(self.sample_rate) - log_periods[peak_indices]
        return torch.stack([log_frequencies, peaks > config.voicing_threshold, self.compute_log_energy(samples)], 1)


class Formants(VoicedFeatures):
    """log F1, F2 and F3: the first three peaks of the all-pole spectrum. The arguments are `FormantsConfig`'s."""

    config: FormantsConfig

    def __init__(self, sample_rate: int = FormantsConfig.sample_rate, **settings: Any) -> None:
        config = FormantsConfig(sample_rate, **settings)
        super().__init__(config, 3, config.preemphasis, max_lag=config.order)

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        polynomial = self.fit_all_pole_model(samples, self.config.order, self.config.prediction).to(samples)
        inverse = compute_power_spectrum(polynomial.T, self.fft_size)
        peak_counts = ((inverse[:, 1:-1] < inverse[:, :-2]) & (inverse[:, 1:-1] <= inverse[:, 2:])).cumsum(1)
        peak_numbers = torch.arange(1, self.dim + 1, device=samples.device).repeat(len(peak_counts), 1)
        log_frequencies = ((1 + torch.searchsorted(peak_counts, peak_numbers)) * self.sample_rate / self.fft_size).log()
        is_found = peak_counts[:, -1:] >= self.dim
        return torch.cat([log_frequencies, is_found, self.compute_log_energy(samples)[:, None]], 1)
