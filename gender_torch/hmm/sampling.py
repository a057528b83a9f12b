"""Random draws: of categories, and of paths from a lattice's posterior by forward filtering and backward sampling.

Each draw inverts a cumulative distribution at a uniform number, so the same numbers give the same paths on any backend.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gender_torch.hmm.backends.parallel_scan import ParallelScan
from gender_torch.hmm.backends.protocol import LOG_ZERO, LatticeBackend, PackedLattice, get_max_length
from gender_torch.hmm.backends.reference import run_forward_pass
from gender_torch.hmm.backends.selection import MIN_SCAN_FRAME_COUNT, select_backend
from gender_torch.hmm.operations import validate_spans
from gender_torch.tensors.precision import get_accumulator_dtype

MAX_SCAN_STATE_COUNT = 64  # the scan multiplies the work of the forward pass by the state count
MAX_BLOCK_VALUE_COUNT = 1 << 22  # cumulative probabilities or backpointers for one block of frames


def get_sample_shape(sample_count: int | None) -> tuple[int, ...]:
    """Return the leading axes of `sample_count` samples: none for None."""
    if sample_count is not None and sample_count < 0:
        raise ValueError(f"sample_count must be None or at least 0, got {sample_count}")
    return () if sample_count is None else (sample_count,)


def draw_random_values(
    function: Callable[..., Tensor], shape: Sequence[int], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Return `torch.rand` or `torch.randn` with the dtype and device of `like`. `generator` may be on any device."""
    device = like.device if generator is None else generator.device
    return function(shape, generator=generator, dtype=like.dtype, device=device).to(like.device)


def draw_categories(probabilities: Tensor, rows: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return a random column of `probabilities` (row_count, column_count) for each of the indices `rows` (...)."""
    cumulative = probabilities.to(get_accumulator_dtype(probabilities.device)).cumsum(1)
    # Offset by their indices, the rows make one sorted table. Integers keep the offsets from rounding the values.
    scale = 1 << 40
    offsets = torch.arange(len(cumulative), device=rows.device)[:, None] * scale
    table = (cumulative / cumulative[:, -1:] * scale).long() + offsets
    draws = (draw_random_values(torch.rand, rows.shape, cumulative, generator) * scale).long()
    return torch.searchsorted(table.flatten(), draws + rows * scale, right=True) - rows * table.shape[1]


def draw_uniforms(sample_count: int, emissions: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return the argument `uniforms` (sample_count, row_count) of `draw_paths`, for `emissions` (..., state_count)."""
    like = emissions.new_empty(0, dtype=get_accumulator_dtype(emissions.device))
    return draw_random_values(torch.rand, (sample_count, math.prod(emissions.shape[:-1])), like, generator)


@torch.no_grad()
def draw_paths(lattice: PackedLattice, uniforms: Tensor, backend_name: str = "auto") -> Tensor:
    """Return the paths that `uniforms` (sample_count, row_count) select, with −1 in rows that no path covers."""
    validate_spans(lattice)
    backend = select_backend(lattice, False, backend_name)
    if hasattr(backend, "sample_paths"):
        return backend.sample_paths(lattice, uniforms)
    return _sample_backward(lattice, *_compute_forward_scores(lattice, backend), uniforms)


def _compute_forward_scores(lattice: PackedLattice, backend: LatticeBackend) -> tuple[Tensor, Tensor]:
    """Return the forward scores (row_count + 1, state_count), each row up to a constant, and the log-likelihoods.

    Long sequences are cut into chunks, so the loops over frames and over chunks have √frame_count steps each.
    """
    (row_count, state_count), frame_count, scores = lattice.emissions.shape, get_max_length(lattice), None
    if frame_count > MIN_SCAN_FRAME_COUNT and state_count <= MAX_SCAN_STATE_COUNT:
        backend = backend.backend if isinstance(backend, ParallelScan) else backend
        scores, _, lattice = ParallelScan(backend, math.isqrt(frame_count)).prepare_chunks(lattice)
    forward_pass = run_forward_pass(lattice, False)
    values = torch.cat(forward_pass.frame_scores)
    table = values.new_zeros(row_count + 1, state_count).index_copy_(0, forward_pass.rows.flatten(), values)
    return table, forward_pass.scores if scores is None else scores


def _invert_distributions(log_weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return for `log_weights` (..., n) and `uniforms` (..., sample_count) the indices (..., sample_count)."""
    cumulative = log_weights.softmax(-1).cumsum(-1)
    indices = torch.searchsorted(cumulative, (uniforms * cumulative[..., -1:]).contiguous(), right=True)
    return indices.clamp_(max=log_weights.shape[-1] - 1)  # NaN weights give n


def _sample_backward(lattice: PackedLattice, forward_scores: Tensor, scores: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a backpointer for every frame and every next state at once, and compose them by pointer doubling."""
    (sample_count, row_count), state_count, device = uniforms.shape, forward_scores.shape[1], uniforms.device
    sequence_count = len(lattice.lengths)
    incoming, final = (x.to(forward_scores).clamp(min=LOG_ZERO) for x in (lattice.transitions.mT, lattice.final))
    uniforms = torch.nn.functional.pad(uniforms, (0, 1)).T
    # Step k is the k-th frame from each sequence's end. Steps past its start use the spare last row.
    steps = torch.arange(max(1, get_max_length(lattice)), device="cpu")[:, None]
    rows = (lattice.starts + lattice.lengths - 1 - steps).masked_fill(steps >= lattice.lengths, row_count).to(device)
    paths = [_invert_distributions(forward_scores[rows[:1]] + final, uniforms[rows[:1]])]
    block_size = MAX_BLOCK_VALUE_COUNT // max(1, sequence_count * state_count * max(state_count, sample_count))
    for block in rows[1:].split(max(1, block_size)) if len(rows) > 1 else ():
        # (step, sequence, next state, sample); in the end, each maps the state before the block to its own.
        pointers = _invert_distributions(forward_scores[block][:, :, None] + incoming, uniforms[block][:, :, None])
        for level in range((len(block) - 1).bit_length()):
            pointers[1 << level :] = pointers[1 << level :].gather(2, pointers[: -(1 << level)])
        paths.append(pointers.take_along_dim(paths[-1][-1:, :, None], 2)[:, :, 0])
    states = torch.cat(paths).where(scores.isfinite()[:, None], -1).flatten(0, 1)
    return states.new_full((row_count + 1, sample_count), -1).index_copy_(0, rows.flatten(), states)[:-1].T
