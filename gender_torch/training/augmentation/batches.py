"""Random training batches for a hybrid recognizer: crops of speech with shifted voices, in random environments.

Everything except cropping and the GSM codec operates on power spectra (crop_count, frame_count, bin_count), so a batch
costs little more than its features.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gender_torch.features.mel import LogMel
from gender_torch.training.augmentation.crops import CropSampler
from gender_torch.training.augmentation.environment import (
    TELEPHONE_SAMPLE_RATE,
    EnvironmentAugmenter,
    apply_gsm_codec,
    mix_spectra,
)
from gender_torch.training.augmentation.sampler import BatchRandomSampler
from gender_torch.training.augmentation.sounds import SoundSampler
from gender_torch.training.augmentation.voices import (
    MAX_FREQUENCY,
    compute_pitch_shifted_spectra,
    shift_pitch_and_formants,
)
from gender_torch.training.config import HybridTrainerConfig

DEFAULTS = HybridTrainerConfig()
FEMALE_PITCH_RATIO, FEMALE_FORMANT_RATIO = 1.7, 1.17  # typical ratios of female to male voices
MAX_FEMALE_PITCH_RISE, MAX_MALE_PITCH_RISE = 1.7, 2.2  # F0 ratios at the highest vocal effort
MIN_CODEC_STRIDE = 3  # every third clip gets a GSM-coded copy
MAX_CODEC_SAMPLE_COUNT = 1 << 26  # approximate bound on the total length of those copies
MAX_NARROWBAND_RATIO = 3e-4  # of the power density above the telephone band to that in its upper half
POOL_STEP_COUNT = 100  # divides the steps between two checkpoints
ACCOMPANIED_FRACTION = 0.35  # of the crops, which get music or noise if there is any


class Voices(NamedTuple):
    power: Tensor  # (crop_count, frame_count, bin_count)
    class_indices: Tensor  # (crop_count,)
    clip_indices: Tensor  # (crop_count,), as in `Crops`
    rows: Tensor  # (crop_count, frame_count), as in `Crops`


class VoiceBatches:
    """Samples augmented crops of `clips`, each (sample_count,), uniformly over classes.

    Args:
        class_indices: One for each clip.
        speakers: One for each clip.
        has_genders: Whether class 0 is female and class 1 male. Only then are the voices shifted.
        duration_exponent: A speaker's weight within a class is their clips' duration to this power.
    """

    def __init__(
        self,
        features: LogMel,
        clips: Sequence[Tensor],
        class_indices: Sequence[int],
        speakers: Sequence[Hashable],
        generator: torch.Generator,
        has_genders: bool = True,
        duration_exponent: float = 0,
    ) -> None:
        self.features, self.generator, self.has_genders = features, generator, has_genders
        codec_stride = max(MIN_CODEC_STRIDE, sum(map(len, clips)) // MAX_CODEC_SAMPLE_COUNT)
        self.source_indices = [*range(len(clips)), *range(0, len(clips), codec_stride)]  # of the clips and their copies
        keys = [(class_indices[index], speakers[index]) for index in self.source_indices]
        clips = [*clips, *(apply_gsm_codec(clip, features.sample_rate) for clip in clips[::codec_stride])]
        clip_counts, sample_counts, class_totals = Counter(keys), Counter[tuple](), Counter[int]()
        for key, clip in zip(keys, clips, strict=True):
            sample_counts[key] += len(clip)
        for (class_index, _), sample_count in sample_counts.items():
            class_totals[class_index] += sample_count**duration_exponent
        weights = [sample_counts[key] ** duration_exponent / (clip_counts[key] * class_totals[key[0]]) for key in keys]
        self.class_indices = torch.tensor([class_index for class_index, _ in keys], device=generator.device)
        self.crops = CropSampler(features, clips, torch.tensor(weights, device=generator.device))
        self.environment = EnvironmentAugmenter(features, generator)
        self.bandwidths = torch.tensor([self._estimate_bandwidth(clip) for clip in clips], device=generator.device)

    def _estimate_bandwidth(self, clip: Tensor) -> float:
        """Return the highest frequency in `clip`, as a fraction of the Nyquist frequency."""
        sample_rate = self.features.sample_rate
        if sample_rate < 1.5 * TELEPHONE_SAMPLE_RATE or len(clip) < 512:
            return MAX_FREQUENCY
        frames = clip[: 10 * sample_rate].unfold(0, 256, 1024) * torch.hann_window(256)
        power, hertz = torch.fft.rfft(frames).abs().square().mean(0), torch.fft.rfftfreq(256, 1 / sample_rate)
        ratio = power[(hertz > 4400) & (hertz < 5500)].mean() / power[(hertz > 2000) & (hertz < 3400)].mean()
        return MAX_FREQUENCY * (TELEPHONE_SAMPLE_RATE / sample_rate if ratio < MAX_NARROWBAND_RATIO else 1)

    def sample_voices(
        self, sampler: BatchRandomSampler, frame_count: int, config: HybridTrainerConfig = DEFAULTS
    ) -> Voices:
        """Return the spectra of random crops of `frame_count` frames.

        With genders, some get the other gender's F0, formants and label, so that no other property predicts the
        label. Random vocal effort changes F0, spectral tilt and the first formant, so that F0 alone does not either.
        """
        crops = self.crops.sample_crops(sampler, frame_count)
        class_indices, bandwidth = self.class_indices[crops.clip_indices], self.bandwidths[crops.clip_indices, None]
        if not self.has_genders:
            power = compute_pitch_shifted_spectra(self.features, crops.samples, torch.ones_like(bandwidth))
            return Voices(power, class_indices, *crops[1:])
        is_male, is_flipped = class_indices[:, None].bool(), sampler.sample_bernoulli(config.flipped_fraction)
        shift_direction, is_male = is_flipped * torch.where(is_male, 1, -1), is_male ^ is_flipped
        vocal_effort, hertz = sampler.sample_uniform(), self.environment.hertz
        raised = (vocal_effort < config.raised_fraction) * sampler.sample_uniform(0.2, 1)
        lowered = (vocal_effort > 0.7) * sampler.sample_uniform(0.3, 1)
        max_rise = torch.where(is_male, MAX_MALE_PITCH_RISE, MAX_FEMALE_PITCH_RISE)
        pitch = FEMALE_PITCH_RATIO**shift_direction * max_rise**raised * 0.72**lowered
        pitch = pitch * sampler.sample_log_uniform(0.8, 1.25)
        pitch = pitch.clamp(0.5, 2 * self.features.fft_size / self.features.window)
        first_formant_scale = 1 + raised * sampler.sample_uniform(0, 0.26) * ((1800 - hertz) / 1200).clamp(0, 1)
        formants = FEMALE_FORMANT_RATIO**shift_direction * sampler.sample_log_uniform(0.96, 1.04) * first_formant_scale
        if config.natural_fraction:  # a shift destroys some of the cues in a real voice
            is_shifted = is_flipped | ~sampler.sample_bernoulli(config.natural_fraction)
            pitch = torch.where(is_shifted, pitch, sampler.sample_log_uniform(0.95, 1.05))
            formants, raised, lowered = (
                torch.where(is_shifted, formants, pitch),
                raised * is_shifted,
                lowered * is_shifted,
            )
        power = shift_pitch_and_formants(self.features, crops.samples, pitch, formants, bandwidth)
        gains = (hertz.clamp(200, 1500) / 200) ** ((raised - 0.5 * lowered) * sampler.sample_uniform(0.64, 2.08))
        # A formant shift would move a narrowband clip's cutoff, and thereby reveal the flip.
        gains = gains * ((hertz < 0.85 * TELEPHONE_SAMPLE_RATE / 2) | (bandwidth >= MAX_FREQUENCY))
        return Voices(power.mul_(gains[:, None]), is_male[:, 0].long(), *crops[1:])

    def sample_mixtures(
        self, sampler: BatchRandomSampler, config: HybridTrainerConfig, sounds: SoundSampler | None
    ) -> Voices:
        """Return `sample_voices`, some with another voice behind them, and some with one of `sounds`."""
        voices = self.sample_voices(sampler, config.crop_frames, config)
        crosstalk_ratio = sampler.sample_bernoulli(0.25) * sampler.sample_power_ratio(-30, -12)
        power = mix_spectra(voices.power, voices.power.roll(1, 0), crosstalk_ratio)
        if sounds is not None and (count := round(ACCOMPANIED_FRACTION * len(power))):
            subset = BatchRandomSampler(self.generator, count)
            background = sounds.sample_sounds(subset, config.crop_frames)[0]
            power[:count] = mix_spectra(power[:count], background, subset.sample_power_ratio(-15, 3))
        return voices._replace(power=power)

    def generate_batches(
        self, config: HybridTrainerConfig, sounds: SoundSampler | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Voices]]:
        """Endlessly yield the packed features of `config.batch` crops, their lengths and their voices.

        Shifting a voice costs more than training on it, so each is used in `config.reuse` environments. The batches
        repeat no voice after `POOL_STEP_COUNT` steps, so that a run which is resumed there samples the same ones.
        """
        crop_count, reuse_count = config.batch, config.reuse
        sampler = BatchRandomSampler(self.generator, crop_count)
        while True:
            if reuse_count == 1:
                batches: Iterable[Voices] = [self.sample_mixtures(sampler, config, sounds)]
            else:
                batch_count = -(-POOL_STEP_COUNT // reuse_count)
                parts = [self.sample_mixtures(sampler, config, sounds) for _ in range(batch_count)]
                pool, size = [torch.cat(tables) for tables in zip(*parts, strict=True)], batch_count * crop_count
                order = [
                    torch.randperm(size, generator=self.generator, device=sampler.device) for _ in range(reuse_count)
                ]
                all_rows = torch.cat(order).split(crop_count)[:POOL_STEP_COUNT]
                batches = (Voices(*(table.index_select(0, rows) for table in pool)) for rows in all_rows)
            for voices in batches:
                yield *self.environment(sampler, voices.power), voices
