"""Degradations of a `clip` (sample_count,) at 16 kHz. They share no code with the augmentation used in training.

Each takes a random `generator`, whether or not it draws from it.
"""

import io

import numpy as np
import soundfile
import soxr
from scipy import signal

from benchmarks.harness import SAMPLE_RATE


def generate_noise(sample_count: int, generator: np.random.Generator) -> np.ndarray:
    """Return `sample_count` samples of unit-power noise, with a random spectral slope between white and pink."""
    gains = np.maximum(np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE), 50) ** -generator.uniform(0, 0.5)
    noise = np.fft.irfft(np.fft.rfft(generator.normal(size=sample_count)) * gains, sample_count)
    return noise / noise.std()


def apply_telephone_channel(clip: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Filter `clip` to 300–3,400 Hz, and pass it through the GSM 06.10 codec."""
    band_pass = signal.butter(4, [300, 3400], "bandpass", fs=8000, output="sos")
    filtered, encoded = signal.sosfilt(band_pass, soxr.resample(clip, SAMPLE_RATE, 8000)), io.BytesIO()
    soundfile.write(encoded, 0.5 * filtered / np.abs(filtered).max(), 8000, "GSM610", format="WAV")
    return soxr.resample(soundfile.read(io.BytesIO(encoded.getvalue()))[0], 8000, SAMPLE_RATE)


def add_noise(clip: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Add noise to `clip` at an SNR of 10 dB."""
    return clip + generate_noise(len(clip), generator) * clip.std() * 10**-0.5


def add_reverberation(clip: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Add reverberation to `clip`, with an RT60 of 0.4 to 0.9 s and twice the energy of the direct sound."""
    times = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    tail = generator.normal(size=SAMPLE_RATE) * 10 ** (-3 * times / generator.uniform(0.4, 0.9))
    return signal.fftconvolve(clip, np.r_[1, 2**0.5 * tail / np.linalg.norm(tail)])[: len(clip) + SAMPLE_RATE // 4]


def crop_loudest_span(clip: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the half second of `clip` with the most energy."""
    sample_count = min(SAMPLE_RATE // 2, len(clip) - 1)
    cumulative_energy = np.cumsum(clip.astype(float) ** 2)
    return clip[np.argmax(cumulative_energy[sample_count:] - cumulative_energy[:-sample_count]) :][:sample_count]


CONDITIONS = {
    "telephone": apply_telephone_channel,
    "noise, 10 dB": add_noise,
    "reverberant": add_reverberation,
    "loudest 0.5 s": crop_loudest_span,
}
