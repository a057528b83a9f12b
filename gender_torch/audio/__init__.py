"""Decoding of files, bytes and arrays to mono float32 samples in [-1, 1]."""

from gender_torch.audio.crosstalk import TalkerChannel
from gender_torch.audio.directories import find
from gender_torch.audio.pipes import Pipe, is_pipe
from gender_torch.audio.samples import resample
from gender_torch.audio.source import AudioError, Source, read_file_object
from gender_torch.audio.stream import Audio, Stream, from_array, read
from gender_torch.audio.talkers import TalkerDetector

__all__ = [
    "Audio",
    "AudioError",
    "Pipe",
    "Source",
    "Stream",
    "TalkerChannel",
    "TalkerDetector",
    "find",
    "from_array",
    "is_pipe",
    "read",
    "read_file_object",
    "resample",
]
