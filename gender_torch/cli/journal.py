"""The finished results of a job, with what determines them, so that a resumed job equals a fresh one.

A journal is JSON Lines: the settings, then an entry per recording. It is beside the output while the job is
unfinished, and then moves to the user's cache, from where a finished output can be extended. That of a shard
in `--shard-directory` stays there, and merging the shards is resuming from all of their journals.
"""

__lazy_modules__ = ["platformdirs"]

import argparse
import functools
import hashlib
import json
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import platformdirs

from gender_torch import files
from gender_torch.cli.protection import check_outputs
from gender_torch.corpora import Utterance
from gender_torch.corpora.record import format_names
from gender_torch.errors import InputError, OverwriteError
from gender_torch.formats.records import Record
from gender_torch.inference.results import ResultTypes
from gender_torch.ownership import RECORD_FILE_NAME

SIGNATURE = b'{"gender_torch_journal": '
CACHE_LIFETIME_SECONDS = 30 * 24 * 3600
SHARD_EXTENSION = ".journal"

logger = logging.getLogger(__name__)

Key = tuple[str, float | None, float | None, int | None]  # absolute path, start, end, channel


class Lookup(NamedTuple):
    """The state of a recording when it was listed. One that is not a regular file has no `key`, and is not kept."""

    key: Key | None = None
    fingerprint: list[int] | None = None  # changes when the file is modified or replaced
    offset: int | None = None  # of the journal's entry, if that is still valid


class Journal:
    """Appends entries to `path`, which is created or replaced only when there is a first one to append.

    `stack` closes its files. `has_predecessor` is whether an earlier job finished the same output.
    """

    def __init__(self, path: Path, settings: dict[str, Any], stack: ExitStack, has_predecessor: bool) -> None:
        self.has_predecessor = has_predecessor
        self._path, self._settings, self._stack = path, settings, stack
        self._reader: BinaryIO | None = None
        self._writer: BinaryIO | None = None
        self._entries: dict[Key, tuple[list[int], int]] = {}  # fingerprint and offset
        self._unlisted_keys: set[Key] = set()
        self._resolve_directory = functools.lru_cache(maxsize=1024)(os.path.realpath)
        self.is_current = False  # whether `path` holds this job's entries

    def load_entries(self, source_path: Path, output: str) -> None:
        """Index the journal at `source_path`. Raise `InputError` naming `output` if its settings differ."""
        self._reader = reader = self._stack.enter_context(source_path.open("rb"))
        saved = _read_settings(reader, f"{source_path}: damaged; run without --resume")
        if differences := _format_differences(saved, self._settings):
            raise InputError(f"{output}: cannot be resumed: {differences}. Without --resume it is replaced")
        self._index_entries(reader)
        self.is_current = source_path == self._path

    def load_shards(self, paths: Sequence[Path], directory: str) -> None:
        """Index the journals at `paths`. Raise `InputError` unless `directory` has each shard of this job once."""
        self._reader = reader = self._stack.enter_context(tempfile.TemporaryFile(dir=self._path.parent))  # noqa: SIM115
        header_size = reader.write(self._format_header())
        paths_by_shard: dict[str, Path] = {}
        for path in paths:
            with path.open("rb") as file:
                saved = _read_settings(file, f"{path}: damaged; delete it, and run its shard again")
                if differences := _format_differences(saved, self._settings | {"--shard": saved.get("--shard")}):
                    raise InputError(f"{path}: cannot be merged: {differences}")
                if (first_path := paths_by_shard.setdefault(saved["--shard"], path)) != path:
                    raise InputError(f"{path}: is shard {saved['--shard']}, as is {first_path}; delete one")
                shutil.copyfileobj(file, reader)
                reader.write(b"\n")  # ends a truncated line
        _check_shards_complete(list(paths_by_shard), directory)
        reader.seek(header_size)
        self._index_entries(reader)

    def _index_entries(self, reader: BinaryIO) -> None:
        offset = reader.tell()
        for line in reader:
            with suppress(ValueError, TypeError):  # a line that a kill or a full disk truncated
                key, fingerprint, _ = json.loads(line)
                self._entries[tuple(key)] = fingerprint, offset
            offset += len(line)
        self._unlisted_keys = set(self._entries)

    def find_entry(self, utterance: Utterance) -> Lookup:
        """Return the state of `utterance`. Call it before decoding, so that a concurrent change is detected later."""
        try:
            status = os.stat(utterance.path)
        except (OSError, ValueError):
            return Lookup()
        self.mark_listed(utterance)
        if not stat.S_ISREG(status.st_mode):
            return Lookup()
        key = self._build_key(utterance)
        fingerprint = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        saved_fingerprint, offset = self._entries.get(key, (None, None))
        return Lookup(key, fingerprint, offset if saved_fingerprint == fingerprint else None)

    def mark_listed(self, utterance: Utterance) -> None:
        """Note that `utterance` is among the sources, in any shard."""
        if self._unlisted_keys and "\0" not in utterance.path:
            self._unlisted_keys.discard(self._build_key(utterance))

    def check_all_listed(self) -> None:
        """Raise `InputError` if the resumed job has the result of a file that exists and was not listed this time."""
        if keys := [key for key in self._unlisted_keys if os.path.exists(key[0])]:
            path, start, end, channel = min(keys, key=lambda key: self._entries[key][1])
            raise InputError(
                f"the sources omit {len(keys)} of the earlier run's recordings, such as "
                f"{Utterance(path, start=start, end=end, channel=channel).name}. Add them, or repeat that run "
                "without --resume"
            )

    def read_record(self, offset: int, utterance: Utterance, types: ResultTypes) -> Record:
        """Return the entry at `offset` as the record of `utterance`, under its current name. Results have `types`."""
        assert self._reader is not None
        self._reader.seek(offset)
        return Record.from_values(json.loads(self._reader.readline())[2], utterance, types)

    def append_record(self, lookup: Lookup, record: Record) -> None:
        """Save `record` under `lookup`. A failed recording is not saved, so resuming retries it."""
        if lookup.key is None or record.failed:
            return
        with files.name_os_errors(self._path):
            self._writer = self._writer or self._open_writer()
            self._writer.write(json.dumps([lookup.key, lookup.fingerprint, record.to_values()]).encode() + b"\n")
            self._writer.flush()

    def create_file(self) -> None:
        """Write the settings and the loaded entries to the journal's own path, unless they are there."""
        if not self.is_current:
            with files.replace_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
                if self._reader:
                    self._reader.seek(0)
                    shutil.copyfileobj(self._reader, file)
                else:
                    file.write(self._format_header())
            self.is_current = True

    def _format_header(self) -> bytes:
        return SIGNATURE + json.dumps(self._settings).encode() + b"}\n"

    def _open_writer(self) -> BinaryIO:
        self.create_file()
        self._stack.enter_context(files.name_os_errors(self._path))  # closing repeats a failed write
        writer = self._stack.enter_context(self._path.open("ab"))
        if self._reader:
            writer.write(b"\n")  # ends a truncated line
        return writer

    def _build_key(self, utterance: Utterance) -> Key:
        directory, name = os.path.split(utterance.path)
        return os.path.join(self._resolve_directory(directory), name), utterance.start, utterance.end, utterance.channel


@contextmanager
def open_journal(options: argparse.Namespace, settings: dict[str, Any]) -> Iterator[Journal]:
    """Lock and open the journal of `options.output`, for a job whose results depend on `settings`.

    Earlier entries are loaded with `options.resume` or `.merges_shards`. With `.saves_shard`, the finished journal
    is the output. If the block raises, the journal stays beside the output.
    """
    output = options.output
    if os.path.isdir(output):  # shards may share a directory
        stem = os.path.join(output, ".gender-torch-{}-{}-of-{}".format(options.format, *options.shard))
        has_results = os.path.isfile(os.path.join(output, RECORD_FILE_NAME))
    else:
        stem, has_results = output, os.path.isfile(output)
    directory, name = os.path.split(stem)
    path, lock_path = (Path(directory, files.build_file_name(name, x)) for x in (".partial", ".partial.lock"))
    for reserved_path, prefix in ((path, SIGNATURE), (lock_path, b"")):
        _check_reserved_path(reserved_path, prefix, options)
    if options.saves_shard:
        _check_reserved_path(Path(output), SIGNATURE, options)
    cache_path = Path(output) if options.saves_shard else _get_cache_path(stem)
    with files.lock_exclusively(lock_path, f"{output}: another run is writing it"):
        with ExitStack() as stack:
            has_predecessor = cache_path is not None and os.path.exists(cache_path)
            journal, is_loaded = Journal(path, settings, stack, has_predecessor), False
            if options.merges_shards:
                journal.load_shards(_find_shard_paths(options), options.shard_directory)
            elif options.resume:
                candidates = [path, cache_path] if has_results else [path]
                if source_path := next((x for x in candidates if x and _starts_with(x, SIGNATURE)), None):
                    journal.load_entries(source_path, output)
                    is_loaded = True
                elif os.path.isfile(output):
                    logger.warning("%s: has no journal, so every recording is processed again", output)
            try:
                yield journal
            except (KeyboardInterrupt, OSError):
                if journal.is_current:
                    logger.warning("%s keeps the finished results; add --resume to continue", path)
                raise
            if options.shard_directory:
                journal.create_file()
        if options.saves_shard:
            path.replace(output)
        elif cache_path:
            with suppress(OSError):  # without the cache, resuming a finished output only takes longer
                if journal.is_current or not is_loaded:
                    cache_path.unlink(missing_ok=True)
                if journal.is_current:
                    _store_in_cache(path, cache_path)
        path.unlink(missing_ok=True)


def build_shard_path(options: argparse.Namespace) -> str:
    """Return the path of the journal of `options.shard` in `options.shard_directory`."""
    return os.path.join(
        options.shard_directory, "{}-{}-of-{}".format(options.command, *options.shard) + SHARD_EXTENSION
    )


def _find_shard_paths(options: argparse.Namespace) -> list[Path]:
    directory = Path(options.shard_directory)
    if not (paths := sorted(directory.glob(f"{options.command}-*{SHARD_EXTENSION}"))):
        raise InputError(f"{directory}: has no finished shard of {options.command}; first run each with --shard I/N")
    for path in paths:
        files.check_input(path)
    return paths


def _check_shards_complete(shards: Sequence[str], directory: str) -> None:
    """Raise `InputError` naming `directory` unless the distinct `shards`, each `I/N`, have one N and every I."""
    counts = {shard.partition("/")[2] for shard in shards}
    if len(counts) > 1:
        raise InputError(f"{directory}: has shards of different shard counts, {format_names(counts)}; keep one set")
    count = int(*counts)
    if missing := {f"{index}/{count}" for index in range(count)}.difference(shards):
        raise InputError(f"{directory}: missing or unfinished shards: {format_names(missing)}")


def _read_settings(reader: BinaryIO, error_message: str) -> dict[str, Any]:
    try:
        return dict(json.loads(reader.readline())["gender_torch_journal"])
    except (ValueError, TypeError, KeyError):
        raise InputError(error_message) from None


def _format_differences(saved: dict[str, Any], settings: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} was {_format_setting(saved.get(name))} and is now {_format_setting(value)}"
        for name, value in settings.items()
        if saved.get(name) != value
    )


def _check_reserved_path(path: Path, signature: bytes, options: argparse.Namespace) -> None:
    """Raise `OverwriteError` if `path` is an input, or has content that does not start with `signature`."""
    if not os.path.isfile(path) or not path.stat().st_size or (signature and _starts_with(path, signature)):
        return
    if not options.overwrite:
        raise OverwriteError(f"{path}: exists, and is not a journal of this version; --overwrite replaces it")
    check_outputs([os.fspath(path)], [*options.sources, options.model])


def _starts_with(path: Path, signature: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(signature)) == signature
    return False


def _get_cache_path(output: str) -> Path | None:
    with suppress(RuntimeError):  # no home directory
        name = hashlib.sha256(os.fsencode(os.path.realpath(output))).hexdigest()
        return platformdirs.user_cache_path("gender_torch") / "journals" / name
    return None


def _store_in_cache(path: Path, cache_path: Path) -> None:
    cache_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.replace_atomically(cache_path) as temporary_path:
        shutil.copyfile(path, temporary_path)
    for cached_path in cache_path.parent.iterdir():
        if cached_path.stat().st_mtime < time.time() - CACHE_LIFETIME_SECONDS:
            cached_path.unlink()


def _format_setting(value: object) -> str:
    return "unset" if value is None else str(value)
