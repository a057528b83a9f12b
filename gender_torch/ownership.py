"""A directory in which a command chooses the file names, with a record of the files that it wrote."""

import hashlib
import json
import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from gender_torch import files
from gender_torch.errors import OverwriteError

RECORD_FILE_NAME = ".gender-torch-outputs"


class OutputDirectory:
    """Replaces a file below `path` only if it is recorded and unmodified, or if `overwrite` is set.

    The record is JSON Lines of [name, SHA-256, is_complete], and is only appended to, so shards can share it. A
    complete entry supersedes the name's earlier ones; an incomplete one precedes a write, which may not happen.
    `overwrite_option` is how the command spells `overwrite`, for messages. Nothing is created before the first write.
    """

    def __init__(self, path: files.Location, overwrite: bool = False, overwrite_option: str = "--overwrite") -> None:
        self.path, self._overwrite, self._overwrite_option = Path(path), overwrite, overwrite_option
        self._digests_by_name: dict[str, set[str]] = {}
        self._record_offset = 0

    def is_owned(self, name: str) -> bool:
        """Return whether the file `name`, relative to the directory, has content that was recorded for it."""
        path = self.path / name
        if not os.path.isfile(path):
            return False
        self._read_new_entries()
        digests = self._digests_by_name.get(Path(name).as_posix())
        return digests is not None and _compute_file_digest(path) in digests

    def check_replaceable(self, name: str) -> None:
        """Raise `OverwriteError` if the file `name` exists and may be neither replaced nor deleted."""
        if not self._overwrite and os.path.lexists(self.path / name) and not self.is_owned(name):
            raise OverwriteError(
                f"{self.path / name}: exists, and was not written by gender-torch or was modified since; "
                f"{self._overwrite_option} replaces it"
            )

    def write_file(self, name: str, content: str | bytes) -> None:
        """Check, record and atomically write the file `name`, creating its parent directories."""
        self.check_replaceable(name)
        data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(data).hexdigest()
        self._append_entry(name, digest, is_complete=False)  # so that a kill leaves no unrecorded file
        files.write(self.path / name, data)
        self._append_entry(name, digest, is_complete=True)

    def record_file(self, name: str) -> None:
        """Record the current content of the file `name`, which the command wrote by other means."""
        self._append_entry(name, _compute_file_digest(self.path / name), is_complete=True)

    def _append_entry(self, name: str, digest: str, *, is_complete: bool) -> None:
        record_path, entry = self.path / RECORD_FILE_NAME, json.dumps([Path(name).as_posix(), digest, is_complete])
        with files.name_os_errors(record_path), open(record_path, "ab") as record:
            record.write(f"\n{entry}\n".encode())  # the first newline ends any truncated entry

    def _read_new_entries(self) -> None:
        with suppress(FileNotFoundError), open(self.path / RECORD_FILE_NAME, "rb") as record:
            record.seek(self._record_offset)
            for line in takewhile(lambda line: line.endswith(b"\n"), record):
                self._record_offset += len(line)
                with suppress(ValueError, TypeError):  # a blank or truncated line
                    name, digest, is_complete = json.loads(line)
                    earlier_digests = () if is_complete else self._digests_by_name.get(name, ())
                    self._digests_by_name[name] = {digest, *earlier_digests}


def _compute_file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
