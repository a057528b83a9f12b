"""A manifest: a table with one utterance per row."""

__lazy_modules__ = ["gender_torch.corpora.readers.schema"]

import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice

from gender_torch import LABELS, audio, files
from gender_torch.corpora.readers import headings, tables
from gender_torch.corpora.readers.headings import TimeColumn
from gender_torch.corpora.readers.published import parse_librispeech_reader
from gender_torch.corpora.readers.schema import (
    CHANNEL_INDICES,
    SAMPLE_ROW_COUNT,
    UNASSIGNED_SPLITS,
    ColumnSample,
    Schema,
    infer_schema,
)
from gender_torch.corpora.readers.times import UNITS_PER_SECOND, check_span, parse_time
from gender_torch.corpora.record import GENDER_COLUMN, Corpus, Utterance, format_names, parse_gender, parse_split
from gender_torch.errors import InputError

NAME = "manifest"
MAX_SPAN_TO_DURATION_RATIO = 500  # above it, `start` and `end` cannot have the unit of `duration`

_GENDER_CODE = re.compile(r"[012]([.,]0+)?|true|false")
_PREDICTION_NAMES = ({"p_female"}, {"label", "probability"})  # the columns that `predict` and `segment` write
_SAMPLE_RATE_NAMES = ("sample_rate", "sampling_rate", "samplerate", "sr", "fs")
# Columns with any other name stay in `Utterance.columns` even if they give a field: `subset` may be `dev-clean`.
_CONSUMED_NAMES = {*chain(*headings.PRIMARY_NAMES.values()), "start", "start_time", "start_s", "offset"}
_CONSUMED_NAMES |= {"end", "end_time", "end_s"}


def read_utterances(path: str, corpus: Corpus, *, labelled: bool) -> Iterator[Utterance]:
    """Lazily read the manifest at `path`. If `labelled`, its genders and splits must be valid.

    With `corpus.keep_rows`, each utterance has its original `row`.
    """
    directory = os.path.join(os.path.dirname(path), "")
    label_column = corpus.label_column
    all_names: set[str] = set()
    with tables.open_table(path, corpus.keep_rows) as table:
        rows = _RowBuffer(table.rows)
        sample = ColumnSample(rows.peek_cells())

        @lru_cache(maxsize=256)  # JSON objects may differ in their keys
        def get_parser(names: tuple[str, ...]) -> _RowParser:
            all_names.update(names)
            if label_column and headings.get_field(label_column) not in ("path", "speaker", "gender"):
                names = tuple(name for name in names if name != label_column)  # `train` or `left` may be a word
            schema = infer_schema(names, sample, rows.peek_cells, labelled=labelled)
            return _RowParser(schema, directory, table.delimiter, labelled, label_column)

        for position, cells, original_cells in rows:
            try:
                utterance = get_parser(tuple(cells)).parse_row(cells)
            except InputError as error:
                raise InputError(f"{path}, {table.position_name} {position}: {error}") from None
            utterance = utterance or Utterance.from_error(f"{path}, {table.position_name} {position}", "no path")
            yield utterance if original_cells is None else utterance._replace(row=original_cells)
    if labelled and all_names and not any(_is_label_name(name, label_column or GENDER_COLUMN) for name in all_names):
        hint = "" if label_column else "; to train on another column, set data.label=COLUMN"
        raise InputError(f"{path}: no `{label_column or GENDER_COLUMN}` column among {format_names(all_names)}{hint}")


def find_manifests(directory: str, label_column: str = GENDER_COLUMN) -> list[str]:
    """Return the paths of the manifests with a `label_column` directly in `directory`.

    Workbooks count only if there is no text manifest, which is typically an export of the workbook. A copy
    with predictions, from `predict --keep-columns`, counts only if there is no other.
    """
    names = sorted(name for name in os.listdir(directory) if name.lower().endswith(tables.FILE_EXTENSIONS))
    paths = [os.path.join(directory, name) for name in names if not name.startswith(".")]
    workbook_paths = [path for path in paths if path.lower().endswith(tables.WORKBOOK_EXTENSIONS)]
    text_paths = [path for path in paths if not path.lower().endswith(tables.WORKBOOK_EXTENSIONS)]
    manifest_paths = [path for path in text_paths if _has_labelled_row(path, label_column, _PREDICTION_NAMES)]
    return (
        manifest_paths
        or [path for path in workbook_paths if _has_labelled_row(path, label_column)]
        or [path for path in text_paths if _has_labelled_row(path, label_column)]
    )


def _is_label_name(name: str, label_column: str) -> bool:
    if label_column == "speaker":
        return headings.get_field(name) == "speaker" or bool(headings.AMBIGUOUS_SPEAKER_NAME.fullmatch(name))
    return name in headings.PRIMARY_NAMES[GENDER_COLUMN] if label_column == GENDER_COLUMN else name == label_column


def _has_labelled_row(path: str, label_column: str, excluded_names: Iterable[set[str]] = ()) -> bool:
    if os.path.isfile(path):
        with suppress(InputError), files.suspend_input_checks(), tables.open_table(path) as table:
            return any(
                not any(names <= cells.keys() for names in excluded_names)
                and any(map(cells.get, headings.PRIMARY_NAMES["path"]))
                and any(value and _is_label_name(name, label_column) for name, value in cells.items())
                for _, cells, _ in islice(table.rows, SAMPLE_ROW_COUNT)
            )
    return False


class _RowBuffer:
    """An iterator over rows with lookahead. An error met while looking ahead is raised after the rows before it."""

    def __init__(self, rows: Iterator[tables.Row]) -> None:
        self._rows = rows
        self._pending: deque[tables.Row] = deque()  # starts with the current row
        self._error: InputError | None = None

    def __iter__(self) -> Iterator[tables.Row]:
        pending = self._pending
        while True:
            while pending:
                yield pending[0]
                pending.popleft()
            if (row := next(self._rows, None)) is None:
                break
            pending.append(row)
        if self._error:
            raise self._error

    def peek_cells(self) -> Iterator[dict[str, str]]:
        """Yield the cells of the current and subsequent rows without consuming them."""
        yield from (cells for _, cells, _ in self._pending)
        try:
            for row in self._rows:
                self._pending.append(row)
                yield row[1]
        except InputError as error:
            self._error = error


class _RowParser:
    """Converts rows with one schema to utterances. Errors name the column; the caller adds the file and line."""

    def __init__(
        self, schema: Schema, directory: str, delimiter: str, labelled: bool, label_column: str | None
    ) -> None:
        self.schema, self.directory, self.label_column = schema, directory, label_column
        self.has_decimal_comma, self.labelled = delimiter != ",", labelled
        # Semicolons indicate a locale in which the point may separate thousands.
        self.grouped_digits = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+" if delimiter == ";" else r"[1-9]\d{0,2}(,\d{3})+")
        time_names = (column.name for column in (schema.start, schema.end) if column)
        self.consumed_names = _CONSUMED_NAMES.intersection([*schema[:4], *time_names])
        self.probe_sample_rate = lru_cache(maxsize=1024)(_probe_sample_rate)

    def parse_row(self, cells: dict[str, str]) -> Utterance | None:
        """Return the utterance of one row, or None if its path is blank."""
        schema = self.schema
        if not (path := cells.get(schema.path)):
            return None
        path = _resolve_path(path, self.directory)
        for guard in schema.guards:
            if value := cells[guard.name]:
                guard.check_value(value)
        gender_text, split_text = cells.get(schema.gender, ""), cells.get(schema.split, "")
        gender, speaker, split = parse_gender(gender_text), cells.get(schema.speaker), parse_split(split_text)
        if self.labelled:
            if gender and self.label_column in (None, GENDER_COLUMN) and _GENDER_CODE.fullmatch(gender):
                raise InputError(f"the gender '{gender_text}' is ambiguous; expected female or male (or F or M)")
            if (self.label_column or gender in LABELS) and not split and split_text.lower() not in UNASSIGNED_SPLITS:
                raise InputError(f"the split '{split_text}' is not train, dev or test (column `{schema.split}`)")
            if speaker and "-" in speaker and speaker in path:
                speaker = parse_librispeech_reader(speaker, os.path.basename(path)) or speaker
        start, end = self._parse_span(cells, path) if schema.start or schema.end else (None, None)
        channel = None
        if (
            schema.channel
            and (text := cells[schema.channel])
            and (channel := CHANNEL_INDICES.get(text.lower())) is None
        ):
            raise InputError(
                f"'{text}' is not an audio channel; expected a zero-based index, left or right "
                f"(column `{schema.channel}`)"
            )
        columns = cells.copy()  # the schema's sample refers to the original
        for name in self.consumed_names:
            del columns[name]
        return Utterance(path, gender, speaker or None, split, start, end, channel, columns)

    def _parse_span(self, cells: dict[str, str], path: str) -> tuple[float | None, float | None]:
        schema = self.schema
        try:
            start = self._parse_time_cell(schema.start, cells, path) if schema.start else None
            end = self._parse_time_cell(schema.end, cells, path) if schema.end else None
            duration = self._parse_time_cell(schema.duration, cells, path) if schema.duration else None
        except audio.AudioError:  # the file has no sample rate, and decoding it reports why
            return None, None
        if duration is None:
            if "duration" in cells and schema.end and end is not None:
                _check_unit(schema.end, end - (start or 0), cells["duration"])
        elif end is not None:
            if not schema.start and (start := round(end - duration, 9)) < 0:
                raise InputError(f"the duration, {duration:.15g}, exceeds the end, {end:.15g}")
        elif schema.start and (duration or schema.start.keyword != "offset"):  # in NeMo, 0 extends to the end
            end = round((start or 0) + duration, 9)
        check_span(start, end)
        return start, end

    def _parse_time_cell(self, column: TimeColumn, cells: dict[str, str], path: str) -> float | None:
        if not (text := cells[column.name]):
            return None
        unit = column.unit or "s"
        units_per_second = UNITS_PER_SECOND.get(unit) or (1 if unit == "clock" else self._get_sample_rate(cells, path))
        try:
            if units_per_second > 1 and self.grouped_digits.fullmatch(text):
                raise InputError(f"the separator in '{text}' may denote thousands or decimals; write an integer")
            if (unit == "clock" and ":" not in text and text != "0") or (units_per_second < 1e-3 and ":" in text):
                raise InputError(f"'{text}' does not have the format that the column's name states")
            return parse_time(text.replace(",", ".") if self.has_decimal_comma else text, units_per_second)
        except InputError as error:
            raise InputError(f"{error} (column `{column.name}`)") from None

    def _get_sample_rate(self, cells: dict[str, str], path: str) -> float:
        for name in _SAMPLE_RATE_NAMES:
            if text := cells.get(name):
                if not re.fullmatch(r"[1-9]\d{3,5}(\.0)?", text):
                    raise InputError(f"'{text}' is not a sample rate in Hz (column `{name}`)")
                return float(text)
        return self.probe_sample_rate(path)


def _check_unit(end_column: TimeColumn, span_seconds: float, duration_text: str) -> None:
    """Reject a span in samples or milliseconds whose columns state no unit, as SpeechBrain's `start` and `stop`."""
    if end_column.unit:
        return
    try:
        duration = float(duration_text.replace(",", "."))
    except ValueError:
        return
    if 0 < duration * MAX_SPAN_TO_DURATION_RATIO < span_seconds:
        raise InputError(
            f"the column `{end_column.name}` cannot be in seconds, as the duration is {duration_text}; add a unit such "
            "as _ms or _sample to the names of the start and end columns"
        )


def _probe_sample_rate(path: str) -> int:
    with audio.Stream(path) as stream:
        return stream.sample_rate


def _resolve_path(path: str, directory: str) -> str:
    """Join `path` to `directory`, accepting Windows separators and either Unicode normalization form."""
    if path.isascii() and "\\" not in path:
        return os.path.join(directory, path)
    posix_path = path.replace("\\", "/")
    variants = posix_path, *(unicodedata.normalize(form, posix_path) for form in ("NFC", "NFD")), path
    candidates = [os.path.join(directory, variant) for variant in dict.fromkeys(variants)]
    return candidates[0] if len(candidates) == 1 else next(filter(os.path.exists, candidates), candidates[0])
