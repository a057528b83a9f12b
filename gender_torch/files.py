"""Atomic writes, and the check that no output replaces an input."""

__lazy_modules__ = ["filelock"]

import errno
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock

from gender_torch.errors import InputError, OverwriteError

Location = str | os.PathLike[str]
FileId = tuple[int, int]  # device and inode number

MAX_NAME_BYTES = 255  # the limit of common file systems
KEPT_TAIL_LENGTH = 32  # characters at the end of a shortened name, which may give a span or channel
MAX_SUFFIX_LENGTH = 16  # of a temporary file, which keeps the extension for writers that infer a format from it

_declared_outputs: ContextVar[dict[FileId, str] | None] = ContextVar("declared_outputs", default=None)


def is_stream(path: Location) -> bool:
    """Return whether `path` is a pipe or device, such as /dev/stdout, which is written to and never replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or os.fspath(path).startswith(("/dev/stdout", "/dev/fd/"))


def get_file_id(path: Location | int) -> FileId | None:
    """Return what all links to and spellings of `path` (or a descriptor) share, or None if it does not exist."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def declare_outputs(paths: Iterable[Location]) -> None:
    """Make `check_input` reject `paths`, which the command may replace or delete. Lasts for the current context."""
    existing = {file_id: os.fspath(path) for path in paths if not is_stream(path) and (file_id := get_file_id(path))}
    _declared_outputs.set((_declared_outputs.get() or {}) | existing)


def check_input(path: Location | int) -> None:
    """Raise `OverwriteError` if `path` (or a descriptor) is a declared output. Readers call it before opening."""
    if (outputs := _declared_outputs.get()) and (file_id := get_file_id(path)) in outputs:
        raise OverwriteError(f"{outputs[file_id]}: is also an input")


@contextmanager
def suspend_input_checks() -> Iterator[None]:
    """Disable `check_input` in the block, which opens files only to detect their format."""
    token = _declared_outputs.set(None)
    try:
        yield
    finally:
        _declared_outputs.reset(token)


@contextmanager
def name_os_errors(path: Location, temporary_path: Path | None = None) -> Iterator[None]:
    """Set `path` as the file name of any `OSError` in the block that has none or names `temporary_path`."""
    try:
        yield
    except OSError as error:
        if error.strerror and error.filename in (None, str(temporary_path)):
            error.filename = os.fspath(path)
        raise


@contextmanager
def replace_atomically(path: Location) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block ends without an exception."""
    if is_stream(path):
        with name_os_errors(path):
            yield Path(path)
        return
    target = Path(os.path.realpath(path))
    temporary_path = _build_temporary_path(target)
    try:
        with name_os_errors(path, temporary_path):
            yield temporary_path
            with suppress(OSError):
                shutil.copymode(target, temporary_path)
            os.replace(temporary_path, target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write(path: Location, content: str | bytes) -> None:
    """Replace `path` atomically with `content`. Text is encoded as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def check_writable(path: Location) -> None:
    """Raise the `OSError` that writing `path` would raise, without changing it."""
    if is_stream(path):
        return
    with suppress(FileNotFoundError):
        os.stat(path)  # rejects a name that is too long, or a cycle of links
    if os.path.isdir(path) or not os.path.basename(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    probe_path = _build_temporary_path(Path(os.path.realpath(path)))
    try:
        with name_os_errors(path, probe_path):
            probe_path.write_bytes(b"\n")
    finally:
        with suppress(OSError):
            probe_path.unlink()


def build_file_name(stem: str, suffix: str) -> str:
    """Return `stem + suffix`. If that exceeds `MAX_NAME_BYTES`, the middle of `stem` is replaced by a hash of it."""
    if len(os.fsencode(stem + suffix)) <= MAX_NAME_BYTES:
        return stem + suffix
    head, tail = stem[:MAX_NAME_BYTES], f"-{zlib.crc32(os.fsencode(stem)):08x}-{stem[-KEPT_TAIL_LENGTH:]}{suffix}"
    while len(os.fsencode(head + tail)) > MAX_NAME_BYTES:
        head = head[:-1]
    return head + tail


@contextmanager
def create_directory(path: Location) -> Iterator[None]:
    """Create the directory `path` and its parents. If the block raises, remove those that are new and still empty."""
    absolute_path = Path(os.path.abspath(path))
    new_directories = [each for each in (absolute_path, *absolute_path.parents) if not os.path.lexists(each)]
    try:
        os.makedirs(path, exist_ok=True)
        yield
    except BaseException:
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()
        raise


@contextmanager
def lock_exclusively(lock_path: Path, conflict_message: str) -> Iterator[None]:
    """Hold the lock file `lock_path` in the block, then delete it. If it is held, raise `conflict_message`."""
    lock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(conflict_message) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; there, releasing the lock deletes it
            lock_path.unlink()
        lock.release()


def _build_temporary_path(target: Path) -> Path:
    return target.with_name(f".{secrets.token_hex(6)}.part{target.suffix[:MAX_SUFFIX_LENGTH]}")
