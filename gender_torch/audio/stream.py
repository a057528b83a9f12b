"""Recordings as a stream of blocks, or as one array."""

import io
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gender_torch.audio.crosstalk import TalkerChannel
from gender_torch.audio.decoders import concatenated, sndfile, wav
from gender_torch.audio.pipes import Pipe
from gender_torch.audio.samples import convert_blocks
from gender_torch.audio.source import (
    BLOCK_FRAME_COUNT,
    HEADER_BYTES,
    MAX_HOURS,
    MAX_READ_SAMPLES,
    AudioError,
    Block,
    DecodeContext,
    Source,
    format_os_error,
    open_source,
    validate_format,
)
from gender_torch.audio.talkers import TalkerDetector


class Audio(NamedTuple):
    samples: np.ndarray  # (samples,) float32 in [-1, 1]
    sample_rate: int
    note: str  # the damage found in the file, or ""


class Stream:
    """One pass over a recording, as mono float32 blocks (sample_count,) in [-1, 1], in bounded memory.

    `source` is a path, the bytes of a file, an open binary file or a `Pipe`. `sample_rate` is the output rate in Hz,
    by default the recording's initial rate. `start` and `end` are in seconds. `channel` is a zero-based index or a
    `TalkerChannel`; by default the channels are downmixed, and `talker_detector` analyzes them on the way. `track`
    is a zero-based index, by default that of the container's default track. The attribute `channel_count` is the
    recording's initial number of channels. Streams share no state. With `may_use_thread`, a second thread decodes
    while the caller's resamples, so `talker_detector` must not be read before the last block.
    """

    def __init__(
        self,
        source: Source | Pipe,
        sample_rate: int | None = None,
        *,
        start: float | None = None,
        end: float | None = None,
        channel: int | TalkerChannel | None = None,
        track: int | None = None,
        talker_detector: TalkerDetector | None = None,
        may_use_thread: bool = False,
    ) -> None:
        self._context = context = (
            DecodeContext(source.name, io.BytesIO(), 0) if isinstance(source, Pipe) else open_source(source)
        )
        context.start, context.end, context.track = start or 0.0, math.inf if end is None else end, track
        name = context.name
        self._decoder = (
            _decode_pipe(source, context, talker_detector is not None)
            if isinstance(source, Pipe)
            else _decode_source(context)
        )
        self._stages: list[Generator] = [self._decoder]
        try:
            first_block = next(self._decoder, None)
            if first_block is None:
                raise AudioError(name, f"contains no audio after {start:g} s" if start else "contains no audio")
            self.channel_count = first_block.samples.shape[1]
            self.sample_rate = first_block.rate if sample_rate is None else sample_rate
            validate_format(name, self.sample_rate)
            decoded = chain([first_block], self._decoder)
            blocks = convert_blocks(name, decoded, self.sample_rate, channel, talker_detector, may_use_thread)
            self._stages.append(blocks)
            self._blocks = filter(len, chain([next(blocks)], blocks))
        except BaseException:
            self.close()
            raise

    @property
    def note(self) -> str:
        """The damage found in the file, or "". Complete once the stream is exhausted."""
        return "; ".join(sorted(self._context.notes))

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._blocks

    def close(self) -> None:
        for stage in reversed(self._stages):
            stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _decode_pipe(pipe: Pipe, context: DecodeContext, may_reread_channels: bool) -> Generator[Block, None, None]:
    if not (yield from pipe.decode_wav(context, may_reread_channels)):
        context.file, context.size = pipe.open_copy()
        yield from _decode_source(context)


def _decode_source(context: DecodeContext) -> Generator[Block, None, None]:
    with context.file:
        if not 0 <= context.start < min(context.end, MAX_HOURS * 3600):
            raise AudioError(context.name, f"{context.start:g} s to {context.end:g} s is not a valid time span")
        try:
            header = context.file.read(HEADER_BYTES)
            if not header:
                raise AudioError(context.name, "the file is empty")
            if not (yield from wav.decode(context, header)):
                yield from concatenated.decode(context, header, _decode_file)
        except OSError as error:
            raise AudioError(context.name, format_os_error(error)) from error


def _decode_file(context: DecodeContext, header: bytes) -> Iterator[Block]:
    if (yield from sndfile.decode(context, header)):
        return
    from gender_torch.audio.decoders import bitstreams, ffmpeg  # slow to import, and most corpora never need them

    options = {"ignore_length": "1"} if sndfile.has_stale_wav_header(context, header) else {}
    blocks = ffmpeg.decode(context, **options)
    try:
        first_blocks = list(islice(blocks, 1))
    except AudioError as error:
        # libvorbis accepts headers that FFmpeg rejects, such as header packets that are repeated in the stream.
        is_rejected_ogg = error.cause == ffmpeg.UNKNOWN_FORMAT_CAUSE and header.startswith(b"OggS")
        if not is_rejected_ogg or context.track or not sndfile.can_open(context.file):
            raise
        if concatenated.find_ogg_end(context, 0) < context.size:  # libsndfile reads only the first stream of a chain
            yield from concatenated.decode(context, header, _decode_file, split_ogg=True)
            return
        is_partial = any(bitstreams.inspect_ogg_end(context))
        start = context.start
        yield from sndfile.decode_span(context, header)  # advances `context.start`
        if is_partial or context.start < start + context.declared_seconds - ffmpeg.MAX_JITTER_SECONDS:
            context.notes.add(f"truncated at {context.start:.2f} s")
    else:
        with closing(blocks):
            yield from first_blocks
            yield from blocks


def read(
    source: Source | Pipe,
    sample_rate: int | None = None,
    *,
    start: float | None = None,
    end: float | None = None,
    channel: int | TalkerChannel | None = None,
    track: int | None = None,
    talker_detector: TalkerDetector | None = None,
) -> Audio:
    """Decode `source` into one array. The arguments are those of `Stream`."""
    with Stream(
        source, sample_rate, start=start, end=end, channel=channel, track=track, talker_detector=talker_detector
    ) as stream:
        context = stream._context
        samples = _concatenate_blocks(context.name, stream, context.declared_seconds * stream.sample_rate)
        return Audio(samples, stream.sample_rate, stream.note)


def from_array(
    array: ArrayLike,
    sample_rate: int,
    target_rate: int | None = None,
    *,
    channel: int | TalkerChannel | None = None,
    talker_detector: TalkerDetector | None = None,
) -> Audio:
    """Convert `array` at `sample_rate` Hz to mono float32 at `target_rate` Hz, as a file's samples would be.

    `array` is (sample_count,), (sample_count, channel_count) or (channel_count, sample_count). Integers span their
    dtype's range, except that int32, int64 and Python integers whose values fit in 16 bits are treated as 16-bit.
    `channel` and `talker_detector` are as in `Stream`.
    """
    name = "<array>"
    target_rate = sample_rate if target_rate is None else target_rate
    validate_format(name, sample_rate)
    validate_format(name, target_rate)
    try:
        samples = np.asarray(array)
    except ValueError as error:
        raise AudioError(name, "its rows differ in length") from error
    if samples.dtype.kind not in "iuf" or samples.ndim not in (1, 2):
        raise AudioError(name, f"expected real numbers on 1 or 2 axes, not {samples.dtype} {samples.shape}")
    if not samples.size:
        raise AudioError(name, "contains no audio")
    samples = samples.reshape(len(samples), -1)
    if samples.shape[1] > len(samples):
        samples = samples.T
    if samples.dtype.kind != "f" and samples.itemsize > 2:
        samples = _narrow_integers(samples)
    blocks = (Block(samples[i : i + BLOCK_FRAME_COUNT], sample_rate) for i in range(0, len(samples), BLOCK_FRAME_COUNT))
    expected_sample_count = len(samples) * target_rate / sample_rate
    return Audio(
        _concatenate_blocks(
            name, convert_blocks(name, blocks, target_rate, channel, talker_detector), expected_sample_count
        ),
        target_rate,
        "",
    )


def _narrow_integers(samples: np.ndarray) -> np.ndarray:
    minimum, maximum = int(samples.min()), int(samples.max())
    for bits in (16, 32):
        if -(2 ** (bits - 1)) <= minimum and maximum < 2 ** (bits - 1) and samples.dtype != np.uint32:
            return samples.astype(f"int{bits}", copy=False)
    return samples


def _concatenate_blocks(name: str, blocks: Iterable[np.ndarray], expected_sample_count: float) -> np.ndarray:
    """Copy each block as it arrives, so that the next one reuses its memory. Untouched capacity costs no memory."""
    samples, sample_count = np.zeros(0, np.float32), 0
    for block in blocks:
        end = sample_count + len(block)
        if max(end, expected_sample_count) > MAX_READ_SAMPLES:
            raise AudioError(name, f"too long to load into memory: the limit is {MAX_READ_SAMPLES:,} samples")
        if not sample_count:
            samples = block
        else:
            if end > len(samples):
                capacity = math.ceil(expected_sample_count) + 1
                filled, samples = samples[:sample_count], np.empty(capacity if capacity >= end else 2 * end, np.float32)
                samples[:sample_count] = filled
            samples[sample_count:end] = block
        sample_count = end
    return samples[:sample_count]
