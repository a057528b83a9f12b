"""The table, heat map and report that compare the runs of a sweep."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.figure
import numpy as np

from gender_torch.escaping import escape_unprintable, format_csv_row
from gender_torch.evaluation.sweeps import METRICS, SweepRun, find_best_run, list_metric_names
from gender_torch.reports.canvas import create_figure
from gender_torch.reports.report import (
    MISSING_VALUE,
    Figure,
    KeyFigures,
    Number,
    Paragraph,
    Report,
    Section,
    Table,
    format_cell,
)

MAX_ANNOTATED_VALUE_COUNT = 20  # on an axis of the heat map; a longer one has fewer ticks, and no numbers in the cells
MAX_TICK_LENGTH = 24  # characters


def format_results_csv(runs: Sequence[SweepRun]) -> str:
    """Return a header and one row for each of `runs`. Errors are fractions, as in `metrics.json`."""
    keys, names = _list_swept_keys(runs), list_metric_names(runs)
    rows: list[list[object]] = [["run", *keys, *names, "failure"]]
    for run in runs:
        rows.append([run.name, *map(run.settings.get, keys), *map(run.metrics.get, names), run.failure])
    return "".join(format_csv_row(row, starts_with_path=False) for row in rows)


def build_results_table(runs: Sequence[SweepRun]) -> Table:
    """Return one row for each of `runs`. It has a column of failures only if there are any."""
    keys, names, has_failures = _list_swept_keys(runs), list_metric_names(runs), any(run.failure for run in runs)
    rows = [
        [
            int(run.name) if run.name.isdecimal() else run.name,
            *(run.settings.get(key, "") for key in keys),
            *(_build_metric_cell(run, name) for name in names),
            *[run.failure] * has_failures,
        ]
        for run in runs
    ]
    return Table(["run", *keys, *(METRICS[name].description for name in names), *["failure"] * has_failures], rows)


def format_results_text(runs: Sequence[SweepRun]) -> str:
    """Return `build_results_table(runs)` in aligned columns, for a terminal."""
    table = build_results_table(runs)
    rows = [[escape_unprintable(format_cell(cell)) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def build_sweep_report(runs: Sequence[SweepRun], heat_map_path: Path | None, warning: str = "") -> Report:
    """Return the report of `runs`, with the figure at `heat_map_path` if there is one, under `warning` if any."""
    figures = [("runs", str(len(runs))), ("failed", str(sum(bool(run.failure) for run in runs)))]
    notes = [Paragraph(warning, is_warning=True)] if warning else []
    for name in list_metric_names(runs)[:1]:
        best_run = find_best_run(runs, name)
        figures.append((f"best {METRICS[name].description}", _build_metric_cell(best_run, name).text))
        settings = ", ".join(f"{key}={value}" for key, value in best_run.settings.items())
        message = "Selecting a run by its test result makes that result optimistic."
        notes.append(Paragraph(f"The best run is {best_run.name}{f' ({settings})' if settings else ''}. {message}"))
    sections = [Section("", [KeyFigures(figures), *notes])]
    if heat_map_path:
        sections.append(Section("Heat map", [Figure(heat_map_path, "The first metric for each pair of settings")]))
    return Report("Sweep", [*sections, Section("Runs", [build_results_table(runs)])])


def plot_heat_map(runs: Sequence[SweepRun]) -> matplotlib.figure.Figure | None:
    """Plot the first metric of `runs` against their two swept settings, or return None if they do not have two.

    `seed` is a third setting that is averaged over.
    """
    keys, names = _list_swept_keys(runs), list_metric_names(runs)
    has_seeds = len(keys) == 3 and "seed" in keys
    keys = [key for key in keys if not (has_seeds and key == "seed")]
    if len(keys) != 2 or not names:
        return None
    metric = METRICS[names[0]]
    row_values, column_values = (list(dict.fromkeys(run.settings[key] for run in runs)) for key in keys)
    sums, counts = np.zeros((2, len(row_values), len(column_values)))
    for run in runs:
        if names[0] in run.metrics:
            cell = row_values.index(run.settings[keys[0]]), column_values.index(run.settings[keys[1]])
            sums[cell] += metric.scale_value(run.metrics[names[0]])
            counts[cell] += 1
    means = np.ma.masked_where(counts == 0, sums / counts.clip(min=1))

    row_count, column_count = np.clip(means.shape, 3, MAX_ANNOTATED_VALUE_COUNT)
    figure = create_figure(3.4 + 0.6 * column_count, 1.6 + 0.5 * row_count)
    figure.set_layout_engine("constrained")
    axes = figure.subplots()
    color_map = "viridis_r" if metric.is_error_rate else "viridis"
    image = axes.imshow(means, cmap=color_map, aspect="auto", interpolation="none")
    if metric.is_error_rate and means.max() == means.min():  # the default range would include negative errors
        image.set_clim(0, max(1, 2 * means.max()))
    figure.colorbar(image)
    axes.set_title(metric.description + ", mean over seeds" * has_seeds, fontsize=11)
    for axis, key, values in ((axes.yaxis, keys[0], row_values), (axes.xaxis, keys[1], column_values)):
        ticks = range(0, len(values), -(-len(values) // MAX_ANNOTATED_VALUE_COUNT))
        labels = [_format_tick(values[index]) for index in ticks]
        is_slanted = axis is axes.xaxis and max(map(len, labels)) > 6
        alignment = "center" if axis is axes.xaxis and not is_slanted else "right"
        axis.set_ticks(ticks, labels, parse_math=False, rotation=30 * is_slanted, ha=alignment)
        axis.set_label_text(_format_tick(key), parse_math=False)
    for row, column in np.ndindex(means.shape) if max(means.shape) <= MAX_ANNOTATED_VALUE_COUNT else ():
        value = means[row, column]
        text = f"{value:.{2 if metric.is_error_rate else 3}f}" if counts[row, column] else MISSING_VALUE
        is_dark = counts[row, column] and image.to_rgba(value)[1] < 0.6
        axes.text(column, row, text, ha="center", va="center", color="white" if is_dark else "black", fontsize=9)
    return figure


def _list_swept_keys(runs: Sequence[SweepRun]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.settings))


def _build_metric_cell(run: SweepRun, name: str) -> Number:
    value = run.metrics.get(name)
    return Number.from_fraction(value) if METRICS[name].is_error_rate else Number.from_float(value, 3)


def _format_tick(value: object) -> str:
    """Keep the end of `value`, where paths differ."""
    text = escape_unprintable(str(value))
    return text if len(text) <= MAX_TICK_LENGTH else f"…{text[1 - MAX_TICK_LENGTH :]}"
