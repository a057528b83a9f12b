"""Random spectra of music and noise, which accompany speech or stand alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gender_torch.features.mel import LogMel
from gender_torch.training.augmentation.crops import CropSampler
from gender_torch.training.augmentation.non_speech import generate_non_speech_clips
from gender_torch.training.augmentation.sampler import BatchRandomSampler
from gender_torch.training.augmentation.voices import compute_pitch_shifted_spectra

SYNTHETIC_WEIGHT = 0.2  # of the generated clips of a kind, relative to the recordings of that kind


class SoundSampler:
    """Samples crops of `music`, of `noise` and of `synthetic_clip_count` generated clips, all (sample_count,)."""

    def __init__(
        self,
        features: LogMel,
        music: Sequence[Tensor],
        noise: Sequence[Tensor],
        generator: torch.Generator,
        synthetic_clip_count: int = 600,
    ) -> None:
        melodies, noises = generate_non_speech_clips(generator, features.sample_rate, synthetic_clip_count)
        groups = [(music, 1), (melodies, SYNTHETIC_WEIGHT), (noise, 1), (noises, SYNTHETIC_WEIGHT)]
        # Weights grow sublinearly with duration, because long recordings are repetitive.
        durations = [torch.tensor([len(clip) for clip in clips]).sqrt() for clips, _ in groups]
        weights = torch.cat([weight * x / x.sum() for x, (_, weight) in zip(durations, groups, strict=True)])
        self.features, self.music_clip_count = features, len(music) + len(melodies)
        self.crops = CropSampler(features, [*music, *melodies, *noise, *noises], weights.to(generator.device))
        self.music_weights = self.crops.weights[: self.music_clip_count]

    def sample_sounds(
        self, sampler: BatchRandomSampler, frame_count: int, is_music_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return spectra (crop_count, frame_count, bin_count), and whether each is music (crop_count,)."""
        crops = self.crops.sample_crops(sampler, frame_count, self.music_weights if is_music_only else None)
        power = compute_pitch_shifted_spectra(self.features, crops.samples, sampler.sample_log_uniform(0.65, 1.5))
        return power, crops.clip_indices < self.music_clip_count
