"""The lattice in Triton: each kernel runs a whole pass over time in one launch.

There are three variants of the forward pass, which take the same arguments and write the same table of log scores:

- `run_forward_pass`: a program per sequence, with the transitions as one (source, target) tile in registers. Up to 16
  states that is a single warp, so a step waits at no barrier.
- `run_tiled_forward_pass`: for more states than a tile holds. The scores pass through global memory.
- `run_wide_forward_pass`: a thread per sequence, for wide batches of few states. It needs no cross-lane reduction.

Scores are renormalized at every frame, and what is taken off is summed in float64. The dtype of `transitions` is the
one computed in. Loops load the next frame before they process the current one.
"""

# Triton builds tuples by appending to an empty one, whose type mypy would fix.
# mypy: disable-error-code="assignment"

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from gender_torch.hmm.backends import protocol

LOG_ZERO = tl.constexpr(protocol.LOG_ZERO)
MAX_SCALED_RANGE = tl.constexpr(protocol.MAX_SCALED_RANGE)


def _define_kernel(function: Callable[..., None]) -> Any:
    """Compile once for each dtype and constant, and never again for a size, stride or alignment."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def _and_scalar(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`, which Triton's interpreter gets wrong for a scalar condition."""
    return (condition.to(tl.int32) & mask.to(tl.int32)) != 0


@triton.jit
def _clamp_logs(values: tl.tensor) -> tl.tensor:
    """Replace −inf by `LOG_ZERO`, and keep NaN."""
    return tl.where(values < LOG_ZERO, LOG_ZERO, values)


@triton.jit
def _load_logs(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return _clamp_logs(tl.load(pointers, mask, LOG_ZERO))


@triton.jit
def _load_span(spans: tl.tensor, uniform_length: tl.tensor, sequence: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """Return the first row and the length: from `spans` (sequence_count, 2), unless `uniform_length` is positive."""
    mask = _and_scalar(uniform_length == 0, is_valid)
    start = tl.load(spans + 2 * sequence, mask, 0) + sequence * uniform_length
    return start, tl.load(spans + 2 * sequence + 1, mask, 0) + tl.where(is_valid, uniform_length, 0)


@triton.jit
def _index_tile(sources: tl.tensor, targets: tl.tensor, state_count: tl.tensor) -> tl.tuple:
    """Return the offsets of a tile in a (state_count, state_count) matrix, and which of them exist."""
    mask = (sources[:, None] < state_count) & (targets[None, :] < state_count)
    return sources[:, None] * state_count + targets[None, :], mask


@triton.jit
def _compute_exponentials(values: tl.tensor) -> tl.tuple:
    """Return the maximum along the first axis, and exp(values − maximum)."""
    peak = tl.max(values, 0)
    return peak, tl.exp(values - peak)


@triton.jit
def _reduce_sources(values: tl.tensor, IS_VITERBI: tl.constexpr) -> tl.tensor:
    if IS_VITERBI:
        result = tl.max(values, 0)
    else:
        peak, shares = _compute_exponentials(values)
        result = peak + tl.log(tl.sum(shares, 0))
    return result


@triton.jit
def _mask_impossible(scores: tl.tensor) -> tl.tensor:
    return tl.where(scores < LOG_ZERO / 2, -float("inf"), scores)


@triton.jit
def _load_graph(transitions: tl.tensor, states: tl.tensor, state_count: tl.tensor, MAY_SCALE: tl.constexpr) -> tl.tuple:
    """Return the tile, whether it holds probabilities rather than logs, and the log of their scale."""
    offsets, mask = _index_tile(states, states, state_count)
    weights = _load_logs(transitions + offsets, mask)
    peak = tl.max(weights)
    is_scaled = peak - tl.min(tl.where(mask, weights, peak)) < (MAX_SCALED_RANGE if MAY_SCALE else -1.0)
    if is_scaled:  # a padding state has a source, so that its sum has a logarithm
        weights = tl.where(states[None, :] < state_count, tl.exp(weights - peak), 1.0).to(weights.dtype)
    return weights, is_scaled, peak


@triton.jit
def _compute_shares(scores: tl.tensor, weights: tl.tensor, is_scaled: tl.tensor, log_scale: tl.tensor) -> tl.tuple:
    """Return each target's log scale and the (source, target) probabilities, for `scores` that peak near zero."""
    if is_scaled:
        log_scales, shares = tl.zeros_like(scores) + log_scale, tl.exp(scores)[:, None] * weights
    else:
        log_scales, shares = _compute_exponentials(scores[:, None] + weights)
    return log_scales, shares


@_define_kernel
def run_forward_pass(
    emissions: tl.tensor,
    row_stride: tl.int64,
    state_stride: tl.int64,
    initial: tl.tensor,  # float64, like `final`, `end_scores` and `totals`
    initial_stride: tl.int64,
    path: tl.tensor,  # out (row_count,), with `stores_table` and IS_VITERBI
    stores_table: tl.int32,
    sequence_count: tl.int64,
    spans: tl.tensor,
    uniform_length: tl.int64,
    transitions: tl.tensor,
    transitions_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    table: tl.tensor,  # out (row_count, state_count): scores, or with IS_VITERBI each state's best source
    end_scores: tl.tensor,  # out (sequence_count, state_count)
    totals: tl.tensor,  # out (sequence_count,)
    scratch: tl.tensor,  # (sequence_count, 3, state_count), for the tiled kernels
    state_count: tl.int32,
    IS_VITERBI: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sequence, states = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    is_state = states < state_count
    is_stored = _and_scalar(stores_table != 0, is_state)
    start, length = _load_span(spans, uniform_length, sequence, sequence < sequence_count)
    weights, is_scaled, log_scale = _load_graph(
        transitions + sequence * transitions_stride, states, state_count, not IS_VITERBI
    )
    entry_scores = _load_logs(initial + sequence * initial_stride + states, is_state)
    offset = tl.max(entry_scores, 0)
    predicted = (entry_scores - offset).to(weights.dtype)
    columns, row, end = emissions + states.to(tl.int64) * state_stride, start, start + length
    prefetched = tl.load(columns + start * row_stride, _and_scalar(row < end, is_state), LOG_ZERO)
    scores = tl.full([TILE], LOG_ZERO, weights.dtype)
    nan_accumulator = tl.sum(weights * 0, 0) + predicted * 0  # a GPU's maximum would drop NaN
    while row < end:
        frame = _clamp_logs(prefetched).to(weights.dtype)
        prefetched = tl.load(columns + (row + 1) * row_stride, _and_scalar(row + 1 < end, is_state), LOG_ZERO)
        nan_accumulator += frame * 0
        peak = tl.max(predicted + frame, 0)
        scores = tl.minimum((frame - peak) + predicted, 1.0)  # in this order, large emissions cost no digits
        offset += peak.to(tl.float64)
        if IS_VITERBI:
            predicted, sources = tl.max(scores[:, None] + weights, 0, return_indices=True)
            tl.store(table + (row + 1) * state_count + states, sources, _and_scalar(row + 1 < end, is_stored))
        else:
            tl.store(table + row * state_count + states, scores, is_stored)
            log_scales, shares = _compute_shares(scores, weights, is_scaled, log_scale)
            predicted = log_scales + tl.log(tl.sum(shares, 0))
        row += 1

    exit_scores = _load_logs(final + sequence * final_stride + states, is_state)
    offset += tl.sum(nan_accumulator.to(tl.float64) + exit_scores * 0, 0)
    tl.store(end_scores + sequence * state_count + states, scores.to(tl.float64) + offset, is_state)
    exit_scores += scores.to(tl.float64)
    total = _reduce_sources(exit_scores, IS_VITERBI) + offset
    tl.store(totals + sequence, _mask_impossible(total))
    if IS_VITERBI:  # noqa: SIM102  # one condition is known at compile time
        if stores_table != 0:
            tl.debug_barrier()  # other threads stored the backpointers
            state, row = tl.argmax(exit_scores, 0), end - 1
            pointers = table + states  # whole rows are loaded, so that no load waits for the one before
            next_sources = tl.load(pointers + row * state_count, _and_scalar(row > start, is_state), 0)
            while row >= start:
                sources = next_sources.to(tl.int32)
                next_sources = tl.load(pointers + (row - 1) * state_count, _and_scalar(row - 1 > start, is_state), 0)
                tl.store(path + row, tl.where(total > LOG_ZERO / 2, state, -1))
                state = tl.sum(tl.where(states == state, sources, 0), 0)
                row -= 1


@triton.jit
def _load_weight(
    sequence_weights: tl.tensor, has_weights: tl.tensor, totals: tl.tensor, sequence: tl.tensor
) -> tl.tuple:
    """Return the factor of a sequence's counts, which is NaN if its score is, and its score."""
    total = tl.load(totals + sequence)
    weight = tl.load(sequence_weights + sequence, has_weights != 0, 1.0)
    return tl.where(total < LOG_ZERO, 0.0, weight + total * 0), total


@_define_kernel
def run_backward_pass(
    sequence_weights: tl.tensor,  # float64 (sequence_count,)
    has_weights: tl.int32,
    posteriors: tl.tensor,  # out (row_count, state_count)
    transition_counts: tl.tensor,  # out (sequence_count, source, target), with COUNTS_TRANSITIONS; zero if tiled
    sequence_count: tl.int64,
    spans: tl.tensor,
    uniform_length: tl.int64,
    transitions: tl.tensor,
    transitions_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    table: tl.tensor,
    end_scores: tl.tensor,
    totals: tl.tensor,
    scratch: tl.tensor,
    state_count: tl.int32,
    COUNTS_TRANSITIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each state's posterior is divided among its sources in proportion to their parts in its forward score."""
    sequence, states = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    is_state = states < state_count
    start, length = _load_span(spans, uniform_length, sequence, sequence < sequence_count)
    weights, is_scaled, log_scale = _load_graph(transitions + sequence * transitions_stride, states, state_count, True)
    weight = _load_weight(sequence_weights, has_weights, totals, sequence)[0].to(weights.dtype)
    exit_scores = _load_logs(final + sequence * final_stride + states, is_state)
    parts = _compute_exponentials(_load_logs(end_scores + sequence * state_count + states, is_state) + exit_scores)[1]
    occupancy = (parts / tl.sum(parts, 0)).to(weights.dtype)

    counts, row = tl.zeros([TILE, TILE], transition_counts.dtype.element_ty), start + length - 1
    prefetched = tl.load(table + (row - 1) * state_count + states, _and_scalar(row > start, is_state), LOG_ZERO)
    while row > start:
        scores = prefetched
        prefetched = tl.load(table + (row - 2) * state_count + states, _and_scalar(row - 1 > start, is_state), LOG_ZERO)
        tl.store(posteriors + row * state_count + states, occupancy * weight, is_state)
        shares = _compute_shares(scores, weights, is_scaled, log_scale)[1]
        # The posteriors sum to 1 but for rounding, which would otherwise build up.
        divisors = tl.maximum(tl.sum(shares, 0) * tl.sum(occupancy, 0), 1e-30)
        flows = shares * (occupancy / divisors)[None, :]
        if COUNTS_TRANSITIONS:
            counts += flows.to(counts.dtype)
        occupancy = tl.sum(flows, 1)
        row -= 1
    tl.store(posteriors + start * state_count + states, occupancy * weight, _and_scalar(length > 0, is_state))
    if COUNTS_TRANSITIONS:
        offsets, mask = _index_tile(states, states, state_count)
        tl.store(transition_counts + sequence * state_count * state_count + offsets, counts * weight, mask)


@triton.jit
def _reduce_tiled_sources(
    scores: tl.tensor,
    transitions: tl.tensor,
    targets: tl.tensor,
    state_count: tl.tensor,
    IS_VITERBI: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the predicted scores of `targets` from the row at `scores`, and with IS_VITERBI their best sources."""
    peaks = tl.full([TILE], -float("inf"), transitions.dtype.element_ty)
    sums, best_sources, first = tl.zeros_like(peaks), tl.zeros([TILE], tl.int32), tl.zeros([], tl.int32)
    while first < state_count:
        sources = first + tl.arange(0, TILE)
        offsets, mask = _index_tile(sources, targets, state_count)
        values = _load_logs(scores + sources, sources < state_count)[:, None] + _load_logs(transitions + offsets, mask)
        if IS_VITERBI:
            tile_peaks, indices = tl.max(values, 0, return_indices=True)
            best_sources = tl.where(tile_peaks > peaks, first + indices, best_sources)
            new_peaks = tl.maximum(peaks, tile_peaks)
            sums += tl.sum(values * 0, 0)
        else:
            new_peaks = tl.maximum(peaks, tl.max(values, 0))
            sums = sums * tl.exp(peaks - new_peaks) + tl.sum(tl.exp(values - new_peaks), 0)
        peaks = new_peaks
        first += TILE
    return peaks + (sums if IS_VITERBI else tl.log(sums)), best_sources


@_define_kernel
def run_tiled_forward_pass(
    emissions: tl.tensor,
    row_stride: tl.int64,
    state_stride: tl.int64,
    initial: tl.tensor,
    initial_stride: tl.int64,
    path: tl.tensor,
    stores_table: tl.int32,
    sequence_count: tl.int64,
    spans: tl.tensor,
    uniform_length: tl.int64,
    transitions: tl.tensor,
    transitions_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    table: tl.tensor,
    end_scores: tl.tensor,
    totals: tl.tensor,
    scratch: tl.tensor,
    state_count: tl.int32,
    IS_VITERBI: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each frame's scores go to `end_scores` in float64, and from there, less their maximum, to `scratch`."""
    sequence = tl.program_id(0).to(tl.int64)
    start, length = _load_span(spans, uniform_length, sequence, sequence < sequence_count)
    transitions += sequence * transitions_stride
    end_scores += sequence * state_count
    scratch += sequence * 3 * state_count
    offset, row = tl.zeros([], tl.float64), start
    while row < start + tl.maximum(length, 1):
        peak, first = tl.full([], -float("inf"), tl.float64), tl.zeros([], tl.int32)
        while first < state_count:
            states = first + tl.arange(0, TILE)
            is_state = states < state_count
            if row == start:
                scores = _load_logs(initial + sequence * initial_stride + states, is_state)
            else:
                predicted, sources = _reduce_tiled_sources(scratch, transitions, states, state_count, IS_VITERBI, TILE)
                scores = predicted.to(tl.float64)
                if IS_VITERBI:
                    tl.store(table + row * state_count + states, sources, _and_scalar(stores_table != 0, is_state))
            pointers = emissions + row * row_stride + states.to(tl.int64) * state_stride
            scores += _load_logs(pointers, _and_scalar(length > 0, is_state)).to(tl.float64) + offset
            tl.store(end_scores + states, scores, is_state)
            peak = tl.maximum(peak, tl.max(scores, 0)) + tl.sum(scores * 0, 0)
            first += TILE
        tl.debug_barrier()
        offset, first = peak + offset * 0, tl.zeros([], tl.int32)
        while first < state_count:
            states = first + tl.arange(0, TILE)
            scores = tl.load(end_scores + states, states < state_count) - offset
            tl.store(scratch + states, scores, states < state_count)
            if not IS_VITERBI:
                is_stored = _and_scalar((stores_table != 0) & (length > 0), states < state_count)
                tl.store(table + row * state_count + states, scores, is_stored)
            first += TILE
        tl.debug_barrier()
        row += 1

    total, state, first = tl.full([], 4 * LOG_ZERO, tl.float64), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    nan_accumulator = tl.zeros([], tl.float64)
    while first < state_count:
        states = first + tl.arange(0, TILE)
        scores = _load_logs(end_scores + states, states < state_count)
        scores += _load_logs(final + sequence * final_stride + states, states < state_count)
        part = _reduce_sources(scores, IS_VITERBI)
        state = tl.where(part > total, first + tl.argmax(scores, 0), state)
        total = tl.maximum(total, part) + (0.0 if IS_VITERBI else tl.log(1 + tl.exp(-tl.abs(total - part))))
        nan_accumulator += tl.sum(scores * 0, 0)
        first += TILE
    total += nan_accumulator
    tl.store(totals + sequence, _mask_impossible(total))
    if IS_VITERBI:
        row = tl.where(stores_table != 0, start + length, start) - 1
        while row >= start:
            tl.store(path + row, tl.where(total > LOG_ZERO / 2, state, -1))
            state = tl.load(table + row * state_count + tl.minimum(state, state_count - 1), row > start, 0).to(tl.int32)
            row -= 1


@_define_kernel
def run_tiled_backward_pass(
    sequence_weights: tl.tensor,
    has_weights: tl.int32,
    posteriors: tl.tensor,
    transition_counts: tl.tensor,
    sequence_count: tl.int64,
    spans: tl.tensor,
    uniform_length: tl.int64,
    transitions: tl.tensor,
    transitions_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    table: tl.tensor,
    end_scores: tl.tensor,
    totals: tl.tensor,
    scratch: tl.tensor,
    state_count: tl.int32,
    COUNTS_TRANSITIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`scratch` holds the predicted scores, and the unweighted posteriors of two consecutive frames."""
    sequence = tl.program_id(0).to(tl.int64)
    start, length = _load_span(spans, uniform_length, sequence, sequence < sequence_count)
    weight, total = _load_weight(sequence_weights, has_weights, totals, sequence)
    transitions += sequence * transitions_stride
    transition_counts += sequence * state_count * state_count
    scratch += sequence * 3 * state_count
    row, mass = start + length - 1, tl.full([], 1.0, scratch.dtype.element_ty)
    while row >= start:
        row_scores, first = table + row * state_count, tl.zeros([], tl.int32)
        later_occupancy, is_last = scratch + (1 + row % 2) * state_count, row == start + length - 1
        while first < tl.where(is_last, 0, state_count):
            targets = first + tl.arange(0, TILE)
            predicted = _reduce_tiled_sources(row_scores, transitions, targets, state_count, False, TILE)[0]
            tl.store(scratch + targets, predicted, targets < state_count)
            first += TILE
        tl.debug_barrier()
        first, later_mass, mass = tl.zeros([], tl.int32), tl.maximum(mass, 0.5), tl.zeros_like(mass)
        while first < state_count:
            sources = first + tl.arange(0, TILE)
            is_state = sources < state_count
            exit_scores = _load_logs(end_scores + sequence * state_count + sources, is_state)
            exit_scores += _load_logs(final + sequence * final_stride + sources, is_state)
            is_exit = _and_scalar(is_last & (total > LOG_ZERO), is_state)
            occupancy = tl.where(is_exit, tl.exp(tl.minimum(exit_scores - total, 0.0)), 0.0).to(mass.dtype)
            scores, first_target = _load_logs(row_scores + sources, is_state), tl.zeros([], tl.int32)
            while first_target < tl.where(is_last, 0, state_count):
                targets = first_target + tl.arange(0, TILE)
                offsets, mask = _index_tile(sources, targets, state_count)
                logs = scores[:, None] + _load_logs(transitions + offsets, mask)
                shares = tl.exp(tl.minimum(logs - tl.load(scratch + targets, targets < state_count, 0.0)[None, :], 0.0))
                flows = shares * (tl.load(later_occupancy + targets, targets < state_count, 0.0) / later_mass)[None, :]
                occupancy += tl.sum(flows, 1)
                if COUNTS_TRANSITIONS:
                    counts = tl.load(transition_counts + offsets, mask)
                    tl.store(transition_counts + offsets, counts + flows * weight, mask)
                first_target += TILE
            tl.store(scratch + (2 - row % 2) * state_count + sources, occupancy, is_state)
            tl.store(posteriors + row * state_count + sources, occupancy * weight, is_state)
            mass += tl.sum(occupancy, 0)
            first += TILE
        tl.debug_barrier()
        row -= 1


@triton.jit
def _load_row(pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Return a tuple of COUNT vectors over the sequences, so that each thread holds one sequence's whole row."""
    values = ()
    for index in tl.static_range(COUNT):
        values += (tl.load(pointers + index * stride, mask, LOG_ZERO),)
    return values


@triton.jit
def _compute_maximum(values: tl.tuple) -> tl.tensor:
    peak = values[0]
    for index in tl.static_range(1, len(values)):
        peak = tl.maximum(peak, values[index])
    return peak


@triton.jit
def _compute_log_sum(values: tl.tuple) -> tl.tensor:
    peak, total = _compute_maximum(values), tl.zeros_like(values[0])
    for index in tl.static_range(len(values)):
        total += tl.exp(values[index] - peak)
    return peak + tl.log(total)


@triton.jit
def _predict_wide_scores(
    scores: tl.tuple, weights: tl.tuple, log_scale: tl.tensor, IS_SCALED: tl.constexpr
) -> tl.tuple:
    """One step of the recurrence; with IS_SCALED, a product of the probabilities with the matrix `weights`."""
    probabilities, predicted = [tl.exp(score) for score in scores], ()
    for target in tl.static_range(len(scores)):
        total, candidates = tl.zeros_like(log_scale), ()
        for source in tl.static_range(len(scores)):
            total = tl.fma(probabilities[source], weights[source * len(scores) + target], total)
            candidates += (scores[source] + weights[source * len(scores) + target],)
        predicted += (log_scale + tl.log(total) if IS_SCALED else _compute_log_sum(candidates),)
    return predicted


@_define_kernel
def run_wide_forward_pass(
    emissions: tl.tensor,
    row_stride: tl.int64,
    state_stride: tl.int64,
    initial: tl.tensor,
    initial_stride: tl.int64,
    path: tl.tensor,
    stores_table: tl.int32,
    sequence_count: tl.int64,
    spans: tl.tensor,
    uniform_length: tl.int64,
    transitions: tl.tensor,
    transitions_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    table: tl.tensor,
    end_scores: tl.tensor,
    totals: tl.tensor,
    scratch: tl.tensor,
    state_count: tl.int32,
    STATE_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The sum over paths, for BLOCK sequences."""
    sequences = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_valid = sequences < sequence_count
    starts, lengths = _load_span(spans, uniform_length, sequences, is_valid)
    weights = _load_row(transitions + sequences * transitions_stride, 1, is_valid, STATE_COUNT * STATE_COUNT)
    weights = [_clamp_logs(weight) for weight in weights]
    log_scale, nan_accumulator = _compute_maximum(weights), tl.zeros_like(weights[0])
    for index in tl.static_range(len(weights)):
        nan_accumulator += weights[index] * 0
    is_scaled = tl.max(log_scale + _compute_maximum([-weight for weight in weights]), 0) < MAX_SCALED_RANGE
    if is_scaled:
        weights = [tl.exp(weight - log_scale) for weight in weights]
    entry_scores = [_clamp_logs(x) for x in _load_row(initial + sequences * initial_stride, 1, is_valid, STATE_COUNT)]
    offsets = _compute_maximum(entry_scores)
    predicted = [(score - offsets).to(log_scale.dtype) for score in entry_scores]
    last_scores = [tl.zeros_like(log_scale) + LOG_ZERO for score in entry_scores]
    prefetched = _load_row(emissions + starts * row_stride, state_stride, lengths > 0, STATE_COUNT)
    frame_index, frame_count = tl.zeros([], tl.int64), tl.max(lengths, 0)
    while frame_index < frame_count:
        rows, is_active = starts + frame_index, frame_index < lengths
        frame = [_clamp_logs(value).to(log_scale.dtype) for value in prefetched]
        prefetched = _load_row(
            emissions + (rows + 1) * row_stride, state_stride, frame_index + 1 < lengths, STATE_COUNT
        )
        sums, scores, kept_scores = (), (), ()
        for state in tl.static_range(STATE_COUNT):
            sums += (predicted[state] + frame[state],)
            nan_accumulator += sums[state] * 0
        peaks = _compute_maximum(sums)
        offsets += tl.where(is_active, peaks, 0.0).to(tl.float64)
        for state in tl.static_range(STATE_COUNT):
            scores += (tl.where(is_active, tl.minimum((frame[state] - peaks) + predicted[state], 1.0), 0.0),)
            kept_scores += (tl.where(is_active, scores[state], last_scores[state]),)
            tl.store(table + rows * STATE_COUNT + state, scores[state], _and_scalar(stores_table != 0, is_active))
        last_scores = kept_scores
        if is_scaled:
            predicted = _predict_wide_scores(scores, weights, log_scale, True)
        else:
            predicted = _predict_wide_scores(scores, weights, log_scale, False)
        frame_index += 1

    offsets += nan_accumulator.to(tl.float64)
    exit_weights, exit_scores = _load_row(final + sequences * final_stride, 1, is_valid, STATE_COUNT), ()
    for state in tl.static_range(STATE_COUNT):
        tl.store(end_scores + sequences * STATE_COUNT + state, last_scores[state].to(tl.float64) + offsets, is_valid)
        exit_scores += (last_scores[state].to(tl.float64) + _clamp_logs(exit_weights[state]),)
    tl.store(totals + sequences, _mask_impossible(_compute_log_sum(exit_scores) + offsets), is_valid)


@_define_kernel
def propagate_scores(
    transfers: tl.tensor,  # (sequence_count, transfer_count, source, target)
    products: tl.tensor,  # (sequence_count, transfer_count + 1, state_count), whose first vectors are given
    transfer_count: tl.int64,
    state_count: tl.int32,
    IS_VITERBI: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The kernel of `parallel_scan.propagate_scores`."""
    sequence, states = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    offsets, mask = _index_tile(states, states, state_count)
    transfers += sequence * transfer_count * state_count * state_count
    products += sequence * (transfer_count + 1) * state_count
    scores, index = tl.load(products + states, states < state_count, LOG_ZERO), tl.zeros([], tl.int64)
    prefetched = tl.load(transfers + offsets, _and_scalar(index < transfer_count, mask), LOG_ZERO)
    while index < transfer_count:
        values, index = scores[:, None] + prefetched, index + 1
        pointers = transfers + index * state_count * state_count + offsets
        prefetched = tl.load(pointers, _and_scalar(index < transfer_count, mask), LOG_ZERO)
        scores = _reduce_sources(values, IS_VITERBI) + tl.sum(values * 0, 0)
        tl.store(products + index * state_count + states, scores, states < state_count)
