"""Features from a pretrained Whisper encoder."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from gender_torch.concurrency import raise_if_cancelled
from gender_torch.features.config import WhisperConfig, WhisperLayersConfig
from gender_torch.features.framing import Features
from gender_torch.features.whisper_encoder import HOP, SAMPLE_RATE, WhisperEncoder
from gender_torch.tensors.device import get_device_policy
from gender_torch.tensors.packing import PackedSequences
from gender_torch.tensors.precision import full_precision

MIN_RMS = 1e-10


class WhisperLayers(Features):
    """The outputs of `encoder`'s layers, concatenated and averaged over each frame, followed by the frame's power.

    A clip is divided into equal windows of at most `config.context_seconds`. Each is scaled to `config.level_db`,
    because Whisper is not invariant to gain, and is encoded on its own.
    """

    config: WhisperLayersConfig

    def __init__(self, config: WhisperLayersConfig) -> None:
        if config.sample_rate != SAMPLE_RATE:
            raise ValueError(f"sample_rate={config.sample_rate} must be {SAMPLE_RATE} for Whisper")
        if config.hop_ms * SAMPLE_RATE % (1000 * HOP):
            raise ValueError(f"hop_ms={config.hop_ms} must be a multiple of {1000 * HOP // SAMPLE_RATE}")
        super().__init__(config, SAMPLE_RATE, config.hop_ms, config.hop_ms, config.layers * config.encoder.width + 1)
        self.encoder = WhisperEncoder(config.encoder, config.layers)

    @full_precision()
    def packed(self, clips: Sequence[Tensor]) -> PackedSequences:
        windows = [window for clip in clips for window in self._split_windows(clip)]
        pending = sorted(range(len(windows)), key=lambda index: len(windows[index]))
        batch_sample_count = get_device_policy(clips[0].device).feature_frame_count * HOP
        values: dict[int, Tensor] = {}
        while pending:  # longest first, so that a batch's first window gives its padded length
            raise_if_cancelled()
            window_count = min(len(pending), -(-batch_sample_count // len(windows[pending[-1]])))
            indices = [pending.pop() for _ in range(window_count)]
            values.update(zip(indices, self._encode_windows([windows[index] for index in indices]), strict=True))
        rows = torch.cat([clips[0].new_zeros(0, self.dim), *(values[index] for index in range(len(windows)))])
        return PackedSequences(rows, torch.tensor([self.count_frames(len(clip)) for clip in clips]))

    def _split_windows(self, clip: Tensor) -> list[Tensor]:
        if not (frame_count := self.count_frames(len(clip))):
            return []
        window_count = -(-frame_count // int(self.config.context_seconds * self.frame_rate))
        frames = clip[: frame_count * self.hop].unflatten(0, (frame_count, self.hop))
        return [window.flatten() for window in frames.tensor_split(window_count)]

    def _encode_windows(self, windows: list[Tensor]) -> list[Tensor]:
        samples, lengths = pad_sequence(windows, batch_first=True), torch.tensor([len(window) for window in windows])
        rms = (samples.square().sum(1) / lengths.to(samples)).sqrt().clamp(min=MIN_RMS)
        samples = samples * (10 ** (self.config.level_db / 20) / rms)[:, None]
        outputs = self.encoder(samples, lengths)[0]
        # The residual stream still contains the position embedding, whose mean would depend on the window's length.
        outputs -= self.encoder.embed_positions.weight[: outputs.shape[1], None]
        means = outputs.flatten(2).unflatten(1, (-1, self.hop // HOP)).mean(2)
        powers = samples.unflatten(1, (-1, self.hop)).square().mean(2, keepdim=True)
        rows = torch.cat([means, powers], 2)
        return [values[: length // self.hop] for values, length in zip(rows, lengths.tolist(), strict=True)]


class Whisper(Features):
    """A linear projection of `WhisperLayers` to `dim` values, averaged over the nearby loud frames.

    The arguments are the fields of `WhisperConfig`. The weights are random until training or a model file sets them:
    this class downloads nothing.
    """

    config: WhisperConfig

    def __init__(self, sample_rate: int = WhisperConfig.sample_rate, **settings: Any) -> None:
        config = WhisperConfig(sample_rate, **settings)
        super().__init__(config, sample_rate, config.hop_ms, config.hop_ms, config.dim)
        layer_settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(WhisperLayersConfig)}
        self.layers = WhisperLayers(WhisperLayersConfig(**layer_settings))
        self.projection = nn.Linear(self.layers.dim - 1, config.dim).requires_grad_(False)

    @full_precision()
    def project_layers(self, values: Tensor) -> Tensor:
        """Map one clip's `values` (frame_count, layers.dim) from `layers` to its features (frame_count, dim)."""
        projected = self.projection(values[:, :-1])
        if not len(values):
            return projected
        weights = torch.where(find_loud_frames(values), 1, self.config.quiet_frame_weight)[:, None]
        radius = round(self.config.smoothing_seconds * self.frame_rate)
        means = F.avg_pool1d(torch.cat([projected * weights, weights], 1).T, 2 * radius + 1, 1, radius).T
        return means[:, :-1] / means[:, -1:]

    def packed(self, clips: Sequence[Tensor]) -> PackedSequences:
        return PackedSequences.from_list(
            [self.project_layers(values) for values in self.layers.packed(clips).to_list()]
        )


def find_loud_frames(values: Tensor) -> Tensor:
    """Return the mask (frame_count,) of the louder half of one clip's `values` from `WhisperLayers`."""
    return values[:, -1] >= values[:, -1].median()
