"""Singing made from speech by pitch-synchronous overlap-add (Moulines and Charpentier, 1990).

Voiced sounds are lengthened and given the pitches of a random melody. Licensed recordings of singing are scarce.
"""

from itertools import pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from gender_torch.features.voice import Pitch

SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10), (0, 3, 5, 7, 10))  # major, minor and pentatonic
MIN_VOICED_FRAME_COUNT = 6  # of a run that is treated as a syllable
MIN_HERTZ, MAX_HERTZ = 70, 800


def resynthesize_voice(pitch: Pitch, clip: Tensor, generator: np.random.Generator, is_sung: bool) -> Tensor | None:
    """Return `clip` (sample_count,) resynthesized, or None if too little of it is voiced.

    Unless `is_sung`, it keeps its intonation, so that a network cannot take the method's artifacts for singing.
    """
    if pitch.count_frames(len(clip)) < 4 * MIN_VOICED_FRAME_COUNT:
        return None
    log_hertz, is_periodic, log_energy = pitch.compute_frame_values(clip).numpy().T
    is_voiced = _filter_median((is_periodic > 0) & (log_energy > log_energy.max() - 7)) > 0
    if is_voiced.sum() < 3 * MIN_VOICED_FRAME_COUNT:
        return None
    frames, semitones = np.arange(len(is_voiced)), _filter_median(log_hertz) * 12 / np.log(2)
    center = np.median(semitones[is_voiced])
    is_reliable = is_voiced & (abs(semitones - center) < 9)  # excludes octave errors
    if not is_reliable.any():
        return None
    semitones = np.interp(frames, frames[is_reliable], semitones[is_reliable])
    if is_sung:
        positions, targets = _compose_melody(is_voiced, log_energy, generator, pitch.frame_rate)
        targets += (
            center + generator.uniform(1, 11) + generator.uniform(0, 0.35) * (semitones - center)[positions.astype(int)]
        )
    else:
        positions = np.arange(0, len(frames) - 1, generator.uniform(0.6, 1.1))
        contour = np.interp(positions, frames, semitones - center)
        targets = center + generator.uniform(-2, 9) + generator.uniform(0.8, 1.3) * contour
    # Singers sustain their level.
    gains = np.exp((log_energy.max() - log_energy).clip(0, 5) * is_voiced * is_sung * generator.uniform(0.1, 0.45))
    return _overlap_add(pitch, clip.numpy(), semitones, is_voiced, _smooth_values(gains, 5), positions, targets)


def _filter_median(values: np.ndarray) -> np.ndarray:
    return np.median(sliding_window_view(np.pad(values, 2, "edge"), 5), 1)


def _smooth_values(values: np.ndarray, size: int) -> np.ndarray:
    window = np.hanning(2 * size + 3)[1:-1]
    return np.convolve(np.pad(values, size, "edge"), window / window.sum(), "valid")


def _compose_melody(
    is_voiced: np.ndarray, log_energy: np.ndarray, generator: np.random.Generator, frame_rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each output frame its position in source frames, and its pitch in semitones from the tonic."""
    level, scale = _smooth_values(log_energy, 3), SCALES[generator.integers(len(SCALES))]
    is_minimum = np.r_[False, (level[1:-1] < level[:-2]) & (level[1:-1] <= level[2:]), False]
    boundaries = [0, *np.flatnonzero(np.diff(is_voiced) | is_minimum[1:]) + 1, len(is_voiced)]
    beat_frame_count, repeat_probability = frame_rate * generator.uniform(0.1, 0.3), generator.uniform(0.1, 0.6)
    durations, notes, degree = np.ones(len(is_voiced)), [], 0
    for start, end in pairwise(boundaries):
        beat_counts = [end - start]
        if is_voiced[start] and end - start >= MIN_VOICED_FRAME_COUNT:
            # A syllable has one note or a few, and its loudest part is lengthened most.
            beats = generator.choice(
                [1, 2, 3, 5], generator.choice([1, 2, 3], p=[0.8, 0.15, 0.05]), p=[0.7, 0.19, 0.07, 0.04]
            )
            beat_counts = (beats * max(beat_frame_count, (end - start) / beats.sum())).tolist()
            weights = np.exp(level[start:end] - level[start:end].max()) * np.hanning(end - start + 2)[1:-1]
            durations[start:end] += (sum(beat_counts) - (end - start)) * weights / weights.sum()
        for frame_count in beat_counts:
            if frame_count >= MIN_VOICED_FRAME_COUNT and generator.random() > repeat_probability:
                degree = int(np.clip(degree + generator.choice([-3, -2, -1, -1, -1, 1, 1, 1, 2, 3]), -3, 5))
            notes.append((frame_count, 12 * (degree // len(scale)) + scale[degree % len(scale)]))
    time = np.arange(int(durations.sum()) - 1)
    note_starts = np.cumsum([0, *(frame_count for frame_count, _ in notes[:-1])])
    note_indices = note_starts.searchsorted(time, "right") - 1
    melody = _smooth_values(np.array([note for _, note in notes], float)[note_indices], int(generator.integers(2, 9)))
    age = _smooth_values(((time - note_starts[note_indices]) / frame_rate / generator.uniform(0.15, 0.6)).clip(0, 1), 4)
    vibrato = (
        max(0, generator.uniform(-0.4, 1)) * age * np.sin(2 * np.pi * generator.uniform(4.5, 7) * time / frame_rate)
    )
    drift = _smooth_values(generator.normal(size=len(time)), 8) * generator.uniform(0.3, 1.5)
    return np.interp(time, durations.cumsum() - durations, np.arange(len(durations))), melody + vibrato + drift


def _overlap_add(
    pitch: Pitch,
    samples: np.ndarray,
    semitones: np.ndarray,
    is_voiced: np.ndarray,
    gains: np.ndarray,
    positions: np.ndarray,
    targets: np.ndarray,
) -> Tensor:
    """Return `samples` with source frame `positions[t]` at pitch `targets[t]` in output frame t.

    `semitones`, `is_voiced` and `gains` have one element for each source frame.
    """
    rate, hop, radius = pitch.sample_rate, pitch.hop, pitch.sample_rate // MIN_HERTZ

    def get_periods(values: np.ndarray) -> np.ndarray:
        return rate / (2 ** (values / 12)).clip(MIN_HERTZ, MAX_HERTZ)

    def compute_marks(periods: np.ndarray) -> np.ndarray:
        cycles = np.cumsum(hop / periods)
        return np.interp(np.arange(cycles[0], cycles[-1]), cycles, np.arange(len(cycles)))

    offsets, periods = np.arange(-radius, radius + 1), get_periods(semitones)
    padded = np.pad(samples * np.sign((samples**3).sum() or 1), (2 * radius, 4 * radius))
    source_frames = compute_marks(periods)
    marks = (source_frames * hop).astype(int) + pitch.window // 2 + 2 * radius
    is_near = abs(offsets) < periods[source_frames.astype(int), None] / 2
    marks += offsets[
        np.where(is_near, _smooth_values(padded, rate // 2000)[marks[:, None] + offsets], -np.inf).argmax(1)
    ]

    target_periods = get_periods(targets)
    output_frames = compute_marks(target_periods)
    frames = np.interp(output_frames, np.arange(len(positions)), positions)
    is_periodic, widths = is_voiced[frames.astype(int)], target_periods[output_frames.astype(int)]
    nearest_marks = marks[source_frames.searchsorted(frames).clip(max=len(marks) - 1)]
    centers = np.where(is_periodic, nearest_marks, (frames * hop).astype(int) + pitch.window // 2 + 2 * radius)
    widths = np.where(is_periodic, np.minimum(1.3 * widths, periods[frames.astype(int)]), widths)
    tapers = np.cos(np.pi / 2 * (offsets / widths[:, None]).clip(-1, 1).astype(np.float32)) ** 2
    grains = padded[centers[:, None] + offsets] * tapers * gains[frames.astype(int), None]
    fractions, starts = np.modf(output_frames * hop)
    grains += fractions[:, None] * (np.roll(grains, 1, 1) - grains)  # a fractional delay
    indices = starts.astype(int)[:, None] + offsets + radius
    return torch.from_numpy(np.bincount(indices.ravel(), grains.ravel())).float()
