"""Downmixing of any number of channels to one, for speech."""

import numpy as np

from gender_torch.audio.levels import MIN_SPEECH_DEPTH_DB, compute_frame_levels, compute_level_range, decimate_channels

MIN_RELATIVE_POWER = 1e-6  # a channel below this fraction of the loudest one's power is inactive
INVERSION_CORRELATION = -0.25  # a channel whose correlation with the loudest one is below this is inverted
# Both are estimated from a subset of a long window. The stride is a prime that divides no common sample rate, so that
# no tone of a round frequency aliases to a constant.
STATISTICS_STRIDE, MIN_STRIDED_SAMPLE_COUNT = 11, 20_000

SURROUND_CHANNEL_COUNTS = (3, 5, 6, 7, 8)  # 3.0, 5.0, 5.1, 6.1 and 7.1
CENTER_INDEX, LFE_INDEX = 2, 3  # in the channel order of WAV, FLAC and FFmpeg
MAX_CENTER_ATTENUATION_DB = 30.0  # a center channel further below the loudest front channel carries no dialogue
CENTER_DEPTH_MARGIN_DB = 3.0
CENTER_HOLD_SECONDS = 10


class Downmixer:
    """Averages the channels that have been active so far, inverting any that would cancel the loudest one.

    In surround audio, the center channel is used alone while it carries the dialogue. Both decisions are updated
    every second, to follow a file that starts silent or changes its polarity or its mix.
    """

    def __init__(self) -> None:
        self.signs = np.zeros(0, np.float32)  # per channel: 1, -1, or 0 while it is inactive
        self.center_seconds_left = 0

    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return the downmix (sample_count,) of the next `samples` (channel_count, sample_count) at `rate` Hz."""
        channel_count, sample_count = samples.shape
        if channel_count == 1:
            return samples[0]
        if channel_count != len(self.signs):
            self.signs, self.center_seconds_left = np.zeros(channel_count, np.float32), 0
        windows = np.array_split(samples, max(1, round(sample_count / rate)), axis=1)
        uses_center = self.select_center(windows, rate) if channel_count in SURROUND_CHANNEL_COUNTS else None
        mixed, start = np.empty(sample_count, samples.dtype), 0
        for index, window in enumerate(windows):
            output, start = mixed[start : start + window.shape[1]], start + window.shape[1]
            if uses_center and uses_center[index]:
                output[:] = window[CENTER_INDEX]
            else:
                np.einsum("c,cn->n", self.update_weights(window), window, out=output)
        return mixed

    def select_center(self, windows: list[np.ndarray], rate: int) -> list[bool]:
        """Return whether to use the center channel alone in each of `windows`, which last about one second.

        The decision compares the modulation depths of the front channels, since a header's layout is often absent
        or a default, and a surround stream may carry a stereo program.
        """
        uses_center: list[bool] = []
        undecided_count = 0  # the latest windows, which had no dialogue in any front channel
        for window in windows:
            levels = compute_frame_levels(decimate_channels(window[: CENTER_INDEX + 1], rate))
            advantage_db = _compute_center_advantage(levels) if levels.shape[1] else 0
            if advantage_db > CENTER_DEPTH_MARGIN_DB:
                self.center_seconds_left = CENTER_HOLD_SECONDS
                uses_center[len(uses_center) - undecided_count :] = [True] * undecided_count
            elif advantage_db < -MIN_SPEECH_DEPTH_DB:
                self.center_seconds_left = 0
            undecided_count = undecided_count + 1 if abs(advantage_db) <= CENTER_DEPTH_MARGIN_DB else 0
            uses_center.append(self.center_seconds_left > 0)
            self.center_seconds_left -= self.center_seconds_left > 0
        return uses_center

    def update_weights(self, samples: np.ndarray) -> np.ndarray:
        """Return the mixing weights (channel_count,) for `samples` (channel_count, sample_count)."""
        centered = samples[:, :: STATISTICS_STRIDE if samples.shape[1] >= MIN_STRIDED_SAMPLE_COUNT else 1].copy()
        centered -= centered.mean(axis=1, keepdims=True)
        power = np.einsum("cn,cn->c", centered, centered)
        loudest_index = power.argmax()
        is_active = power > MIN_RELATIVE_POWER * power[loudest_index]
        self.signs[is_active & (self.signs == 0)] = 1
        covariance = np.einsum("cn,n->c", centered, centered[loudest_index]) * self.signs * self.signs[loudest_index]
        self.signs[is_active & (covariance < INVERSION_CORRELATION * np.sqrt(power * power[loudest_index]))] *= -1
        signs = self.signs if self.signs.any() else np.ones_like(self.signs)
        return signs / np.abs(signs).sum()


def _compute_center_advantage(levels: np.ndarray) -> float:
    """Return the modulation depth of the center minus that of the louder side channel, from `levels` (3, frame_count).

    The result is 0 if neither is modulated like speech.
    """
    floors, peaks = compute_level_range(levels)
    depths = np.where(peaks > peaks.max() - MAX_CENTER_ATTENUATION_DB, peaks - floors, 0)
    center_depth, side_depth = depths[CENTER_INDEX], depths[peaks[:CENTER_INDEX].argmax()]
    return float(center_depth - side_depth) if max(center_depth, side_depth) >= MIN_SPEECH_DEPTH_DB else 0.0
