"""A tiny Whisper checkpoint with random weights, in the Hugging Face layout."""

import json

import safetensors.torch
import torch

from gender_torch.features.config import WhisperEncoderConfig
from gender_torch.features.whisper_encoder import WhisperEncoder

ENCODER_CONFIG = WhisperEncoderConfig(band_count=80, width=32, head_count=2, feed_forward_width=48)
HUB_CONFIG = {
    "model_type": "whisper",
    "activation_function": "gelu",
    "num_mel_bins": 80,
    "d_model": 32,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "encoder_layers": 3,
}


def write_checkpoint(directory, seed=0):
    directory.mkdir(exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        weights = WhisperEncoder(ENCODER_CONFIG, HUB_CONFIG["encoder_layers"]).state_dict()
    weights["embed_positions.weight"] *= 0.1
    safetensors.torch.save_file({f"model.encoder.{k}": v for k, v in weights.items()}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(HUB_CONFIG))
    return directory
