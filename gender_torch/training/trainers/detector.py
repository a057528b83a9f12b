"""The training data and the loss of a speech detector."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch import audio
from gender_torch.errors import InputError
from gender_torch.models.detector import SpeechDetector
from gender_torch.training import silero
from gender_torch.training.augmentation.batches import VoiceBatches
from gender_torch.training.augmentation.scenes import SceneBatches
from gender_torch.training.augmentation.sounds import SoundSampler
from gender_torch.training.config import DetectorTrainerConfig

KIND_LOSS_WEIGHT = 0.3


def list_detector_files(config: DetectorTrainerConfig) -> dict[str, list[str]]:
    """Return the files that each setting of `config` names. Raise `InputError` for a directory without audio."""
    paths = {"detector.teacher": [config.teacher] if config.teacher else []}
    for name in ("music", "noise", "songs", "speech"):
        directory = getattr(config, name)
        paths[f"detector.{name}"] = list(audio.find(directory)) if directory and os.path.isdir(directory) else []
        if directory and not paths[f"detector.{name}"]:
            raise InputError(f"detector.{name}={directory}: not a directory of audio files")
    return paths


def build_sound_sampler(config: DetectorTrainerConfig, voices: VoiceBatches) -> SoundSampler:
    """Read the music and noise that `config` names, and return their sampler, which suits `voices`."""
    paths, features = list_detector_files(config), voices.features
    music, noise = (_read_clips(paths[f"detector.{name}"], features.sample_rate) for name in ("music", "noise"))
    return SoundSampler(features, music, noise, voices.generator)


def build_detector_loss(
    detector: SpeechDetector, config: DetectorTrainerConfig, voices: VoiceBatches, sounds: SoundSampler
) -> Callable[[], Tensor]:
    """Return the loss of `detector` on a new batch of `voices`, `sounds`, and the songs and speech of `config`."""
    paths, sample_rate, paths_by_source = list_detector_files(config), voices.features.sample_rate, defaultdict(list)
    teacher = partial(_label_speech, silero.SileroDetector(config.teacher), sample_rate) if config.teacher else None
    for path in paths["detector.speech"]:
        paths_by_source[os.path.dirname(path)].append(path)
    speech = [_read_clips(source_paths, sample_rate) for source_paths in paths_by_source.values()]
    scenes = SceneBatches(voices, sounds, _read_clips(paths["detector.songs"], sample_rate), speech, teacher)
    return lambda: compute_detector_loss(detector, *scenes.sample_batch())


def _read_clips(paths: Sequence[str], sample_rate: int) -> list[Tensor]:
    clips = (torch.from_numpy(audio.read(path, sample_rate).samples) for path in paths)
    return [clip for clip in clips if len(clip)]


def _label_speech(detector: silero.SileroDetector, sample_rate: int, clip: Tensor, times: Tensor) -> Tensor:
    """silero-vad depends on the gain, and each of its outputs describes the end of its frame best."""
    samples = audio.resample(clip.numpy(), sample_rate, silero.SAMPLE_RATE)
    probabilities = detector(torch.from_numpy(0.5 * samples / abs(samples).max(initial=1e-9)))
    end_times = np.arange(1, len(probabilities) + 1) * silero.HOP / silero.SAMPLE_RATE
    return torch.from_numpy(np.interp(times.numpy(), end_times, probabilities.numpy()))


def compute_detector_loss(detector: SpeechDetector, values: Tensor, lengths: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of packed `values` (frame_count, dim) against `targets` (frame_count, 3)."""
    logits = detector(values, lengths)
    if not detector.kind_count:
        return F.binary_cross_entropy_with_logits(logits[:, 0], targets[:, 0])
    # Telling music from noise matters less than finding speech, and its targets are less reliable.
    speech_loss = F.binary_cross_entropy_with_logits(logits[:, 0] - logits[:, 1:].logsumexp(1), targets[:, 0])
    return speech_loss + KIND_LOSS_WEIGHT * F.cross_entropy(logits[:, 1:], targets[:, 1:])
