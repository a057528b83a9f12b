"""Finding channels that share no signal, by generalized cross-correlation with the phase transform (GCC-PHAT).

Unlike the search for voiced frames in `talkers`, this is reliable on clips shorter than a second.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gender_torch.audio.levels import MIN_POWER

SEGMENT_SAMPLE_COUNT = 4096  # at `ANALYSIS_RATE`
MAX_LAG_SAMPLE_COUNT = 1600  # 0.4 s covers spaced microphones and echoes
WHITENING_EXPONENT = 0.8  # 1 is the full phase transform, which gives too much weight to bins with only noise
MIN_PEAK_SCORE = 14.0  # in standard deviations of the cross-correlation of unrelated signals
# So many uncorrelated channels establish a batch, whose many pairs would exceed `MIN_PEAK_SCORE` by chance.
MIN_BATCH_CHANNEL_COUNT, MIN_BATCH_PEAK_SCORE = 3, 28.0
MIN_ZERO_LAG_CORRELATION = 0.6  # identifies most stereo without any spectra
TAPER_SAMPLE_COUNT = 128  # otherwise the simultaneous onset and cutoff of unrelated clips correlate


def find_uncorrelated_channels(decimated: np.ndarray) -> list[int]:
    """Return the sorted indices of mutually uncorrelated rows of `decimated` (channel_count, sample_count).

    The samples are at about `ANALYSIS_RATE`. Of correlated rows the loudest is returned, and no silent row is.
    """
    if decimated.shape[1] < 2 * TAPER_SAMPLE_COUNT:
        return []
    differences = np.diff(decimated)  # removes DC offset
    covariances = differences @ differences.T / differences.shape[1]
    powers = covariances.diagonal()
    candidates = [index for index in np.argsort(-powers, kind="stable").tolist() if powers[index] > MIN_POWER]
    indices = candidates[:1]
    is_copy = np.abs(covariances[indices]) > MIN_ZERO_LAG_CORRELATION * np.sqrt(powers[indices, None] * powers)
    if not (candidates := [index for index in candidates if not is_copy[0, index]]):
        return indices
    spectra = _compute_whitened_spectra(differences)
    for index in candidates:
        threshold = MIN_PEAK_SCORE if len(indices) < MIN_BATCH_CHANNEL_COUNT else MIN_BATCH_PEAK_SCORE
        if all(_compute_peak_score(spectra[index], spectra[other]) < threshold for other in indices):
            indices.append(index)
    return sorted(indices)


def _compute_whitened_spectra(samples: np.ndarray) -> np.ndarray:
    """Return the whitened spectra (channel_count, segment_count, bin_count) of overlapping segments of `samples`."""
    positions, hop = np.arange(samples.shape[1], dtype=np.float32), SEGMENT_SAMPLE_COUNT // 2
    taper = np.minimum(1, np.minimum(positions, positions[::-1]) / TAPER_SAMPLE_COUNT)
    padded = np.pad(samples * taper, ((0, 0), (hop, SEGMENT_SAMPLE_COUNT)))
    segments = sliding_window_view(padded, SEGMENT_SAMPLE_COUNT, axis=1)[:, ::hop]
    spectra = np.fft.rfft(segments * np.hanning(SEGMENT_SAMPLE_COUNT).astype(np.float32), 2 * SEGMENT_SAMPLE_COUNT)
    return np.divide(spectra, (np.abs(spectra) + MIN_POWER) ** WHITENING_EXPONENT, out=spectra)


def _compute_peak_score(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest cross-correlation of two rows of whitened spectra, in standard deviations."""
    cross_spectra = first * second.conj()
    correlation = np.fft.irfft(cross_spectra.sum(0), norm="forward")
    peak = np.abs(np.roll(correlation, MAX_LAG_SAMPLE_COUNT)[: 2 * MAX_LAG_SAMPLE_COUNT + 1]).max()
    return float(peak / np.sqrt(2 * np.vdot(cross_spectra, cross_spectra).real + MIN_POWER))
