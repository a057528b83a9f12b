"""Short-time levels in the low band of speech, by which channels are compared."""

import numpy as np

ANALYSIS_RATE = 4000  # Hz, approximately; the band below 2 kHz contains the strongest harmonics of a voice
FRAME_SAMPLE_COUNT = 128  # at `ANALYSIS_RATE`
FRAME_SECONDS = FRAME_SAMPLE_COUNT / ANALYSIS_RATE
MIN_POWER = 1e-12  # below the quantization noise of 16-bit audio
MIN_SPEECH_DEPTH_DB = 12.0  # a smaller modulation depth indicates stationary noise or sustained music


def get_decimation_factor(rate: int) -> int:
    """Return the integer factor that brings `rate` closest to `ANALYSIS_RATE`."""
    return max(1, round(rate / ANALYSIS_RATE))


def decimate_channels(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return `samples` (channel_count, sample_count) at about `ANALYSIS_RATE`, by averaging adjacent samples.

    Aliasing is harmless here, because it affects every channel alike.
    """
    factor = get_decimation_factor(rate)
    count = samples.shape[1] // factor
    return samples[:, : count * factor].reshape(len(samples), count, factor) @ np.full(
        factor, 1 / factor, samples.dtype
    )


def compute_frame_levels(decimated: np.ndarray) -> np.ndarray:
    """Return the levels in dB (channel_count, frame_count) of `decimated` (channel_count, sample_count).

    The first difference removes DC offset and attenuates rumble. An incomplete last frame is dropped.
    """
    frame_count = decimated.shape[1] // FRAME_SAMPLE_COUNT
    frames = decimated[:, : frame_count * FRAME_SAMPLE_COUNT].reshape(len(decimated), frame_count, FRAME_SAMPLE_COUNT)
    differences = frames[..., 1:] - frames[..., :-1]
    return 10 * np.log10(np.einsum("ctn,ctn->ct", differences, differences) / FRAME_SAMPLE_COUNT + MIN_POWER)


def compute_level_range(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 10th and 95th percentiles, each (channel_count,), of `levels` (channel_count, frame_count).

    Their difference is the modulation depth, which is large for speech.
    """
    ordered, frame_count = np.sort(levels, axis=1), levels.shape[1]
    return ordered[:, frame_count // 10], ordered[:, frame_count * 19 // 20]


def compute_sliding_max(levels: np.ndarray, past_frame_count: int, future_frame_count: int) -> np.ndarray:
    """Return the maximum of `levels` (..., frame_count) over a window around each frame."""
    maxima = levels.copy()
    for shift in range(1, past_frame_count + 1):
        np.maximum(maxima[..., shift:], levels[..., :-shift], out=maxima[..., shift:])
    for shift in range(1, future_frame_count + 1):
        np.maximum(maxima[..., :-shift], levels[..., shift:], out=maxima[..., :-shift])
    return maxima
