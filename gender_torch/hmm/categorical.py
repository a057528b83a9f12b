"""Emissions of discrete symbols."""

import math

import torch
from torch import Tensor, nn

from gender_torch.hmm.parameters import ArrayLike, convert_probabilities, make_read_only
from gender_torch.hmm.sampling import draw_categories
from gender_torch.tensors.precision import get_accumulator_dtype

MIN_SYMBOL_PROBABILITY = 1e-8  # after an M step, unless it was assigned as zero


class Categorical(nn.Module):
    """Integers (...) from 0 to `symbols` − 1 to their log probabilities (..., states)."""

    dim = None

    def __init__(self, states: int, symbols: int) -> None:
        super().__init__()
        if min(states, symbols) < 1:
            raise ValueError(f"states and symbols must be at least 1, got {states} and {symbols}")
        self.states, self.symbols = states, symbols
        self.logits = nn.Parameter(torch.randn(states, symbols))

    @property
    def probabilities(self) -> Tensor:
        """The probability of each symbol in each state (states, symbols). Baum-Welch keeps assigned zeros."""
        return make_read_only(self.logits.softmax(1))

    @probabilities.setter
    def probabilities(self, values: ArrayLike) -> None:
        with torch.no_grad():
            self.logits.copy_(convert_probabilities("probabilities", values, (self.states, self.symbols)).log())

    def forward(self, frames: Tensor) -> Tensor:
        self._validate_symbols(frames)
        return nn.functional.embedding(frames, self.logits.log_softmax(1).T.contiguous())

    def _validate_symbols(self, frames: Tensor) -> None:
        if frames.numel() and not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
            minimum, maximum = torch.stack(frames.aminmax()).tolist()
            if minimum < 0 or maximum >= self.symbols:
                raise ValueError(
                    f"symbols must be from 0 to {self.symbols - 1}, got {minimum if minimum < 0 else maximum}"
                )

    @torch.no_grad()
    def sample(self, states: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return a random symbol (...) for each of `states` (...)."""
        return draw_categories(self.logits.softmax(1), states, generator)

    def compute_statistics(self, frames: Tensor, occupancy: Tensor) -> Tensor:
        """Return the counts (states, symbols) of `frames` (frame_count,) under `occupancy` (frame_count, states)."""
        weights = occupancy.T.to(get_accumulator_dtype(occupancy.device))
        return weights.new_zeros(self.logits.shape).scatter_add_(1, frames.expand_as(weights), weights)

    @torch.no_grad()
    def update_parameters(self, statistics: Tensor) -> None:
        """The M step, from the counts `statistics` (states, symbols). A state with no occupancy is unchanged."""
        totals = statistics.sum(1, keepdim=True)
        logits = (statistics / totals).clamp(min=MIN_SYMBOL_PROBABILITY).log()
        self.logits.copy_(torch.where((totals > 0) & (self.logits > -math.inf), logits, self.logits))

    def initialize(self, frames: Tensor, states: Tensor, variance_floor: float, generator: torch.Generator) -> None:
        """Start from the counts of `frames` (frame_count,) in their `states` (frame_count,), plus one each."""
        self._validate_symbols(frames)
        counts = torch.bincount(states * self.symbols + frames, minlength=self.logits.numel())
        self.update_parameters(counts.view_as(self.logits).to(self.logits) + 1)
