"""Figures of a recognizer's training history and HMMs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from gender_torch.hmm import HMM
from gender_torch.reports.canvas import create_panels, label_axes, list_round_ticks
from gender_torch.reports.style import NEUTRAL_COLOR

PATH_COLOR = "#d62728"
MAX_ANNOTATED_STATE_COUNT = 8  # a larger model is plotted without a label for every state and transition


def plot_log_likelihood(history: Sequence[float]) -> Figure:
    """Plot `history`, the log-likelihood per frame before each Baum-Welch pass."""
    figure, (axes,) = create_panels(["Baum-Welch"], 5.5, 3.4)
    axes.set_position((0.16, 0.16, 0.81, 0.72))
    axes.plot(range(1, len(history) + 1), history, "o-", color=NEUTRAL_COLOR, markersize=4)
    if max(history) - min(history) < 0.01:  # do not magnify rounding errors
        axes.set_ylim(history[0] - 0.05, history[0] + 0.05)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.set_ylabel("log-likelihood per frame")
    label_axes([axes], ("pass", _list_ordinals(len(history))))
    return figure


@torch.no_grad()
def plot_transitions(hmms: Mapping[str, HMM]) -> Figure:
    """Plot the transition matrix of each label's HMM in `hmms`."""
    figure, panels = create_panels([f"{label}: transition probabilities" for label in hmms], 3.8, 3.8)
    for axes, hmm in zip(panels, hmms.values(), strict=True):
        matrix = hmm.get_log_weights()[0].exp().cpu().numpy()
        edge = len(matrix) + 0.5
        axes.imshow(matrix**0.5, cmap="Blues", vmin=0, vmax=1, extent=(0.5, edge, edge, 0.5), interpolation="none")
        for i, j in np.argwhere(matrix >= 0.0005) if len(matrix) <= MAX_ANNOTATED_STATE_COUNT else []:
            color = "white" if matrix[i, j] > 0.4 else "black"
            axes.text(j + 1, i + 1, f"{matrix[i, j]:.3f}", ha="center", va="center", color=color, fontsize=7)
    states = _list_ordinals(len(matrix))
    label_axes(panels, ("to state", states), ("from state", states))
    return figure


@torch.no_grad()
def plot_state_means(hmms: Mapping[str, HMM]) -> Figure:
    """Plot the standardized mean of each state of each label's HMM in `hmms`."""
    mixtures = [hmm.mixture for hmm in hmms.values()]
    means = torch.stack([(mixture.weights[..., None] * mixture.means).sum(1) for mixture in mixtures])
    deviations = torch.stack([mixture.log_variances for mixture in mixtures]).mean((0, 1, 2)).div(2).exp()
    scaled = ((means - means.mean((0, 1))) / deviations).cpu().numpy()
    figure, panels = create_panels([f"{label}: state means" for label in hmms], 4.6, 3)
    for axes, label_means in zip(panels, scaled, strict=True):
        extent = (0.5, label_means.shape[1] + 0.5, len(label_means) + 0.5, 0.5)
        axes.imshow(label_means, cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto", extent=extent, interpolation="none")
    states, features = map(_list_ordinals, scaled.shape[1:])
    label_axes(panels, ("feature (blue to red: ±2 σ about the mean)", features), ("state", states))
    return figure


def plot_alignment(
    samples: Tensor, sample_rate: int, times: Tensor, path: Tensor, state_count: int, title: str
) -> Figure:
    """Plot a state path over the spectrogram of `samples` (sample_count,) at `sample_rate`, under `title`.

    `path` (frame_count,) has state indices below `state_count`, for the frames at `times` (frame_count,) seconds.
    """
    fft_size = min(1 << (sample_rate // 50).bit_length(), len(samples))
    spectrum = torch.stft(samples, fft_size, fft_size // 4, window=torch.hann_window(fft_size), return_complex=True)
    power = spectrum.abs().square()
    decibels, seconds, nyquist_khz = 10 * (power + 1e-12).log10(), len(samples) / sample_rate, sample_rate / 2000
    figure, (axes,) = create_panels([title], 9, 3.6)
    extent, max_decibels = (0, seconds, 0, nyquist_khz), float(decibels.max())
    axes.imshow(
        decibels.numpy(),
        origin="lower",
        aspect="auto",
        extent=extent,
        cmap="gray_r",
        vmin=max_decibels - 75,
        interpolation="none",
    )
    state_heights = (np.arange(state_count) + 0.5) * nyquist_khz / state_count
    axes.plot(times.numpy(), state_heights[path.numpy()], drawstyle="steps-mid", color=PATH_COLOR, linewidth=2)
    for state in range(0, state_count, -(-state_count // MAX_ANNOTATED_STATE_COUNT)):
        axes.text(1.005 * seconds, state_heights[state], f"state {state + 1}", color=PATH_COLOR, va="center")
    axes.set_position((0.07, 0.15, 0.85, 0.74))
    label_axes([axes], ("time (s)", list_round_ticks(seconds)), ("frequency (kHz)", list_round_ticks(nyquist_khz)))
    return figure


def _list_ordinals(count: int) -> list[int]:
    return sorted({1, (count + 1) // 2, count})
