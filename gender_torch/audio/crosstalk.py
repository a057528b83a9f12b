"""Reading one talker's channel without the speech that leaks into it from the other channels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gender_torch.audio.levels import (
    FRAME_SAMPLE_COUNT,
    compute_frame_levels,
    compute_sliding_max,
    decimate_channels,
    get_decimation_factor,
)

GATE_MARGIN_DB = 6.0  # a frame within this margin of the predicted crosstalk is muted
GATE_LOOKAHEAD_FRAME_COUNT = 2
GATE_RELEASE_FRAME_COUNT = 4  # extends the predicted crosstalk, to cover its reverberation
HISTORY_FRAME_COUNT = 32  # exceeds the longest delay plus the release


class Crosstalk(NamedTuple):
    source_index: int  # the channel that leaks
    gain_db: float
    delay_frame_count: int


@dataclass(frozen=True)
class TalkerChannel:
    """A channel with a talker of its own, and the crosstalk into it. Pass it as `channel` to read that talker."""

    channel_index: int
    crosstalk: tuple[Crosstalk, ...] = ()


class CrosstalkGate:
    """Extracts a `TalkerChannel`, and mutes the frames whose level is explained by crosstalk."""

    def __init__(self, channel: TalkerChannel) -> None:
        self.channel_index, self.crosstalk = channel.channel_index, channel.crosstalk
        self.row_indices = [self.channel_index, *(path.source_index for path in self.crosstalk)]
        self.history = np.zeros((len(self.row_indices), 0), np.float32)  # the latest frame levels
        self.is_open = False

    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return the gated channel (sample_count,) of the next `samples` (channel_count, sample_count) at `rate` Hz."""
        new_levels = compute_frame_levels(decimate_channels(samples[self.row_indices], rate))
        levels = np.concatenate([self.history, new_levels], axis=1)
        target_levels = compute_sliding_max(levels[0], GATE_LOOKAHEAD_FRAME_COUNT, GATE_LOOKAHEAD_FRAME_COUNT)
        is_open = np.ones(levels.shape[1], bool)
        for path, source_levels in zip(self.crosstalk, levels[1:], strict=True):
            past_frame_count = path.delay_frame_count + GATE_RELEASE_FRAME_COUNT
            leaked = compute_sliding_max(source_levels, past_frame_count, GATE_LOOKAHEAD_FRAME_COUNT) + path.gain_db
            is_open &= target_levels > leaked + GATE_MARGIN_DB
        gains = np.append(self.is_open, is_open[self.history.shape[1] :])  # at frame boundaries, with ramps between
        self.history, self.is_open = levels[:, -HISTORY_FRAME_COUNT:], gains[-1]
        boundaries = np.arange(len(gains)) * FRAME_SAMPLE_COUNT * get_decimation_factor(rate)
        envelope = np.interp(np.arange(samples.shape[1]), boundaries, gains)
        return samples[self.channel_index] * envelope.astype(np.float32)
