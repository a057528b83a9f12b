"""Features of signals with known properties. tests/htk compares MFCCs with HTK's."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import linalg, signal

from gender_torch import audio
from gender_torch.features.cepstra import LPCC, MFCC
from gender_torch.features.config import FeatureConfig
from gender_torch.features.voice import Formants, Pitch
from gender_torch.models.factory import build_features
from gender_torch.schema import Config, get_config_classes

FEATURE_CLASSES = [MFCC, LPCC, Pitch, Formants]


def generate_noise(sample_count, seed=0):
    return 0.1 * torch.randn(sample_count, generator=torch.Generator().manual_seed(seed))


def generate_vowel(pitch, formants, rate=8000):
    """Return one second of harmonics of `pitch`, with a spectral tilt and resonances at `formants`."""
    time = np.arange(rate) / rate
    samples = sum(np.cos(2 * np.pi * k * pitch * time) for k in range(1, int(rate / 2 / pitch)))
    samples = signal.lfilter([1], [1, -0.95], samples)
    for frequency in formants:
        pole = np.exp((-80 * np.pi + 2j * np.pi * frequency) / rate)
        samples = signal.lfilter([1], np.poly([pole, pole.conjugate()]).real, samples)
    return torch.tensor(0.5 * samples / np.abs(samples).max(), dtype=torch.float32)


@pytest.mark.parametrize("feature_class", FEATURE_CLASSES)
@pytest.mark.parametrize("rate", [4000, 11025, 22050, 44100, 192_000])
def test_any_rate_gives_a_frame_every_10_ms(feature_class, rate):
    features = feature_class(rate)
    values, lengths = features.packed([generate_noise(rate // 2)])
    assert values.shape == (int(lengths), features.dim)
    assert 46 <= len(values) <= 48
    assert values.isfinite().all()


@pytest.mark.parametrize("feature_class", FEATURE_CLASSES)
def test_silence_dc_and_a_square_wave_give_finite_features(feature_class):
    clips = [torch.zeros(4000), torch.ones(4000), (torch.arange(4000) // 20 % 2) * 2.0 - 1, torch.full((4000,), 1e-30)]
    assert feature_class(8000).packed(clips)[0].isfinite().all()


@pytest.mark.parametrize("feature_class", FEATURE_CLASSES)
def test_a_clip_has_the_same_bits_in_any_batch(feature_class):
    features = feature_class(8000)
    clips = [generate_noise(size, size) for size in (3001, 10, 50_000, 0, 777, features.window, 8000)]
    packed = features.packed(clips)
    for clip, values in zip(clips, packed[0].split(packed[1].tolist()), strict=True):
        torch.testing.assert_close(values, features.packed([clip])[0], rtol=0, atol=0)


def test_padding_is_ignored():
    samples = torch.stack([generate_noise(4000), generate_noise(4000, 1)])
    samples[1, 2000:] = torch.nan
    values, lengths = MFCC(8000)(samples, torch.tensor([4000, 2000]))
    assert lengths.tolist() == [47, 22]
    assert torch.equal(values[1, :22], MFCC(8000)(samples[1:, :2000])[0][0])


def test_lpc_cepstra_are_the_cepstrum_of_the_all_pole_fit():
    samples = signal.lfilter([1], [1, -1.2, 0.6], generate_noise(256).numpy())
    frame = np.append(0.03 * samples[0], samples[1:] - 0.97 * samples[:-1]) * np.hamming(256)
    correlation = np.correlate(frame, frame, "full")[255:270]
    polynomial = np.append(1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:]))
    cepstrum = 2 * np.fft.irfft(-np.log(np.abs(np.fft.rfft(polynomial, 4096))))[1:13]
    values, _ = LPCC(8000).packed([torch.tensor(samples, dtype=torch.float32)])
    np.testing.assert_allclose(
        values[0, :12].numpy() / (1 + 11 * np.sin(np.pi * np.arange(1, 13) / 22)), cepstrum, atol=1e-3
    )


def test_lpc_cepstra_of_upsampled_audio_have_no_noise_floor():
    samples = audio.resample(0.3 * generate_vowel(110, (730, 1090, 2440)).numpy(), 8000, 16000)
    values, _ = LPCC(16000).packed([torch.from_numpy(samples)])
    for index in range(5, 90, 10):
        frame = samples[160 * index :][:512].astype(np.float64)
        frame = np.append(0.03 * frame[0], frame[1:] - 0.97 * frame[:-1]) * np.hamming(512)
        correlation = np.correlate(frame, frame, "full")[511:526]
        polynomial = np.append(1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:]))
        cepstrum = 2 * np.fft.irfft(-np.log(np.abs(np.fft.rfft(polynomial, 1 << 16))))[1:13]
        np.testing.assert_allclose(
            values[index, :12], cepstrum * (1 + 11 * np.sin(np.pi * np.arange(1, 13) / 22)), atol=1e-3
        )


@pytest.mark.parametrize("formants", [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410)])
@pytest.mark.parametrize("pitch", [75, 110, 165, 240, 340])
def test_pitch_is_found_whatever_the_vowel_and_the_silence_around_it(pitch, formants):
    samples = torch.cat([torch.zeros(16000), generate_vowel(pitch, formants), generate_noise(8000) / 100])
    values, _ = Pitch().packed([samples])
    np.testing.assert_allclose(values.exp(), pitch, rtol=0.04)


@pytest.mark.parametrize("formants", [(730, 1090, 2440), (530, 1840, 2480), (300, 2290, 3010)])
def test_formants_are_found(formants):
    values, _ = Formants().packed([generate_vowel(100, formants)])
    np.testing.assert_allclose(values.exp().mean(0), formants, rtol=0.06)


@pytest.mark.parametrize(
    ("feature_class", "settings"),
    [(MFCC, {"cepstra": 26}), (MFCC, {"hop_ms": 40}), (LPCC, {"order": 8}), (Pitch, {"window_ms": 20})],
)
def test_contradictory_settings_are_rejected(feature_class, settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}={next(iter(settings.values()))}"):
        feature_class(**settings)


def perturb_constants(config):
    """Yield (name, copy of `config`) with each constant changed in turn, including those of nested configs."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, Config):
            for name, nested in perturb_constants(value):
                yield name, dataclasses.replace(config, **{field.name: nested})
        elif field.metadata.get("constant"):
            changed = value[:1] if isinstance(value, tuple) else value // 2 if isinstance(value, int) else value / 20
            yield field.name, dataclasses.replace(config, **{field.name: not value if type(value) is bool else changed})


@pytest.mark.parametrize("feature_type", ["mfcc", "lpcc", "f0", "formants", "mel", "ica"])
def test_features_use_every_constant_of_their_config(feature_type):
    config = get_config_classes(FeatureConfig)[feature_type](sample_rate=8000, window_ms=70)
    vowels = [generate_vowel(pitch, (730, 1090, 2440))[:3000] for pitch in (110, 340, 125)]
    clips = [torch.cat([vowels[0], generate_noise(3000), 0.1 * vowels[1], 1e-4 * vowels[2], torch.zeros(3000)])]
    clips.append(torch.cat([vowels[0], torch.zeros(60), vowels[1]]))  # silence of less than `min_silence_ms`

    def compute_values(config):
        features = build_features(config)
        return features.packed([clips[0], features.remove_silence(clips[1])]).values

    default_values = compute_values(config)
    variants = dict(perturb_constants(config))
    unused = [name for name, variant in variants.items() if compute_values(variant).equal(default_values)]
    if feature_type == "formants":  # peaks are rounded to FFT bins, which hides the rounding error of float32
        unused = [name for name in unused if name != "use_float64"]
    assert variants and unused == []
