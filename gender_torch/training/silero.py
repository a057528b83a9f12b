"""Frame labels of speech from silero-vad (MIT), whose published weights are evaluated here without its runtime."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.errors import InputError

SAMPLE_RATE, HOP, CONTEXT = 16000, 512, 64  # each frame is `HOP` new samples, after `CONTEXT` earlier ones
CONVOLUTION_STRIDES = (1, 2, 2, 1)


class SileroDetector:
    """The network in `path`, the file `silero_vad_16k.safetensors` of the silero-vad package."""

    def __init__(self, path: str) -> None:
        self.lstm = nn.LSTM(128, 128)
        try:
            self.weights = load_file(path)
            names = (name.removesuffix("_l0") for name in self.lstm.state_dict())
            self.lstm.load_state_dict({f"{name}_l0": self.weights[f"lstm_cell.{name}"] for name in names})
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"detector.teacher={path}: not silero_vad_16k.safetensors: {error}") from error

    @torch.no_grad()
    def __call__(self, samples: Tensor) -> Tensor:
        """Map `samples` (sample_count,) at `SAMPLE_RATE` to the probability of speech in every `HOP` of them."""
        weights, frames = self.weights, F.pad(samples, (CONTEXT, -len(samples) % HOP)).unfold(0, CONTEXT + HOP, HOP)
        segments = F.pad(frames, (0, CONTEXT), "reflect").unfold(1, 256, 128)
        hidden = torch.hypot(*F.linear(segments, weights["stft_conv.weight"][:, 0]).chunk(2, 2))
        for number, stride in enumerate(CONVOLUTION_STRIDES, 1):
            patches = F.pad(hidden, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)
            hidden = F.linear(patches, weights[f"conv{number}.weight"].flatten(1), weights[f"conv{number}.bias"]).relu()
        hidden = self.lstm(hidden[:, 0])[0].relu()
        return F.linear(hidden, weights["final_conv.weight"][..., 0], weights["final_conv.bias"])[:, 0].sigmoid()
