import numpy as np
import pytest
import torch
from torch.nn import functional as F

from gender_torch.features.mel import LogMel
from gender_torch.features.voice import Pitch
from gender_torch.training.augmentation.batches import VoiceBatches
from gender_torch.training.augmentation.crops import CropSampler, detect_active_frames, gather_frame_values
from gender_torch.training.augmentation.environment import apply_gsm_codec
from gender_torch.training.augmentation.non_speech import generate_non_speech_clips
from gender_torch.training.augmentation.sampler import BatchRandomSampler
from gender_torch.training.augmentation.scenes import SceneBatches
from gender_torch.training.augmentation.singing import resynthesize_voice
from gender_torch.training.augmentation.sounds import SoundSampler
from gender_torch.training.augmentation.voices import compute_pitch_shifted_spectra, shift_pitch_and_formants
from gender_torch.training.config import HybridTrainerConfig

FEATURES = LogMel()
HERTZ = torch.linspace(0, 4000, 257)


def build_generator(seed=0, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def synthesize_vowel(pitch, formant=1500.0, seconds=1.0):
    """Return harmonics of `pitch` filtered by one resonance at `formant`."""
    partials = torch.arange(pitch, 3900.0, pitch)
    gains = 1 / (1 + ((partials - formant) / 200) ** 2).sqrt()
    time = torch.arange(int(8000 * seconds)) / 8000
    return 0.05 * gains @ (2 * torch.pi * partials[:, None] * time).cos()


def estimate_f0(power):
    """Return the frequency in Hz of the largest autocorrelation peak."""
    correlation = torch.fft.irfft(power.mean(-2).sqrt(), 4096)[..., 128:1200]
    return 64000 / (128 + correlation.argmax(-1))


def test_unshifted_spectra_match_the_features():
    samples = torch.randn(8000, generator=build_generator())
    actual = compute_pitch_shifted_spectra(FEATURES, samples[None], torch.ones(1, 1))[0] @ FEATURES.filters
    expected = FEATURES.compute_frame_values(samples[FEATURES.fft_size - FEATURES.window // 2 :])
    torch.testing.assert_close(actual, expected[: len(actual)], rtol=0.01, atol=0)


@pytest.mark.parametrize(("pitch", "formants"), [(1.8, 1.0), (0.7, 1.0), (1.0, 1.2), (1.5, 0.85)])
def test_pitch_and_formants_shift_independently(pitch, formants):
    power = shift_pitch_and_formants(
        FEATURES, synthesize_vowel(125)[None], torch.full((1, 1), pitch), torch.full((1, 257), formants)
    )[0]
    assert estimate_f0(power) == pytest.approx(125 * pitch, rel=0.03)
    resonance = power.mean(0).square()  # use the centroid: the top two harmonics can be within 0.5 dB
    assert HERTZ @ resonance / resonance.sum() == pytest.approx(1500 * formants, abs=125 * pitch / 2 + 16)


def test_crops_are_zero_outside_their_clip():
    crops = CropSampler(FEATURES, [torch.full((900,), 1.0), torch.full((1500,), 2.0)], torch.ones(2))
    samples, clip_indices, rows = crops.sample_crops(BatchRandomSampler(build_generator(), 20), 40)
    assert samples.sum(1).tolist() == [(900, 3000)[index] for index in clip_indices]
    assert (rows >= 0).sum(1).tolist() == [(3, 5)[index] for index in clip_indices]


def test_crops_of_the_concatenated_clips_are_those_of_the_separate_clips():
    clips = [synthesize_vowel(200, seconds=0.3), synthesize_vowel(100)]
    crops = CropSampler(FEATURES, clips, torch.ones(2))
    expected = crops.sample_crops(BatchRandomSampler(build_generator(), 20), 16)
    crops.device_samples = torch.cat(clips)  # as on an accelerator
    assert all(map(torch.equal, crops.sample_crops(BatchRandomSampler(build_generator(), 20), 16), expected))


def test_active_frames_exceed_the_noise_floor():
    clip = F.pad(synthesize_vowel(200), (8000, 8000)) + 1e-3 * torch.randn(24000, generator=build_generator())
    active_masks = detect_active_frames(FEATURES, clip)
    assert active_masks[25:49].all() and not active_masks[:24].any() and not active_masks[50:].any()


def test_crops_of_a_mostly_silent_clip_contain_active_frames():
    crops = CropSampler(FEATURES, [F.pad(synthesize_vowel(200, seconds=0.3), (80000, 80000))], torch.ones(1))
    samples, _, rows = crops.sample_crops(BatchRandomSampler(build_generator(), 20), 40)
    active_masks = gather_frame_values(crops.is_active, rows)
    level = compute_pitch_shifted_spectra(FEATURES, samples, torch.ones(20, 1)).sum(2)
    is_loud = level > 0.5 * level.max()
    assert is_loud.any(1).all() and active_masks[is_loud].all() and (active_masks.sum(1) <= 18).all()


def test_codec_distorts_samples_but_preserves_length_and_pitch():
    clip = 40 * synthesize_vowel(125)[:7777]
    decoded = apply_gsm_codec(clip, 8000)
    assert decoded.shape == clip.shape and 0.5 < F.cosine_similarity(decoded, clip, 0) < 0.999
    assert estimate_f0(compute_pitch_shifted_spectra(FEATURES, decoded[None], torch.ones(1, 1))[0]) == pytest.approx(
        125, rel=0.03
    )


def test_sampling_is_uniform_over_genders_and_speakers():
    batches = VoiceBatches(FEATURES, [synthesize_vowel(200)] * 6, [0, 1, 1, 1, 1, 1], "abbbbc", build_generator())
    clip_indices = batches.crops.sample_crops(BatchRandomSampler(build_generator(), 4000), 1).clip_indices
    fractions = torch.tensor([0, 1, 1, 1, 1, 2, 0, 1])[clip_indices].bincount() / 4000  # the last two are coded copies
    assert fractions.tolist() == pytest.approx([0.5, 0.25, 0.25], abs=0.03)


def test_label_flip_shifts_the_pitch():
    batches = VoiceBatches(FEATURES, [synthesize_vowel(120)], [1], ["a"], build_generator())
    power, labels, *_ = batches.sample_voices(BatchRandomSampler(build_generator(), 300), 4)
    pitches = estimate_f0(power)
    assert pitches[labels == 0].median() == pytest.approx(204, rel=0.1)
    assert pitches[labels == 1].median() == pytest.approx(120, rel=0.1)


def test_other_classes_keep_their_voices():
    batches = VoiceBatches(FEATURES, [synthesize_vowel(120)], [1], ["a"], build_generator(), has_genders=False)
    power, labels, *_ = batches.sample_voices(BatchRandomSampler(build_generator(), 30), 4)
    assert labels.eq(1).all() and estimate_f0(power).tolist() == pytest.approx([120] * 30, rel=0.03)


def test_a_narrowband_clip_stays_narrowband_at_any_pitch():
    features, noise = LogMel(16000), torch.randn(16000, generator=build_generator())
    batches = VoiceBatches(features, [noise], [0], ["a"], build_generator())
    power, _, clip_indices, _ = batches.sample_voices(BatchRandomSampler(build_generator(), 40), 4)
    assert torch.equal(power[..., 256:].sum((1, 2)) == 0, clip_indices == 1)  # the coded copy


def test_singing_holds_notes_longer_than_its_source():
    time = torch.arange(24000) / 8000
    hertz = 120 * 2 ** (0.4 * (2 * torch.pi * 1.7 * time).sin())
    clip, pitch = ((hertz / 8000).cumsum(0).frac() - 0.5) * (time % 0.3 < 0.2), Pitch(8000)

    def measure_steady_fraction(samples):
        log_hertz, is_voiced, _ = pitch.compute_frame_values(samples).T
        return ((log_hertz[5:] - log_hertz[:-5]).abs() < 0.03)[(is_voiced[5:] * is_voiced[:-5]) > 0].float().mean()

    sung, spoken = (
        torch.cat([resynthesize_voice(pitch, clip, np.random.default_rng(seed), is_sung) for seed in range(5)])
        for is_sung in (True, False)
    )
    assert len(sung) > 5.5 * len(clip)
    assert measure_steady_fraction(sung) > 1.5 * measure_steady_fraction(spoken)
    assert resynthesize_voice(pitch, torch.randn(8000, generator=build_generator()), None, True) is None


def sample_both_batches(seed, clips, device="cpu"):
    features, generator = LogMel().to(device), build_generator(seed, device)
    voices = VoiceBatches(features, clips, [0, 1], "ab", generator)
    sounds = SoundSampler(features, clips[1:], [], generator, synthetic_clip_count=3)
    values, lengths, batch = next(voices.generate_batches(HybridTrainerConfig(batch=4, reuse=20), sounds))
    return [values, lengths, batch.class_indices, *SceneBatches(voices, sounds).sample_batch()]


def test_seed_determines_the_batches():
    clips = [synthesize_vowel(210), synthesize_vowel(110)]
    first, repeated, other = (sample_both_batches(seed, clips) for seed in (1, 1, 2))
    assert all(map(torch.equal, first, repeated))
    assert not torch.equal(first[0], other[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_silent_and_tiny_clips_give_finite_batches(device):
    values, lengths, labels, detector_values, counts, targets = sample_both_batches(
        0, [torch.zeros(4000), synthesize_vowel(110)[:30]], device
    )
    assert values.isfinite().all() and detector_values.isfinite().all()
    assert (len(values), len(labels)) == (lengths.sum(), len(lengths))
    assert len(detector_values) == len(targets) == counts.sum()


@pytest.mark.parametrize(("teacher", "expected"), [(None, 1), (lambda clip, times: torch.full_like(times, 0.75), 0.75)])
def test_only_crops_of_speech_are_marked_as_speech(teacher, expected):
    voices = VoiceBatches(FEATURES, [synthesize_vowel(150, seconds=5)], [0], "a", build_generator())
    sounds = SoundSampler(FEATURES, [], [], voices.generator, synthetic_clip_count=3)
    _, lengths, targets = SceneBatches(voices, sounds, teacher=teacher).sample_batch()
    speech_targets = targets[:, 0].view(len(lengths), -1).amax(1).tolist()
    speech_count = speech_targets.index(0)
    assert speech_targets == [expected] * speech_count + [0] * (len(lengths) - speech_count)
    assert speech_count / len(lengths) == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(targets.sum(1), torch.ones(len(targets)))


def test_generated_sounds_are_audible_and_range_from_tones_to_noise():
    clips = torch.stack([clip for kind in generate_non_speech_clips(build_generator(), 8000, 60) for clip in kind])
    assert ((clips.std(1) > 0.2) & (clips.std(1) < 3)).all()
    power = torch.fft.rfft(clips).abs().square()
    peak_share = power.amax(1) / power.sum(1)
    assert peak_share.max() > 0.3 and peak_share.min() < 0.01
