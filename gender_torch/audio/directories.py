"""Recursive listing of the recordings in a directory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gender_torch.audio.decoders import sndfile
from gender_torch.audio.source import AudioError, format_os_error, open_source

AUDIO_EXTENSION_PATTERN = re.compile(
    r"\.(aac|ac3|aif[cf]?|amr|ape|au|caf|flac|gsm|m4[ab]|mka|mp[23]|og[ag]|opus|rf64|shn|sph|w64|wave?|wma|wv)\Z",
    re.I,
)
VIDEO_EXTENSION_PATTERN = re.compile(r"\.(3gp|asf|avi|flv|m2ts|m4v|mkv|mov|mp4|mpe?g|mxf|ogv|webm|wmv)\Z", re.I)
# Signatures of FFmpeg's formats. Some images and text files also match, so FFmpeg must confirm a match.
CONTAINER_SIGNATURE = re.compile(
    rb"ID3|\xff[\xe2-\xfd]|OggS|....(ftyp|moov|mdat|wide|free)|\x1aE\xdf\xa3|0&\xb2u|RIFF....AVI "
    rb"|FLV\x01|#!AMR|\0\0\x01\xba|(....)?G.{187}(....)?G|\x0bw|wvpk|MAC |TTA1|ajkg|\.RMF|BW64",
    re.DOTALL,
)


def find(folder: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the paths of the recordings in the directory `folder`, depth first and sorted by name.

    Unreadable entries that may contain audio (a corrupt `.wav`, a directory without read permission) are included,
    so that opening them reports the cause.
    """
    path = os.fspath(folder)
    try:
        names = _list_directory(path)
    except OSError as error:
        raise AudioError(path, format_os_error(error)) from error
    real_path = Path(path).resolve()
    return _walk_directory(path, names, {real_path, *real_path.parents})


def _list_directory(path: str) -> dict[str, bool]:
    """Return the names in the directory `path`, each with whether it is a directory. Only a link needs a `stat`."""
    with os.scandir(path) as entries:
        return {x.name: os.path.isdir(x) if x.is_symlink() else x.is_dir(follow_symlinks=False) for x in entries}


def _walk_directory(directory: str, names: dict[str, bool], ancestors: set[Path]) -> Iterator[str]:
    for name in sorted(names):
        path = os.path.join(directory, name)
        if not names[name]:
            if not name.startswith("._") and (AUDIO_EXTENSION_PATTERN.search(name) or has_audio(path)):
                yield path
        elif not name.startswith(".") and (real_path := Path(path).resolve()) not in ancestors:
            try:
                child_names = _list_directory(path)
            except OSError:
                yield path
            else:
                yield from _walk_directory(path, child_names, ancestors | {real_path})


def has_audio(path: str) -> bool:
    """Return whether the content of the file at `path` is audio, or a video that may have an audio track."""
    is_video = bool(VIDEO_EXTENSION_PATTERN.search(path))
    try:
        context = open_source(path)
    except AudioError as error:
        return is_video or isinstance(error.__cause__, PermissionError)
    try:
        with context.file as file:
            header = file.read(256)
            if sndfile.SIGNATURE.match(header) or (header.startswith(b"OggS") and sndfile.can_open(file)):
                return True
            if not (is_video or CONTAINER_SIGNATURE.match(header)):
                return False
            from gender_torch.audio.decoders import ffmpeg

            with ffmpeg.open_container(context) as container:
                return bool(container.streams.audio)
    except (AudioError, OSError):
        return is_video
