"""Concatenated files (as by `cat`) in formats whose decoders would stop after the first one."""

import io
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO, cast

from gender_torch.audio.decoders import sndfile
from gender_torch.audio.source import HEADER_BYTES, Block, DecodeContext

# Signatures of formats whose header has no file size. Each begins with four fixed bytes, and is too long to occur
# by chance.
UNSIZED_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"fLaC[\0\x80]\0\0\x22",
        rb"caff\0\x01\0\0desc",
        rb"NIST_1A\n",
        rb"\.snd\0\0.{6}\0\0\0",
        rb"TTA1\x01\0.\0",
        rb"FLV\x01.\0\0\0\x09",
        rb"0&\xb2u\x8e\x66\xcf\x11\xa6\xd9",
    )
]
OGG_HEADER_BYTES, OGG_FIRST_PAGE_FLAG, OGG_LAST_PAGE_FLAG = 27, 2, 4
SEARCH_CHUNK_BYTES, SEARCH_OVERLAP_BYTES = 1 << 20, 32  # the overlap is longer than any signature


class _FileSlice(io.RawIOBase):
    """A byte range of a file, exposed as a file."""

    def __init__(self, parent: DecodeContext, offset: int, size: int) -> None:
        self.parent, self.offset, self.size, self.position = parent, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        content = self.parent.read_at(self.offset + self.position, min(len(buffer), self.size - self.position))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}[whence]
        if not 0 <= position < 2**63:
            return -1
        self.position = position
        return position


def decode(
    context: DecodeContext,
    header: bytes,
    decoder: Callable[[DecodeContext, bytes], Iterator[Block]],
    split_ogg: bool = False,
) -> Iterator[Block]:
    """Yield `decoder`'s blocks for the file that starts with `header`, and for each file concatenated to it.

    FFmpeg decodes chained Ogg streams itself, so they are separated only if `split_ogg`.
    """

    def find_end(offset: int, header: bytes) -> int:
        is_ogg = split_ogg and header.startswith(b"OggS")
        return find_ogg_end(context, offset) if is_ogg else _find_file_end(context, offset, header)

    if (end := find_end(0, header)) == context.size:
        yield from decoder(context, header)
        return
    offset, time = 0, 0.0
    while header:
        file = cast(BinaryIO, _FileSlice(context, offset, end - offset))
        part = replace(context, file=file, size=end - offset, start=0.0, end=math.inf)
        for block in decoder(part, header[: part.size]):
            yield from context.crop_block(block, time)
            time += len(block.samples) / block.rate
            context.validate_duration(time)
            if time >= context.end:
                return
        offset, header = end, context.read_at(end, HEADER_BYTES)
        end = find_end(offset, header)


def _find_file_end(context: DecodeContext, offset: int, header: bytes) -> int:
    """Return the offset of the file that follows the one at `offset`, or the total size if there is none."""
    if size := {b"RIFF": header[4:8], b"RF64": header[20:28], b"RIFX": header[7:3:-1], b"FORM": header[7:3:-1]}.get(
        header[:4]
    ):
        end = offset + 8 + int.from_bytes(size, "little")
        candidate_ends = (
            position
            for position in (end, end + 1)
            if position < context.size and sndfile.SIGNATURE.match(context.read_at(position, 16))
        )
        return next(candidate_ends, context.size)
    if header[4:8] == b"ftyp":
        return _find_mp4_end(context, offset)
    if context.end < math.inf:  # a search per span of a corpus would cost more than decoding the spans
        return context.size
    for signature in UNSIZED_SIGNATURES:
        if first_match := signature.match(header):
            for position in range(offset + first_match.end(), context.size, SEARCH_CHUNK_BYTES):
                byte_count = min(SEARCH_CHUNK_BYTES + SEARCH_OVERLAP_BYTES, context.size - position)
                chunk = context.read_at(position, byte_count)
                if header[:4] in chunk and (next_match := signature.search(chunk)):  # `in` is several times as fast
                    return position + next_match.start()
    return context.size


def find_ogg_end(context: DecodeContext, offset: int) -> int:
    """Return the offset of the Ogg stream that follows the end of the one at `offset`, or the total size."""
    has_ended = False
    while len(page := context.read_at(offset, OGG_HEADER_BYTES + 255)) >= OGG_HEADER_BYTES and page[:4] == b"OggS":
        if has_ended and page[5] & OGG_FIRST_PAGE_FLAG:
            return offset
        has_ended, segment_count = bool(page[5] & OGG_LAST_PAGE_FLAG), page[OGG_HEADER_BYTES - 1]
        offset += OGG_HEADER_BYTES + segment_count + sum(page[OGG_HEADER_BYTES:][:segment_count])
    return context.size


def _find_mp4_end(context: DecodeContext, offset: int) -> int:
    """Traverse the top-level boxes, since a box may contain a complete file such as a thumbnail."""
    position = offset
    while position < context.size:
        box = context.read_at(position, 16)
        if position > offset and box[4:8] == b"ftyp":
            return position
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        position += size if size >= 8 else context.size
    return context.size
