"""Escaping that keeps users' text literal in a terminal, Markdown, CSV or a whitespace-separated format."""

import csv
import io
import re
from collections.abc import Sequence
from urllib.parse import quote

_FORMULA_PREFIXES = tuple("=+-@\t\r")
_SIGNED_NUMBER = re.compile(r"[+-](\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with control characters replaced by backslash escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_markdown(text: object) -> str:
    """Return `str(text)` on one line, with a backslash before each character that is Markdown syntax."""
    return re.sub(r"[\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_unprintable(str(text)))


def escape_token(text: str) -> str:
    """Return `text` with whitespace and `%` percent-encoded, so that distinct names remain distinct tokens."""
    return "".join(c if c.isprintable() and c not in " %" else quote(c, errors="surrogateescape") for c in text)


def format_csv_row(cells: Sequence[object], *, starts_with_path: bool = True, delimiter: str = ",") -> str:
    """Return one line of `cells` and `delimiter`s. Text that a spreadsheet would evaluate as a formula gets a prefix.

    The prefix is `./` in the first cell if the row `starts_with_path`, and `'` in any other cell but a signed number.
    """
    escaped_cells = list(cells)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
            if index == 0 and starts_with_path:
                escaped_cells[index] = "./" + cell
            elif not _SIGNED_NUMBER.fullmatch(cell):
                escaped_cells[index] = "'" + cell
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(escaped_cells)
    return line.getvalue()[:-2] + "\n"
