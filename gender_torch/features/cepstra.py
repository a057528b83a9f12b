"""HTK's cepstral features: c1 to cN and normalized log energy, followed by their deltas."""

import math
from typing import Any

import torch
from torch import Tensor

from gender_torch.features.config import CepstralConfig, LPCCConfig, MFCCConfig
from gender_torch.features.cpu import FusedFeatures, compress_columns, convert_table
from gender_torch.features.spectra import (
    FULL_SCALE,
    MIN_POWER,
    HammingFeatures,
    build_triangular_filters,
    convert_decibels_to_nats,
    convert_hertz_to_mel,
)
from gender_torch.tensors.packing import compute_distance_from_max, get_row_bounds


class Cepstra(HammingFeatures):
    """Liftering, energy normalization and deltas. `dim` is 2 × (`config.cepstra` + 1)."""

    config: CepstralConfig
    lifter: Tensor

    def __init__(self, config: CepstralConfig, max_lag: int = 0) -> None:
        super().__init__(config, 2 * (config.cepstra + 1), config.preemphasis, max_lag)
        lifter = 1 + config.lifter / 2 * torch.sin(math.pi * torch.arange(1, config.cepstra + 1) / config.lifter)
        self.register_buffer("lifter", lifter, persistent=False)

    def compute_cepstra(self, samples: Tensor) -> Tensor:
        """Map `samples` (sample_count,) to coefficients (frame_count, cepstra), before liftering."""
        raise NotImplementedError

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        cepstra = self.compute_cepstra(samples) * self.lifter
        return torch.cat([cepstra, self.compute_log_energy(samples)[:, None]], 1)

    def get_kernel_constants(self) -> list[float]:
        """Return the `constants` of `FusedFeatures` that all cepstra have."""
        energy_range = convert_decibels_to_nats(self.config.energy_range_db)
        return [self.preemphasis, MIN_POWER, FULL_SCALE**2, energy_range, self.config.energy_scale]

    def finalize_features(self, values: Tensor, lengths: Tensor) -> Tensor:
        energy_range = convert_decibels_to_nats(self.config.energy_range_db)
        energy = 1 - self.config.energy_scale * compute_distance_from_max(values[:, -1], lengths).clamp(
            max=energy_range
        )
        values = torch.cat([values[:, :-1], energy[:, None]], 1)
        return torch.cat([values, compute_deltas(values, lengths, self.config.delta_window)], 1)


class MFCC(Cepstra):
    """HTK's MFCC_E_D. The arguments are the fields of `MFCCConfig`."""

    config: MFCCConfig
    filters: Tensor
    cosines: Tensor

    def __init__(self, sample_rate: int = MFCCConfig.sample_rate, **settings: Any) -> None:
        super().__init__(config := MFCCConfig(sample_rate, **settings))
        channels = config.channels
        if not 1 <= config.cepstra < channels:
            raise ValueError(f"cepstra={config.cepstra} must be at least 1 and less than channels={channels}")
        mels = convert_hertz_to_mel(torch.linspace(0, sample_rate / 2, self.fft_size // 2 + 1, dtype=torch.float64))
        angles = math.pi / channels * (torch.arange(channels)[:, None] + 0.5) * torch.arange(1, config.cepstra + 1)
        self.register_buffer("filters", build_triangular_filters(mels / mels[-1], channels).float(), persistent=False)
        self.register_buffer("cosines", math.sqrt(2 / channels) * angles.cos(), persistent=False)

    def compute_cepstra(self, samples: Tensor) -> Tensor:
        power = self.compute_power(samples)
        return (self.filters.T @ power.clamp(min=MIN_POWER).sqrt_().T).clamp(min=1).log().T @ self.cosines

    def build_fused_features(self) -> FusedFeatures:
        return FusedFeatures(
            self.config.type,
            self,
            self.get_kernel_constants(),
            column_count=self.config.cepstra,
            filter_count=self.config.channels,
            delta_window=self.config.delta_window,
            **compress_columns("filter", self.filters),
            **compress_columns("cepstrum", self.cosines * self.lifter),
        )


class LPCC(Cepstra):
    """The cepstrum of each frame's all-pole model: HTK's LPCEPSTRA_E_D. The arguments are `LPCCConfig`'s fields."""

    config: LPCCConfig

    def __init__(self, sample_rate: int = LPCCConfig.sample_rate, **settings: Any) -> None:
        config = LPCCConfig(sample_rate, **settings)
        super().__init__(config, max_lag=config.order)
        if not 1 <= config.cepstra <= config.order < self.window:
            raise ValueError(
                f"order={config.order} must be at least cepstra={config.cepstra}, "
                f"and less than the window's {self.window} samples"
            )

    def compute_cepstra(self, samples: Tensor) -> Tensor:
        polynomial = self.fit_all_pole_model(samples, self.config.order, self.config.prediction)[1:]
        scaled = polynomial[:0]  # n·c(n) = −n·a(n) − Σ k·c(k)·a(n − k)
        for n in range(self.config.cepstra):
            scaled = torch.cat([scaled, -((n + 1) * polynomial[n] + (scaled * polynomial[:n].flip(0)).sum(0))[None]])
        return (scaled.T / torch.arange(1, len(scaled) + 1, device=scaled.device)).to(samples)

    def build_fused_features(self) -> FusedFeatures | None:
        config, prediction = self.config, self.config.prediction
        if not prediction.use_float64:
            return None
        return FusedFeatures(
            config.type,
            self,
            [*self.get_kernel_constants(), prediction.noise_floor, prediction.max_reflection],
            column_count=config.cepstra,
            order=config.order,
            delta_window=config.delta_window,
            cepstrum_weights=convert_table(self.lifter),
        )


def compute_deltas(values: Tensor, lengths: Tensor, window: int) -> Tensor:
    """Return the regression slopes of packed `values` (frame_count, dim) over ±`window` frames.

    `lengths` (clip_count,) are the clips' frame counts. The first and last frames of a clip are repeated.
    """
    first_rows, last_rows = get_row_bounds(lengths, values.device)
    rows = torch.arange(len(values), device=values.device)

    def compute_difference(distance: int) -> Tensor:
        later = values.index_select(0, torch.minimum(rows + distance, last_rows))
        return later.sub_(values.index_select(0, torch.maximum(rows - distance, first_rows)))

    total = compute_difference(1)
    for distance in range(2, window + 1):
        total.add_(compute_difference(distance), alpha=distance)
    return total.mul_(1 / (2 * sum(distance**2 for distance in range(1, window + 1))))
