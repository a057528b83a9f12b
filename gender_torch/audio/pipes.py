"""Audio from a pipe, in bounded memory: WAV is decoded as it arrives, and other formats from a temporary copy."""

import io
import math
import os
import stat
import tempfile
import weakref
from collections.abc import Generator
from typing import BinaryIO

import soundfile

from gender_torch.audio.decoders.sndfile import DTYPE_BY_SUBTYPE
from gender_torch.audio.source import (
    BLOCK_FRAME_COUNT,
    MAX_BUFFERED_PIPE_BYTES,
    AudioError,
    Block,
    DecodeContext,
    DiskFile,
    format_os_error,
    validate_format,
)

READ_BYTES = 1 << 20
MAX_WAV_HEADER_BYTES = 1 << 20
MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # a writer that cannot seek declares a data size of 0, or about 2 or 4 GiB
SAMPLE_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}


def is_pipe(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a named pipe, or a name such as /dev/stdin for an anonymous one."""
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


class Pipe:
    """A source for `Stream` and `read` that cannot seek: `source` is the path of a pipe, or an open binary file.

    It can be decoded once. After `read_to_end`, which copies it to a temporary file, it can be decoded repeatedly.
    """

    def __init__(self, source: str | os.PathLike[str] | BinaryIO) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "<bytes>"
        self._file = None if isinstance(source, str | os.PathLike) else source  # opening blocks, so it is deferred
        self._copy: BinaryIO = tempfile.TemporaryFile()  # noqa: SIM115
        self._is_started = self._is_exhausted = self._is_copy_incomplete = False
        weakref.finalize(self, self._copy.close)

    def decode_wav(self, context: DecodeContext, may_reread_channels: bool) -> Generator[Block, None, bool]:
        """Yield the blocks of an uncompressed WAV as they arrive, and return whether they are the whole recording.

        Otherwise `context.start` is where decoding of the copy must continue. A WAV of unknown length is copied only
        if it has several channels and `may_reread_channels`; if it is not, the pipe cannot be decoded again.
        """
        if self._is_started or context.start or context.end < math.inf or context.track:
            return False
        header = self._read_wav_header()
        try:
            info = soundfile.info(io.BytesIO(header))
        except soundfile.SoundFileError:
            return False
        if info.subtype not in SAMPLE_BYTES:
            return False
        rate, dtype = info.samplerate, DTYPE_BY_SUBTYPE.get(info.subtype, "float32")
        validate_format(self.name, rate, info.channels)
        layout = {"samplerate": rate, "channels": info.channels, "subtype": info.subtype, "endian": "LITTLE"}
        frame_bytes, data_size = SAMPLE_BYTES[info.subtype] * info.channels, int.from_bytes(header[-4:], "little")
        has_length = 0 < data_size < MIN_PLACEHOLDER_SIZE
        self._is_copy_incomplete = not (has_length or (may_reread_channels and info.channels > 1))
        position, stop = 0, data_size // frame_bytes if has_length else 2**63
        while len(content := self._read(min(BLOCK_FRAME_COUNT, stop - position) * frame_bytes)) >= frame_bytes:
            samples, _ = soundfile.read(io.BytesIO(content), dtype=dtype, always_2d=True, format="RAW", **layout)
            position += len(samples)
            context.validate_duration(position / rate)
            yield Block(samples, rate)
        context.start = position / rate
        return not has_length  # the file decoders report truncation, and decode what follows the declared data

    def read_to_end(self) -> None:
        """Copy the rest of the pipe, after which it can be decoded any number of times."""
        if self._is_copy_incomplete:
            raise AudioError(self.name, "the pipe has already been read")
        while self._read(READ_BYTES):
            if self._copy.tell() > MAX_BUFFERED_PIPE_BYTES:
                cause = f"exceeds the limit of {MAX_BUFFERED_PIPE_BYTES >> 30} GiB for buffering a pipe"
                raise AudioError(self.name, cause)

    def open_copy(self) -> tuple[BinaryIO, int]:
        """Read the pipe to its end, and return a new handle of the copy, and its size in bytes."""
        self.read_to_end()
        file = DiskFile(os.dup(self._copy.fileno()))
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return file, size

    def _read_wav_header(self) -> bytes:
        """Return everything before the samples, or b"" if this is not a WAV."""
        header = bytearray(self._read(12))
        if header[:4] != b"RIFF" or header[8:] != b"WAVE":
            return b""
        while len(chunk_header := self._read(8)) == 8:
            header += chunk_header
            if chunk_header.startswith(b"data"):
                return bytes(header)
            size = int.from_bytes(chunk_header[4:], "little")
            if len(header) + size > MAX_WAV_HEADER_BYTES:
                break
            header += self._read(size + size % 2)
        return b""

    def _read(self, byte_count: int) -> bytes:
        """Return the next `byte_count` bytes, or fewer at the end of the pipe."""
        self._is_started, content = True, bytearray()
        try:
            if self._file is None:
                self._file = open(self.name, "rb")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while len(content) < byte_count and not self._is_exhausted:  # an unbuffered file returns what has arrived
                content += (part := self._file.read(byte_count - len(content)))
                self._is_exhausted = not part
            if not self._is_copy_incomplete:
                self._copy.write(content)
                self._copy.flush()
        except OSError as error:
            raise AudioError(self.name, format_os_error(error)) from error
        return bytes(content)
