"""Random training batches for the detector: speech, singing, music and noise, alone and mixed, labelled by frame."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch.features.spectra import MIN_POWER
from gender_torch.features.voice import Pitch
from gender_torch.training.augmentation.batches import VoiceBatches
from gender_torch.training.augmentation.crops import CropSampler, gather_frame_values
from gender_torch.training.augmentation.environment import mix_spectra
from gender_torch.training.augmentation.sampler import BatchRandomSampler
from gender_torch.training.augmentation.singing import resynthesize_voice
from gender_torch.training.augmentation.sounds import SoundSampler
from gender_torch.training.augmentation.voices import compute_pitch_shifted_spectra

# Fractions of a batch's crops. The rest are music or noise.
SHIFTED_SPEECH_FRACTION, CORPUS_SPEECH_FRACTION, OTHER_SPEECH_FRACTION, SINGING_FRACTION = 0.14, 0.2, 0.16, 0.15
MIN_SUNG_FRAME_COUNT = 24  # a shorter crop of singing is too like speech
SONG_WEIGHT = 0.4  # of recorded songs, relative to synthesized singing
MAX_SUNG_SOURCE_SECONDS = 4

# Maps a clip (sample_count,) and times in seconds (frame_count,) to the probability of speech at those times.
SpeechTeacher = Callable[[Tensor, Tensor], Tensor]


class SceneBatches:
    """Samples crops of `voices` and `sounds`, of `songs`, and of `other_speech`, which needs no class.

    Args:
        songs: Clips (sample_count,) with singing. Up to `sung_clip_count` more are synthesized from `voices`.
        other_speech: The clips (sample_count,) of each source. The sources are sampled equally often.
        teacher: Labels the frames of clean speech. Without it, the louder frames are speech.
    """

    def __init__(
        self,
        voices: VoiceBatches,
        sounds: SoundSampler,
        songs: Sequence[Tensor] = (),
        other_speech: Sequence[Sequence[Tensor]] = (),
        teacher: SpeechTeacher | None = None,
        sung_clip_count: int = 1200,
    ) -> None:
        self.voices, self.sounds, self.features = voices, sounds, voices.features
        sung, spoken = self._resynthesize_voices(sung_clip_count)
        self.singing = self._build_sampler([sung, songs], [1, SONG_WEIGHT])
        self.sung_clip_count = len(sung)
        source_weights = [1 + len(other_speech) / 4, *[1] * len(other_speech)]
        self.other_speech = self._build_sampler([spoken, *other_speech], source_weights) or voices.crops
        self.targets = {crops: self._label_frames(crops, teacher) for crops in (voices.crops, self.other_speech)}

    def _resynthesize_voices(self, count: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return up to `count` sung clips, and a third as many spoken clips that were made by the same method."""
        generator, sample_rate = np.random.default_rng(self.voices.generator.initial_seed()), self.features.sample_rate
        clips, pitch, size = self.voices.crops.clips, Pitch(sample_rate), MAX_SUNG_SOURCE_SECONDS * sample_rate
        weights = self.voices.crops.weights.double().cpu().numpy()
        results: tuple[list[Tensor], list[Tensor]] = [], []
        for index, is_sung in zip(
            generator.choice(len(clips), min(4 * count // 3, 4 * len(clips)), p=weights / weights.sum()),
            cycle([True, True, True, False]),
        ):
            start = generator.integers(max(1, len(clips[index]) - size))
            clip = resynthesize_voice(pitch, clips[index][start : start + size], generator, is_sung)
            if clip is not None:
                results[not is_sung].append(clip)
        return results

    def _build_sampler(self, groups: Sequence[Sequence[Tensor]], weights: Sequence[float]) -> CropSampler | None:
        """Return a sampler of the clips of `groups`, which have `weights`, or None if there are no clips."""
        clips = [clip for group in groups for clip in group]
        clip_weights = [weight / len(group) for group, weight in zip(groups, weights, strict=True) for _ in group]
        device = self.voices.generator.device
        return CropSampler(self.features, clips, torch.tensor(clip_weights, device=device)) if clips else None

    def _label_frames(self, crops: CropSampler, teacher: SpeechTeacher | None) -> Tensor:
        features, targets = self.features, []
        for clip, is_active in zip(crops.clips, crops.is_active.split(crops.counts[:, 1].tolist()), strict=True):
            target = F.max_pool1d(is_active[None].float(), 3, stride=1, padding=1)[0]
            if teacher is not None:
                times = (torch.arange(len(target)) * features.hop + features.window / 2) / features.sample_rate
                probabilities = teacher(clip, times).to(target)
                # Every clip has speech. Where the teacher finds too little, the levels decide.
                target = probabilities if probabilities.sum() > 0.4 * is_active.sum() else target
            targets.append(target)
        return torch.cat(targets)

    def _sample_speech(self, crop_count: int, frame_count: int) -> tuple[Tensor, Tensor]:
        """Return the speech spectra of a batch of `crop_count` crops, and the probability of speech in each frame."""
        fractions = SHIFTED_SPEECH_FRACTION, CORPUS_SPEECH_FRACTION, OTHER_SPEECH_FRACTION
        samplers = [BatchRandomSampler(self.voices.generator, max(1, round(x * crop_count))) for x in fractions]
        shifted = self.voices.sample_voices(samplers[0], frame_count)
        spectra, targets = [shifted.power], [gather_frame_values(self.targets[self.voices.crops], shifted.rows)]
        for source, sampler in zip((self.voices.crops, self.other_speech), samplers[1:], strict=True):
            crops = source.sample_crops(sampler, frame_count)
            spectra.append(self._shift_spectra(sampler, crops.samples))
            targets.append(gather_frame_values(self.targets[source], crops.rows))
        power, target = _normalize_power(torch.cat(spectra)), torch.cat(targets)

        # Another talker may take over, or overlap.
        sampler, time = (
            BatchRandomSampler(self.voices.generator, len(power)),
            torch.arange(frame_count, device=power.device),
        )
        has_second, change = sampler.sample_bernoulli(0.3), sampler.sample_uniform(0.2, 0.8) * frame_count
        is_first = ~has_second | (time < change + sampler.sample_uniform(-8, 15))
        is_second = has_second & (time > change)
        second = power.roll(1, 0) * (is_second * sampler.sample_power_ratio(-12, 12))[..., None]
        return second.addcmul_(power, is_first[..., None]), (target * is_first).maximum(target.roll(1, 0) * is_second)

    def _shift_spectra(self, sampler: BatchRandomSampler, samples: Tensor) -> Tensor:
        return compute_pitch_shifted_spectra(self.features, samples, sampler.sample_log_uniform(0.85, 1.2))

    def _sample_singing(self, singing: CropSampler, sampler: BatchRandomSampler, frame_count: int) -> Tensor:
        crops = singing.sample_crops(sampler, frame_count)
        is_accompanied = (crops.clip_indices[:, None] < self.sung_clip_count) & sampler.sample_bernoulli(0.85)
        music = self.sounds.sample_sounds(sampler, frame_count, is_music_only=True)[0]
        ratio = is_accompanied * sampler.sample_power_ratio(-12, 4)
        return mix_spectra(self._shift_spectra(sampler, crops.samples), music, ratio)

    def sample_batch(self, total_frame_count: int = 2048) -> tuple[Tensor, Tensor, Tensor]:
        """Return about `total_frame_count` frames of packed features, the crops' lengths, and the targets.

        The targets (frame_count, 3) are the probabilities of speech, music and noise.
        """
        generator = self.voices.generator
        frame_count = int(BatchRandomSampler(generator, 1).sample_uniform(10**0.5, 120**0.5) ** 2)
        crop_count, time = max(8, total_frame_count // frame_count), torch.arange(frame_count, device=generator.device)
        speech, is_speech = self._sample_speech(crop_count, frame_count)
        sampler = BatchRandomSampler(generator, len(speech))
        sounds, is_music = self.sounds.sample_sounds(sampler, frame_count)

        # Some crops are truncated to the duration of a word or phrase, optionally with louder sound around it.
        distance = (time - sampler.sample_uniform(0.3, 0.7) * frame_count).abs()
        is_retained = (distance < sampler.sample_log_uniform(5, 40)) | sampler.sample_bernoulli(0.7)
        ratio = sampler.sample_bernoulli(0.6) * sampler.sample_power_ratio(-15, 5)
        outer_ratio = ratio.maximum(sampler.sample_bernoulli(0.5) * sampler.sample_power_ratio(-10, 3))
        ratio = torch.where(is_retained, ratio, outer_ratio)
        mixed = mix_spectra(speech, sounds, ratio).sub_(speech * ~is_retained[..., None]).clamp_min_(0)
        spectra, speech_targets, music_targets = [mixed], is_speech * is_retained, [is_music[:, None] & (ratio > 0)]

        if self.singing is not None and frame_count >= MIN_SUNG_FRAME_COUNT:
            singers = BatchRandomSampler(generator, max(1, round(SINGING_FRACTION * crop_count)))
            spectra.append(self._sample_singing(self.singing, singers, frame_count))
            music_targets.append(torch.ones_like(spectra[-1][..., 0], dtype=torch.bool))
        # The sounds under the speech also occur alone, so that only the speech tells the two apart.
        count = max(1, crop_count - sum(map(len, spectra)))
        has_second = sampler.sample_bernoulli(0.25)
        sounds = mix_spectra(sounds, sounds.roll(1, 0), has_second * sampler.sample_power_ratio(-12, 3))
        spectra.append((sounds * is_retained[..., None])[:count])
        music_targets.append(((is_music[:, None] | has_second & is_music.roll(1)[:, None]) & is_retained)[:count])

        power, is_music = torch.cat(spectra), torch.cat(music_targets)
        is_speech = F.pad(speech_targets, (0, 0, 0, len(power) - len(speech_targets)))
        targets = torch.stack([is_speech, (1 - is_speech) * is_music, (1 - is_speech) * ~is_music], 2)
        return *self.voices.environment(BatchRandomSampler(generator, len(power)), power), targets.flatten(0, 1)


def _normalize_power(power: Tensor) -> Tensor:
    return power.div_(power.mean((1, 2), keepdim=True) + MIN_POWER)
