"""From summed log scores to class probabilities, under equal priors."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch.schema import Config, define_constant

EXCERPT_STEP_COUNT = 5
MAX_HALF_SECONDS = 1.0
INITIAL_HALF_FRACTIONS = (0.05, 0.5, 0.95)  # of MAX_HALF_SECONDS
MAX_SCALE_RATIO = 100  # bounds the mean calibrated margin to between 1/100 and 100 nats
PSEUDO_ERROR_QUANTILE = 0.1


class Calibration(Config):
    """logits = scale × log scores / (frame count + half_frame_count).

    Frames are correlated, so the logits saturate with duration, reaching half their limit at `half_frame_count`.
    There is no offset, so the most probable class is always the one with the highest score.
    """

    scale: float = define_constant(1.0, "Logit per nat of mean score.", (1e-30, 1e30))
    half_frame_count: float = define_constant(0.0, "Frames at which logits reach half their limit.", (0, 1e30))

    def compute_probabilities(self, log_scores: np.ndarray, frame_count: float) -> np.ndarray:
        """Return the probabilities (class_count,) for `log_scores` (class_count,), summed over `frame_count` frames."""
        odds = np.exp((log_scores - log_scores.max()) * (self.scale / (frame_count + self.half_frame_count)))
        return odds / odds.sum()


class CalibrationClip(NamedTuple):
    class_index: int
    log_scores: np.ndarray  # (step_count, class_count)
    frame_counts: np.ndarray  # (step_count,), of speech


class CalibrationObjective:
    """The class-balanced cross-entropy of `clips` and of a short excerpt of each. `frame_rate` is per second."""

    def __init__(self, clips: Sequence[CalibrationClip], frame_rate: float) -> None:
        spans = [(clip, steps) for clip in clips for steps in (slice(None), _get_excerpt_steps(clip.frame_counts))]
        self.frame_rate = frame_rate
        self.log_scores = torch.tensor(np.array([clip.log_scores[steps].sum(0) for clip, steps in spans], float))
        self.frame_counts = torch.tensor(np.array([clip.frame_counts[steps].sum() for clip, steps in spans], float))
        self.class_indices = torch.tensor([clip.class_index for clip, _ in spans])
        self.weights = 1 / self.class_indices.bincount().double()[self.class_indices]
        self.margins = -self.log_scores.topk(2).values.diff()[:, 0]

    def compute_mean_margin(self, half_frame_count: Tensor | float) -> Tensor:
        """Return the mean difference between the two largest logits, at a scale of 1."""
        return (self.margins / (self.frame_counts + half_frame_count)).mean().clamp(min=1e-9)

    def compute_loss(self, scale: Tensor | float, half_frame_count: Tensor | float) -> Tensor:
        """Return the scalar loss of `Calibration(scale, half_frame_count)`."""
        multipliers = scale / (self.frame_counts + half_frame_count)
        losses = F.cross_entropy(multipliers[:, None] * self.log_scores, self.class_indices, reduction="none")
        # Separable clips would make the scale infinite. So whole clips and excerpts each get one pseudo-error,
        # at a low quantile of their margins.
        error_margins = (multipliers * self.margins).view(-1, 2).quantile(PSEUDO_ERROR_QUANTILE, 0)
        return self.weights @ losses + self.weights.mean() * F.softplus(error_margins).sum()

    def select_best(self, candidates: Sequence[Calibration]) -> Calibration:
        """Return the first of `candidates` with the lowest loss."""
        return min(candidates, key=lambda candidate: self.compute_loss(**vars(candidate)).item())


def minimize_by_lbfgs(objective: CalibrationObjective) -> Calibration:
    """Return the minimum of `objective` within `MAX_SCALE_RATIO` and `MAX_HALF_SECONDS`."""
    # The quantile in the loss creates local minima along `half_frame_count`.
    return objective.select_best([_run_lbfgs(objective, fraction) for fraction in INITIAL_HALF_FRACTIONS])


def _run_lbfgs(objective: CalibrationObjective, initial_half_fraction: float) -> Calibration:
    parameters = torch.tensor([0, math.asin(initial_half_fraction**0.5)], dtype=torch.float64, requires_grad=True)

    def get_bounded_parameters() -> tuple[Tensor, Tensor]:
        half_frame_count = MAX_HALF_SECONDS * objective.frame_rate * parameters[1].sin().square()
        scale = MAX_SCALE_RATIO ** parameters[0].tanh() / objective.compute_mean_margin(half_frame_count)
        return scale, half_frame_count

    def compute_loss_and_gradient() -> Tensor:
        loss = objective.compute_loss(*get_bounded_parameters())
        (parameters.grad,) = torch.autograd.grad(loss, parameters)
        return loss

    torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe").step(compute_loss_and_gradient)
    return Calibration(*(value.item() for value in get_bounded_parameters()))


def fit_calibration(
    clips: Sequence[CalibrationClip],
    frame_rate: float,
    minimize: Callable[[CalibrationObjective], Calibration] = minimize_by_lbfgs,
) -> Calibration:
    """Return `minimize` of the objective for `clips` at `frame_rate`, or the default unless two classes have speech."""
    clips = [clip for clip in clips if clip.frame_counts.any()]
    if len({clip.class_index for clip in clips}) < 2:
        return Calibration()
    return minimize(CalibrationObjective(clips, frame_rate))


def _get_excerpt_steps(frame_counts: np.ndarray) -> slice:
    """Return the steps around the median speech frame."""
    middle = int(np.searchsorted(frame_counts.cumsum(), frame_counts.sum() / 2))
    return slice(max(0, middle - EXCERPT_STEP_COUNT // 2), middle + EXCERPT_STEP_COUNT // 2 + 1)
