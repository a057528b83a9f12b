"""The base class of feature sets, which frames a batch of clips in cache-sized blocks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from gender_torch.features.config import WaveformConfig
from gender_torch.features.cpu import FusedFeatures
from gender_torch.features.silence import find_signal_spans
from gender_torch.hmm.operations import is_tracked
from gender_torch.schema import Config
from gender_torch.tensors.device import DevicePolicy, get_device_policy
from gender_torch.tensors.packing import PackedSequences, batch_by_size, concatenate_ranges, remove_padding
from gender_torch.tensors.precision import full_precision

MAX_WINDOW_SAMPLE_COUNT = 1 << 15
# Matrix products round their remainder rows differently. Padding the frame count to a multiple of this keeps a
# clip's features bit-identical in every batch.
FRAME_COUNT_MULTIPLE = 32


class Features(nn.Module):
    """Maps samples in [−1, 1] to `dim` values per frame. Frames are `window` samples every `hop` samples, unpadded.

    A subclass takes `sample_rate` and the other fields of its config as arguments, and keeps them in `config`.
    """

    def __init__(self, config: Config, sample_rate: int, window_ms: float, hop_ms: float, dim: int) -> None:
        super().__init__()
        self.config, self.sample_rate, self.dim = config, sample_rate, dim
        self.window, self.hop = int(sample_rate * window_ms / 1000), int(sample_rate * hop_ms / 1000)
        if not 1 <= self.hop <= self.window <= MAX_WINDOW_SAMPLE_COUNT:
            raise ValueError(
                f"window_ms={window_ms} and hop_ms={hop_ms} at {sample_rate} Hz must give "
                f"1 ≤ hop ≤ window ≤ {MAX_WINDOW_SAMPLE_COUNT} samples, got hop {self.hop} and window {self.window}"
            )

    @property
    def frame_rate(self) -> float:
        """Frames per second."""
        return self.sample_rate / self.hop

    @property
    def min_silence_ms(self) -> float | None:
        """The shortest digital silence that a model with these features ignores, or None if it ignores none."""
        return getattr(self.config, "min_silence_ms", None)

    def find_signal_spans(self, samples: np.ndarray) -> np.ndarray:
        """Return the spans [start, end) (span_count, 2) of `samples` (sample_count,) that `remove_silence` keeps."""
        if self.min_silence_ms is None:
            return np.array([[0, len(samples)]])
        return find_signal_spans(samples, round(self.min_silence_ms * self.sample_rate / 1000))

    def remove_silence(self, clip: Tensor) -> Tensor:
        """Return `clip` (sample_count,) without digital silence. Training and scoring call this before `packed`."""
        if self.min_silence_ms is None:
            return clip
        parts = [clip[start:end] for start, end in self.find_signal_spans(clip.float().numpy(force=True)).tolist()]
        return parts[0] if len(parts) == 1 else torch.cat([clip[:0], *parts])

    def compute_frame_values(self, samples: Tensor) -> Tensor:
        """Map `samples` (sample_count,) to the values (frame_count, any) that each depend on one frame only."""
        raise NotImplementedError

    def finalize_features(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Map packed frame `values`, with each clip's frame count in `lengths`, to features (frame_count, dim)."""
        return values

    def build_fused_features(self) -> FusedFeatures | None:
        """Return the CPU kernel that equals `compute_frame_values` and `finalize_features`, if there is one."""
        return None

    @cached_property
    def _fused(self) -> FusedFeatures | None:
        """A subclass that does not define `build_fused_features` itself may have changed what the kernel computes."""
        return self.build_fused_features() if "build_fused_features" in vars(type(self)) else None

    def split_frames(self, samples: Tensor) -> Tensor:
        """Return a view (frame_count, window) of `samples` (sample_count,)."""
        return samples.unfold(0, self.window, self.hop)

    def count_frames(self, sample_count: int) -> int:
        """Return the number of complete frames in `sample_count` samples."""
        return max(0, (sample_count - self.window) // self.hop + 1)

    @full_precision()
    def packed(self, clips: Sequence[Tensor]) -> PackedSequences:
        """Return the features (frame_count, dim) of `clips`, each (sample_count,), and each clip's frame count."""
        if _suits_kernel(clips) and self._fused and (features := self._fused.compute_features(clips)):
            return features
        batches = batch_by_size(clips, len, get_device_policy(clips[0].device).feature_sample_count)
        values, lengths = zip(*map(self._extract_batch, batches), strict=True)
        return PackedSequences(torch.cat(values), torch.cat(lengths))

    def _extract_batch(self, clips: Sequence[Tensor]) -> PackedSequences:
        sample_counts, device = np.array([clip.shape[0] for clip in clips]), clips[0].device
        frame_counts = np.maximum(0, (sample_counts - self.window) // self.hop + 1)
        lengths, policy = torch.from_numpy(frame_counts), get_device_policy(device)
        if not frame_counts.any():
            return PackedSequences(clips[0].new_zeros(0, self.dim), lengths)
        # Clips start at multiples of the hop, so that their concatenation is framed as one signal.
        # Frames that overlap two clips are dropped afterwards.
        hop_counts = -(-sample_counts // self.hop)
        padding_counts = (hop_counts * self.hop - sample_counts).tolist()
        padding_counts[-1] += _count_padding_frames(int(hop_counts.sum()), policy) * self.hop + self.window - self.hop
        paddings = clips[0].new_zeros(sum(padding_counts)).split_with_sizes(padding_counts)
        samples = torch.cat([part for pair in zip(clips, paddings, strict=True) for part in pair])
        block_hop = policy.feature_frame_count * self.hop
        block_starts = range(0, len(samples) - self.window + 1, block_hop)
        blocks = (samples[start : start + block_hop - self.hop + self.window] for start in block_starts)
        values = torch.cat([self.compute_frame_values(block) for block in blocks])
        rows = concatenate_ranges(torch.from_numpy(hop_counts.cumsum() - hop_counts), lengths, device)
        return PackedSequences(self.finalize_features(values.index_select(0, rows), lengths), lengths)

    def forward(self, samples: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map padded `samples` (batch, sample_count), with their `lengths` (batch,), to features and frame counts.

        The features are (batch, frame_count, dim), padded with zeros.
        """
        features = self.packed(remove_padding(samples, lengths))
        return pad_sequence(features.to_list(), batch_first=True), features.lengths


def _suits_kernel(clips: Sequence[Tensor]) -> bool:
    """Whether `clips` are plain float32 vectors on the CPU, which no derivative or compiler follows."""
    is_plain = all(type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.dim() == 1 for x in clips)
    return is_plain and not is_tracked(clips)


def _count_padding_frames(frame_count: int, policy: DevicePolicy) -> int:
    """Return the frames to append to `frame_count`, so that the last block has a size that `policy` allows."""
    remainder = frame_count % policy.feature_frame_count
    if policy.min_padded_frame_count is None or not remainder:
        return -remainder % FRAME_COUNT_MULTIPLE
    return max(policy.min_padded_frame_count, 1 << (remainder - 1).bit_length()) - remainder


class Waveform(Features):
    """One sample per frame, so that the feature cache can store decoded audio."""

    def __init__(self, sample_rate: int, min_silence_ms: float | None = None) -> None:
        period_ms = 1500 / sample_rate  # 1.5 samples, which is truncated to 1
        super().__init__(WaveformConfig(sample_rate, min_silence_ms), sample_rate, period_ms, period_ms, 1)

    def packed(self, clips: Sequence[Tensor]) -> PackedSequences:
        return PackedSequences.from_list([clip[:, None] for clip in clips])
