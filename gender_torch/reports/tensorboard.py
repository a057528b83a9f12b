"""TensorBoard summaries of an ICA basis during training."""

import io
import math
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchaudio.functional import lfilter

from gender_torch.evaluation.bases import Statistics
from gender_torch.ica import Infomax, measures
from gender_torch.reports import bases_figures as figures
from gender_torch.reports.canvas import create_figure, label_axes, list_round_ticks
from gender_torch.reports.style import COLORS, NEUTRAL_COLOR

SPARSITY_FACTOR = 8  # the logged reconstruction uses one coefficient in this many
SPECTRUM_RANGE_DB = 40
PALETTE_SIZE = 64


def log_image(writer: SummaryWriter, tag: str, pixels: np.ndarray | Path, step: int = 0) -> None:
    """Log `pixels` (height, width, 4), or the image file at that path, under `tag` at `step`.

    Unlike `add_image`, this stores a palette image, which is small: TensorBoard computes its checksums in Python.
    """
    source = Image.open(io.BytesIO(pixels.read_bytes())) if isinstance(pixels, Path) else Image.fromarray(pixels)
    content = io.BytesIO()
    source.quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE).save(content, "png", compress_type=zlib.Z_RLE)
    image = Summary.Image(
        height=source.height, width=source.width, colorspace=3, encoded_image_string=content.getvalue()
    )
    if writer.file_writer is not None:
        writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)


def log_waveforms(
    writer: SummaryWriter, waveforms: dict[str, Tensor], preemphasis: float, sample_rate: int, step: int = 0
) -> None:
    """Log `waveforms` (sample_count,) at `sample_rate` by tag, at one gain and with their `preemphasis` undone."""
    poles, zeros = torch.tensor([[1, -preemphasis], [1.0, 0]])
    restored = lfilter(torch.stack(list(waveforms.values())).cpu(), poles, zeros, clamp=False)
    for tag, waveform in zip(waveforms, 0.9 * restored / restored.abs().max(), strict=True):
        writer.add_audio(tag, waveform, step, sample_rate)


class BlittedFigure:
    """A figure of `width` × `height` inches whose axes, at the relative position `box`, are rendered only once."""

    def __init__(self, width: float, height: float, box: tuple[float, float, float, float]) -> None:
        self.canvas = FigureCanvasAgg(create_figure(width, height))
        self.axes = self.canvas.figure.add_axes(box)
        self.background = None

    def render_image(self, add_artist: Callable[[Axes], Artist]) -> np.ndarray:
        """Return the pixels (height, width, 4) of the axes with the artist that `add_artist` adds, then remove it."""
        artist = add_artist(self.axes)
        if self.background is None:
            artist.set_visible(False)
            self.canvas.draw()
            artist.set_visible(True)
            self.background = self.canvas.copy_from_bbox(self.canvas.figure.bbox)
        self.canvas.restore_region(self.background)
        self.axes.draw_artist(artist)
        artist.remove()
        return np.asarray(self.canvas.buffer_rgba())


@lru_cache(maxsize=1)
def _build_figures(size: int, sample_rate: int) -> tuple[BlittedFigure, BlittedFigure, BlittedFigure]:
    """Return the figures for the functions, spectra and ellipses, which all loggers share."""
    spectra, plane = (BlittedFigure(4.2, 3.6, (0.14, 0.13, 0.83, 0.84)) for _ in range(2))
    frequency_axis = "frequency (kHz)", list_round_ticks(sample_rate / 2000)
    label_axes([spectra.axes], ("basis function", list_round_ticks(size)), frequency_axis)
    figures.configure_time_frequency_axes([plane.axes], size, sample_rate)
    return BlittedFigure(6.4, 4, (0, 0, 1, 1)), spectra, plane


class BasisLogger:
    """Logs to `writer`, under the tag `name`, a basis of audio at `sample_rate`."""

    def __init__(self, writer: SummaryWriter, name: str, sample_rate: int) -> None:
        self.writer, self.name, self.sample_rate = writer, name, sample_rate
        self.color = COLORS.get(name.rpartition("/")[2], NEUTRAL_COLOR)

    def log_statistics(self, model: Infomax, statistics: Statistics, step: int) -> None:
        """Log the exponents and the `statistics` of `model` at `step`."""
        self.writer.add_scalar(f"{self.name}/log_likelihood", statistics.log_likelihood, step)
        for tag, values in (("exponents", model.exponents), ("kurtoses", statistics.kurtoses)):
            self.writer.add_scalar(f"{self.name}/{tag}_median", values.median(), step)
            self.writer.add_histogram(f"{self.name}/{tag}", values, step, bins="sqrt")

    def log_images(self, model: Infomax, step: int) -> None:
        """Log images of the basis of `model` at `step`."""
        basis, (grid, spectra, plane) = model.basis.detach().cpu(), _build_figures(model.dim, self.sample_rate)
        images = {
            "basis": grid.render_image(
                lambda axes: figures.draw_waveforms(axes, basis, math.isqrt(len(basis)), self.color)
            ),
            "spectra": spectra.render_image(lambda axes: self._draw_spectra(axes, basis)),
            "ellipses": plane.render_image(
                lambda axes: figures.draw_ellipses(axes, basis, self.sample_rate, self.color)
            ),
        }
        for tag, image in images.items():
            log_image(self.writer, f"{self.name}/{tag}", image, step)

    def _draw_spectra(self, axes: Axes, basis: Tensor) -> Artist:
        return axes.imshow(
            10 * measures.compute_spectra(basis)[::4].clamp_min(1e-9).log10().numpy(),
            cmap="magma",
            vmin=-SPECTRUM_RANGE_DB,
            vmax=0,
            origin="lower",
            aspect="auto",
            interpolation="nearest",
            interpolation_stage="data",
            extent=(0, len(basis), 0, self.sample_rate / 2000),
        )

    def log_audio(self, model: Infomax, speech: Tensor, preemphasis: float, step: int) -> None:
        """Log `speech` (sample_count,) and its sparse reconstruction by `model` at `step`, undoing `preemphasis`."""
        coefficient_count = max(1, model.dim // SPARSITY_FACTOR)
        segments = speech.cpu().unfold(0, model.dim, model.dim)
        reconstruction = measures.compute_sparse_approximation(segments, model.basis.detach().cpu(), coefficient_count)
        waveforms = {
            f"{self.name}/original": segments.flatten(),
            f"{self.name}/rebuilt_from_{coefficient_count}_of_{model.dim}": reconstruction.flatten(),
        }
        log_waveforms(self.writer, waveforms, preemphasis, self.sample_rate, step)
