"""Streaming detection of channels that carry different talkers, as opposed to ordinary stereo.

The channels are compared in windows of two seconds. A frame is *exclusive* to channel a against channel b if it is
voiced speech in a, and either b's harmonics are unrelated to a's at every delay, or b is much quieter (crosstalk).
Two channels carry different talkers if each has enough frames that are exclusive against the other.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gender_torch.audio.correlation import find_uncorrelated_channels
from gender_torch.audio.crosstalk import Crosstalk, TalkerChannel
from gender_torch.audio.downmix import CENTER_INDEX, LFE_INDEX, SURROUND_CHANNEL_COUNTS
from gender_torch.audio.levels import (
    ANALYSIS_RATE,
    FRAME_SAMPLE_COUNT,
    FRAME_SECONDS,
    MIN_POWER,
    MIN_SPEECH_DEPTH_DB,
    compute_frame_levels,
    compute_level_range,
    compute_sliding_max,
    decimate_channels,
)

WINDOW_FRAME_COUNT = 64
MAX_DELAY_FRAME_COUNT = 12  # between channels; also the context on each side of a window
FFT_SIZE = 2 * FRAME_SAMPLE_COUNT
HARMONIC_BINS = slice(6, 102)  # 90 to 1600 Hz
PITCH_RANGE_HZ = (70, 420)

ACTIVE_RANGE_DB = 27.0  # frames further below a window's peak level are not analyzed
MIN_VOICING = 0.48  # correlation of a frame's spectral fine structure with a harmonic comb
# A window is music if it is both shallowly modulated and stationary. Stationarity is the correlation of the fine
# structure across `STATIONARITY_LAG` frames.
MAX_MUSIC_DEPTH_DB = 27.0
MIN_MUSIC_STATIONARITY = 0.45
STATIONARITY_LAG = 5
MIN_SIMILARITY = 0.42  # correlation of two frames' fine structure at which they have a common source
# Over n frames, its mean for unrelated voices stays below UNRELATED_SIMILARITY + UNRELATED_SPREAD / √n.
UNRELATED_SIMILARITY = 0.24
UNRELATED_SPREAD = 0.7
MIN_SEPARATION_DB = 6.0  # a common source belongs to the channel that is louder by this much
MAX_COPY_DEVIATION_DB = 3.0  # a channel whose level follows another's this closely is a scaled copy
MAX_LEVEL_DIFFERENCE_DB = 40.0  # a channel whose speech is further below another's has no talker of its own

# The exclusive speech that each channel needs: a fraction of the duration within these bounds, or a fraction of
# the speech that the channels share if that is more, up to the amount at which the evidence is conclusive.
EXCLUSIVE_SECONDS_RANGE = (0.09, 0.4)
EXCLUSIVE_DURATION_FRACTION = 0.02
EXCLUSIVE_SHARED_FRACTION = 0.25
CONCLUSIVE_SECONDS = 10.0
MIN_COMMON_SECONDS = 5.0  # of shared speech, before an unfinished recording counts as ordinary stereo
# This many talkers in so short a recording are a batch of clips, even if the channels resemble a surround layout.
MIN_BATCH_TALKER_COUNT, MAX_BATCH_SECONDS = 4, 60.0
MIN_CROSSTALK_FRACTION = 0.3  # of a talker's exclusive speech must be found in another channel to count as crosstalk


@cache
def _build_analysis_matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the window (FFT_SIZE,), a basis (bin_count, rank) of the fine structure, and combs (rank, pitch_count)."""
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / ANALYSIS_RATE)[HARMONIC_BINS]
    bin_count = len(frequencies)
    orders = np.arange(7, 48)  # of a DCT: lower ones are the spectral envelope, higher ones are finer than any pitch
    basis = np.cos(np.outer(np.arange(bin_count) + 0.5, orders) * np.pi / bin_count) * np.sqrt(2 / bin_count)
    periods = np.linspace(1 / PITCH_RANGE_HZ[1], 1 / PITCH_RANGE_HZ[0], 96)
    combs = basis.T @ np.cos(2 * np.pi * np.outer(frequencies, periods))
    combs /= np.linalg.norm(combs, axis=0)
    return np.hanning(FFT_SIZE).astype(np.float32), basis.astype(np.float32), combs.astype(np.float32)


def _compute_fine_structure(decimated: np.ndarray) -> np.ndarray:
    """Return unit vectors (channel_count, frame_count, rank): each frame's log spectrum without its envelope."""
    window, basis, _ = _build_analysis_matrices()
    padded = np.pad(decimated, ((0, 0), (FRAME_SAMPLE_COUNT // 2,) * 2), "edge")
    frames = sliding_window_view(padded, FFT_SIZE, axis=1)[:, ::FRAME_SAMPLE_COUNT]
    magnitudes = np.abs(np.fft.rfft(frames * window)[..., HARMONIC_BINS])
    structure = np.log(magnitudes + 0.03 * magnitudes.mean(2, keepdims=True) + MIN_POWER) @ basis
    return structure / (np.linalg.norm(structure, axis=2, keepdims=True) + 1e-3)


def _is_stationary(structure: np.ndarray, is_voiced: np.ndarray) -> bool:
    """Return whether the `structure` (frame_count, rank) of the frames in `is_voiced` persists as in music."""
    later = structure.take(np.flatnonzero(is_voiced) + STATIONARITY_LAG, axis=0, mode="clip")
    return bool((structure[is_voiced] * later).sum(1).mean() > MIN_MUSIC_STATIONARITY)


class TalkerDetector:
    """Accumulates evidence about one recording's channels, in constant memory.

    Pass a new instance as `talker_detector` to `Stream`, `read` or `from_array`, and call `get_talker_channels`
    after the last block. With `may_be_batch`, the mutually uncorrelated channels of a recording of at most
    `MAX_BATCH_SECONDS` are also returned, whether or not they are voiced; the caller must test them for speech.
    """

    def __init__(self, may_be_batch: bool = False) -> None:
        self._batch_blocks: list[np.ndarray] | None = [] if may_be_batch else None  # decimated samples
        self._channel_count = 0
        self._has_constant_layout = True

    def _allocate_statistics(self, channel_count: int) -> None:
        self._pending = np.zeros((channel_count, 0), np.float32)  # decimated samples
        self._context_frame_count = 0  # frames at the start of `_pending` that are already analyzed
        self._seconds = 0.0
        self._max_levels = np.full(channel_count, -np.inf)  # of any signal, in dB
        self._speech_levels = np.full(channel_count, -np.inf)  # the maximum over speech frames, in dB
        # Indexed [a, b]: the seconds of a's speech that are exclusive against b, and that are not.
        self._exclusive_seconds, self._shared_seconds = np.zeros((2, channel_count, channel_count))
        # The seconds of a's exclusive speech that leak into b; then the gain and the delay, weighted by them.
        self._crosstalk_sums = np.zeros((3, channel_count, channel_count))

    def analyze_block(self, samples: np.ndarray, rate: int) -> None:
        """Analyze the next `samples` (channel_count, sample_count), which are floats at `rate` Hz."""
        self._has_constant_layout &= self._channel_count in (0, len(samples))
        is_first, self._channel_count = not self._channel_count, len(samples)
        if len(samples) == 1 or not self._has_constant_layout:
            return
        if is_first:
            self._allocate_statistics(len(samples))
        decimated = decimate_channels(samples, rate)
        self._pending = np.concatenate([self._pending, decimated], axis=1)
        self._seconds += samples.shape[1] / rate
        if self._seconds > MAX_BATCH_SECONDS:
            self._batch_blocks = None
        if self._batch_blocks is not None:
            self._batch_blocks.append(decimated)
        while (stop := self._context_frame_count + WINDOW_FRAME_COUNT) + MAX_DELAY_FRAME_COUNT <= (
            self._pending.shape[1] // FRAME_SAMPLE_COUNT
        ):
            self._analyze_window(stop, stop + MAX_DELAY_FRAME_COUNT)

    def get_talker_channels(self) -> list[TalkerChannel]:
        """Return one channel per talker, by index, or an empty list if fewer than two carry different talkers."""
        if self._channel_count < 2 or not self._has_constant_layout:
            return []
        if (frame_count := self._pending.shape[1] // FRAME_SAMPLE_COUNT) > self._context_frame_count:
            self._analyze_window(frame_count, frame_count)
        required_seconds = np.clip(
            EXCLUSIVE_SHARED_FRACTION * np.maximum(self._shared_seconds, self._shared_seconds.T),
            np.clip(EXCLUSIVE_DURATION_FRACTION * self._seconds, *EXCLUSIVE_SECONDS_RANGE),
            CONCLUSIVE_SECONDS,
        )
        has_exclusive_speech = self._exclusive_seconds >= required_seconds
        are_different = has_exclusive_speech & has_exclusive_speech.T
        is_candidate = are_different.any(1) & (
            self._speech_levels > self._speech_levels.max() - MAX_LEVEL_DIFFERENCE_DB
        )
        indices: list[int] = []
        for index in np.argsort(-self._speech_levels, kind="stable").tolist():  # of a talker's channels, the loudest
            if is_candidate[index] and are_different[index, indices].all():
                indices.append(index)
        is_batch = len(indices) >= MIN_BATCH_TALKER_COUNT and self._seconds <= MAX_BATCH_SECONDS
        indices = sorted(indices) if len(indices) > 1 and (is_batch or not self._is_surround()) else []
        if self._batch_blocks and len(indices) < self._channel_count and (indices or not self._is_surround()):
            uncorrelated_indices = find_uncorrelated_channels(np.concatenate(self._batch_blocks, axis=1))
            if len(uncorrelated_indices) > max(1, len(indices)):
                return [TalkerChannel(index) for index in uncorrelated_indices]
        return [TalkerChannel(index, self._estimate_crosstalk(index, indices)) for index in indices]

    def has_common_speech(self) -> bool:
        """Return whether the audio so far is mono, surround, or has its speech in all channels as ordinary stereo has.

        If so, different talkers are unlikely to be found later.
        """
        if self._channel_count < 2 or not self._has_constant_layout or self._is_surround():
            return True
        shared_seconds = self._shared_seconds.max()
        return bool(
            shared_seconds >= MIN_COMMON_SECONDS
            and self._exclusive_seconds.max() < EXCLUSIVE_SHARED_FRACTION * shared_seconds
        )

    def _is_surround(self) -> bool:
        """Return whether this is 5.1 or more: dialogue in the center, none in the LFE, and a signal in the rear."""
        if self._channel_count not in SURROUND_CHANNEL_COUNTS or self._channel_count < 6:
            return False
        is_audible = self._max_levels > self._max_levels.max() - MAX_LEVEL_DIFFERENCE_DB
        has_speech = self._speech_levels > self._speech_levels.max() - MAX_LEVEL_DIFFERENCE_DB / 2
        return bool(has_speech[CENTER_INDEX] and not has_speech[LFE_INDEX] and is_audible[LFE_INDEX + 1 :].all())

    def _estimate_crosstalk(self, index: int, source_indices: list[int]) -> tuple[Crosstalk, ...]:
        paths = []
        for source_index in source_indices:
            seconds, gain_sum, delay_sum = self._crosstalk_sums[:, source_index, index].tolist()
            if seconds > MIN_CROSSTALK_FRACTION * self._exclusive_seconds[source_index, index]:
                paths.append(Crosstalk(source_index, gain_sum / seconds, round(delay_sum / seconds)))
        return tuple(paths)

    def _analyze_window(self, stop: int, context_stop: int) -> None:
        """Accumulate the pending frames up to index `stop`, with context up to `context_stop`, and discard them."""
        decimated = self._pending[:, : context_stop * FRAME_SAMPLE_COUNT]
        window = slice(self._context_frame_count, stop)
        self._context_frame_count = min(stop, MAX_DELAY_FRAME_COUNT)
        self._pending = self._pending[:, (stop - self._context_frame_count) * FRAME_SAMPLE_COUNT :]

        levels = compute_frame_levels(decimated)
        floors, peaks = compute_level_range(levels)
        np.maximum(self._max_levels, peaks, out=self._max_levels)
        is_active = levels > np.maximum(peaks - ACTIVE_RANGE_DB, floors + MIN_SPEECH_DEPTH_DB / 2)[:, None]
        is_active &= (peaks - floors >= MIN_SPEECH_DEPTH_DB)[:, None]
        if not is_active[:, window].any():
            return
        if self._can_skip_spectra(levels, is_active, window):
            return
        structure = _compute_fine_structure(decimated)
        is_speech = is_active & ((structure @ _build_analysis_matrices()[2]).max(2) > MIN_VOICING)
        is_speech[:, 1:-1] &= is_speech[:, :-2] | is_speech[:, 2:]
        for index in np.flatnonzero(is_speech[:, window].any(1)).tolist():
            if peaks[index] - floors[index] > MAX_MUSIC_DEPTH_DB or not _is_stationary(
                structure[index], is_speech[index]
            ):
                self._compare_channels(index, levels, structure, is_speech[index], window)

    def _can_skip_spectra(self, levels: np.ndarray, is_active: np.ndarray, window: slice) -> bool:
        """Decide from the levels alone, as is possible for mono content in several channels."""
        is_any_active = is_active.any(0)
        differences = levels[:, is_any_active] - levels[:, is_any_active].max(0)
        if differences.min() > -MIN_SEPARATION_DB:
            self._shared_seconds += is_any_active[window].sum() * FRAME_SECONDS / 2  # about half is voiced
            return True
        is_conclusive = (self._exclusive_seconds + np.diag([np.inf] * len(levels))).min(1) >= CONCLUSIVE_SECONDS
        is_quieter_copy = (np.ptp(differences, axis=1) < MAX_COPY_DEVIATION_DB) & (differences.max(1) < 0)
        return bool((is_conclusive | is_quieter_copy | ~is_active[:, window].any(1)).all())

    def _compare_channels(
        self, index: int, levels: np.ndarray, structure: np.ndarray, is_speech: np.ndarray, window: slice
    ) -> None:
        """Accumulate the speech frames of channel `index` in `window` against every other channel."""
        frames = window.start + np.flatnonzero(is_speech[window])
        delays = np.arange(-MAX_DELAY_FRAME_COUNT, MAX_DELAY_FRAME_COUNT + 1)
        delayed_frames = np.clip(frames + delays[:, None], 0, len(is_speech) - 1)
        products = structure @ structure[index, frames].T  # (channel_count, frame_count, len(frames))
        similarities = products[:, delayed_frames, np.arange(len(frames))]  # by channel, delay and speech frame
        similarity_threshold = min(MIN_SIMILARITY, UNRELATED_SIMILARITY + UNRELATED_SPREAD / len(frames) ** 0.5)
        target_levels = levels[index, frames]
        self._speech_levels[index] = max(self._speech_levels[index], target_levels.max())
        for other_index, mean_similarities in enumerate(similarities.mean(2)):
            if other_index == index:
                continue
            if mean_similarities.max() < similarity_threshold:
                self._exclusive_seconds[index, other_index] += len(frames) * FRAME_SECONDS
                continue
            delay = int(delays[delay_index := mean_similarities.argmax()])
            # The maximum spans the delay, since the other channel may instead be the source of an echo in this one.
            other_levels = compute_sliding_max(levels[other_index], max(0, -delay) + 2, max(0, delay) + 1)[frames]
            is_similar = similarities[other_index, delay_index] > MIN_SIMILARITY
            is_shared = is_similar & (np.abs(target_levels - other_levels) <= MIN_SEPARATION_DB)
            self._shared_seconds[index, other_index] += is_shared.sum() * FRAME_SECONDS
            is_exclusive = target_levels > other_levels + MIN_SEPARATION_DB
            if seconds := is_exclusive.sum() * FRAME_SECONDS:
                gains_db = levels[other_index].take(frames + delay, mode="clip") - target_levels
                statistics = np.array([1, np.median(gains_db[is_exclusive]), max(0, delay)])
                self._crosstalk_sums[:, index, other_index] += seconds * statistics
                self._exclusive_seconds[index, other_index] += seconds
