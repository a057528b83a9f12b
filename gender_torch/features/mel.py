"""Log mel spectra relative to the local maximum power: the input of the encoder and the speech detector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gender_torch.features.config import LogMelConfig
from gender_torch.features.cpu import FusedFeatures, compress_columns
from gender_torch.features.framing import Features
from gender_torch.features.spectra import (
    MIN_POWER,
    build_triangular_filters,
    compute_power_spectrum,
    convert_hertz_to_mel,
)
from gender_torch.tensors.packing import compute_sliding_max

MIN_LEVEL_POWER = 1e-20  # −200 dB, the level of digital silence


class LogMel(Features):
    """log(band power / sliding maximum of frame power + `power_floor`), scaled to about ±2.

    The arguments are the fields of `LogMelConfig`. A maximum, unlike a mean, does not depend on the silence around
    a word. The default window is long enough to resolve the harmonics of a low voice. With `append_level`, a last
    column has the frame's absolute level in the bands, in dB relative to full scale.
    """

    config: LogMelConfig
    taper: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int = LogMelConfig.sample_rate, **settings: Any) -> None:
        config = LogMelConfig(sample_rate, **settings)
        super().__init__(config, sample_rate, config.window_ms, config.hop_ms, config.bands + config.append_level)
        self.fft_size = 1 << (self.window - 1).bit_length()
        mels = convert_hertz_to_mel(torch.fft.rfftfreq(self.fft_size, 1 / sample_rate))
        max_frequency = config.max_nyquist_fraction * sample_rate / 2
        low, high = convert_hertz_to_mel(torch.tensor([config.min_frequency, max_frequency]))
        filters = build_triangular_filters((mels - low) / (high - low), config.bands)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("taper", torch.hann_window(self.window), persistent=False)

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        return compute_power_spectrum(self.split_frames(samples) * self.taper, self.fft_size) @ self.filters

    def build_fused_features(self) -> FusedFeatures | None:
        config = self.config
        if config.power_floor < MIN_POWER:  # the kernel's logarithm needs a normal number
            return None
        level_scale = 2 / (float(self.taper.square().sum()) * self.fft_size)
        return FusedFeatures(
            config.type,
            self,
            [0, MIN_POWER, config.power_floor, config.log_offset, config.log_divisor, level_scale, MIN_LEVEL_POWER],
            column_count=config.bands,
            filter_count=config.bands,
            order=len(config.peak_distances),
            distances=np.array([*config.peak_distances, 0]),
            **compress_columns("filter", self.filters),
        )

    def finalize_features(self, values: Tensor, lengths: Tensor) -> Tensor:
        config = self.config
        frame_power = values.sum(1)
        peak_power = compute_sliding_max(frame_power + MIN_POWER, lengths, config.peak_distances)
        log_power = (values / peak_power[:, None]).add_(config.power_floor).log_()
        log_power = log_power.add_(config.log_offset).div_(config.log_divisor)
        if not config.append_level:
            return log_power
        mean_square = frame_power / (self.taper.square().sum() * (self.fft_size / 2))
        return torch.cat([log_power, 10 * (mean_square + MIN_LEVEL_POWER).log10()[:, None]], 1)
