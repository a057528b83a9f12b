"""The data that every lattice backend takes and returns."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Stands for log 0 wherever −inf would make a NaN. A path that scores below half of it is impossible.
LOG_ZERO = -1e30
# Transitions within this many nats of each other (probabilities from 1e-8 to 1) give every state more from the best
# state than underflow can lose. On such a graph, a sum over paths can multiply probabilities, not add logarithms.
MAX_SCALED_RANGE = 28 * math.log(2)
MAX_SHORT_FRAME_COUNT = 1024  # past this, float32 logarithms cannot hold the gap between two states precisely enough
MIN_FRAME_WEIGHT = 1e-10  # below which a frame adds nothing to a Gaussian's statistics: subnormal numbers are slow


class PackedLattice(NamedTuple):
    """The log weights of a batch whose sequences are disjoint ranges of rows of `emissions`.

    The weights are float32 or float64, on one device; `transitions` has the dtype of `emissions`.
    `starts` and `lengths` are int64, on the CPU.
    """

    emissions: Tensor  # (row_count, state_count)
    starts: Tensor  # (sequence_count,)
    lengths: Tensor  # (sequence_count,)
    transitions: Tensor  # (1 or sequence_count, source state, target state)
    initial: Tensor  # (1 or sequence_count, state_count)
    final: Tensor  # (1 or sequence_count, state_count)

    @property
    def log_weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The differentiable fields, in the order of `ExpectedCounts`."""
        return self.emissions, self.transitions, self.initial, self.final


class ExpectedCounts(NamedTuple):
    """The posterior expectation of how often each weight is used. Each field is shaped like that weight."""

    emissions: Tensor
    transitions: Tensor
    initial: Tensor
    final: Tensor


class LatticeBackend(Protocol):
    """Inference on a `PackedLattice`. Scores are (sequence_count,), in `get_accumulator_dtype`.

    A sequence with no legal path scores −inf and has zero counts. A NaN that a sequence reads makes its score NaN.
    """

    def compute_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        """Return the best path's score if `is_viterbi`, else the log-likelihood."""

    def compute_end_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        """Return the forward scores (sequence_count, state_count) at the last frames, without `lattice.final`."""

    def compute_posteriors(self, lattice: PackedLattice) -> Tensor:
        """Return the state posteriors (row_count, state_count), with zeros in rows of no sequence."""

    def compute_expected_counts(self, lattice: PackedLattice, weights: Tensor | None) -> tuple[Tensor, ExpectedCounts]:
        """Return the log-likelihoods, and the gradient of their sum weighted by `weights` (sequence_count,)."""

    def decode_paths(self, lattice: PackedLattice) -> tuple[Tensor, Tensor]:
        """Return the best paths' scores, and their states (row_count,), with −1 in rows that no path covers."""


def get_max_length(lattice: PackedLattice) -> int:
    return int(lattice.lengths.max()) if len(lattice.lengths) else 0


def mask_impossible_scores(scores: Tensor) -> Tensor:
    """Return `scores` with −inf wherever a path needed `LOG_ZERO`."""
    return scores.masked_fill(scores < LOG_ZERO / 2, -math.inf)


def reduce_log_scores(scores: Tensor, dim: int, is_viterbi: bool) -> Tensor:
    """Return the maximum along `dim` if `is_viterbi`, else log Σ exp."""
    return scores.amax(dim) if is_viterbi else scores.logsumexp(dim)


def build_expected_counts(lattice: PackedLattice, posteriors: Tensor, transition_counts: Tensor) -> ExpectedCounts:
    """Shape counts like the weights of `lattice`.

    `posteriors` is (row_count, state_count), and `transition_counts` is (any count, source, target) if the transitions
    are shared. The initial and final counts are the posteriors of each sequence's first and last frame.
    """
    sequence_indices = lattice.lengths.nonzero()[:, 0]
    rows = torch.stack([lattice.starts, lattice.starts + lattice.lengths - 1])[:, sequence_indices]
    sequence_indices, rows = (
        x.to(posteriors.device, non_blocking=posteriors.is_cuda) for x in (sequence_indices, rows)
    )
    boundary_counts = transition_counts.new_zeros(2, len(lattice.starts), posteriors.shape[1])
    boundary_counts = boundary_counts.index_copy(1, sequence_indices, posteriors[rows].to(boundary_counts.dtype))
    pairs = zip((transition_counts, *boundary_counts), lattice.log_weights[1:], strict=True)
    return ExpectedCounts(posteriors, *(counts.sum_to_size(like.shape).to(like.dtype) for counts, like in pairs))
