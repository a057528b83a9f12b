"""Uncompressed audio and FLAC through libsndfile, which opens a file much faster than FFmpeg does."""

import io
import os
import re
from collections.abc import Generator, Iterator
from typing import BinaryIO

import soundfile

from gender_torch.audio.source import (
    BLOCK_FRAME_COUNT,
    TAG_SIGNATURE,
    AudioError,
    Block,
    DecodeContext,
    validate_format,
)

SIGNATURE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|riff\x2e\x91|FORM....AIF[FC]|fLaC|\.snd\0|dns\.|caff\0|NIST_1A", re.DOTALL
)
MP3_IN_WAV = re.compile(rb"fmt .\0\0\0\x55\0", re.DOTALL)  # libsndfile's MP3 decoder prints to stderr
CHUNK_HEADER = re.compile(rb"[A-Za-z_][\w ]{3}...\0", re.DOTALL)
SIZE_MISMATCH_LOG = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.M)
MAX_TRAILING_BYTES = 1024  # at most this many bytes after the declared data are ignored
UNKNOWN_SIZE = 2**32 - 1  # the size field of a file that was written to a pipe
UNKNOWN_FRAME_COUNT = 2**63 - 1
GSM_RATE, GSM_FRAME_SAMPLE_COUNT, GSM_FRAME_BYTES, GSM_MAGIC = 8000, 160, 33, 0xD
MIN_GSM_FRAME_COUNT = 6  # random bytes have that many magic numbers once in 2²⁴ files
DTYPE_BY_SUBTYPE = {"DOUBLE": "float64"} | dict.fromkeys(["PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"], "int16")


class SequentialSoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after every read, which restarts the FLAC decoder."""
        return False


def decode(context: DecodeContext, header: bytes) -> Generator[Block, None, bool]:
    """Yield the blocks that libsndfile decodes. If the span is incomplete, advance `context.start` and return False."""
    if is_raw_gsm(header) and not context.track:
        yield from _decode_raw_gsm(context)
        return True
    if not SIGNATURE.match(header) or MP3_IN_WAV.search(header) or context.track:
        return False
    if header.startswith(b"NIST") and (coding := re.search(rb"\b(?!pcm)[\w-]+,embedded-shorten", header)):
        raise AudioError(
            context.name, f"the SPHERE coding {coding[0].decode()} is not supported: convert it with sph2pipe"
        )
    return (yield from decode_span(context, header))


def is_raw_gsm(header: bytes) -> bool:
    """Return whether `header` is GSM 06.10 with no container, as Asterisk writes it: each frame has a magic number."""
    first_bytes = header[::GSM_FRAME_BYTES]
    if len(first_bytes) < MIN_GSM_FRAME_COUNT or any(byte >> 4 != GSM_MAGIC for byte in first_bytes):
        return False
    return 2 * sum(byte >> 4 == GSM_MAGIC for byte in header) < len(header)  # in A-law silence, every byte has it


def _decode_raw_gsm(context: DecodeContext) -> Iterator[Block]:
    """The decoder cannot seek, so a span is decoded from the start of the file."""
    frame_count, remainder = divmod(context.size, GSM_FRAME_BYTES)
    position, stop = 0, frame_count * GSM_FRAME_SAMPLE_COUNT
    context.set_declared_duration(stop / GSM_RATE)
    if remainder:
        context.notes.add(f"truncated at {stop / GSM_RATE:.2f} s")
    layout = {"samplerate": GSM_RATE, "channels": 1, "subtype": "GSM610", "format": "RAW"}
    with SequentialSoundFile(_get_handle(context.file), **layout) as sound_file:
        while position < min(stop, context.end * GSM_RATE):
            samples = sound_file.read(min(BLOCK_FRAME_COUNT, stop - position), "int16", always_2d=True)
            yield from context.crop_block(Block(samples, GSM_RATE), position / GSM_RATE)
            position += BLOCK_FRAME_COUNT


def can_open(file: BinaryIO) -> bool:
    """Return whether libsndfile accepts the header of `file`."""
    try:
        soundfile.SoundFile(_get_handle(file)).close()
    except soundfile.SoundFileError:
        return False
    return True


def decode_span(context: DecodeContext, header: bytes) -> Generator[Block, None, bool]:
    """Like `decode`, for any format that libsndfile opens."""
    try:
        sound_file = SequentialSoundFile(_get_handle(context.file))
    except soundfile.SoundFileError:
        return False
    with sound_file:
        rate, frame_count = sound_file.samplerate, sound_file.frames
        validate_format(context.name, rate, sound_file.channels)
        if frame_count in (0, UNKNOWN_FRAME_COUNT) or has_stale_wav_header(context, header):
            return False
        context.set_declared_duration(frame_count / rate)
        if _is_truncated(sound_file, header):
            context.notes.add(f"truncated at {frame_count / rate:.2f} s")
        position, stop = (round(min(time * rate, frame_count)) for time in (context.start, context.end))
        dtype = DTYPE_BY_SUBTYPE.get(sound_file.subtype, "float32")
        try:
            if 0 < position < stop:
                sound_file.seek(position)
            while position < stop:
                samples = sound_file.read(min(BLOCK_FRAME_COUNT, stop - position), dtype, always_2d=True)
                if not len(samples):
                    break
                position += len(samples)
                yield Block(samples, rate)
        except soundfile.SoundFileError:
            pass  # FFmpeg continues after the damage, and reports it
        context.start = position / rate
        return position >= stop


def has_stale_wav_header(context: DecodeContext, header: bytes) -> bool:
    """Return whether a WAV's data extends past its declared size, as when a recorder did not finalize the file."""
    if not header.startswith(b"RIFF") or header[8:12] != b"WAVE" or (data_offset := header.find(b"data")) < 0:
        return False
    size = int.from_bytes(header[data_offset + 4 : data_offset + 8], "little")
    end = data_offset + 8 + size + size % 2
    if end + MAX_TRAILING_BYTES > context.size or (
        size and end < 8 + int.from_bytes(header[4:8], "little") <= context.size
    ):
        return False
    trailer = context.read_at(end, 8)
    return not TAG_SIGNATURE.match(trailer) and not CHUNK_HEADER.match(trailer)


def _get_handle(file: BinaryIO) -> BinaryIO | int:
    """Return a duplicate descriptor, since libsndfile closes one that it fails to open."""
    file.seek(0)
    return os.dup(file.fileno()) if isinstance(file, io.FileIO) else file


def _is_truncated(sound_file: soundfile.SoundFile, header: bytes) -> bool:
    """libsndfile reduces the frame count to the data present, and reports that only in its log."""
    if sound_file.format == "NIST":
        sample_count = re.search(rb"sample_count -i (\d+)", header)
        return sample_count is not None and int(sample_count[1]) > sound_file.frames
    sizes = SIZE_MISMATCH_LOG.findall(sound_file.extra_info)
    return any(int(actual) < int(declared) != UNKNOWN_SIZE for declared, actual in sizes)
