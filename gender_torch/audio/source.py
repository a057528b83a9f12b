"""The state shared by the decoders: the open file, the requested span, the limits and the error type."""

import io
import math
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import numpy as np

from gender_torch.errors import InputError

Source = str | os.PathLike[str] | bytes | BinaryIO

MIN_RATE = 1_000
MAX_RATE = 768_000
MAX_CHANNELS = 64
MAX_HOURS = 240
MAX_READ_SAMPLES = 2**29  # 2 GiB, or 9 hours at 16 kHz; does not apply to a `Stream`
MAX_BUFFERED_PIPE_BYTES = 16 << 30  # of a pipe that must be copied to disk before it is decoded
MAX_GAP_SECONDS = 3_600  # a larger timestamp jump is a discontinuity, and is not filled with silence

HEADER_BYTES = 4096  # enough for a SPHERE header and for the chunks before a WAV's data
BLOCK_FRAME_COUNT = 2**17  # amortizes Python's overhead and still fits in the CPU cache
TAG_SIGNATURE = re.compile(rb"ID3|TAG|APETAGEX|LYRICS")  # metadata before or after the audio data


class AudioError(InputError):
    """A recording cannot be decoded. `cause` is the message without the recording's `name`."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class Block(NamedTuple):
    samples: np.ndarray  # (frame_count, channel_count), in the decoder's dtype
    rate: int


@dataclass
class DecodeContext:
    """One pass over a file: the requested span and track, and the diagnostics that the decoder collects."""

    name: str
    file: BinaryIO
    size: int
    start: float = 0.0
    end: float = math.inf
    track: int | None = None  # None selects the default track
    declared_seconds: float = 0.0  # duration of the span according to the header; 0 if unknown
    notes: set[str] = field(default_factory=set)

    def read_at(self, offset: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes at `offset`, without changing the file position."""
        saved_position = self.file.tell()
        self.file.seek(offset)
        content = self.file.read(byte_count)
        self.file.seek(saved_position)
        return content

    def crop_block(self, block: Block, block_start: float) -> Iterator[Block]:
        """Yield the part of `block`, which begins at `block_start` seconds, between `start` and `end`, if any."""
        start_index, stop_index = np.clip(
            (np.array([self.start, self.end]) - block_start) * block.rate, 0, len(block.samples)
        )
        if len(samples := block.samples[round(start_index) : round(stop_index)]):
            yield Block(samples, block.rate)

    def set_declared_duration(self, seconds: float) -> None:
        self.validate_duration(seconds)
        self.declared_seconds = min(seconds, self.end) - self.start

    def validate_duration(self, seconds: float) -> None:
        if seconds > MAX_HOURS * 3600:
            raise AudioError(self.name, f"{seconds / 3600:.0f} hours long, over the limit of {MAX_HOURS} hours")


class _NonRaisingSeekMixin:
    """Return -1 from an invalid seek, as C does: an exception in a decoder callback would be printed to stderr."""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)  # type: ignore[misc]
        except (OSError, OverflowError, ValueError):
            return -1


class DiskFile(_NonRaisingSeekMixin, io.FileIO): ...


class _MemoryFile(_NonRaisingSeekMixin, io.BytesIO): ...


def read_file_object(file: BinaryIO) -> bytes:
    """Return the content of the open binary `file`.

    A seekable file is read from its beginning and keeps its position, so it may be passed right after it was
    written, or repeatedly. Any other is read from its current position.
    """
    if not file.seekable():
        return file.read()
    saved_position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(saved_position)
    return content


def open_source(source: Source) -> DecodeContext:
    """Open `source`. Decoders never get its name, which they could interpret as a URL or a format hint."""
    if not isinstance(source, str | os.PathLike):
        content = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else read_file_object(source)
        return DecodeContext("<bytes>", _MemoryFile(content), len(content))
    name = os.fspath(source)
    try:
        file_status = os.stat(name)
        mode = file_status.st_mode
        if stat.S_ISREG(mode):
            descriptor = os.open(name, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            return DecodeContext(name, DiskFile(descriptor), file_status.st_size)
        if stat.S_ISDIR(mode):
            os.listdir(name)  # raises a more specific error if the directory is unreadable
    except OSError as error:
        raise AudioError(name, format_os_error(error)) from error
    except ValueError as error:
        raise AudioError(name, "not a valid file name") from error
    raise AudioError(name, "is a directory" if stat.S_ISDIR(mode) else "is a pipe or device, not a file")


def format_os_error(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


def validate_format(name: str, rate: float, channels: int = 1) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise AudioError(name, f"a sample rate of {rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
    if not 1 <= channels <= MAX_CHANNELS:
        raise AudioError(name, f"a count of {channels} channels is outside 1 to {MAX_CHANNELS}")
