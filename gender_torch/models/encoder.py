"""A small network over packed frames: convolutions along frequency, then dilated convolutions along time."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.models.config import EncoderConfig
from gender_torch.models.encoder_cpu import run_encoder
from gender_torch.tensors.device import ACCELERATOR_POLICY, get_device_policy
from gender_torch.tensors.packing import concatenate_ranges, copy_to_device, gather_rows, get_neighbor_rows


class BandConvolution(nn.Linear):
    """A convolution over `kernel_size` adjacent bands, followed by ReLU. Its weight is a matrix, as Muon requires."""

    def __init__(self, input_count: int, output_count: int, kernel_size: int = 1) -> None:
        super().__init__(kernel_size * input_count, output_count)
        self.kernel_size = kernel_size

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` (frame_count, band_count, input_count) to (frame_count, band_count, output_count)."""
        padding = self.kernel_size // 2
        if not get_device_policy(values.device).use_convolution:
            patches = F.pad(values, (0, 0, padding, padding)).unfold(1, self.kernel_size, 1).mT.flatten(2)
            return F.linear(patches, self.weight, self.bias).relu_()
        weight = self.weight.view(self.out_features, 1, self.kernel_size, -1).permute(0, 3, 1, 2)
        image = F.conv2d(values[None].permute(0, 3, 1, 2), weight, self.bias, padding=(0, padding))  # channels last
        return image.relu_().permute(0, 2, 3, 1).squeeze(0)


class Encoder(nn.Module):
    """Each output frame depends on `context_frame_count` frames on either side, within its clip.

    Each of `config.channels` halves the `dim` bands of three adjacent frames. The result is projected to
    `config.width` values, and each dilation d adds a residual layer over the frames t − d, t and t + d. All of this is
    computed at every `config.stride`-th frame only, whose outputs the frames up to the next one share.
    Input columns after the first `dim` are ignored.
    """

    def __init__(self, dim: int, config: EncoderConfig) -> None:
        super().__init__()
        self.config, self.dim = config, dim
        self.context_frame_count = config.stride * (1 + sum(config.dilations))
        channel_counts, width = [3, *config.channels], config.width
        self.spectral = nn.ModuleList(
            BandConvolution(2 * input_count, output_count, kernel_size=3)
            for input_count, output_count in pairwise(channel_counts)
        )
        self.merge = BandConvolution(-(-dim // 2 ** len(config.channels)) * channel_counts[-1], width)
        self.temporal = nn.ModuleList(BandConvolution(3 * width, width) for _ in config.dilations)
        self.head = nn.Linear(width, config.outputs)

    def _embed_frames(self, image: Tensor) -> Tensor:
        """Map (frame_count, dim, 3) to (frame_count, width). Folding bands into channels is faster than a stride."""
        if padding := -image.shape[1] % 2 ** len(self.spectral):
            image = F.pad(image, (0, 0, 0, padding))
        for layer in self.spectral:
            image = layer(image.unflatten(1, (-1, 2)).flatten(2))
        return self.merge(image.flatten(1)[:, None])[:, 0]

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Map packed `values` (frame_count, dim), with frame counts `lengths`, to (frame_count, config.outputs)."""
        if not len(values):
            return values.new_zeros(0, self.config.outputs)
        if (outputs := run_encoder(self, values, lengths)) is not None:
            return outputs
        # Autograd keeps every activation, so that small blocks would not stay in a CPU's cache anyway.
        policy = ACCELERATOR_POLICY if torch.is_grad_enabled() else get_device_policy(values.device)
        device, stride, block_size = values.device, self.config.stride, policy.encoder_frame_count
        adjacent_rows = get_neighbor_rows(lengths, [1], device)[0]
        if stride > 1:
            is_evaluated = concatenate_ranges(torch.zeros_like(lengths), lengths) % stride == 0
            adjacent_rows = adjacent_rows[copy_to_device(is_evaluated.nonzero()[:, 0], device)]
            lengths = -(-lengths // stride)
        dilated_blocks = [rows.split(block_size) for rows in get_neighbor_rows(lengths, self.config.dilations, device)]
        bands = values[:, : self.dim]
        images = (torch.stack(gather_rows(bands, rows.T).unbind(), -1) for rows in adjacent_rows.split(block_size))
        hidden = torch.cat([self._embed_frames(image) for image in images])
        for layer, blocks in zip(self.temporal, dilated_blocks, strict=True):
            hidden = hidden + torch.cat([layer(gather_rows(hidden, rows).flatten(1)[:, None])[:, 0] for rows in blocks])
        outputs = self.head(hidden)
        return outputs if stride == 1 else gather_rows(outputs, copy_to_device(is_evaluated.cumsum(0) - 1, device))
