"""Size-limited reading of HTK's text files."""

from gender_torch.errors import InputError
from gender_torch.files import Location, check_input

MAX_TEXT_BYTES = 64 << 20


def read_text(path: Location, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the UTF-8 text of `path`. Raise `InputError` if the file is larger than `max_bytes`."""
    check_input(path)
    with open(path, "rb") as file:
        if len(content := file.read(max_bytes + 1)) > max_bytes:
            raise InputError(f"{path}: exceeds the size limit of {max_bytes >> 20} MB")
    return content.decode("utf-8-sig", "replace")
