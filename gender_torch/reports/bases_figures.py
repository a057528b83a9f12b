"""Lee and Jang's three figures, and the components of them that TensorBoard summaries reuse.

Every `basis` is (sample_count, function_count), with one function in each column.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import Collection, EllipseCollection, LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from torch import Tensor

from gender_torch.ica import measures
from gender_torch.reports.canvas import create_panels, label_axes, list_round_ticks, save_figure
from gender_torch.reports.style import COLORS, NEUTRAL_COLOR

UPSAMPLING_FACTOR = 5
MAX_GRID_FUNCTION_COUNT = 32  # functions per gender in the grid


def draw_waveforms(axes: Axes, basis: Tensor, column_count: int, color: str) -> Collection:
    """Draw the upsampled functions of `basis` on `axes` in `color`, row by row in a grid of `column_count` columns."""
    size, function_count = basis.shape
    upsampled = torch.fft.irfft(torch.fft.rfft(basis, 2 * size, dim=0), 2 * size * UPSAMPLING_FACTOR, dim=0)
    upsampled = upsampled[: (size - 1) * UPSAMPLING_FACTOR + 1].T.numpy()
    row, column = np.divmod(np.arange(function_count)[:, None], column_count)
    x = column + np.linspace(0.05, 0.95, upsampled.shape[1])
    y = 0.44 * upsampled / np.abs(upsampled).max(1, keepdims=True) - row - 0.5
    axes.set(xlim=(0, column_count), ylim=(-math.ceil(function_count / column_count), 0))
    axes.set_axis_off()
    # One collection renders much faster than a subplot for each function.
    lines = LineCollection(list(np.stack([x, y], -1)), colors=color, linewidths=0.8, joinstyle="bevel")
    return axes.add_collection(lines, autolim=False)


def configure_time_frequency_axes(panels: Sequence[Axes], size: int, sample_rate: int) -> None:
    """Set the limits and labels of `panels` for functions of `size` samples at `sample_rate`."""
    ms, khz = 1000 * size / sample_rate, sample_rate / 2000
    for axes in panels:
        axes.set(xlim=(0, ms), ylim=(0, khz))
    label_axes(panels, ("time (ms)", list_round_ticks(ms)), ("frequency (kHz)", list_round_ticks(khz)))


def draw_ellipses(axes: Axes, basis: Tensor, sample_rate: int, color: str) -> Collection:
    """Draw on `axes`, in `color`, the time and frequency spans of each function of `basis`, at `sample_rate`."""
    ms, khz = 1000 / sample_rate, sample_rate / 1000
    centers = torch.stack([measures.compute_center_time(basis) * ms, measures.compute_center_frequency(basis) * khz], 1)
    shapes = EllipseCollection(
        measures.time_span(basis).numpy() * ms,
        measures.frequency_span(basis).numpy() * khz,
        0,
        units="xy",
        offsets=centers.numpy(),
        offset_transform=axes.transData,
        facecolors=to_rgba(color, 0.1),
        edgecolors=color,
        linewidths=0.6,
    )
    return axes.add_collection(shapes, autolim=False)


def plot_basis_grid(bases: Mapping[str, Tensor], sample_rate: int) -> Figure:
    """Plot evenly spaced functions of each gender's basis in `bases`, which are at `sample_rate`."""
    figure, panels = create_panels([f"{gender}: ICA basis functions" for gender in bases], 5.5, 6, gap=0.08)
    for axes, (gender, basis) in zip(panels, bases.items(), strict=True):
        selected = basis[:, :: math.ceil(len(basis) / MAX_GRID_FUNCTION_COUNT)]
        draw_waveforms(axes, selected, 4, COLORS[gender])
        ms = 1000 * len(basis) / sample_rate
        caption = f"{selected.shape[1]} of {len(basis)} by rising frequency, {ms:.3g} ms each"
        axes.text(0.5, -0.04, caption, ha="center", transform=axes.transAxes)
    return figure


def plot_tilings(size: int, sample_rate: int) -> Figure:
    """Plot schematic Fourier and wavelet tilings, of 16 cells each, for `size` samples at `sample_rate`."""
    figure, panels = create_panels(["Fourier", "wavelet"], 4, 3.8, gap=0.08)
    ms, khz = 1000 * size / sample_rate, sample_rate / 2000
    configure_time_frequency_axes(panels, size, sample_rate)
    panels[0].hlines(np.arange(1, 16) * khz / 16, 0, ms, NEUTRAL_COLOR)
    for cell_count in (1, 2, 4, 8):
        low = cell_count * khz / 16
        panels[1].hlines(low, 0, ms, NEUTRAL_COLOR)
        panels[1].vlines(np.arange(cell_count) * ms / cell_count, low, 2 * low, NEUTRAL_COLOR)
    return figure


def plot_ellipses(pca: Mapping[str, Tensor], ica: Mapping[str, Tensor], sample_rate: int) -> Figure:
    """Plot the time and frequency spans of each gender's `pca` and `ica` basis, which are at `sample_rate`."""
    selected = [(f"PCA, {gender}", basis, NEUTRAL_COLOR) for gender, basis in pca.items()]
    selected += [(f"ICA, {gender}", basis, COLORS[gender]) for gender, basis in ica.items()]
    figure, panels = create_panels([title for title, _, _ in selected], 3.8, 4.6, gap=0.08)
    configure_time_frequency_axes(panels, len(selected[0][1]), sample_rate)
    for axes, (_, basis, color) in zip(panels, selected, strict=True):
        draw_ellipses(axes, basis, sample_rate, color)
    return figure


def save_figures(
    directory: Path, pca: Mapping[str, Tensor], ica: Mapping[str, Tensor], sample_rate: int, caveat: str
) -> None:
    """Write bases.png, tilings.png and ellipses.png to `directory`, for each gender's `pca` and `ica` basis.

    The bases are at `sample_rate`. `caveat` is printed on the two figures that depend on the data.
    """
    figures = {
        "bases": plot_basis_grid(ica, sample_rate),
        "tilings": plot_tilings(len(next(iter(ica.values()))), sample_rate),
        "ellipses": plot_ellipses(pca, ica, sample_rate),
    }
    for name, figure in figures.items():
        if caveat and name != "tilings":
            figure.text(0.5, 0.005, caveat, ha="center", va="bottom", color="#b00020", fontsize=8, wrap=True)
        save_figure(figure, directory / f"{name}.png")
