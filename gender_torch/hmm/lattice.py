"""Inference in a hidden Markov model, as functions of its log weights.

All four functions take the same arguments, whose leading axes broadcast. The weights need not be normalized, and −inf
forbids a state or transition. A sequence with no legal path scores −inf, with zero posteriors, zero gradients and a
path of −1.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gender_torch.hmm.backends.cpu_arguments import MAX_SMALL_SCORE_COUNT, get_lane_count
from gender_torch.hmm.backends.protocol import PackedLattice
from gender_torch.hmm.backends.selection import BackendName, load_numba_backend
from gender_torch.hmm.operations import LOG_LIKELIHOOD, POSTERIORS, VITERBI_PATHS, is_tracked, run_operation
from gender_torch.hmm.sampling import draw_paths, draw_uniforms, get_sample_shape
from gender_torch.tensors.packing import get_start_rows

CPU = torch.device("cpu")


class Alignment(NamedTuple):
    score: Tensor  # (...)
    path: Tensor  # (..., frame_count)


def log_likelihood(
    emissions: Tensor,
    transitions: Tensor,
    initial: Tensor,
    *,
    final: Tensor | None = None,
    lengths: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the log of the summed weight of all paths, (...). Its gradients are the expected counts.

    Args:
        emissions: (..., frame_count, state_count) log scores of each frame in each state.
        transitions: (..., state_count, state_count) log weights, with [i, j] for i → j.
        initial: (..., state_count) log weights of the first state.
        final: (..., state_count) log weights of the last state; zeros by default.
        lengths: (...) frame counts. Frames past a length are never read. With emissions of two axes, several
            lengths divide their frames into consecutive sequences, as in hmmlearn, and must sum to the frame count.
        backend: "reference" (torch), "numba" (CPU), "triton" (CUDA), or "auto" for the fastest that works.
    """
    if outputs := _try_small_batch(LOG_LIKELIHOOD, emissions, transitions, initial, final, lengths, backend):
        return torch.from_numpy(outputs[0])
    batch_shape, _, lattice = _pack_lattice(emissions, transitions, initial, final, lengths)
    (scores,) = run_operation(LOG_LIKELIHOOD, lattice, backend, is_valid=lengths is None)
    return scores.view(batch_shape)


def posteriors(
    emissions: Tensor,
    transitions: Tensor,
    initial: Tensor,
    *,
    final: Tensor | None = None,
    lengths: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return the probability of each state at each frame, (..., frame_count, state_count); zero past each length.

    The arguments are those of `log_likelihood`.
    """
    if outputs := _try_small_batch(POSTERIORS, emissions, transitions, initial, final, lengths, backend):
        return torch.from_numpy(outputs[1])
    _, frame_shape, lattice = _pack_lattice(emissions, transitions, initial, final, lengths)
    (table,) = run_operation(POSTERIORS, lattice, backend, is_valid=lengths is None)
    return table.view(*frame_shape, emissions.shape[-1])


def viterbi(
    emissions: Tensor,
    transitions: Tensor,
    initial: Tensor,
    *,
    final: Tensor | None = None,
    lengths: Tensor | None = None,
    backend: BackendName = "auto",
) -> Alignment:
    """Return the best path's differentiable score (...) and its states (..., frame_count), with −1 past each length.

    The arguments are those of `log_likelihood`.
    """
    if outputs := _try_small_batch(VITERBI_PATHS, emissions, transitions, initial, final, lengths, backend):
        return Alignment(*map(torch.from_numpy, outputs))
    batch_shape, frame_shape, lattice = _pack_lattice(emissions, transitions, initial, final, lengths)
    scores, paths = run_operation(VITERBI_PATHS, lattice, backend, is_valid=lengths is None)
    if is_tracked(lattice.log_weights):
        path_scores = _sum_path_weights(lattice, paths)
        scores = scores + (path_scores - path_scores.detach())
    return Alignment(scores.view(batch_shape), paths.view(frame_shape))


@torch.no_grad()
def sample_paths(
    emissions: Tensor,
    transitions: Tensor,
    initial: Tensor,
    *,
    final: Tensor | None = None,
    lengths: Tensor | None = None,
    sample_count: int | None = None,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Return a path (..., frame_count) drawn from each sequence's posterior, with −1 past each length.

    With `sample_count`, a first axis holds that many independent paths. `generator` may be on any device.
    The other arguments are those of `log_likelihood`.
    """
    sample_shape = get_sample_shape(sample_count)
    draw = partial(draw_uniforms, math.prod(sample_shape), generator=generator)
    arguments = emissions, transitions, initial, final, lengths
    if sample_count != 0 and (outputs := _try_small_batch(LOG_LIKELIHOOD, *arguments, backend, draw)):
        return torch.from_numpy(outputs[1].reshape(*sample_shape, *emissions.shape[:-1]))
    _, frame_shape, lattice = _pack_lattice(*arguments)
    return draw_paths(lattice, draw(lattice.emissions), backend).reshape((*sample_shape, *frame_shape))


def _try_small_batch(
    operation: str,
    emissions: Tensor,
    transitions: Tensor,
    initial: Tensor,
    final: Tensor | None,
    lengths: Tensor | None,
    backend_name: str,
    draw: Callable[[Tensor], Tensor] | None = None,
) -> tuple | None:
    """Run a small CPU batch that needs no gradient, conversion or broadcast, and return NumPy outputs; else None.

    Each torch call of the general path costs as much as 200 frames. `draw` maps the emissions to the uniform numbers
    with which paths are sampled.
    """
    dtype, shape = emissions.dtype, tuple(emissions.shape)
    log_weights = (emissions, transitions, initial) if final is None else (emissions, transitions, initial, final)
    if backend_name != "auto" or is_tracked(log_weights) or not 0 < math.prod(shape) < MAX_SMALL_SCORE_COUNT:
        return None
    if len(shape) < 2 or transitions.shape != (shape[-1], shape[-1]) or dtype not in (torch.float32, torch.float64):
        return None
    for weights in log_weights:
        if not weights.is_cpu or weights.dtype != dtype:
            return None
    if initial.shape != shape[-1:] or (final is not None and final.shape != shape[-1:]):
        return None
    length_list = None
    if lengths is not None:
        if not isinstance(lengths, Tensor) or lengths.dtype != torch.int64 or (*lengths.shape, *shape[-2:]) != shape:
            return None
        length_list = (lengths if len(shape) == 3 else lengths.flatten()).tolist()
        if min(length_list) < 0 or max(length_list) > shape[-2]:
            return None
    backend: Any = load_numba_backend(operation == VITERBI_PATHS, dtype, get_lane_count(shape[-1]))
    if isinstance(backend, Exception):
        return None
    arguments = length_list, operation == VITERBI_PATHS, operation != LOG_LIKELIHOOD
    return backend.run_padded_batch((emissions, transitions, initial, final), *arguments, draw and draw(emissions))


def _pack_lattice(
    emissions: Tensor, transitions: Tensor, initial: Tensor, final: Tensor | None, lengths: Tensor | None
) -> tuple[tuple[int, ...], tuple[int, ...], PackedLattice]:
    """Return the shape of the scores, the shape of the paths, and the packed lattice."""
    final = torch.zeros_like(initial) if final is None else final
    shapes = [tuple(emissions.shape), tuple(transitions.shape), tuple(initial.shape), tuple(final.shape)]
    state_count = shapes[0][-1] if len(shapes[0]) > 1 else 0
    if not state_count or shapes[1][-2:] + shapes[2][-1:] + shapes[3][-1:] != (state_count,) * 4:
        raise ValueError(
            f"expected emissions (..., T, N), transitions (..., N, N), initial and final (..., N): {shapes}"
        )
    if not emissions.device == transitions.device == initial.device == final.device:
        raise ValueError(f"transitions, initial and final must be on the device of the emissions, {emissions.device}")
    frame_count, batch_shape = shapes[0][-2], shapes[0][:-2]
    if lengths is not None:
        lengths = torch.as_tensor(lengths, device=CPU)
        if lengths.is_floating_point():
            raise ValueError(f"lengths must be integers, got {lengths.dtype}")
    for shape in (shapes[1][:-2], shapes[2][:-1], shapes[3][:-1], () if lengths is None else tuple(lengths.shape)):
        if shape and shape != batch_shape:  # torch.broadcast_shapes would import sympy
            operands = torch.empty(batch_shape, device="meta"), torch.empty(shape, device="meta")
            batch_shape = tuple(torch.broadcast_tensors(*operands)[0].shape)
    sequence_count = math.prod(batch_shape)
    is_double = torch.float64 in (emissions.dtype, transitions.dtype, initial.dtype, final.dtype)
    dtype = torch.float64 if is_double else torch.float32

    def flatten_weights(weights: Tensor, axis_count: int) -> Tensor:
        shape = (state_count,) * axis_count
        if weights.numel() == state_count**axis_count:
            return weights.to(dtype).reshape(1, *shape)
        return weights.to(dtype).expand(*batch_shape, *shape).reshape(sequence_count, *shape)

    frame_shape: tuple[int, ...] = *batch_shape, frame_count
    starts = torch.arange(sequence_count, device=CPU) * frame_count
    if lengths is None:
        lengths = torch.full((sequence_count,), frame_count, device=CPU)
    else:  # invalid lengths become negative, and are refused where values can be read: under a transform, not here
        is_concatenated = emissions.dim() == 2 and lengths.numel() > 1
        lengths = lengths.long().expand(batch_shape).reshape(sequence_count)
        is_invalid = lengths.sum() != frame_count if is_concatenated else lengths > frame_count
        if is_concatenated:
            frame_shape, starts = (frame_count,), get_start_rows(lengths)
        lengths = lengths.masked_fill(is_invalid, -1)
    emissions = emissions.to(dtype).expand(*frame_shape, state_count).reshape(math.prod(frame_shape), state_count)
    graph = flatten_weights(transitions, 2), flatten_weights(initial, 1), flatten_weights(final, 1)
    return batch_shape, frame_shape, PackedLattice(emissions, starts, lengths, *graph)


def _sum_path_weights(lattice: PackedLattice, path: Tensor) -> Tensor:
    """Return each sequence's sum of the weights along `path` (row_count,); zero where it has no path."""
    emissions, transitions, initial, final = lattice.log_weights
    starts, lengths = lattice.starts.to(path.device), lattice.lengths.to(path.device)
    rows, states = torch.arange(len(path), device=path.device), path.clamp(min=0)
    sequences = torch.searchsorted(starts, rows, right=True) - 1
    entry_weights = torch.where(
        rows == starts[sequences],
        initial[sequences % len(initial), states],
        transitions[sequences % len(transitions), states.roll(1), states],
    )
    exit_weights = final[sequences % len(final), states].where(rows == (starts + lengths - 1)[sequences], 0)
    row_weights = (entry_weights + emissions[rows, states] + exit_weights).where(path >= 0, 0)
    return row_weights.new_zeros(len(starts)).index_add(0, sequences, row_weights)
