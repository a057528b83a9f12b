"""A small transformer that rescores the windows of speech whose class the main network leaves uncertain."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.features.mel import LogMel
from gender_torch.features.whisper_encoder import TransformerLayer
from gender_torch.models.config import RefinerConfig
from gender_torch.models.quantization import QuantizedLinear
from gender_torch.tensors.device import is_accelerator
from gender_torch.tensors.packing import (
    PaddedLayout,
    concatenate_ranges,
    copy_to_device,
    gather_rows,
    get_sequence_indices,
    get_start_rows,
)

PATCH_FRAME_COUNT = 5  # the first frames of a step, which two convolutions of size 3 reduce to one vector


class Window(NamedTuple):
    clip_index: int
    start_frame: int
    frame_count: int


class RefinerNetwork(nn.Module):
    """Whisper's encoder architecture, evaluated at fewer frames, with one logit for each."""

    def __init__(self, config: RefinerConfig, linear_class: Callable[..., nn.Module] = QuantizedLinear) -> None:
        super().__init__()
        width = config.width
        self.conv1, self.conv2 = linear_class(3 * config.features.bands, width), linear_class(3 * width, width)
        self.positions = nn.Parameter(torch.zeros(config.window_step_count, width))
        self.layers = nn.ModuleList(
            TransformerLayer(width, config.head_count, config.head_width, feed_forward_width, linear_class)
            for feed_forward_width in config.feed_forward_widths
        )
        self.head = linear_class(width, 1)

    def embed_patches(self, patches: Tensor, step_counts: Tensor) -> Tensor:
        """Map the packed `patches` (step_count, PATCH_FRAME_COUNT, band_count) to (step_count, width).

        `step_counts` (window_count,) are the lengths of the windows, on the CPU.
        """
        # Inference pads to a constant length, so that a window's rounding does not depend on its batch.
        max_length = len(self.positions) if torch.is_inference_mode_enabled() else None
        layout = PaddedLayout.from_lengths(step_counts, patches.device, max_length)
        positions = gather_rows(self.positions, layout.padded_rows % layout.is_row.shape[1])
        hidden = F.gelu(self.conv1(patches.unfold(1, 3, 1).mT.flatten(2)))
        hidden = F.gelu(self.conv2(hidden.flatten(1))) + positions
        for layer in self.layers:
            hidden = layer(hidden, layout)
        return hidden - positions

    def forward(self, patches: Tensor, step_counts: Tensor) -> Tensor:
        """Return the logits (step_count,) of the first class. The arguments are `embed_patches`'s."""
        return self.head(self.embed_patches(patches, step_counts))[:, 0]


class Refiner(nn.Module):
    """Rescores frames that are `hop` samples apart. A window that it scores costs several times the rest of a model."""

    def __init__(self, config: RefinerConfig, hop: int) -> None:
        super().__init__()
        self.config, self.hop = config, hop
        self.features, self.network = LogMel(**vars(config.features)), RefinerNetwork(config).requires_grad_(False)
        self.frames_per_step, remainder = divmod(config.step_frame_count * self.features.hop, hop)
        if remainder:
            raise ValueError(f"the refiner's step must be a multiple of hop={hop} samples")

    def forward(self, log_emissions: Tensor, clips: Sequence[Tensor], lengths: Tensor, is_speech: Tensor) -> Tensor:
        """Return `log_emissions` (2, frame_count, state_count), moved towards `network`'s logits in uncertain windows.

        `clips`, each (sample_count,), have the frame counts `lengths`, and `is_speech` is (frame_count,). The weight of
        the logits falls continuously to zero as the mean margin of a window's speech reaches `config.max_margin`, so
        rounding cannot change a result by much. An accelerator scores every window, which avoids a synchronization.
        """
        config, device, windows = self.config, log_emissions.device, self._split_windows(lengths)
        if not windows:
            return log_emissions
        margins, frame_counts = torch.sub(*log_emissions.amax(2)), torch.tensor([x.frame_count for x in windows])
        # `torch.segment_reduce` has no second derivative.
        layout = PaddedLayout.from_lengths(frame_counts, device, config.window_step_count * self.frames_per_step)
        sums, speech_counts = layout.pad_rows(torch.stack([margins * is_speech, is_speech], 1)).sum(1).T
        uncertainties = (config.max_margin - sums.abs() / speech_counts.clamp(min=1)) / config.fade_margin
        weights = config.weight * uncertainties.clamp(0, 1) * (speech_counts > 0)
        indices = torch.arange(len(windows)) if is_accelerator(device) else weights.nonzero()[:, 0]
        if not len(indices):
            return log_emissions
        logits = self._score_windows(clips, [windows[index] for index in indices.tolist()])
        rows = concatenate_ranges(get_start_rows(frame_counts)[indices], frame_counts[indices], device)
        frame_weights = gather_rows(weights, get_sequence_indices(frame_counts, device))
        changes = (margins.index_copy(0, rows, logits) - margins) * frame_weights
        return torch.stack([log_emissions[0] + changes[:, None], log_emissions[1]])

    def _split_windows(self, lengths: Tensor) -> list[Window]:
        """Divide each of the clips with `lengths` into the fewest windows of about equal, whole numbers of steps."""
        windows = []
        for clip_index, length in enumerate(lengths.tolist()):
            step_count = -(-length // self.frames_per_step)
            count = -(-step_count // self.config.window_step_count)
            starts = [index * step_count // count * self.frames_per_step for index in range(count)]
            windows += [Window(clip_index, start, end - start) for start, end in pairwise([*starts, length])]
        return windows

    def _score_windows(self, clips: Sequence[Tensor], windows: Sequence[Window]) -> Tensor:
        """Return the logit of each frame of `windows`, concatenated."""
        overlap = self.features.window - self.features.hop
        values, lengths = self.features.packed(
            [clips[index][start * self.hop : (start + count) * self.hop + overlap] for index, start, count in windows]
        )
        frame_counts, device = torch.tensor([window.frame_count for window in windows]), values.device
        step_counts = -(-frame_counts // self.frames_per_step)
        steps = concatenate_ranges(torch.zeros_like(step_counts), step_counts)
        windows_of_steps = get_sequence_indices(step_counts, steps.device)
        rows = steps[:, None] * self.config.step_frame_count + torch.arange(PATCH_FRAME_COUNT)
        rows = rows.minimum(lengths[windows_of_steps, None] - 1) + get_start_rows(lengths)[windows_of_steps, None]
        logits = self.network(gather_rows(values, copy_to_device(rows, device)), step_counts)
        frames = concatenate_ranges(get_start_rows(step_counts) * self.frames_per_step, frame_counts, device)
        return gather_rows(logits, frames // self.frames_per_step)
