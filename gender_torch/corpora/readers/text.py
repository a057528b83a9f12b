"""Open the text files that list a corpus."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from gender_torch import files
from gender_torch.errors import InputError

MAX_BYTES = 4 << 30  # several times the largest table of Common Voice


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Open the UTF-8 file at `path`. I/O and decoding errors become an `InputError` that names the file."""
    files.check_input(path)
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 30} GiB for a table")
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"') from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
