"""Well-formed 16-bit WAV, read directly. For a short clip, libsndfile takes longer to open the file than to read it."""

import struct
from collections.abc import Generator

import numpy as np

from gender_torch.audio.source import BLOCK_FRAME_COUNT, Block, DecodeContext, validate_format

HEADER = struct.Struct("<4sI8sIHHIIHH")  # from `RIFF` to the end of a `fmt ` chunk that has no extension
CHUNK_HEADER = struct.Struct("<4sI")
FORMAT_CHUNK_SIZE, PCM_FORMAT_TAG, SAMPLE_BYTES = 16, 1, 2


def decode(context: DecodeContext, header: bytes) -> Generator[Block, None, bool]:
    """Yield the span's blocks if the file is 16-bit PCM, ends with its data, and has consistent sizes.

    Otherwise return False, with `context.start` where another decoder must continue.
    """
    if context.track or not (layout := _parse_header(header, context.size)):
        return False
    rate, channel_count, data_offset = layout
    validate_format(context.name, rate, channel_count)
    frame_bytes = SAMPLE_BYTES * channel_count
    frame_count = (context.size - data_offset) // frame_bytes
    context.set_declared_duration(frame_count / rate)
    position, stop = (round(min(time * rate, frame_count)) for time in (context.start, context.end))
    context.file.seek(data_offset + position * frame_bytes)
    while position < stop:
        byte_count = min(BLOCK_FRAME_COUNT, stop - position) * frame_bytes
        if len(content := context.file.read(byte_count)) < byte_count:  # the file has just been truncated
            context.start = position / rate
            return False
        position += byte_count // frame_bytes
        yield Block(np.frombuffer(content, "<i2").reshape(-1, channel_count), rate)
    return True


def _parse_header(header: bytes, file_size: int) -> tuple[int, int, int] | None:
    """Return the sample rate, the channel count and the offset of the samples, or None if anything is unusual."""
    if len(header) < HEADER.size:
        return None
    riff, riff_size, names, format_size, tag, channel_count, rate, _, frame_bytes, bits = HEADER.unpack_from(header)
    if (riff, riff_size + 8, names, format_size) != (b"RIFF", file_size, b"WAVEfmt ", FORMAT_CHUNK_SIZE):
        return None
    if (tag, bits, frame_bytes) != (
        PCM_FORMAT_TAG,
        8 * SAMPLE_BYTES,
        SAMPLE_BYTES * channel_count,
    ) or not rate * frame_bytes:
        return None
    offset = HEADER.size
    while offset + CHUNK_HEADER.size <= len(header):
        name, size = CHUNK_HEADER.unpack_from(header, offset)
        offset += CHUNK_HEADER.size
        if name == b"data":
            return (rate, channel_count, offset) if 0 < size == file_size - offset and not size % frame_bytes else None
        offset += size + size % 2
    return None
