"""Multichannel mixtures of synthetic speech, noise and music."""

from functools import cache

import numpy as np
import scipy.signal

from gender_torch.audio import read
from tests.support.htk import HTK_DATA_DIRECTORY

SAMPLE_RATE = 16000


@cache
def load_speech(label):
    """Several seconds of synthetic words by one voice."""
    paths = sorted(HTK_DATA_DIRECTORY.glob(f"wav/{label}_*.wav"))
    return normalize_level(np.concatenate([read(path, SAMPLE_RATE).samples for path in paths]))


def normalize_level(samples):
    return 0.03 * samples / samples.std()


def delay_samples(samples, seconds):
    return np.pad(samples, (round(seconds * SAMPLE_RATE), 0))


def stack_channels(*channels):
    sample_count = max(map(len, channels))
    return np.stack([np.pad(channel, (0, sample_count - len(channel))) for channel in channels]).astype(np.float32)


def generate_noise(sample_count, seed=0):
    return 0.03 * np.random.default_rng(seed).normal(size=sample_count)


def generate_chords(sample_count, seed):
    """Three sustained harmonic tones that change twice a second."""
    pitches = np.random.default_rng(seed).uniform(110, 440, (3, sample_count // 8000 + 1)).repeat(8000, 1)
    phases = 2 * np.pi * pitches[:, :sample_count].cumsum(1) / SAMPLE_RATE
    return normalize_level(sum(np.sin(harmonic * phases) / harmonic for harmonic in (1, 2, 3)).sum(0))


def add_reverberation(samples, seed):
    response = generate_noise(8000, seed) * np.logspace(0, -3, 8000)
    response[0] = np.linalg.norm(response)
    return normalize_level(scipy.signal.fftconvolve(samples, response))


def build_call(first, second, crosstalk_gain=0.0, crosstalk_seconds=0.0):
    """`first` and then `second`, each on its own channel and leaking into the other."""
    second = np.pad(second, (len(first), 0))
    channels = stack_channels(first, second, *(delay_samples(x, crosstalk_seconds) for x in (second, first)))
    return channels[:2] + crosstalk_gain * channels[2:]
