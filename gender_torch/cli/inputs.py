"""Loads the model and lists the recordings that the options name."""

import argparse
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from gender_torch import files
from gender_torch.errors import InputError

if TYPE_CHECKING:
    from gender_torch.inference.recognizer import Recognizer
    from gender_torch.inference.sources import Recording

READ_BYTES = 1 << 16
MAX_LINE_BYTES = 1 << 20


class ListingOptions(NamedTuple):
    """What a command needs of the corpora, besides the audio."""

    keep_rows: bool = False  # keep duplicate rows, and each row's original cells
    group_column: str | None = None  # a recording that is listed with several values in it is kept once for each
    is_column_required: bool = False
    shard_by_speaker: bool = False
    is_preview: bool = False  # the job lists the sources again, so a pipe must not be read


def load_model(options: argparse.Namespace) -> "Recognizer":
    """Return the recognizer that `options.model` and `options.device` select, and apply `options.jobs`."""
    import torch

    from gender_torch.inference.recognizer import load_recognizer

    torch.set_num_threads(options.jobs or torch.get_num_threads())
    return load_recognizer(options.model, options.device)


class RecordingLister:
    """Lists recordings with the channel, track and shard of `options`. One instance makes one pass over the sources."""

    def __init__(self, options: argparse.Namespace, listing: ListingOptions) -> None:
        self._options, self._listing = options, listing
        self._missing_column = listing.group_column if listing.is_column_required else None
        self.recording_count = 0  # in all shards
        self.has_existing_path = False

    def list_recordings(self, paths: Iterable[str]) -> Iterator[tuple["Recording", bool]]:
        """Lazily yield each recording of `paths`, and whether it belongs to this shard."""
        from gender_torch.inference.sources import resolve_path

        options, listing = self._options, self._listing
        shard_index, shard_count = options.shard

        def resolve_source(path: str) -> Iterator["Recording"]:
            channel = None if listing.is_preview and files.is_stream(path) else options.channel
            needs_rows = listing.keep_rows or bool(listing.group_column)
            recordings = resolve_path(path, channel, options.track, find_speakers=needs_rows, keep_rows=needs_rows)
            return _drop_duplicates(recordings, listing.group_column) if listing.group_column else recordings

        for recording in self._require_column(chain.from_iterable(map(resolve_source, paths))):
            utterance = recording.utterance
            files.check_input(utterance.path)
            is_by_speaker = listing.shard_by_speaker and utterance.speaker
            index = zlib.crc32(os.fsencode(utterance.speaker or "")) if is_by_speaker else self.recording_count
            self.recording_count += 1
            self.has_existing_path = self.has_existing_path or has_existing_path(recording)
            yield recording, index % shard_count == shard_index

    def _require_column(self, recordings: Iterator["Recording"]) -> Iterator["Recording"]:
        """Read ahead to the first recording that has the required column, so that a typo fails before the work."""
        buffered = []
        while self._missing_column and (recording := next(recordings, None)):
            buffered.append(recording)
            if recording.utterance.get_column(self._missing_column) is not None:
                self._missing_column = None
        if self._missing_column and any(map(has_existing_path, buffered)):
            raise InputError(f"--by {self._missing_column}: no source has this column")
        return chain(buffered, recordings)


def _drop_duplicates(recordings: Iterable["Recording"], column: str) -> Iterator["Recording"]:
    """Yield each recording once for each value that it has in `column`."""
    seen_hashes = set()  # hashes take far less memory than the names
    for recording in recordings:
        utterance = recording.utterance
        span = utterance.start or 0, utterance.end, utterance.channel
        if (
            key_hash := hash((os.path.normpath(utterance.path), span, utterance.get_column(column)))
        ) not in seen_hashes:
            seen_hashes.add(key_hash)
            yield recording


def has_existing_path(recording: "Recording") -> bool:
    """Return whether `recording` was listed without an error, and its file exists."""
    return recording.error is None and os.path.exists(recording.utterance.path)


def read_path_batches(sources: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield the named `sources`, then, if `-` is among them, the paths on standard input as they arrive.

    Spaces and quotes around a line are removed, unless a file has them in its name.
    """
    yield [source for source in sources if source != "-"]
    pending = b""
    while "-" in sources and sys.stdin and (pending := pending + (block := os.read(sys.stdin.fileno(), READ_BYTES))):
        if b"\0" in pending or len(pending) > MAX_LINE_BYTES:
            raise InputError("standard input: expected a list of paths, one on each line; for audio, pass /dev/stdin")
        *lines, pending = re.split(rb"[\r\n]", pending) if block else (pending, b"")
        paths = (os.fsdecode(line).removeprefix("\ufeff") for line in lines)
        yield [path if os.path.lexists(path) else path.strip().strip('"') for path in paths if path.strip()]
