"""The protocol through which Baum-Welch trains an emission module, and its optional members."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn


@runtime_checkable
class TrainableEmission(Protocol):
    """A module from frames (..., dim) to log scores (..., states), with an E step and an M step.

    Baum-Welch calls its methods without gradients. Two more methods are optional:

    - `initialize(frames, states, variance_floor, generator)` sets the first parameters from `frames` and the state
      (frame_count,) assigned to each. The default is an M step on that assignment.
    - `sample(states, generator)` returns a frame for each of `states` (...), for `HMM.sample`.
    """

    states: int

    @property
    def dim(self) -> int | None:
        """The number of values in a frame; None if a frame is one integer symbol, with no axis of its own."""

    def __call__(self, frames: Tensor) -> Tensor: ...

    def compute_statistics(self, frames: Tensor, occupancy: Tensor) -> Tensor:
        """Return sums over `frames` (frame_count, dim), weighted by `occupancy` (frame_count, states).

        The results are added over batches and processes, so their shape is fixed. `frame_count` may be 0.
        """

    def update_parameters(self, statistics: Tensor) -> None:
        """Re-estimate the parameters in place from the sum of the results of `compute_statistics`."""


def is_trainable(emission: object) -> bool:
    """Whether `emission` has the two steps of `TrainableEmission`. `torch.compile` cannot trace `isinstance` on it."""
    return hasattr(emission, "compute_statistics") and hasattr(emission, "update_parameters")


def require_trainable(emission: Any) -> TrainableEmission:
    """Return `emission`, or raise `TypeError` with the members of `TrainableEmission` that it lacks."""
    names = ("states", "dim", "compute_statistics", "update_parameters")
    if missing_names := [name for name in names if not hasattr(emission, name)]:
        raise TypeError(
            f"Baum-Welch needs a TrainableEmission, but {type(emission).__name__} has no {', '.join(missing_names)}; "
            "add them, or train by gradient"
        )
    return emission


def get_frame_shape(emission: Any) -> tuple[int, ...] | None:
    """Return the shape of one frame of `emission`: () for an integer symbol, (dim,), or None if it does not say."""
    if is_trainable(emission) and hasattr(emission, "dim"):  # another module's `dim` can mean anything
        return () if emission.dim is None else (emission.dim,)
    layer = emission[0] if isinstance(emission, nn.Sequential) and len(emission) else emission
    if type(layer) is nn.Linear:
        return (layer.in_features,)
    return () if type(layer) is nn.Embedding else getattr(emission, "frame_shape", None)


def sample_frames(emission: Any, states: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return a random frame of `emission` for each of `states` (...)."""
    if not hasattr(emission, "sample"):
        raise TypeError(f"sampling needs an emission with sample(states, generator), got {type(emission).__name__}")
    return emission.sample(states, generator)


def prepare_statistics(emission: TrainableEmission, frames: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return the scores (frame_count, states) of `frames`, and a function from their occupancy to their statistics.

    An emission whose two computations share intermediate values does this in a method of the same name.
    """
    if hasattr(emission, "prepare_statistics"):
        return emission.prepare_statistics(frames)
    scores = emission(frames) if len(frames) else torch.zeros(0, emission.states, device=frames.device)
    return scores, partial(emission.compute_statistics, frames)
