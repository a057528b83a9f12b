"""Mixtures of independent sources with a known mixing matrix, and audio that is such a mixture."""

import numpy as np
import scipy.stats
import soundfile
import torch

EXPONENTS = torch.tensor([0.5, 0.8, 1.2, 4.0, 6.0], dtype=torch.float64)


def generate_noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def generate_mixtures(row_count=40_000):
    """Mixtures of unit-variance sources with `EXPONENTS`, and the mixing matrix."""
    distribution = scipy.stats.gennorm(EXPONENTS.numpy())
    sources = torch.from_numpy(distribution.rvs((row_count, 5), random_state=0) / distribution.std())
    mixing = generate_noise(5, 5, seed=1, dtype=torch.float64) + 2 * torch.eye(5)
    return sources @ mixing.T, mixing


def synthesize_resonance(seed, seconds=2, frequency=1.0):
    """Return sparse impulses and low-level noise, filtered by a resonance at `frequency` radians per sample."""
    rng = np.random.default_rng(seed)
    clicks = rng.normal(size=8000 * seconds) * (0.02 + (rng.random(8000 * seconds) < 0.03))
    return (0.1 * np.convolve(clicks, 0.7 ** np.arange(12) * np.cos(frequency * np.arange(12)))).astype(np.float32)


def write_audio(path, samples, subtype="FLOAT"):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, 8000, subtype, format="WAV")
