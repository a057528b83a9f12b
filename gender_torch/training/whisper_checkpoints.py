"""Reads a Whisper encoder from the Hugging Face hub or a directory. Only JSON and safetensors files are read."""

import functools
import json
import os
from pathlib import Path

import safetensors

from gender_torch.errors import InputError
from gender_torch.features.config import WhisperConfig, WhisperEncoderConfig
from gender_torch.features.whisper_encoder import WhisperEncoder
from gender_torch.training.utf8_paths import open_utf8_path

FILE_NAMES = ("config.json", "model.safetensors")
CONFIG_KEYS = {
    "band_count": "num_mel_bins",
    "width": "d_model",
    "head_count": "encoder_attention_heads",
    "feed_forward_width": "encoder_ffn_dim",
}


def fetch_checkpoint_files(checkpoint: str) -> list[Path]:
    """Return the paths of `FILE_NAMES` in `checkpoint`: a directory, or a hub name with an optional `@REVISION`.

    The hub's client downloads the files that are not in its cache. Raises `InputError`.
    """
    if os.path.isdir(directory := os.path.expanduser(checkpoint)):
        for name in FILE_NAMES:
            if not Path(directory, name).is_file():
                raise InputError(f"features.checkpoint={checkpoint}: the directory has no {name}")
        return [Path(directory, name) for name in FILE_NAMES]
    return _download_files(checkpoint)


@functools.cache  # each download asks the hub for the current revision
def _download_files(checkpoint: str) -> list[Path]:
    try:
        import huggingface_hub
    except ImportError as error:
        raise InputError(
            f"features.checkpoint={checkpoint} is not a directory, and downloading it needs the extra `whisper`: "
            "pip install 'gender-torch[whisper]'"
        ) from error
    repository, _, revision = checkpoint.partition("@")
    try:
        return [
            Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None)) for name in FILE_NAMES
        ]
    except Exception as error:  # the client raises the errors of its HTTP library too
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"features.checkpoint={checkpoint}: not a directory, and cannot be downloaded from the Hugging Face hub. "
            f"Check the name and the network, or give a directory with {' and '.join(FILE_NAMES)}. Cause: {cause}"
        ) from error


def read_encoder_config(checkpoint: str, layer_count: int) -> WhisperEncoderConfig:
    """Return the shape of `checkpoint`'s encoder. Raise `InputError` if it has fewer than `layer_count` layers."""
    config_path = fetch_checkpoint_files(checkpoint)[0]
    try:
        values = json.loads(config_path.read_bytes())
        if values["model_type"] != "whisper" or values["activation_function"] != "gelu":
            raise ValueError("model_type must be whisper, and activation_function must be gelu")
        config = WhisperEncoderConfig.from_dict({name: values[key] for name, key in CONFIG_KEYS.items()})
        max_layer_count = int(values["encoder_layers"])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{config_path}: not the config of a Whisper model: {error}") from error
    if layer_count > max_layer_count:
        raise InputError(f"features.layers={layer_count}: {checkpoint} has only {max_layer_count} encoder layers")
    return config


def load_whisper_encoder(
    checkpoint: str = WhisperConfig.checkpoint, layer_count: int = WhisperConfig.layers
) -> WhisperEncoder:
    """Return the first `layer_count` encoder layers of `checkpoint` (see `fetch_checkpoint_files`), on the CPU."""
    config, weights_path = read_encoder_config(checkpoint, layer_count), fetch_checkpoint_files(checkpoint)[1]
    try:
        encoder = WhisperEncoder(config, layer_count)
        with open_utf8_path(weights_path) as name, safetensors.safe_open(name, "pt") as weights:
            prefix = "model.encoder." if "model.encoder.conv1.weight" in set(weights.keys()) else "encoder."
            encoder.load_state_dict({key: weights.get_tensor(prefix + key) for key in encoder.state_dict()})
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise InputError(f"{weights_path}: damaged, or not the weights that config.json describes") from error
    return encoder.eval()
