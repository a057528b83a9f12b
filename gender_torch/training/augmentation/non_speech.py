"""A synthesizer with random parameters that generates noise, clicks, hum, beeps, sirens and melodies."""

import math

import torch
from torch import Tensor

from gender_torch.training.augmentation.sampler import BatchRandomSampler

CLIP_SECONDS, MAX_NOTE_COUNT, WAVETABLE_SIZE, HARMONIC_COUNT = 4, 64, 1024, 40


def synthesize_sound(sampler: BatchRandomSampler, sample_rate: int) -> tuple[Tensor, Tensor]:
    """Return clips (batch_size, sample_count) of unit power, and whether each is a melody (batch_size,).

    A clip is a tone or noise, sustained or divided into notes.
    """
    time = torch.arange(CLIP_SECONDS * sample_rate, device=sampler.device) / sample_rate
    is_sustained = sampler.sample_bernoulli(0.3)
    beats = time * torch.where(is_sustained, 0, sampler.sample_log_uniform(0.5, 12))
    note_indices, note_phase = beats.long(), beats.frac()

    semitones = (
        (sampler.sample_normal(MAX_NOTE_COUNT) * sampler.sample_uniform(-2, 6).relu()).round().gather(1, note_indices)
    )
    vibrato = (
        sampler.sample_bernoulli(0.3)
        * sampler.sample_uniform(0, 0.5)
        * (2 * math.pi * sampler.sample_uniform(4, 7) * time).sin()
    )
    siren = (
        sampler.sample_bernoulli(0.1)
        * sampler.sample_uniform(2, 18)
        * (2 * math.pi * sampler.sample_log_uniform(0.05, 2) * time).sin()
    )
    is_sinusoid = sampler.sample_bernoulli(0.25)
    fundamental = torch.where(is_sinusoid, sampler.sample_log_uniform(50, 3500), sampler.sample_log_uniform(45, 700))
    cycles = (fundamental * 2 ** ((semitones + vibrato + siren) / 12) / sample_rate).cumsum(1)

    harmonics = torch.arange(1, HARMONIC_COUNT + 1, device=sampler.device)
    partials = (
        harmonics ** -sampler.sample_uniform(0, 2)
        * (sampler.sample_normal(HARMONIC_COUNT) * sampler.sample_uniform(0, 1.2)).exp()
    )
    partials *= (harmonics == 1) | (
        ~is_sinusoid
        & (harmonics * fundamental < sample_rate / 2)
        & ~(sampler.sample_bernoulli(0.2) & (harmonics % 2 == 0))
    )
    wavetable = (
        partials
        @ (
            2 * math.pi * harmonics[:, None] * torch.arange(WAVETABLE_SIZE, device=sampler.device) / WAVETABLE_SIZE
        ).sin()
    )
    tone = wavetable.gather(1, (cycles.frac() * WAVETABLE_SIZE).long())

    white = torch.fft.rfft(sampler.sample_normal(len(time)))
    slope = torch.linspace(0.005, 1, white.shape[1], device=sampler.device) ** -sampler.sample_uniform(-0.3, 1.2)
    noise = torch.fft.irfft(
        white * slope * (sampler.sample_curve(12, white.shape[1]) * sampler.sample_uniform(0, 1.5)).exp()
    )

    attack = (note_phase / sampler.sample_log_uniform(0.003, 0.3)).clamp_max(1)
    release = ((sampler.sample_uniform(0.3, 1.5) - note_phase) * 50).clamp(0, 1)
    decay = (-note_phase * sampler.sample_bernoulli(0.6) * sampler.sample_log_uniform(0.5, 30)).exp()
    note_gains = (sampler.sample_uniform(size=MAX_NOTE_COUNT) + 0.1).gather(1, note_indices) ** sampler.sample_uniform(
        0, 1.5
    )
    gain_curve = (sampler.sample_curve(10, len(time)) * sampler.sample_uniform(-1, 1).relu()).exp()
    is_noise = sampler.sample_bernoulli(0.3)
    sound = torch.where(is_noise, noise, tone) * torch.where(
        is_sustained, gain_curve, attack * release * decay * note_gains
    )
    return sound / sound.std(1, keepdim=True), ~is_noise[:, 0] & (semitones.std(1) > 0)


def generate_non_speech_clips(
    generator: torch.Generator, sample_rate: int, clip_count: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Return clips (sample_count,) with a melody and clips without, at least `clip_count` in all.

    They are equally many mixtures of one, two and three sounds.
    """
    melodies: list[Tensor] = []
    noises: list[Tensor] = []
    sampler = BatchRandomSampler(generator, 10)
    while len(melodies) + len(noises) < clip_count or not (melodies and noises):
        mixed, has_melody = torch.zeros((), device=sampler.device), torch.tensor(False, device=sampler.device)
        for _ in range(3):
            sound, is_melody = synthesize_sound(sampler, sample_rate)
            mixed, has_melody = mixed + sound * sampler.sample_log_uniform(0.3, 1), has_melody | is_melody
            melodies.extend(mixed[has_melody].cpu())
            noises.extend(mixed[~has_melody].cpu())
    return melodies, noises
