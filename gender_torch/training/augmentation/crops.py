"""Random crops of clips, with the values that each of their frames has been assigned."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch.features.mel import LogMel
from gender_torch.features.spectra import MIN_POWER
from gender_torch.tensors.packing import get_start_rows
from gender_torch.training.augmentation.sampler import BatchRandomSampler


class Crops(NamedTuple):
    samples: Tensor  # (crop_count, sample_count), with a margin for the longest window of a pitch shift
    clip_indices: Tensor  # (crop_count,)
    rows: Tensor  # (crop_count, frame_count): each frame's row in a table of all clips' frames; −1 outside its clip


class CropSampler:
    """Samples crops of `clips`, each (sample_count,), with probabilities proportional to `weights` (clip_count,).

    If `weights` are on an accelerator, the clips are copied there, so that sampling needs no synchronization. On the
    CPU they stay where they are, which may be a memory map.
    """

    def __init__(self, features: LogMel, clips: Sequence[Tensor], weights: Tensor) -> None:
        self.features, self.weights, device = features, weights, weights.device
        masks = [detect_active_frames(features, clip.to(device)) for clip in clips]
        self.clips, self.is_active = clips, torch.cat(masks)
        self.device_samples = None if weights.is_cpu else torch.cat(list(clips)).to(device)
        self.active_frames = torch.cat([mask.nonzero()[:, 0] for mask in masks])
        # The columns are samples, frames and active frames.
        self.counts = torch.tensor([[len(c), len(m), int(m.sum())] for c, m in zip(clips, masks, strict=True)]).to(
            device
        )
        self.starts = get_start_rows(self.counts)

    def sample_crops(self, sampler: BatchRandomSampler, frame_count: int, weights: Tensor | None = None) -> Crops:
        """Return crops of `frame_count` frames. Each contains an active frame, and is zero beyond its clip.

        `weights` replace those of the first clips, and exclude the others.
        """
        hop, size = self.features.hop, 2 * self.features.fft_size
        clip_indices = sampler.sample_indices(self.weights if weights is None else weights)
        frame_fraction, offset_fraction, shift = sampler.sample_uniform(size=3).double().T
        starts, counts = self.starts[clip_indices].T, self.counts[clip_indices].T
        first_frames = self.active_frames[starts[2] + (frame_fraction * counts[2]).long()]
        first_frames = first_frames - ((0.2 + 0.6 * offset_fraction) * frame_count).long()
        first_samples = ((first_frames + shift - 0.5) * hop).long() + (self.features.window - size) // 2
        positions = _get_positions(first_samples, (frame_count - 1) * hop + size, counts[0])
        if self.device_samples is None:
            pairs = zip(clip_indices.tolist(), positions, strict=True)
            samples = torch.stack([self.clips[index].take(clip_positions) for index, clip_positions in pairs])
        else:
            samples = self.device_samples.take(positions + starts[0, :, None])
        frames = _get_positions(first_frames, frame_count, counts[1])
        return Crops(samples.mul_(positions >= 0), clip_indices, frames + starts[1, :, None] * (frames >= 0))


def _get_positions(firsts: Tensor, length: int, counts: Tensor) -> Tensor:
    """Return firsts + [0, length) as (crop_count, length), and −1 outside [0, counts)."""
    positions = firsts[:, None] + torch.arange(length, device=firsts.device)
    return positions.clamp_min_(-1).masked_fill_(positions >= counts[:, None], -1)


def gather_frame_values(table: Tensor, rows: Tensor) -> Tensor:
    """Return the elements of `table` (row_count,) at the `rows` of `Crops`, and zero outside the clips."""
    return table.take(rows) * (rows >= 0)


def detect_active_frames(features: LogMel, clip: Tensor) -> Tensor:
    """Return the mask (frame_count,) of the frames of `clip` (sample_count,) whose level exceeds two thresholds.

    They are 30 dB below the peak, and one third of the distance in dB from the 5th percentile to the peak.
    """
    level = features.compute_frame_values(F.pad(clip, (0, features.window)))[:, 3:].sum(1).add(MIN_POWER).log10()
    peak = level.max()
    return level >= torch.maximum(peak - 3, level.quantile(0.05).lerp(peak, 1 / 3))
