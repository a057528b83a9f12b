"""Features for the classifiers that are built on ICA bases."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gender_torch.features.config import FilterEnergiesConfig, SegmentsConfig
from gender_torch.features.filter_bank import FilterBank
from gender_torch.features.framing import Features
from gender_torch.ica.segments import apply_preemphasis
from gender_torch.tensors.device import get_device_policy
from gender_torch.tensors.packing import PackedSequences


class Segments(Features):
    """`size` pre-emphasized samples every `hop` samples, with each clip at unit power as in `SegmentPool`.

    The arguments are the fields of `SegmentsConfig`.
    """

    config: SegmentsConfig

    def __init__(self, sample_rate: int = SegmentsConfig.sample_rate, **settings: Any) -> None:
        config = SegmentsConfig(sample_rate, **settings)
        # One extra sample for the pre-emphasis, and half a sample so that truncation gives the exact counts.
        window_ms, hop_ms = 1000 * (config.size + 1.5) / sample_rate, 1000 * (config.hop + 0.5) / sample_rate
        super().__init__(config, sample_rate, window_ms, hop_ms, config.size)

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        return apply_preemphasis(self.split_frames(samples), self.config.preemphasis)

    def finalize_features(self, values: Tensor, lengths: Tensor) -> Tensor:
        return values * compute_clip_power(values.square().mean(1), lengths).rsqrt()


class FilterEnergies(Features):
    """The log energy of each ICA filter's output in each frame, relative to the clip's mean.

    The arguments are the fields of `FilterEnergiesConfig`. The buffer `filters` (size, size) has one filter per row,
    and is the identity until it is set from `Infomax.filters`.
    """

    config: FilterEnergiesConfig
    filters: Tensor

    def __init__(self, sample_rate: int = FilterEnergiesConfig.sample_rate, **settings: Any) -> None:
        config = FilterEnergiesConfig(sample_rate, **settings)
        super().__init__(config, sample_rate, config.window_ms, config.hop_ms, config.size)
        if self.window <= config.size:
            raise ValueError(f"window_ms={config.window_ms} must span more than size={config.size} samples")
        self.register_buffer("filters", torch.eye(config.size))

    def packed(self, clips: Sequence[Tensor]) -> PackedSequences:
        bank = FilterBank.from_tensors(self.filters, clips)
        if bank is None:
            return super().packed(clips)
        lengths = torch.tensor([self.count_frames(len(clip)) for clip in clips])
        energies = self.filters.new_zeros(int(lengths.sum()), self.dim)
        for clip, clip_energies in zip(clips, energies.split(lengths.tolist()), strict=True):
            samples = apply_preemphasis(clip, self.config.preemphasis)
            bank.add_energies(samples, self.window - self.dim, self.hop, clip_energies)
        return PackedSequences(self.finalize_features(energies, lengths), lengths)

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        # Overlapping frames share blocks of segments, whose energies are computed once.
        segments_per_frame = self.window - self.dim
        block_size = math.gcd(segments_per_frame, self.hop)
        segments = apply_preemphasis(samples, self.config.preemphasis).unfold(0, self.dim, 1)
        blocks = segments[: len(segments) // block_size * block_size].unflatten(0, (-1, block_size))
        batch_size = -(-get_device_policy(samples.device).filter_segment_count // block_size)
        batches = blocks.split(min(batch_size, len(blocks)))
        energies = torch.cat([(batch.contiguous() @ self.filters.T).square().sum(1) for batch in batches])
        return energies.unfold(0, segments_per_frame // block_size, self.hop // block_size).sum(2) / segments_per_frame

    def finalize_features(self, values: Tensor, lengths: Tensor) -> Tensor:
        return (values / compute_clip_power(values.mean(1), lengths) + self.config.energy_floor).log()


def compute_clip_power(powers: Tensor, lengths: Tensor) -> Tensor:
    """Return for each frame (frame_count, 1) the mean of its clip's nonzero `powers` (frame_count,), or 1 if none.

    `lengths` (clip_count,) are the clips' frame counts.
    """
    lengths = lengths.to(powers.device, non_blocking=True)
    total, count = torch.segment_reduce(torch.stack([powers, powers.sign()], 1), "sum", lengths=lengths, unsafe=True).T
    mean = torch.where(total > 0, total / count.clamp_min(1), 1)
    return mean.repeat_interleave(lengths, output_size=len(powers))[:, None]
