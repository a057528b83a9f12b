"""The forward, backward and Viterbi recurrences in numba, one sequence at a time, with the states in SIMD lanes.

A step combines *terms*: one for each source state of a dense graph, or for each diagonal of a banded one. The backward
pass is the forward pass on the transposed graph and the reversed frames. Sums take no logarithm per frame:

- *Scaled* probabilities share one scale per frame. That is exact for transitions within `MAX_SCALED_RANGE`.
- *Extended* probabilities, for all other graphs, are a float64 mantissa and an exponent for each state. They have the
  range of logarithms.

The argument `like` is a vector of the dtype and lane count to compute in. Functions are inlined, so constant fields of
`Graph` select specialized code, and a row of up to 8 states stays in registers.
"""

import math
from typing import Any, NamedTuple

import numba
from numba import float64, int64

from gender_torch.hmm.backends import cpu_arguments
from gender_torch.hmm.backends.cpu_arguments import (
    GRAPH_BUFFER_COUNT,
    MAX_LANE_COUNT,
    ROW_BUFFER_SIZE,
    RUN_BACKWARD,
    RUN_FORWARD,
    STAGED_SCORE_COUNT,
    KernelArguments,
)
from gender_torch.hmm.backends.protocol import LOG_ZERO, MAX_SCALED_RANGE
from gender_torch.tensors import simd
from gender_torch.tensors.simd import (
    EXP2_FLOAT32,
    EXP2_FLOAT64,
    broadcast_scalar,
    cast_pointer,
    compute_power_of_two,
    get_lane_count,
    get_maximum,
    inlined,
    load_prefix,
    load_vector,
    merged,
    outlined,
    store_vector,
)

type Pointer = Any
type Vector = Any

LOG_2, LOG2_E = math.log(2), math.log2(math.e)
# A scaled row is rescaled to 2 ** RESCALED_EXPONENT once it leaves these bounds, which keep float32 products normal.
MIN_SCALED_VALUE, MAX_SCALED_VALUE, RESCALED_EXPONENT = 2.0**-8, 2.0**24, 8
NORMALIZATION_INTERVAL = 16  # frames between normalizations of extended mantissas
FLUSH_INTERVAL = 1024  # frames whose transition counts are summed before they are added in float64


class Graph(NamedTuple):
    """Transitions into each block of states, packed as (block, term, lane).

    Term k of state j comes from state j + first_offset + k if `is_banded`, else from state k.
    """

    address: int  # of the weights; extended ones are followed by their exponents
    is_extended: bool
    is_banded: bool
    first_offset: int
    term_count: int
    log_scale: float  # taken off every weight; NaN if a weight is NaN


class Sweep(NamedTuple):
    """One pass over a sequence. Strides are negative to go back in time."""

    state_count: int
    frame_count: int
    emissions: Pointer  # at the first frame of the pass
    row_stride: int
    boundary: Pointer  # float64 (padded_count,): in, log scores at the first frame; out, those at the last
    buffers: int  # address of the rows
    staging: int  # address of the exponentiated emissions
    table: int  # address of the forward scores or backpointers; 0 if they are not stored
    is_backward: bool
    posteriors: Pointer  # at the first frame of the pass; written by the backward pass
    weight: float
    transition_counts: int  # address of the float64 (source, target) totals; 0 if they are not counted
    is_exact: bool  # whether to compute exponentials to float64 precision


@inlined
def get_padded_count(state_count: int, like: Vector) -> int:
    lane_count = get_lane_count(like)
    return lane_count if lane_count < MAX_LANE_COUNT else (state_count + lane_count - 1) & -lane_count


get_staging_size = inlined(cpu_arguments.get_staging_size)


@inlined
def get_source_state(graph: Graph, state: int, term: int) -> int:
    return state + graph.first_offset + term if graph.is_banded else term


@inlined
def split_exponential(logs: Vector, is_exact: bool) -> tuple[Vector, Vector]:
    """Return the mantissas m and the integer exponents n of exp(logs) = m × 2ⁿ."""
    bits = get_maximum(LOG_ZERO, logs) * LOG2_E
    exponents = simd.round_to_integer(bits)
    fractions = simd.subtract_unfused(bits, exponents)
    if is_exact:
        return simd.evaluate_polynomial(fractions, EXP2_FLOAT64), exponents
    return simd.evaluate_polynomial(fractions, EXP2_FLOAT32), exponents


@inlined
def compute_scaled_exponential(logs: Vector, is_exact: bool) -> Vector:
    """Return exp(logs) for logs ≤ 0, or zero where it cannot affect a scaled sum: subnormal products are slow."""
    mantissas, exponents = split_exponential(logs, is_exact)
    return mantissas * simd.select_greater(exponents, -120 if is_exact else -80, compute_power_of_two(exponents), 0)


@outlined
def analyze_graph(transitions: Pointer, state_count: int, may_scale: bool) -> tuple[bool, int, int, float]:
    """Return whether to use scaled probabilities, the range of source − target, and `Graph.log_scale`."""
    first_offset, last_offset, minimum, maximum, log_scale = 0, 0, math.inf, -math.inf, 0.0
    for source in range(state_count):
        for target in range(state_count):
            value = transitions[source * state_count + target]
            minimum, maximum = min(minimum, value), max(maximum, value)
            if value > LOG_ZERO / 2:
                first_offset, last_offset = min(first_offset, source - target), max(last_offset, source - target)
            elif value != value:
                log_scale = math.nan
    is_scaled = may_scale and maximum - minimum < MAX_SCALED_RANGE
    return is_scaled, first_offset, last_offset, log_scale + (maximum if is_scaled else 0.0)


@outlined
def pack_graph(
    transitions: Pointer, state_count: int, is_transposed: bool, is_viterbi: bool, address: int, like: Vector
) -> Graph:
    """Choose the cheapest representation of `transitions`, and write its log weights to `address` as float64."""
    lane_count, padded_count = get_lane_count(like), get_padded_count(state_count, like)
    source_stride, target_stride = (1, state_count) if is_transposed else (state_count, 1)
    is_scaled, first_offset, last_offset, log_scale = analyze_graph(transitions, state_count, not is_viterbi)
    if is_transposed:
        first_offset, last_offset = -last_offset, -first_offset
    term_count = max(2, last_offset - first_offset + 1)
    is_banded = not is_scaled and term_count <= (2 if lane_count < MAX_LANE_COUNT else state_count - 1)
    if not is_banded:
        term_count = (state_count + 3) & -4 if is_scaled or is_viterbi else state_count
    graph = Graph(address, not is_scaled, is_banded, first_offset, term_count, log_scale)
    packed = cast_pointer(address, float64)
    for block in range(0, padded_count, lane_count):
        for term in range(term_count):
            for lane in range(lane_count):
                source, target, value = get_source_state(graph, block + lane, term), block + lane, -math.inf
                if 0 <= source < state_count and target < state_count:
                    value = transitions[source * source_stride + target * target_stride] - log_scale
                packed[block * term_count + term * lane_count + lane] = value
    return graph


@inlined
def exponentiate_graph(graph: Any, size: int, like: Vector, scaled_like: Vector) -> None:
    """Replace the `size` float64 log weights at `graph.address` by extended or scaled probabilities."""
    packed = cast_pointer(graph.address, like)
    for index in range(0, size, get_lane_count(like)):
        mantissas, exponents = split_exponential(load_vector(packed + index, like), True)
        if graph.is_extended:
            store_vector(packed + index, mantissas)
            store_vector(packed + (size + index), exponents)
        else:
            store_vector(cast_pointer(graph.address, scaled_like) + index, mantissas * compute_power_of_two(exponents))


@inlined
def specialize_graph(graph: Graph, is_extended: bool, is_banded: bool, first_offset: int, term_count: int) -> Graph:
    """Return `graph` with the fields that the caller knows at compile time."""
    return Graph(graph.address, is_extended, is_banded, first_offset, term_count, graph.log_scale)


@inlined
def load_sources(row: Pointer, graph: Graph, block: int, term: int, like: Vector) -> Vector:
    """Return the values in `row` of the source states of one term of the states from `block` on."""
    if not graph.is_banded:
        return broadcast_scalar(row[term], like)
    if get_lane_count(like) < MAX_LANE_COUNT:
        return simd.rotate_lanes(load_vector(row, like), graph.first_offset + term)
    return load_vector(row + (block + graph.first_offset + term), like)


@inlined
def load_weights(graph: Graph, offset: int, block: int, term: int, like: Vector) -> Vector:
    index = offset + block * graph.term_count + term * get_lane_count(like)
    return load_vector(cast_pointer(graph.address, like) + index, like)


@inlined
def compute_term_exponents(
    row: Pointer, graph: Graph, padded_count: int, block: int, term: int, like: Vector
) -> Vector:
    """An extended row has its exponents at 2 × padded_count, which leaves a margin for `load_sources` between them."""
    exponents = load_weights(graph, padded_count * graph.term_count, block, term, like)
    return load_sources(row + 2 * padded_count, graph, block, term, like) + exponents


@inlined
def compute_term(row: Pointer, graph: Graph, padded_count: int, block: int, term: int, exponents: Vector) -> Vector:
    """Return the probabilities that one term contributes; for an extended graph, in units of 2 ** `exponents`."""
    weights = load_weights(graph, 0, block, term, exponents)
    if graph.is_extended:
        shifts = compute_term_exponents(row, graph, padded_count, block, term, exponents) - exponents
        weights = weights * compute_power_of_two(shifts)
    return load_sources(row, graph, block, term, exponents) * weights


@inlined
def apply_transitions(
    row: Pointer, predicted: Pointer, graph: Graph, padded_count: int, frame: int, like: Vector
) -> None:
    """predicted = row × transitions. Odd frames take the blocks in reverse, to start with the weights in the cache."""
    for index in range(0, padded_count, get_lane_count(like)):
        block = padded_count - get_lane_count(like) - index if frame & 1 else index
        if graph.is_extended:
            exponents = compute_term_exponents(row, graph, padded_count, block, 0, like)
            for term in range(1, graph.term_count):
                exponents = get_maximum(exponents, compute_term_exponents(row, graph, padded_count, block, term, like))
            total = compute_term(row, graph, padded_count, block, 0, exponents)
            for term in range(1, graph.term_count):
                total += compute_term(row, graph, padded_count, block, term, exponents)
            store_vector(predicted + (2 * padded_count + block), exponents)
        else:  # four sums hide the latency of the multiply-adds
            first = second = third = fourth = broadcast_scalar(-0.0, like)
            for term in range(0, graph.term_count, 4):
                first += compute_term(row, graph, padded_count, block, term, like)
                second += compute_term(row, graph, padded_count, block, term + 1, like)
                third += compute_term(row, graph, padded_count, block, term + 2, like)
                fourth += compute_term(row, graph, padded_count, block, term + 3, like)
            total = (first + second) + (third + fourth)
        store_vector(predicted + block, total)


@inlined
def load_emissions(emissions: Pointer, state_count: int, block: int, like: Vector) -> Vector:
    return load_prefix(emissions + block, state_count - block, broadcast_scalar(LOG_ZERO, like))


@outlined
def stage_emissions(emissions: Pointer, frame_count: int, sweep: Sweep, is_extended: bool, like: Vector) -> float:
    """Exponentiate `frame_count` rows into the staging buffer. Return the log of the factor that they were divided by.

    This is a loop of its own, over contiguous values, because its latency would stall the recurrence.
    """
    state_count, lane_count, log_scale = sweep.state_count, get_lane_count(like), 0.0
    staged, size = cast_pointer(sweep.staging, like), frame_count * state_count
    padded_count = get_padded_count(state_count, like)
    if is_extended:
        for index in range(0, size + padded_count - state_count, lane_count):
            mantissas, exponents = split_exponential(load_emissions(emissions, size, index, like), sweep.is_exact)
            store_vector(staged + index, mantissas)
            store_vector(staged + (index + get_staging_size(padded_count)), exponents)
        return log_scale
    for frame in range(frame_count):
        index, peaks = frame * state_count, broadcast_scalar(LOG_ZERO, like)
        for block in range(0, padded_count, lane_count):
            peaks = get_maximum(load_emissions(emissions + index, state_count, block, like), peaks)
        peak = simd.reduce_max(peaks)
        log_scale += peak
        for block in range(0, padded_count, lane_count):
            logs = get_maximum(LOG_ZERO, load_emissions(emissions + index, state_count, block, like))
            store_vector(staged + (index + block), logs - peak)
    for index in range(0, size + padded_count - state_count, lane_count):
        store_vector(staged + index, compute_scaled_exponential(load_vector(staged + index, like), sweep.is_exact))
    return log_scale


@inlined
def apply_emissions(
    predicted: Pointer, row: Pointer, staged: Pointer, graph: Graph, padded_count: int, frame: int, like: Vector
) -> float:
    """row = predicted × staged. Return the exponent of the power of two by which the row was divided.

    Lanes past the last state read the next frame, but their `predicted` is zero.
    """
    shift, is_in_range = 0.0, graph.is_extended or MIN_SCALED_VALUE < predicted[0] < MAX_SCALED_VALUE
    for block in range(0, padded_count, get_lane_count(like)):
        values = load_vector(predicted + block, like) * load_vector(staged + block, like)
        if graph.is_extended:
            exponents = load_vector(staged + (get_staging_size(padded_count) + block), like)
            exponents += load_vector(predicted + (2 * padded_count + block), like)
            if frame % NORMALIZATION_INTERVAL == 0:
                shifts = simd.get_exponent(values)
                values, exponents = values * compute_power_of_two(0 - shifts), exponents + shifts
            store_vector(row + (2 * padded_count + block), exponents)
        elif not is_in_range:
            shifts = simd.get_exponent(broadcast_scalar(predicted[0], like)) - RESCALED_EXPONENT
            values, shift = values * compute_power_of_two(0 - shifts), simd.reduce_max(shifts)
        store_vector(row + block, values)
    return shift


@inlined
def copy_row(
    source: Pointer, source_gap: int, target: Pointer, target_gap: int, graph: Graph, padded_count: int, like: Vector
) -> None:
    """Copy a row whose exponents, if it is extended, begin `gap` values after its mantissas."""
    for block in range(0, padded_count, get_lane_count(like)):
        store_vector(target + block, load_vector(source + block, like))
        if graph.is_extended:
            store_vector(target + (target_gap + block), load_vector(source + (source_gap + block), like))


@inlined
def load_forward_scores(
    forward_row: Pointer, predicted: Pointer, graph: Graph, padded_count: int, block: int, peak: float, like: Vector
) -> Vector:
    """Return the forward probabilities; if extended, times the exponents of `predicted`, in units of 2 ** `peak`."""
    values = load_vector(forward_row + block, like)
    if not graph.is_extended:
        return values
    exponents = load_vector(forward_row + (padded_count + block), like)
    return values * compute_power_of_two(exponents + load_vector(predicted + (2 * padded_count + block), like) - peak)


@inlined
def accumulate_posteriors(
    forward_row: Pointer, predicted: Pointer, row: Pointer, sweep: Sweep, graph: Graph, frame: int, like: Vector
) -> None:
    """Store one frame's posteriors, and count the transitions out of it. `row` and `predicted` are backward scores."""
    lane_count, padded_count = get_lane_count(like), get_padded_count(sweep.state_count, like)
    peaks = broadcast_scalar(-math.inf, like)
    for block in range(0, padded_count if graph.is_extended else 0, lane_count):
        exponents = load_vector(forward_row + (padded_count + block), like)
        peaks = get_maximum(exponents + load_vector(predicted + (2 * padded_count + block), like), peaks)
    peak, totals = simd.reduce_max(peaks), broadcast_scalar(-0.0, like)
    for block in range(0, padded_count, lane_count):
        values = load_forward_scores(forward_row, predicted, graph, padded_count, block, peak, like)
        totals += values * load_vector(predicted + block, like)
    normalizer, counts = 1 / simd.reduce_sum(totals), get_count_buffer(sweep, like)
    for block in range(0, padded_count, lane_count):
        ratios = load_forward_scores(forward_row, predicted, graph, padded_count, block, peak, like) * normalizer
        posteriors = ratios * load_vector(predicted + block, like) * sweep.weight
        simd.store_prefix(sweep.posteriors + (frame * sweep.row_stride + block), sweep.state_count - block, posteriors)
        if sweep.transition_counts:
            exponents = load_vector(predicted + (2 * padded_count + block), like) if graph.is_extended else like
            for term in range(graph.term_count):
                totals_pointer = counts + (block * graph.term_count + term * lane_count)
                shares = compute_term(row, graph, padded_count, block, term, exponents)
                store_vector(totals_pointer, load_vector(totals_pointer, like) + ratios * shares)


@inlined
def get_count_buffer(sweep: Sweep, like: Vector) -> Pointer:
    return cast_pointer(sweep.buffers + 8 * ROW_BUFFER_SIZE * get_padded_count(sweep.state_count, like), like)


@outlined
def flush_transition_counts(sweep: Sweep, graph: Graph, like: Vector) -> None:
    """Move the packed counts of the transposed `graph` to the float64 totals."""
    lane_count, state_count = get_lane_count(like), sweep.state_count
    counts, totals = get_count_buffer(sweep, like), cast_pointer(sweep.transition_counts, float64)
    for block in range(0, get_padded_count(state_count, like), lane_count):
        for term in range(graph.term_count):
            packed = counts + (block * graph.term_count + term * lane_count)
            for lane in range(min(lane_count, state_count - block)):
                target = get_source_state(graph, block + lane, term)
                if 0 <= target < state_count:
                    totals[(block + lane) * state_count + target] += packed[lane] * sweep.weight
            store_vector(packed, broadcast_scalar(0, like))


@inlined
def prepare_rows(sweep: Sweep, like: Vector) -> Pointer:
    """Fill the row buffers with ones, so that margins are finite, and return the address after the first margin."""
    padded_count, buffers = get_padded_count(sweep.state_count, like), cast_pointer(sweep.buffers, like)
    for index in range(0, 8 * padded_count if get_lane_count(like) == MAX_LANE_COUNT else 0, MAX_LANE_COUNT):
        store_vector(buffers + index, broadcast_scalar(1, like))
    return buffers + padded_count


@inlined
def run_sum_sweep(sweep: Sweep, graph: Graph, like: Vector) -> None:
    """Run the forward or backward recurrence over all paths."""
    lane_count, padded_count = get_lane_count(like), get_padded_count(sweep.state_count, like)
    buffers = prepare_rows(sweep, like)
    row, predicted = buffers, buffers + 4 * padded_count
    if lane_count < MAX_LANE_COUNT:
        row, predicted = simd.allocate_on_stack(like, 3), simd.allocate_on_stack(like, 3)
    for block in range(0, padded_count, lane_count):
        store_vector(predicted + block, broadcast_scalar(1, like))
        store_vector(predicted + (2 * padded_count + block), broadcast_scalar(0, like))
    log_scale = subtract_maximum(sweep.boundary, sweep.state_count)
    log_scale += stage_emissions(sweep.boundary, 1, sweep, graph.is_extended, like)
    staging, table = cast_pointer(sweep.staging, like), cast_pointer(sweep.table, like)
    shift = apply_emissions(predicted, row, staging, graph, padded_count, 1, like)

    last_frame, table_stride = sweep.frame_count - 1, padded_count * (2 if graph.is_extended else 1)
    staged, staged_count = staging, 0
    for frame in range(1, sweep.frame_count):
        apply_transitions(row, predicted, graph, padded_count, frame, like)
        if sweep.is_backward:
            accumulate_posteriors(
                table + (last_frame - frame) * table_stride, predicted, row, sweep, graph, frame, like
            )
            if sweep.transition_counts and (frame % FLUSH_INTERVAL == 0 or frame == last_frame):
                flush_transition_counts(sweep, graph, like)
        elif sweep.table:
            copy_row(row, 2 * padded_count, table + (frame - 1) * table_stride, padded_count, graph, padded_count, like)
        if frame == last_frame:
            break
        if not staged_count:
            staged_count = min(last_frame - frame, max(1, STAGED_SCORE_COUNT // padded_count))
            offset = min(0, (staged_count - 1) * sweep.row_stride)  # of the row that is first in memory
            emissions, staged = sweep.emissions + (frame * sweep.row_stride + offset), staging + -offset
            log_scale += stage_emissions(emissions, staged_count, sweep, graph.is_extended, like)
        shift += apply_emissions(predicted, row, staged, graph, padded_count, frame, like)
        staged, staged_count = staged + sweep.row_stride, staged_count - 1

    if not sweep.is_backward:  # the last frame's emissions stay logarithms: `final` may select a state that underflows
        copy_row(predicted, 2 * padded_count, buffers, 2 * padded_count, graph, padded_count, like)
        log_scale += last_frame * graph.log_scale + shift * LOG_2
        for state in range(sweep.state_count):
            exponent = buffers[2 * padded_count + state] if graph.is_extended else 0.0
            log_value = math.log(float64(buffers[state])) + exponent * LOG_2
            sweep.boundary[state] = log_value + log_scale + sweep.emissions[last_frame * sweep.row_stride + state]


@inlined
def subtract_maximum(values: Pointer, count: int) -> float:
    """Subtract the maximum of `values`, or `LOG_ZERO` if that is greater, from each of them, and return it."""
    maximum = LOG_ZERO
    for index in range(count):
        maximum = values[index] if values[index] > maximum else maximum
    for index in range(count):
        values[index] -= maximum
    return maximum


@inlined
def run_viterbi_sweep(sweep: Sweep, graph: Graph, like: Vector) -> None:
    """Run the forward recurrence over the best paths, and store each state's best term as int16."""
    lane_count, padded_count = get_lane_count(like), get_padded_count(sweep.state_count, like)
    row = prepare_rows(sweep, like)
    predicted = row + 4 * padded_count
    if lane_count < MAX_LANE_COUNT:
        row, predicted = simd.allocate_on_stack(like, 3), simd.allocate_on_stack(like, 3)
    checksums = broadcast_scalar(graph.log_scale, like)  # NaN if any input is: a maximum would drop it
    for block in range(0, padded_count, lane_count):
        scores = load_emissions(sweep.boundary, sweep.state_count, block, like)
        store_vector(row + block, scores)
        checksums += scores
    for frame in range(1, sweep.frame_count):
        for block in range(0, padded_count, lane_count):
            scores = load_sources(row, graph, block, 0, like) + load_weights(graph, 0, block, 0, like)
            best_terms = broadcast_scalar(0, like)
            for term in range(1, graph.term_count):
                candidates = load_sources(row, graph, block, term, like) + load_weights(graph, 0, block, term, like)
                best_terms = simd.select_greater(candidates, scores, term, best_terms)
                scores = get_maximum(candidates, scores)
            store_vector(predicted + block, scores)
            if sweep.table:
                store_vector(cast_pointer(sweep.table, numba.int16) + (frame * padded_count + block), best_terms)
        for block in range(0, padded_count, lane_count):
            emissions = load_emissions(sweep.emissions + frame * sweep.row_stride, sweep.state_count, block, like)
            store_vector(row + block, load_vector(predicted + block, like) + emissions)
            checksums += emissions
    nan_or_zero = math.nan if math.isnan(simd.reduce_sum(checksums)) else 0.0
    for block in range(0, padded_count, lane_count):
        store_vector(sweep.boundary + block, load_vector(row + block, like) + nan_or_zero)


@merged
def run_specialized_sweep(run_sweep: Any, sweep: Sweep, graph: Graph, dense_term_count: int, like: Vector) -> None:
    """Call `run_sweep` on an extended or Viterbi graph, with as many of its fields constant as possible."""
    if not graph.is_banded:
        run_sweep(sweep, specialize_graph(graph, True, False, 0, dense_term_count), like)
    elif graph.term_count > 2 and get_lane_count(like) == MAX_LANE_COUNT:
        run_sweep(sweep, specialize_graph(graph, True, True, graph.first_offset, graph.term_count), like)
    elif get_lane_count(like) == MAX_LANE_COUNT:
        run_sweep(sweep, specialize_graph(graph, True, True, graph.first_offset, 2), like)
    elif graph.first_offset:
        run_sweep(sweep, specialize_graph(graph, True, True, -1, 2), like)
    else:
        run_sweep(sweep, specialize_graph(graph, True, True, 0, 2), like)


@inlined
def trace_path(sweep: Sweep, graph: Graph, state: int, path: Pointer, path_stride: int, padded_count: int) -> None:
    """Write the path that ends in `state`, from the backpointers of `sweep`."""
    backpointers = cast_pointer(sweep.table, numba.int16)
    for frame in range(sweep.frame_count - 1, 0, -1):
        path[frame * path_stride] = state
        state = get_source_state(graph, state, backpointers[frame * padded_count + state])
    path[0] = state


@inlined
def invert_distribution(cumulative: Pointer, count: int, uniform: float) -> int:
    """Return the first index at which `cumulative` exceeds the fraction `uniform` of its last value."""
    threshold, index = uniform * cumulative[count - 1], 0
    for candidate in range(count - 1):
        index += cumulative[candidate] <= threshold
    return index


@inlined
def draw_source_state(
    row: Pointer, graph: Graph, state_count: int, target: int, uniform: float, cumulative: Pointer, like: Vector
) -> int:
    """Draw the state before `target` in proportion to the forward probabilities `row` times the transitions."""
    lane_count, padded_count, total = get_lane_count(like), get_padded_count(state_count, like), 0.0
    weights = cast_pointer(graph.address, like) + (
        (target & -lane_count) * graph.term_count + (target & lane_count - 1)
    )
    if not graph.is_extended:
        for source in range(state_count):
            total += row[source] * weights[source * lane_count]
            cumulative[source] = total
        return invert_distribution(cumulative, state_count, uniform)
    offset, peak, scalar = get_source_state(graph, target, 0), -math.inf, simd.make_zero_vector(float64, 1)
    first, stop = max(0, offset), min(state_count, offset + graph.term_count)
    for source in range(first, stop):
        exponent = (
            row[padded_count + source] + weights[padded_count * graph.term_count + (source - offset) * lane_count]
        )
        cumulative[source], peak = exponent, max(peak, exponent)
    for source in range(first, stop):
        power = simd.reduce_sum(compute_power_of_two(broadcast_scalar(cumulative[source] - peak, scalar)))
        total += row[source] * weights[(source - offset) * lane_count] * power
        cumulative[source] = total
    return first + invert_distribution(cumulative + first, stop - first, uniform)


@outlined
def draw_path(sweep: Sweep, graph: Graph, uniforms: Pointer, path: Pointer, like: Vector) -> None:
    """Write a random path, from the forward table of `sweep` and the last frame's posteriors in its boundary."""
    cumulative, total = cast_pointer(sweep.buffers, float64), 0.0
    for state in range(sweep.state_count):
        total += sweep.boundary[state]
        cumulative[state] = total
    state = path[sweep.frame_count - 1] = invert_distribution(
        cumulative, sweep.state_count, uniforms[sweep.frame_count - 1]
    )
    table_stride = get_padded_count(sweep.state_count, like) * (2 if graph.is_extended else 1)
    for frame in range(sweep.frame_count - 2, -1, -1):
        row = cast_pointer(sweep.table, like) + frame * table_stride
        state = path[frame] = draw_source_state(row, graph, sweep.state_count, state, uniforms[frame], cumulative, like)


@inlined
def load_boundary_weight(address: int, state: int, item_size: int) -> float:
    """Return an initial or final log weight, of either dtype; zero if `address` is 0."""
    if not address:
        return 0.0
    return cast_pointer(address, float64)[state] if item_size == 8 else cast_pointer(address, numba.float32)[state]


def compile_kernel(is_viterbi: bool, dtype_name: str, lane_count: int) -> Any:
    """Compile the kernel for Viterbi or for sums, on weights of `dtype_name`, for `get_lane_count(state_count)`."""
    dtype = getattr(numba, dtype_name)
    # Four lanes are bound by latency, not by arithmetic, so they have float64 precision at no cost.
    is_exact = dtype_name == "float64" or lane_count == 4
    scaled_dtype = float64 if is_exact else dtype
    is_single_block = lane_count < MAX_LANE_COUNT

    @merged
    def run_sweep(sweep: Sweep, graph: Graph) -> None:
        like = simd.make_zero_vector(float64, lane_count)
        term_count = lane_count if is_single_block else graph.term_count
        if is_viterbi:
            run_specialized_sweep(run_viterbi_sweep, sweep, graph, term_count, like)
        elif graph.is_extended:
            run_specialized_sweep(run_sum_sweep, sweep, graph, graph.term_count, like)
        else:
            graph = specialize_graph(graph, False, False, 0, term_count)
            run_sum_sweep(sweep, graph, simd.make_zero_vector(scaled_dtype, lane_count))

    @inlined
    def draw_paths(arguments: Any, sweep: Sweep, graph: Graph, first_row: int) -> None:
        for sample in range(arguments.sample_count):
            offset = sample * arguments.row_count + first_row
            uniforms = cast_pointer(arguments.uniforms, float64) + offset
            path = cast_pointer(arguments.frame_outputs, int64) + offset
            if graph.is_extended:
                draw_path(sweep, graph, uniforms, path, simd.make_zero_vector(float64, lane_count))
            else:
                draw_path(sweep, graph, uniforms, path, simd.make_zero_vector(scaled_dtype, lane_count))

    @inlined
    def prepare_graph(transitions: Pointer, state_count: int, is_transposed: bool, address: int) -> Graph:
        like = simd.make_zero_vector(float64, lane_count)
        graph = pack_graph(transitions, state_count, is_transposed, is_viterbi, address, like)
        if not is_viterbi:
            size = get_padded_count(state_count, like) * graph.term_count
            exponentiate_graph(graph, size, like, simd.make_zero_vector(scaled_dtype, lane_count))
        return graph

    @merged
    def run_task(arguments: Any, task: int) -> None:
        state_count, task_bounds = arguments.state_count, cast_pointer(arguments.task_bounds, int64)
        padded_count = get_padded_count(state_count, simd.make_zero_vector(float64, lane_count))
        matrix_size = 8 * padded_count * padded_count
        buffers = cast_pointer(arguments.workspaces, int64)[task]
        boundary = cast_pointer(buffers, float64) + (ROW_BUFFER_SIZE - 1) * padded_count
        counts_address = buffers + 8 * ROW_BUFFER_SIZE * padded_count
        staging = counts_address + GRAPH_BUFFER_COUNT * matrix_size
        table = staging + 16 * get_staging_size(padded_count) if arguments.frame_outputs else 0
        pass_count = 2 if arguments.passes & RUN_BACKWARD and not is_viterbi else 1
        for index in range(padded_count * padded_count if arguments.transition_counts else 0):
            cast_pointer(counts_address, float64)[index] = 0
        forward_graph = backward_graph = Graph(0, False, False, 0, 0, 0.0)

        for sequence in range(task_bounds[task], task_bounds[task + 1]):
            frame_count = cast_pointer(arguments.lengths, int64)[sequence]
            first_row, step = cast_pointer(arguments.starts, int64)[sequence], 1
            if sequence >= arguments.first_reversed:
                first_row, step = first_row + frame_count - 1, -1
            weight = cast_pointer(arguments.weights, float64)[sequence] if arguments.weights else 1.0
            initial = arguments.initial + sequence * arguments.initial_stride
            final = arguments.final + sequence * arguments.final_stride
            transitions = cast_pointer(arguments.transitions + sequence * arguments.transitions_stride, dtype)
            end_scores = cast_pointer(arguments.end_scores, float64) + sequence * state_count
            transition_counts = arguments.transition_counts
            if transition_counts:
                transition_counts += 8 * state_count**2 * (sequence if arguments.transitions_stride else task)

            for pass_index in range(pass_count):
                is_backward = pass_index == 1
                graph = backward_graph if is_backward else forward_graph
                if arguments.transitions_stride or not graph.address:
                    address = counts_address + (1 + 2 * pass_index) * matrix_size
                    graph = prepare_graph(transitions, state_count, is_backward, address)
                    forward_graph, backward_graph = (forward_graph, graph) if is_backward else (graph, backward_graph)
                offset = (first_row + pass_index * step * (frame_count - 1)) * state_count
                emissions = cast_pointer(arguments.emissions, dtype) + offset
                posteriors = cast_pointer(arguments.frame_outputs, dtype) + offset
                sweep = Sweep(
                    state_count,
                    frame_count,
                    emissions,
                    (-step if is_backward else step) * state_count,
                    boundary,
                    buffers,
                    staging,
                    table,
                    is_backward,
                    posteriors,
                    weight,
                    transition_counts,
                    is_exact,
                )
                if is_backward or arguments.passes & RUN_FORWARD:
                    entry = final if is_backward else initial
                    for state in range(state_count):
                        log_weight = load_boundary_weight(entry, state, arguments.boundary_item_size)
                        boundary[state] = log_weight + emissions[state] if frame_count else -math.inf
                    if frame_count > 1:
                        run_sweep(sweep, graph)
                if is_backward:
                    break

                for state in range(state_count):
                    if not arguments.passes & RUN_FORWARD:
                        boundary[state] = end_scores[state]
                    elif arguments.end_scores:
                        end_scores[state] = boundary[state]
                    boundary[state] += load_boundary_weight(final, state, arguments.boundary_item_size)
                score, best_state = combine_end_scores(boundary, state_count, is_viterbi)
                cast_pointer(arguments.scores, float64)[sequence] = score
                if not arguments.passes & RUN_BACKWARD:
                    break
                if is_viterbi:
                    path = cast_pointer(arguments.frame_outputs, int64) + first_row
                    if math.isfinite(score):
                        trace_path(sweep, graph, best_state, path, step, padded_count)
                    else:
                        for frame in range(frame_count):
                            path[frame * step] = -1
                elif arguments.uniforms:  # the paths are pre-filled with −1
                    if math.isfinite(score):
                        draw_paths(arguments, sweep, graph, first_row)
                    break
                elif math.isfinite(score):
                    for state in range(state_count):
                        posteriors[(frame_count - 1) * sweep.row_stride + state] = boundary[state] * weight
                else:
                    for frame in range(frame_count):
                        for state in range(state_count):
                            posteriors[frame * sweep.row_stride + state] = 0.0 if score < 0 else math.nan
                    break

    return simd.compile_task_loop(run_task, KernelArguments._fields)


@inlined
def combine_end_scores(scores: Pointer, state_count: int, is_viterbi: bool) -> tuple[float, int]:
    """Return the sequence's score and its best last state. Unless `is_viterbi`, turn `scores` into posteriors."""
    maximum, best_state, total = subtract_maximum(scores, state_count), 0, 0.0
    for state in range(state_count):
        best_state = state if scores[state] > scores[best_state] else best_state
    for state in range(state_count):
        scores[state] = (math.nan if math.isnan(scores[state]) else 0.0) if is_viterbi else math.exp(scores[state])
        total += scores[state]
    for state in range(state_count):
        scores[state] /= total
    score = maximum + (total if is_viterbi else math.log(total))
    return -math.inf if score < LOG_ZERO / 2 else score, best_state
