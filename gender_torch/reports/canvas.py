"""Create and save matplotlib figures without pyplot, which has global state and may open a window."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from gender_torch import files

AxisLabels = tuple[str, Sequence[float]]  # the name, and the ticks


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure of `width` × `height` inches."""
    figure = Figure((width, height), dpi=100)
    FigureCanvasAgg(figure)
    return figure


def create_panels(titles: list[str], width: float, height: float, gap: float = 0.2) -> tuple[Figure, list[Axes]]:
    """Return a figure and its row of axes with `titles`, each `width` × `height` inches and `gap` × `width` apart."""
    total_width = width * len(titles)
    figure = create_figure(total_width, height)
    margins = {  # fixed, because a layout engine would render the figure twice
        "left": 0.65 / total_width,
        "right": 1 - 0.15 / total_width,
        "bottom": 0.8 / height,
        "top": 1 - 0.4 / height,
    }
    panels = list(figure.subplots(1, len(titles), squeeze=False, gridspec_kw={**margins, "wspace": gap})[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, y=1)
    return figure, panels


def label_axes(panels: Sequence[Axes], x_axis: AxisLabels, y_axis: AxisLabels | None = None) -> None:
    """Label the x axis of each of `panels`, and the y axis of the first.

    Ticks, and measuring them to position a label, take most of a figure's time. So they are few, and fixed.
    """
    for axes in panels:
        axes.set_xticks(x_axis[1], [f"{value:g}" for value in x_axis[1]])
        axes.set_xlabel(x_axis[0])
        axes.xaxis.set_label_coords(0.5, 0, offset_copy(axes.transAxes, axes.get_figure(root=True), y=-0.28))
        axes.yaxis.set_visible(axes is panels[0])
    if y_axis:
        axes = panels[0]
        axes.set_yticks(y_axis[1], [f"{value:g}" for value in y_axis[1]])
        axes.set_ylabel(y_axis[0])
        axes.yaxis.set_label_coords(0, 0.5, offset_copy(axes.transAxes, axes.get_figure(root=True), x=-0.38))


def list_round_ticks(end: float) -> list[float]:
    """Return a few round values from 0 to at most `end`."""
    return [x for x in MaxNLocator(4, steps=[1, 2, 5]).tick_values(0, end) if x <= end]


def save_figure(figure: Figure, path: Path) -> np.ndarray:
    """Write `figure` to `path` as a PNG, and return its pixels (height, width, 3)."""
    with files.replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, pil_kwargs={"compress_level": 1})
    return np.asarray(figure.canvas.buffer_rgba())[..., :3]  # type: ignore[attr-defined]
