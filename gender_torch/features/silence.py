"""Removal of digital silence: padding and muted spans, which no microphone produced.

Its frames are identical, so a Gaussian fitted to them has a density that outweighs all speech. It is cut from the
samples, not from the frames, so that a padded clip is framed exactly like the unpadded one.
"""

import numpy as np

SILENCE_TOLERANCE = 1e-6  # relative to a clip's peak; exceeds the rounding error of a resampler
PROBES_PER_RUN = 4
MAX_SCANNED_GAP = 1 << 13  # samples, which take about as long to scan as a further region


def find_signal_spans(samples: np.ndarray, min_run_length: int) -> np.ndarray:
    """Return the spans [start, end) (span_count, 2) of `samples` (sample_count,) that are not digital silence.

    Silence is a run of at least `min_run_length` equal samples, and any zeros at either end. The run's value may be
    nonzero, since A-law cannot encode zero.
    """
    tolerance = SILENCE_TOLERANCE * max(samples.max(initial=0), -samples.min(initial=0))
    if not tolerance:
        return np.zeros((0, 2), np.int64)
    start, end = _count_leading_zeros(samples, tolerance), len(samples) - _count_leading_zeros(samples[::-1], tolerance)
    samples = samples[start:end]
    # Most clips have no run, which a few probes per `min_run_length` samples establish.
    probe_count = max(1, min(PROBES_PER_RUN, min_run_length - 1))
    stride = max(1, (min_run_length - 1) // probe_count)
    is_probe_repeated = np.abs(samples[1::stride] - samples[:-1:stride]) <= tolerance
    if b"\1" * probe_count not in is_probe_repeated.tobytes():
        return np.array([[start, end]])
    # A run lies between two probes that are not repeated. Only such regions are scanned, and close ones together.
    candidates = _find_runs(is_probe_repeated, probe_count) * stride - np.array([stride, -1])
    is_separate = candidates[1:, 0] - candidates[:-1, 1] > MAX_SCANNED_GAP
    regions = zip(candidates[np.append(True, is_separate), 0], candidates[np.append(is_separate, True), 1], strict=True)
    bounds = [np.array([0])]
    for region_start, region_end in regions:
        region = samples[(first := max(0, region_start)) : region_end]
        runs = _find_runs(np.abs(region[1:] - region[:-1]) <= tolerance, min_run_length - 1)
        bounds.append((runs + np.array([first, first + 1])).ravel())
    spans = start + np.concatenate([*bounds, [len(samples)]]).reshape(-1, 2)
    return spans[spans[:, 0] < spans[:, 1]]


def _find_runs(mask: np.ndarray, min_length: int) -> np.ndarray:
    """Return the ranges [start, end) (run_count, 2) of at least `min_length` consecutive true values in `mask`."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    runs = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2)
    return runs[runs[:, 1] - runs[:, 0] >= min_length]


def join_spans(samples: np.ndarray, spans: np.ndarray, in_place: bool = False) -> np.ndarray:
    """Concatenate the `spans` (span_count, 2) of `samples` (sample_count,). A single span is returned as a view.

    `in_place` overwrites `samples`, which for a long recording is several times as fast as filling new memory.
    """
    parts = [samples[start:end] for start, end in spans.tolist()]
    if len(parts) == 1 or not in_place:
        return parts[0] if len(parts) == 1 else np.concatenate([samples[:0], *parts])
    sample_count = 0
    for part in parts:
        samples[sample_count : sample_count + len(part)] = part
        sample_count += len(part)
    return samples[:sample_count]


def locate_frames(spans: np.ndarray, frame_count: int, window: int, hop: int) -> np.ndarray:
    """Return the index in the original clip (frame_count,) of each frame of its joined `spans` (span_count, 2).

    Frames have `window` samples, every `hop` samples. The indices are strictly increasing.
    """
    joined_ends, frame_indices = np.diff(spans).cumsum(), np.arange(frame_count)
    span_indices = np.searchsorted(joined_ends, frame_indices * hop + window // 2, "right")
    return frame_indices + (spans[:, 1] - joined_ends)[span_indices] // hop


def _count_leading_zeros(samples: np.ndarray, tolerance: float) -> int:
    return 0 if abs(samples[0]) > tolerance else int(np.argmax(np.abs(samples) > tolerance))
