"""Parse the rows of a manifest: delimited text, JSON Lines, a JSON array or a workbook."""

import csv
import datetime
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from gender_torch import files
from gender_torch.corpora.readers.headings import get_field
from gender_torch.corpora.readers.text import open_text
from gender_torch.corpora.record import format_names, normalize_column_name
from gender_torch.errors import InputError

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
FILE_EXTENSIONS = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", *WORKBOOK_EXTENSIONS)
MAX_HEADER_LINE = 100
MAX_WORKBOOK_BYTES = 256 << 20  # as a file, and uncompressed
MAX_SHEET_CELL_COUNT = 20_000_000  # from A1 to the last value

_UNPAIRED_SURROGATE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates encode bytes of file names
_FILE_NAME_BEFORE_DELIMITER = re.compile(r'\.[a-z]\w{2,3}[ "]*[,;\t|\r\n]', re.IGNORECASE)


class _JsonNumber(str):
    """A number as it is written: the speaker 1.10 is not the speaker 1.1."""


_JSON_DECODER = json.JSONDecoder(parse_int=_JsonNumber, parse_float=_JsonNumber)

# The one-based position, the stripped cells by normalized column name, and if requested by original heading.
Row = tuple[int, dict[str, str], dict[str, str] | None]


class Table(NamedTuple):
    rows: Iterator[Row]
    position_name: str  # what a row's position counts, for messages: line, row or item
    delimiter: str = ","  # any other delimiter allows a decimal comma


@contextmanager
def open_table(path: str, keep_rows: bool = False) -> Iterator[Table]:
    """Open the manifest at `path`. Title rows, empty rows and repeated headers are skipped.

    With `keep_rows`, each row also has its cells by their original headings.
    """
    if path.lower().endswith(WORKBOOK_EXTENSIONS):
        yield Table(_read_workbook(path, keep_rows), "row")
        return
    with open_text(path) as file:
        first_lines = list(islice(file, MAX_HEADER_LINE))
        lines = chain(first_lines, file)
        if not (json_prefix := re.match(r"\s*(\[)?[\s[]*\{", "".join(first_lines))):
            yield _parse_delimited_text(first_lines, lines, path, keep_rows)
        elif json_prefix[1]:
            yield Table(_parse_json_array("".join(lines), path, keep_rows), "item")
        else:
            yield Table(_parse_json_lines(lines, path, keep_rows), "line")


def _parse_json_array(text: str, path: str, keep_rows: bool) -> Iterator[Row]:
    try:
        items = _JSON_DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: invalid JSON: {error}") from None
    for position, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise InputError(f"{path}, item {position}: expected a JSON object")
        yield (
            position,
            _convert_json_object(item, f"{path}, item {position}"),
            _format_json_cells(item) if keep_rows else None,
        )


def _parse_json_lines(lines: Iterable[str], path: str, keep_rows: bool) -> Iterator[Row]:
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            item = _JSON_DECODER.decode(line)
        except (ValueError, RecursionError):
            item = None
        if not isinstance(item, dict):
            raise InputError(f"{path}, line {line_number}: expected one JSON object per line, or one array of objects")
        yield (
            line_number,
            _convert_json_object(item, f"{path}, line {line_number}"),
            _format_json_cells(item) if keep_rows else None,
        )


def _convert_json_object(item: dict[str, Any], location: str) -> dict[str, str]:
    cells = {normalize_column_name(key): "" if value is None else str(value).strip() for key, value in item.items()}
    if _UNPAIRED_SURROGATE.search("".join(cells.values())):
        raise InputError(f"{location}: a \\u escape is an unpaired surrogate")
    return cells


def _format_json_cells(item: dict[str, Any]) -> dict[str, str]:
    return {
        key: "" if value is None else str(value) if isinstance(value, str) else _format_json(value)
        for key, value in item.items()
    }


def _format_json(value: Any) -> str:
    """Like `json.dumps`, which would quote a `_JsonNumber`."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_json(key)}: {_format_json(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, _JsonNumber) else json.dumps(value, ensure_ascii=False)


def deduplicate_headings(cells: list[str]) -> list[str]:
    """Return the header `cells` without blank ones at the end, and with repeats numbered: `notes`, `notes.1`."""
    headings: dict[str, int] = {}  # the number of each one's repeats
    for cell in cells[: max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)]:
        heading = cell = cell.strip()
        while heading in headings:
            headings[cell] += 1
            heading = f"{cell}.{headings[cell]}"
        headings[heading] = 0
    return list(headings)


def _read_workbook(path: str, keep_rows: bool) -> Iterator[Row]:
    """Read the one visible sheet that has a header."""
    import python_calamine as calamine

    files.check_input(path)
    sheets = {}
    try:
        if _get_uncompressed_size(path) > MAX_WORKBOOK_BYTES:
            raise InputError(f"larger than the limit of {MAX_WORKBOOK_BYTES >> 20} MiB uncompressed; save it as CSV")
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet:
                    values = _read_sheet(workbook, sheet.name, fill_merged_cells=not path.lower().endswith(".ods"))
                    rows = (list(map(_format_workbook_cell, row)) for row in values)
                    first_rows = list(islice(rows, MAX_HEADER_LINE))
                    if header := _select_header(first_rows):
                        sheets[sheet.name] = header, first_rows, rows
    except (calamine.CalamineError, InputError, OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot read the workbook: {error}") from None
    if len(sheets) > 1:
        raise InputError(
            f"{path}: the sheets {format_names(sheets)} each have a `path` column; merge them or hide all but one"
        )
    if not sheets:
        raise _build_missing_header_error(path)
    (((header_index, names), first_rows, rows),) = sheets.values()
    _check_unique_fields(names, f"{path}, row {header_index + 1}")
    headings = deduplicate_headings(first_rows[header_index])
    for row_number, row in enumerate(chain(first_rows[header_index + 1 :], rows), header_index + 2):
        if cells := _name_cells(row, names):
            yield row_number, cells, dict(zip(headings, row, strict=False)) if keep_rows else None


def _get_uncompressed_size(path: str) -> int:
    import zipfile

    size = os.path.getsize(path)
    with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(path) as archive:  # .xls is not an archive
        size = max(size, sum(member.file_size for member in archive.infolist()))
    return size


def _read_sheet(workbook: Any, sheet_name: str, *, fill_merged_cells: bool) -> list[list[Any]]:
    """Return the cell values. `fill_merged_cells`, unavailable for ODS, copies a merged cell to each of its rows."""
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=fill_merged_cells)
    if sheet.end and (cell_count := (sheet.end[0] + 1) * (sheet.end[1] + 1)) > MAX_SHEET_CELL_COUNT:
        raise InputError(
            f"the sheet {sheet_name} spans {cell_count:,} cells, over the limit of {MAX_SHEET_CELL_COUNT:,}"
        )
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges if fill_merged_cells else ():
        for row in values[first_row + 1 : last_row + 1]:
            row[column : column + 1] = values[first_row][column : column + 1]
    return values


def _format_workbook_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else repr(value)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes:.0f}:{seconds:09.6f}"
    return str(getattr(value, "value", value)).strip()  # an error cell has a `value` such as #REF!


def _parse_delimited_text(first_lines: list[str], lines: Iterable[str], path: str, keep_rows: bool) -> Table:
    delimiters = ",\t;|"
    try:
        candidates = [next(csv.reader([line], delimiter=delimiter)) for line in first_lines for delimiter in delimiters]
    except csv.Error as error:
        raise InputError(f"{path}: {error}") from None
    if not (header := _select_header(candidates)):
        raise _build_missing_header_error(path)
    header_index, delimiter_index = divmod(header[0], len(delimiters))
    names, delimiter = header[1], delimiters[delimiter_index]
    _check_unique_fields(names, f"{path}, line {header_index + 1}")
    headings = (
        deduplicate_headings(next(csv.reader([first_lines[header_index]], delimiter=delimiter, skipinitialspace=True)))
        if keep_rows
        else None
    )
    rows = _parse_delimited_rows(
        islice(lines, header_index + 1, None), delimiter, names, headings, header_index + 1, path
    )
    return Table(rows, "line", delimiter)


def _parse_delimited_rows(
    lines: Iterable[str],
    delimiter: str,
    names: list[str],
    headings: list[str] | None,
    header_line_number: int,
    path: str,
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line_number, column_count = header_line_number + 1, len(names)
    try:
        for row in reader:
            last_line_number = header_line_number + reader.line_num
            is_irregular = last_line_number > line_number or len(row) < column_count
            if is_irregular and _has_unterminated_quote(row, delimiter, column_count):
                raise csv.Error("a quote is not closed")
            row = list(map(str.strip, row))
            if len(row) < column_count:
                row += [""] * (column_count - len(row))
            elif any(row[column_count:]):
                raise csv.Error(f"more cells than the header has; quote any cell that contains {delimiter!r}")
            if cells := _name_cells(row, names):
                yield line_number, cells, dict(zip(headings, row, strict=False)) if headings else None
            line_number = last_line_number + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: {error}") from None


def _has_unterminated_quote(row: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether a quoted multi-line cell contains subsequent cells or rows, as opposed to ordinary text."""
    cells = [cell for cell in row if delimiter in cell and ("\n" in cell or "\r" in cell)]
    return any(
        len(row) < column_count
        or (cell.count(delimiter) >= column_count - 1 and _FILE_NAME_BEFORE_DELIMITER.search(cell))
        for cell in cells
    )


def _name_cells(row: list[str], names: list[str]) -> dict[str, str] | None:
    """Return the cells of the named columns, or None for an empty row or a repeated header."""
    if not any(row) or (
        normalize_column_name(row[0]) == names[0] and list(map(normalize_column_name, row[: len(names)])) == names
    ):
        return None
    cells = dict(zip(names, row, strict=False))
    cells.pop("", None)
    return cells


def _select_header(candidates: list[list[str]]) -> tuple[int, list[str]] | None:
    """Return the index and column names of the first candidate with the most fields, `path` among them."""
    header, max_field_count = None, 0
    for index, cells in enumerate(candidates):
        names = list(map(normalize_column_name, cells))
        fields = set(map(get_field, names)) - {None}
        if "path" in fields and len(fields) > max_field_count:
            header, max_field_count = (index, names), len(fields)
    return header


def _build_missing_header_error(path: str) -> InputError:
    return InputError(f"{path}: no header with a `path` column; expected a header such as path,gender,speaker")


def _check_unique_fields(names: list[str], location: str) -> None:
    for name in filter(get_field, dict.fromkeys(names)):
        if names.count(name) > 1:
            raise InputError(f"{location}: two columns are named `{name}`")
