"""Conversion of decoded blocks to mono float32 in [-1, 1] at the target sample rate."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import groupby
from operator import attrgetter

import numpy as np
import soxr

from gender_torch.audio.crosstalk import CrosstalkGate, TalkerChannel
from gender_torch.audio.downmix import Downmixer
from gender_torch.audio.read_ahead import read_ahead
from gender_torch.audio.source import AudioError, Block, validate_format
from gender_torch.audio.talkers import TalkerDetector

RESAMPLER_QUALITY = "HQ"  # the highest of soxr's qualities that runs in single precision
MAX_CLIPPED_PEAK = 2.0  # lossy codecs and loud mixes exceed full scale by less than this factor, and are clipped
MAX_CREST_FACTOR = 16.0  # a peak above this multiple of the 99th percentile is an outlier, and does not set the scale


class SampleScaler:
    """Divides integers by their full scale, and floats far outside [-1, 1] by their running peak."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.full_scale = 1.0

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        if samples.dtype.kind != "f":
            scaled = samples.astype(np.float32, order="C")
            scaled *= 2.0 ** (1 - 8 * samples.itemsize)
            return scaled - 1 if samples.dtype.kind == "u" else scaled
        peak = float(max(samples.max(), -samples.min()))
        if not np.isfinite(peak):
            raise AudioError(self.name, "contains NaN or infinite samples")
        if peak > max(MAX_CLIPPED_PEAK, self.full_scale):
            if peak <= 2**15 and np.array_equal(samples, samples.round()):
                self.full_scale = 2.0**15  # 16-bit values that were converted but not scaled
            else:
                level = MAX_CREST_FACTOR * float(np.percentile(np.abs(samples), 99))
                self.full_scale = max(self.full_scale, min(peak, level))
        if self.full_scale > 1 or peak > 1:
            samples = np.clip(samples / self.full_scale, -1, 1)
        return samples.astype(np.float32, copy=False)


def convert_blocks(
    name: str,
    blocks: Iterable[Block],
    target_rate: int,
    channel: int | TalkerChannel | None,
    talker_detector: TalkerDetector | None,
    may_use_thread: bool = False,
) -> Generator[np.ndarray, None, None]:
    """Yield `blocks` as mono float32 at `target_rate` Hz. `name` labels errors; the rest is as in `Stream`."""
    scaler, downmixer = SampleScaler(name), Downmixer()
    gate = CrosstalkGate(channel) if isinstance(channel, TalkerChannel) and channel.crosstalk else None
    channel_index = channel.channel_index if isinstance(channel, TalkerChannel) else channel

    def convert_block(block: Block) -> np.ndarray:
        channel_count = block.samples.shape[1]
        validate_format(name, block.rate, channel_count)
        if channel_index is not None:
            if not 0 <= channel_index < channel_count:
                cause = f"has no channel {channel_index}: the valid indices are 0 to {channel_count - 1}"
                raise AudioError(name, cause)
            if gate is None:
                return np.ascontiguousarray(scaler(block.samples[:, channel_index]))
        planar = np.ascontiguousarray(scaler(block.samples.T))
        if gate is not None:
            return gate(planar, block.rate)
        if talker_detector is not None:
            talker_detector.analyze_block(planar, block.rate)
        return downmixer(planar, block.rate)

    for rate, same_rate_blocks in groupby(blocks, attrgetter("rate")):
        mixed = map(convert_block, same_rate_blocks)
        if rate == target_rate:
            yield from mixed
            continue
        with closing(read_ahead(mixed)) if may_use_thread else nullcontext(mixed) as mixed_blocks:
            yield from resample_blocks(mixed_blocks, rate, target_rate)


def resample_blocks(blocks: Iterable[np.ndarray], rate: int, target_rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(rate, target_rate, 1, quality=RESAMPLER_QUALITY)
    for block in blocks:
        yield _clip_samples(resampler.resample_chunk(block))
    yield _clip_samples(resampler.resample_chunk(np.zeros(0, np.float32), last=True))


def _clip_samples(samples: np.ndarray) -> np.ndarray:
    return samples.clip(-1, 1, out=samples)


def resample(samples: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    """Resample mono float `samples` (sample_count,) from `rate` to `target_rate` Hz, with an anti-aliasing filter."""
    validate_format("<array>", rate)
    validate_format("<array>", target_rate)
    samples = np.asarray(samples, np.float32)
    return samples if rate == target_rate else soxr.resample(samples, rate, target_rate, RESAMPLER_QUALITY)
