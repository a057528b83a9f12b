"""Access to any path through libraries that accept only UTF-8 paths: safetensors and TensorBoard."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def open_utf8_path(path: Path) -> Iterator[str]:
    """Yield a UTF-8 name of the existing file or directory `path`, which is valid until the block ends."""
    if os.name == "nt" or os.fsencode(path) == str(path).encode(errors="replace"):
        yield str(path)
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}"
    finally:
        os.close(descriptor)
