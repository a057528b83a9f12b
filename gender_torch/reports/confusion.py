"""The picture of a confusion matrix, for any number of classes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gender_torch.evaluation.metrics import list_confusions
from gender_torch.reports.canvas import create_figure

MAX_ANNOTATED_CLASS_COUNT = 26  # a larger matrix is drawn as points, beside its most frequent confusions
MAX_TICK_COUNT = 26
MAX_LABEL_LENGTH = 16  # characters
CORRECT_COLOR, ERROR_COLOR = "#2166ac", "#d62728"

Confusion = Mapping[str, Mapping[str, int]]


def plot_confusion(confusion: Confusion) -> Figure:
    """Plot `confusion`, the counts by reference label and then by predicted label. Absent counts are zero."""
    predicted_labels = (label for counts in confusion.values() for label in counts)
    indices = {label: index for index, label in enumerate(dict.fromkeys([*confusion, *predicted_labels]))}
    names = [format_label(label, index) for label, index in indices.items()]
    rows, columns, counts = np.array(
        [
            (indices[reference], indices[label], count)
            for reference in confusion
            for label, count in confusion[reference].items()
            if count
        ]
    ).T
    if len(confusion) <= MAX_ANNOTATED_CLASS_COUNT:
        side = 2 + 0.28 * max(len(names), 8)
        figure = create_figure(side + 0.6, side)
        axes = figure.add_axes((1.55 / (side + 0.6), 1.45 / side, 1 - 2.55 / (side + 0.6), 1 - 1.85 / side))
        _draw_cells(axes, rows, columns, counts, (len(confusion), len(names)))
    else:
        figure = create_figure(14, 9)
        axes = figure.add_axes((0.11, 0.16, 0.51, 0.79))
        _draw_points(axes, rows, columns, counts, len(names))
        pairs = list_confusions(confusion, MAX_TICK_COUNT)
        bar_names = [f"{names[indices[reference]]} → {names[indices[label]]}" for reference, label, _ in pairs]
        _draw_bars(figure.add_axes((0.84, 0.16, 0.14, 0.79)), bar_names, [count for *_, count in pairs])
    for set_ticks, count, rotation in ((axes.set_xticks, len(names), 90), (axes.set_yticks, len(confusion), 0)):
        ticks = range(0, count, 1 if len(confusion) <= MAX_ANNOTATED_CLASS_COUNT else -(-count // MAX_TICK_COUNT))
        set_ticks(ticks, [names[index] for index in ticks], fontsize=8, rotation=rotation, parse_math=False)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(len(confusion) - 0.5, -0.5), xlabel="predicted", ylabel="reference")
    axes.set_title(f"Confusion matrix of {counts.sum()} recordings", y=1)
    return figure


def format_label(label: str, class_index: int) -> str:
    """Shorten `label` for a figure. If the font lacks one of its characters, return the one-based class number."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if not label.isprintable() or not all(font.get_char_index(ord(character)) for character in label):
        return f"class {class_index + 1}"
    half_length = MAX_LABEL_LENGTH // 2
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: half_length - 1]}…{label[-half_length:]}"


def _draw_cells(axes: Axes, rows: np.ndarray, columns: np.ndarray, counts: np.ndarray, shape: tuple[int, int]) -> None:
    fractions = np.zeros(shape)
    fractions[rows, columns] = counts / np.bincount(rows, counts)[rows]
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    color_bar_axes = axes.inset_axes((1.03, 0, 0.03, 1))
    axes.figure.colorbar(image, color_bar_axes, format=PercentFormatter(1), label="share of the row")
    color_bar_axes.tick_params(labelsize=8)
    for row, column, count in zip(rows, columns, counts, strict=True):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color, fontsize=7)


def _draw_points(axes: Axes, rows: np.ndarray, columns: np.ndarray, counts: np.ndarray, column_count: int) -> None:
    """Draw each nonzero cell as a square, which stays visible when a cell is smaller than a pixel."""
    max_width = max(6, 500 / column_count)  # points
    areas = 3 + (max_width**2 - 3) * counts / np.bincount(rows, counts)[rows]
    for is_selected, color, name in (
        (rows == columns, CORRECT_COLOR, "correct"),
        (rows != columns, ERROR_COLOR, "error"),
    ):
        axes.scatter(
            columns[is_selected], rows[is_selected], areas[is_selected], color, marker="s", linewidths=0, label=name
        )
    axes.figure.legend(loc="lower right", ncols=2, title="area: share of the row", frameon=False)


def _draw_bars(axes: Axes, names: Sequence[str], counts: Sequence[int]) -> None:
    axes.barh(range(len(names)), counts, color=ERROR_COLOR)
    axes.set_yticks(range(len(names)), names, fontsize=9, parse_math=False)
    axes.set(xlim=(0, max(counts, default=1)), ylim=(MAX_TICK_COUNT - 0.5, -0.5), xlabel="recordings")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_title("Most frequent errors" if names else "No errors", y=1)
