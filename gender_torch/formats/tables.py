"""Rows with named columns as CSV, TSV or JSON, written incrementally."""

import json
from collections.abc import Iterable, Iterator, Sequence

from gender_torch.corpora.record import normalize_column_name
from gender_torch.escaping import format_csv_row

DELIMITERS = {"csv": ",", "tsv": "\t"}
INPUT_COLUMN_PREFIX = "input_"


class TableFormatter:
    """Formats one table in `output_format`: `csv`, `tsv`, or `json`, which is an array with an object per line.

    `headings` name the columns. `starts_with_path` is as in `format_csv_row`.
    """

    def __init__(self, output_format: str, headings: Sequence[str], *, starts_with_path: bool = True) -> None:
        self._delimiter, self._headings = DELIMITERS.get(output_format), headings
        self._starts_with_path, self._has_rows = starts_with_path, False

    def format_header(self) -> str:
        """Return the text that precedes the rows."""
        if self._delimiter is None:
            return ""
        return format_csv_row(self._headings, starts_with_path=False, delimiter=self._delimiter)

    def format_row(self, cells: Sequence[object]) -> str:
        """Return the line of the next row, which has one of `cells` for each heading."""
        if self._delimiter is not None:
            return format_csv_row(cells, starts_with_path=self._starts_with_path, delimiter=self._delimiter)
        separator, self._has_rows = "," if self._has_rows else "[", True
        return f"{separator} {json.dumps(dict(zip(self._headings, cells, strict=True)))}\n"

    def format_footer(self) -> str:
        """Return the text that follows the last row."""
        return "" if self._delimiter else "]\n" if self._has_rows else "[]\n"

    def format_rows(self, rows: Iterable[Sequence[object]]) -> Iterator[str]:
        """Lazily yield the whole table of `rows`."""
        yield self.format_header()
        yield from map(self.format_row, rows)
        yield self.format_footer()


def rename_colliding_headings(headings: Sequence[str], reserved_names: Sequence[str]) -> Iterator[str]:
    """Prefix each of `headings` that is among `reserved_names` in any spelling, until it differs from all others."""
    used_names = {*reserved_names, *map(normalize_column_name, headings)}
    for heading in headings:
        if normalize_column_name(heading) in reserved_names:
            while normalize_column_name(heading) in used_names:
                heading = INPUT_COLUMN_PREFIX + heading
            used_names.add(normalize_column_name(heading))
        yield heading
