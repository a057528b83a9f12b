"""Lattice functions on sequences that are ranges of rows of one emission table, for callers that hold no padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gender_torch.hmm.backends.protocol import ExpectedCounts, PackedLattice
from gender_torch.hmm.backends.selection import select_backend
from gender_torch.hmm.operations import LOG_LIKELIHOOD, VITERBI_PATHS, run_operation, validate_spans
from gender_torch.tensors.packing import get_start_rows

__all__ = [
    "PackedLattice",
    "build_lattice",
    "compute_expected_counts",
    "compute_log_likelihood",
    "compute_viterbi_scores",
    "decode_paths",
]


def build_lattice(emissions: Tensor, lengths: Tensor, graph: Sequence[Tensor]) -> PackedLattice:
    """Return the lattice of concatenated `emissions` (row_count, state_count), on the `get_log_weights` of one HMM."""
    return PackedLattice(emissions, get_start_rows(lengths), lengths, *(weights[None] for weights in graph))


def _prepare_lattice(lattice: PackedLattice) -> PackedLattice:
    """Check the shapes of the graph, and return `lattice` with transitions in the dtype of its emissions."""
    sequence_count, state_count = len(lattice.starts), lattice.emissions.shape[1]
    for weights, axis_count in zip(lattice.log_weights[1:], (2, 1, 1), strict=True):
        if weights.shape[1:] != (state_count,) * axis_count or len(weights) not in (1, sequence_count):
            raise ValueError(f"weights of shape {tuple(weights.shape)} do not fit {state_count} emission scores")
    emissions = lattice.emissions.to(torch.promote_types(lattice.emissions.dtype, torch.float32))
    return lattice._replace(emissions=emissions, transitions=lattice.transitions.to(emissions.dtype))


def compute_log_likelihood(lattice: PackedLattice) -> Tensor:
    """Return the differentiable log-likelihoods (sequence_count,)."""
    return run_operation(LOG_LIKELIHOOD, _prepare_lattice(lattice), may_defer=True)[0]


@torch.no_grad()
def compute_viterbi_scores(lattice: PackedLattice) -> Tensor:
    """Return the best paths' scores (sequence_count,), in `get_accumulator_dtype`."""
    validate_spans(lattice := _prepare_lattice(lattice))
    return select_backend(lattice, True, "auto", may_defer=True).compute_scores(lattice, True)


def decode_paths(lattice: PackedLattice) -> Tensor:
    """Return the best path's state in each row (row_count,), or −1 in rows that no path covers."""
    return run_operation(VITERBI_PATHS, _prepare_lattice(lattice), may_defer=True)[1]


@torch.no_grad()
def compute_expected_counts(lattice: PackedLattice) -> tuple[Tensor, ExpectedCounts]:
    """Return the log-likelihoods (sequence_count,), in `get_accumulator_dtype`, and the expected counts."""
    validate_spans(lattice := _prepare_lattice(lattice))
    return select_backend(lattice, False, "auto").compute_expected_counts(lattice, None)
