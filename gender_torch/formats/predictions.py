"""Predictions per recording, as an aligned table, CSV, TSV or JSON."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence

from gender_torch.escaping import escape_unprintable
from gender_torch.formats.records import Record
from gender_torch.formats.tables import TableFormatter, rename_colliding_headings
from gender_torch.inference.results import NO_SPEECH, AnyPrediction, Prediction

MAX_LABEL_WIDTH = 32  # characters; a longer label shifts the rest of its row


def format_predictions(
    output_format: str,
    predictions: Iterable[AnyPrediction],
    prediction_type: type[AnyPrediction] = Prediction,
    labels: Sequence[str] = (),
) -> Iterator[str]:
    """Lazily yield the lines of `predictions`, of `prediction_type`, as a `table`, `csv`, `tsv` or `json`.

    The label column of a `table` fits `labels`.
    """
    if output_format != "table":
        yield from TableFormatter(output_format, prediction_type._fields).format_rows(predictions)
        return
    label_width, headings = get_label_width(labels), prediction_type._fields[2:5]
    yield "  ".join(["label".ljust(label_width), *headings, "path\n"])
    for path, label, probability, first_seconds, second_seconds, message in predictions:
        numbers = format_probability(probability), f"{first_seconds:.1f}", f"{second_seconds:.1f}"
        description = escape_unprintable(f"{path}  ({message})" if message else path)
        cells = map(str.rjust, numbers, map(len, headings))
        yield "  ".join([escape_unprintable(label).ljust(label_width), *cells, f"{description}\n"])


def get_label_width(labels: Iterable[str]) -> int:
    """Return the width of the column for `labels` in the `table` format."""
    return min(max(len(escape_unprintable(label)) for label in [NO_SPEECH, *labels]), MAX_LABEL_WIDTH)


def format_probability(probability: float | None) -> str:
    """Format a cell of the `table` format."""
    return "" if probability is None else f"{probability:.3f}"


def format_predictions_with_columns(
    output_format: str, records: Iterable[Record], prediction_type: type[AnyPrediction], output_directory: str
) -> Iterator[str]:
    """Yield `csv`, `tsv` or `json` lines with each prediction followed by the cells of its input row.

    The result is a manifest, so relative paths are rewritten to start at `output_directory`. The columns are the
    union of the inputs' columns, so no line is yielded before the last record.
    """
    start = os.path.realpath(output_directory)
    is_working_directory = start == os.getcwd()

    @functools.lru_cache(maxsize=1024)
    def rebase_directory(directory: str) -> str:
        return os.path.relpath(os.path.realpath(directory), start)

    def rebase_name(record: Record) -> str:
        utterance = record.utterance
        if is_working_directory or utterance.error or os.path.isabs(utterance.path) or "\0" in utterance.path:
            return record.prediction.path
        directory, name = os.path.split(utterance.path)
        return utterance._replace(path=os.path.normpath(os.path.join(rebase_directory(directory), name))).name

    rows = [(rebase_name(record), record.prediction, record.utterance.row or {}) for record in records]
    input_headings = list(dict.fromkeys(heading for _, _, cells in rows for heading in cells))
    headings = [*prediction_type._fields, *rename_colliding_headings(input_headings, prediction_type._fields)]
    values = ([name, *prediction[1:], *map(cells.get, input_headings)] for name, prediction, cells in rows)
    yield from TableFormatter(output_format, headings).format_rows(values)
