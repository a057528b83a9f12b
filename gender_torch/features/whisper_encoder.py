"""The first layers of Whisper's audio encoder (Radford et al., 2022), on a clip's real length.

The parameters have the names of a Hugging Face checkpoint, so that its tensors load unchanged.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.features.config import WhisperEncoderConfig
from gender_torch.features.spectra import compute_power_spectrum
from gender_torch.tensors.packing import PaddedLayout

SAMPLE_RATE = 16000
FFT_SIZE, MEL_HOP = 400, 160
HOP = 2 * MEL_HOP  # samples per output frame
MAX_FRAME_COUNT = 1500  # 30 s, the length of the position table
DYNAMIC_RANGE_DECADES = 8  # of the mel power, below a clip's maximum


class WhisperEncoder(nn.Module):
    """The log mel front end, the two convolutions and the first `layer_count` transformer layers."""

    mel_filters: Tensor
    taper: Tensor

    def __init__(self, config: WhisperEncoderConfig, layer_count: int) -> None:
        super().__init__()
        if config.width % config.head_count:
            raise ValueError(f"width={config.width} must be a multiple of head_count={config.head_count}")
        self.config = config
        self.conv1 = nn.Conv1d(config.band_count, config.width, 3, padding=1)
        self.conv2 = nn.Conv1d(config.width, config.width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(MAX_FRAME_COUNT, config.width)
        sizes = config.width, config.head_count, config.width // config.head_count, config.feed_forward_width
        self.layers = nn.ModuleList(TransformerLayer(*sizes) for _ in range(layer_count))
        self.register_buffer("mel_filters", _build_slaney_filters(config.band_count), persistent=False)
        self.register_buffer("taper", torch.hann_window(FFT_SIZE), persistent=False)
        self.requires_grad_(False)

    def forward(self, samples: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map padded 16 kHz `samples` (batch, sample_count), with `lengths` (batch,), to outputs and frame counts.

        The outputs are (batch, frame_count, layer_count, width): each layer's residual stream, every 20 ms, padded with
        zeros. A clip has `length // 320` frames, which depend on its batch only by rounding. The limit is 30 s.
        """
        lengths = torch.full(samples.shape[:1], samples.shape[1]) if lengths is None else torch.as_tensor(lengths)
        frame_counts, frame_count, device = lengths // HOP, samples.shape[1] // HOP, samples.device
        if not 1 <= frame_count <= MAX_FRAME_COUNT:
            raise ValueError(f"sample_count must be from {HOP} to {HOP * MAX_FRAME_COUNT}, got {samples.shape[1]}")
        samples = samples.where(torch.arange(samples.shape[1], device=device) < lengths.to(device)[:, None], 0)
        layout = PaddedLayout.from_lengths(frame_counts.cpu(), device, frame_count)
        is_mel_frame = layout.is_row.repeat_interleave(2, 1)[..., None]
        hidden = F.gelu(_apply_convolution(self.compute_log_mel(samples, is_mel_frame), self.conv1)) * is_mel_frame
        hidden = F.gelu(_apply_convolution(hidden, self.conv2)) + self.embed_positions.weight[:frame_count]
        hidden, outputs = layout.pack_rows(hidden), []
        for layer in self.layers:
            hidden = layer(hidden, layout)
            outputs.append(layout.pad_rows(hidden))
        return torch.stack(outputs, 2), frame_counts

    def compute_log_mel(self, samples: Tensor, is_frame: Tensor) -> Tensor:
        """Return (batch, mel_frame_count, band_count), which is zero outside `is_frame` (batch, mel_frame_count, 1)."""
        padded = F.pad(F.pad(samples, (0, FFT_SIZE // 2)), (FFT_SIZE // 2, 0), "reflect")
        frames = padded.unfold(1, FFT_SIZE, MEL_HOP)[:, : is_frame.shape[1]]
        power = compute_power_spectrum(frames * self.taper) @ self.mel_filters
        log_power = (power * is_frame).clamp(min=1e-10).log10()
        log_power = log_power.maximum(log_power.amax((1, 2), keepdim=True) - DYNAMIC_RANGE_DECADES)
        return (log_power + 4) / 4 * is_frame


class TransformerLayer(nn.Module):
    """Self-attention and a feed-forward network, each with a layer norm before it and a residual connection."""

    def __init__(
        self,
        width: int,
        head_count: int,
        head_width: int,
        feed_forward_width: int,
        linear_class: Callable[..., nn.Module] = nn.Linear,
    ) -> None:
        super().__init__()
        self.head_count, attention_width = head_count, head_count * head_width
        projections = {f"{name}_proj": linear_class(width, attention_width, bias=name != "k") for name in "qkv"}
        self.self_attn = nn.ModuleDict(projections | {"out_proj": linear_class(attention_width, width)})
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.fc1 = linear_class(width, feed_forward_width)
        self.fc2 = linear_class(feed_forward_width, width)

    def forward(self, hidden: Tensor, layout: PaddedLayout) -> Tensor:
        """Update the packed `hidden` (frame_count, width). A frame attends to its own sequence in `layout`."""
        normalized = self.self_attn_layer_norm(hidden)
        query, key, value = (
            layout.pad_rows(self.self_attn[f"{name}_proj"](normalized))
            .unflatten(2, (self.head_count, -1))
            .movedim(2, 1)
            for name in "qkv"
        )
        scores = query * query.shape[3] ** -0.5 @ key.mT  # `scaled_dot_product_attention` has no second derivative
        context = scores.masked_fill_(~layout.is_row[:, None, None], torch.finfo(scores.dtype).min).softmax(3) @ value
        hidden = hidden + self.self_attn["out_proj"](layout.pack_rows(context.transpose(1, 2).flatten(2)))
        return hidden + self.fc2(F.gelu(self.fc1(self.final_layer_norm(hidden))))


def _apply_convolution(values: Tensor, layer: nn.Conv1d) -> Tensor:
    """Apply `layer` to `values` (batch, frame_count, channel_count) as a matrix product; cuDNN would use TF32."""
    patches = F.pad(values, (0, 0, 1, 1)).unfold(1, 3, layer.stride[0]).flatten(2)
    return F.linear(patches, layer.weight.flatten(1), layer.bias)


def _build_slaney_filters(band_count: int) -> Tensor:
    """Return triangles (bin_count, band_count) of equal area, on a scale that is logarithmic only above 1 kHz."""
    log_step = math.log(6.4) / 27  # per mel; 1 kHz is 15 mel
    mels = torch.linspace(0, 15 + math.log(SAMPLE_RATE / 2000) / log_step, band_count + 2, dtype=torch.float64)
    edges = 1000 * torch.where(mels < 15, mels / 15, ((mels - 15) * log_step).exp())
    frequencies = torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)[:, None]
    low, center, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = torch.minimum((frequencies - low) / (center - low), (high - frequencies) / (high - center)).relu()
    return (triangles * 2 / (high - low)).float()
