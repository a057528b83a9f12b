"""Likelihoods and posteriors of wide batches on one graph, in numba, with a sequence in each SIMD lane.

This is `cpu_kernels` transposed, on the same scaled and extended probabilities. No lane is spent on padding states, no
step reduces across lanes, and each transition weight is loaded once for `WIDE_LANE_COUNT` sequences.
A row is one vector for each state. The exponents of an extended row lie `Graph.gap` values after its mantissas.
"""

import math
from typing import Any, NamedTuple

import numba
from numba import float64, int64

from gender_torch.hmm.backends.cpu_arguments import WIDE_LANE_COUNT as LANE_COUNT
from gender_torch.hmm.backends.cpu_arguments import KernelArguments
from gender_torch.hmm.backends.cpu_kernels import (
    LOG_2,
    NORMALIZATION_INTERVAL,
    RESCALED_EXPONENT,
    Pointer,
    Vector,
    analyze_graph,
    compute_scaled_exponential,
    exponentiate_graph,
    load_boundary_weight,
    split_exponential,
    subtract_maximum,
)
from gender_torch.hmm.backends.protocol import LOG_ZERO
from gender_torch.tensors import simd
from gender_torch.tensors.simd import (
    broadcast_scalar,
    cast_pointer,
    compute_power_of_two,
    get_maximum,
    inlined,
    load_vector,
    merged,
    outlined,
    store_vector,
)

TARGET_BLOCK_SIZE = 8  # sums that a scaled step keeps in registers


class Graph(NamedTuple):
    """Probabilities (source, padded target). Extended ones are followed by their exponents."""

    address: int
    state_count: int
    is_extended: bool
    first_offset: int  # the range of source − target
    last_offset: int
    gap: int


class Group(NamedTuple):
    """Up to `LANE_COUNT` consecutive sequences."""

    first_sequence: int
    sequence_count: int
    frame_count: int  # of the longest
    lengths: Pointer  # int64 (2, LANE_COUNT): the frame counts, then the offsets in the emissions
    log_scales: Pointer  # float64 (LANE_COUNT,): what has been taken off the emissions
    scratch: Pointer  # float64, for a few vectors or one value per state
    tables: int  # address of the emission factors, the forward rows and one predicted row


@inlined
def get_padded_count(state_count: int) -> int:
    return (state_count + TARGET_BLOCK_SIZE - 1) & -TARGET_BLOCK_SIZE


@inlined
def get_row_size(graph: Graph) -> int:
    return graph.state_count * LANE_COUNT


@inlined
def transpose_graph(graph: Graph, address: int) -> Graph:
    return Graph(address, graph.state_count, graph.is_extended, -graph.last_offset, -graph.first_offset, graph.gap)


@outlined
def pack_graph(transitions: Pointer, is_transposed: bool, log_scale: float, graph: Graph, like: Vector) -> None:
    state_count, padded_count = graph.state_count, get_padded_count(graph.state_count)
    logs, size = cast_pointer(graph.address, float64), state_count * padded_count
    for source in range(state_count):
        for target in range(padded_count):
            index = target * state_count + source if is_transposed else source * state_count + target
            logs[source * padded_count + target] = transitions[index] - log_scale if target < state_count else LOG_ZERO
    exponentiate_graph(graph, size, simd.make_zero_vector(float64, LANE_COUNT), like)


@inlined
def apply_transitions(row: Pointer, predicted: Pointer, graph: Graph, like: Vector) -> None:
    """predicted = row × transitions."""
    state_count, padded_count = graph.state_count, get_padded_count(graph.state_count)
    weights, gap = cast_pointer(graph.address, like), graph.gap
    if not graph.is_extended:
        for first in range(0, state_count, TARGET_BLOCK_SIZE):
            totals = simd.allocate_on_stack(like, TARGET_BLOCK_SIZE)
            for index in range(TARGET_BLOCK_SIZE):
                store_vector(totals + index * LANE_COUNT, broadcast_scalar(0, like))
            for source in range(state_count):
                values = load_vector(row + source * LANE_COUNT, like)
                for index in range(TARGET_BLOCK_SIZE):
                    products = values * weights[source * padded_count + first + index]
                    store_vector(totals + index * LANE_COUNT, load_vector(totals + index * LANE_COUNT, like) + products)
            for index in range(TARGET_BLOCK_SIZE):
                store_vector(predicted + (first + index) * LANE_COUNT, load_vector(totals + index * LANE_COUNT, like))
        return
    weight_exponents = weights + state_count * padded_count
    for target in range(state_count):
        sources = range(max(0, target + graph.first_offset), min(state_count, target + graph.last_offset + 1))
        peaks, total = broadcast_scalar(-math.inf, like), broadcast_scalar(0, like)
        for source in sources:
            exponents = load_vector(row + (gap + source * LANE_COUNT), like)
            peaks = get_maximum(exponents + weight_exponents[source * padded_count + target], peaks)
        for source in sources:
            exponents = load_vector(row + (gap + source * LANE_COUNT), like)
            powers = compute_power_of_two(exponents + weight_exponents[source * padded_count + target] - peaks)
            total += load_vector(row + source * LANE_COUNT, like) * weights[source * padded_count + target] * powers
        store_vector(predicted + target * LANE_COUNT, total)
        store_vector(predicted + (gap + target * LANE_COUNT), peaks)


@inlined
def restart_lanes(predicted: Pointer, lengths: Vector, max_length: float, graph: Graph, like: Vector) -> None:
    """Set `predicted` to one in the lanes whose length is at most `max_length`."""
    for index in range(0, get_row_size(graph), LANE_COUNT):
        store_vector(
            predicted + index, simd.select_greater(lengths, max_length, load_vector(predicted + index, like), 1)
        )
        if graph.is_extended:
            exponents = predicted + (graph.gap + index)
            store_vector(exponents, simd.select_greater(lengths, max_length, load_vector(exponents, like), 0))


@inlined
def apply_emissions(
    predicted: Pointer, factors: Pointer, row: Pointer, frame: int, graph: Graph, like: Vector
) -> Vector:
    """row = predicted × factors. Return the exponents of the powers of two by which the lanes were divided."""
    gap, shifts = graph.gap, broadcast_scalar(0, like)
    if not graph.is_extended:
        shifts = simd.get_exponent(load_vector(predicted, like)) - RESCALED_EXPONENT
    for index in range(0, get_row_size(graph), LANE_COUNT):
        values = load_vector(predicted + index, like) * load_vector(factors + index, like)
        if graph.is_extended:
            exponents = load_vector(predicted + (gap + index), like) + load_vector(factors + (gap + index), like)
            if frame % NORMALIZATION_INTERVAL == 0:
                exponents += simd.get_exponent(values)
                values = values * compute_power_of_two(0 - simd.get_exponent(values))
            store_vector(row + (gap + index), exponents)
        else:
            values = values * compute_power_of_two(0 - shifts)
        store_vector(row + index, values)
    return shifts


@inlined
def align_row(row: Pointer, aligned: Pointer, graph: Graph, like: Vector) -> tuple[Vector, Vector]:
    """Write the mantissas of `row` for one exponent per lane to `aligned`. Return their sums, and those exponents."""
    totals, peaks = broadcast_scalar(0, like), broadcast_scalar(-math.inf if graph.is_extended else 0.0, like)
    for index in range(0, get_row_size(graph) if graph.is_extended else 0, LANE_COUNT):
        peaks = get_maximum(load_vector(row + (graph.gap + index), like), peaks)
    for index in range(0, get_row_size(graph), LANE_COUNT):
        values = load_vector(row + index, like)
        if graph.is_extended:
            values = values * compute_power_of_two(load_vector(row + (graph.gap + index), like) - peaks)
        store_vector(aligned + index, values)
        totals += values
    return totals, peaks


@inlined
def locate_lane(arguments: Any, table: Pointer, group: Group, lane: int) -> tuple[Pointer, int]:
    """Return where a lane's sequence starts in `table` (row_count, state_count), and its number of values."""
    return table + group.lengths[LANE_COUNT + lane], group.lengths[lane] * arguments.state_count


@inlined
def prepare_factors(
    arguments: Any, group: Group, graph: Graph, is_exact: bool, input_like: Vector, like: Vector
) -> None:
    """Transpose the emissions into the first table, add the initial and final weights, and exponentiate them."""
    state_count, row_size, factors = graph.state_count, get_row_size(graph), cast_pointer(group.tables, like)
    emissions = cast_pointer(arguments.emissions, input_like)
    tile, zeros = simd.allocate_on_stack(input_like, LANE_COUNT), broadcast_scalar(0, input_like)
    for first in range(0, group.frame_count * state_count, LANE_COUNT):
        for lane in range(LANE_COUNT):
            source, size = locate_lane(arguments, emissions, group, lane)
            store_vector(tile + lane * LANE_COUNT, simd.load_prefix(source + first, size - first, zeros))
        simd.transpose_vectors(tile, input_like)
        for index in range(0, LANE_COUNT**2, LANE_COUNT):
            store_vector(factors + (first * LANE_COUNT + index), load_vector(tile + index, like))
    for lane in range(LANE_COUNT):
        sequence, length, column = group.first_sequence + lane, group.lengths[lane], factors + lane
        source = locate_lane(arguments, emissions, group, lane)[0]
        group.log_scales[lane] = 0
        for boundary in range(min(length, 2)):
            frame = boundary * (length - 1)
            initial = arguments.initial + sequence * arguments.initial_stride if frame == 0 else 0
            final = arguments.final + sequence * arguments.final_stride if frame == length - 1 else 0
            for state in range(state_count):
                group.scratch[state] = (
                    source[frame * state_count + state]
                    + load_boundary_weight(initial, state, arguments.boundary_item_size)
                    + load_boundary_weight(final, state, arguments.boundary_item_size)
                )
            group.log_scales[lane] += subtract_maximum(group.scratch, state_count)
            for state in range(state_count):
                column[frame * row_size + state * LANE_COUNT] = group.scratch[state]

    gap, log_scales = graph.gap, load_vector(group.log_scales, simd.make_zero_vector(float64, LANE_COUNT))
    for frame in range(group.frame_count):
        row, peaks = factors + frame * row_size, broadcast_scalar(LOG_ZERO, like)
        if graph.is_extended:
            for index in range(0, get_row_size(graph), LANE_COUNT):
                mantissas, exponents = split_exponential(load_vector(row + index, like), is_exact)
                store_vector(row + index, mantissas)
                store_vector(row + (gap + index), exponents)
            continue
        for index in range(0, get_row_size(graph), LANE_COUNT):
            peaks = get_maximum(load_vector(row + index, like), peaks)
        log_scales += peaks
        for index in range(0, get_row_size(graph), LANE_COUNT):
            logs = get_maximum(LOG_ZERO, load_vector(row + index, like)) - peaks
            store_vector(row + index, compute_scaled_exponential(logs, is_exact))
    store_vector(group.log_scales, log_scales)


@inlined
def run_forward_pass(
    group: Group, graph: Graph, stores_rows: bool, log_scale: float, scores: Pointer, like: Vector
) -> None:
    """Write the group's `scores`. `log_scale` was taken off every transition."""
    row_size, factors = get_row_size(graph), cast_pointer(group.tables, like)
    row = factors + group.frame_count * row_size
    predicted, shifts, min_length = row + group.frame_count * row_size, broadcast_scalar(0, like), group.frame_count
    for lane in range(group.sequence_count):
        scores[lane], min_length = -math.inf, min(min_length, group.lengths[lane])
    restart_lanes(predicted, broadcast_scalar(0, like), 0, graph, like)
    for frame in range(group.frame_count):
        if frame:
            apply_transitions(row, predicted, graph, like)
            row += row_size * stores_rows
        shifts += apply_emissions(predicted, factors + frame * row_size, row, frame, graph, like)
        if frame + 1 >= min_length:
            totals, exponents = align_row(row, predicted, graph, like)
            store_vector(group.scratch, totals)
            store_vector(group.scratch + LANE_COUNT, exponents + shifts)
            for lane in range(group.sequence_count):
                if group.lengths[lane] == frame + 1:
                    score = math.log(group.scratch[lane]) + group.scratch[LANE_COUNT + lane] * LOG_2
                    score += group.log_scales[lane] + frame * log_scale
                    scores[lane] = -math.inf if score < LOG_ZERO / 2 else score


@inlined
def run_backward_pass(group: Group, graph: Graph, like: Vector) -> None:
    """Replace the mantissas of the forward rows by the posteriors, and the factors by the backward rows."""
    row_size, gap, factors = get_row_size(graph), graph.gap, cast_pointer(group.tables, like)
    predicted, min_length = factors + 2 * group.frame_count * row_size, group.frame_count
    for lane in range(LANE_COUNT):
        group.scratch[lane], min_length = group.lengths[lane], min(min_length, group.lengths[lane])
    lengths = load_vector(group.scratch, like)
    for frame in range(group.frame_count - 1, -1, -1):
        row, forward_row = factors + frame * row_size, factors + (group.frame_count + frame) * row_size
        if frame + 1 < group.frame_count:
            apply_transitions(row + row_size, predicted, graph, like)
        if frame + 1 >= min_length:
            restart_lanes(predicted, lengths, frame + 1, graph, like)
        apply_emissions(predicted, row, row, frame, graph, like)
        for index in range(0, row_size, LANE_COUNT):
            products = load_vector(forward_row + index, like) * load_vector(predicted + index, like)
            store_vector(forward_row + index, products)
            if graph.is_extended:
                exponents = load_vector(forward_row + (gap + index), like)
                store_vector(forward_row + (gap + index), exponents + load_vector(predicted + (gap + index), like))
        normalizers = 1 / align_row(forward_row, forward_row, graph, like)[0]
        for index in range(0, get_row_size(graph), LANE_COUNT):
            store_vector(forward_row + index, load_vector(forward_row + index, like) * normalizers)


@inlined
def store_posteriors(
    arguments: Any, group: Group, graph: Graph, scores: Pointer, input_like: Vector, like: Vector
) -> None:
    """Transpose the posteriors into the output: zero for an impossible sequence, and NaN for one that scores NaN."""
    outputs, tile = cast_pointer(arguments.frame_outputs, input_like), simd.allocate_on_stack(input_like, LANE_COUNT)
    posteriors = cast_pointer(group.tables, like) + group.frame_count * get_row_size(graph)
    for first in range(0, group.frame_count * graph.state_count, LANE_COUNT):
        for index in range(0, LANE_COUNT**2, LANE_COUNT):
            store_vector(tile + index, load_vector(posteriors + (first * LANE_COUNT + index), like))
        simd.transpose_vectors(tile, input_like)
        for lane in range(LANE_COUNT):
            target, size = locate_lane(arguments, outputs, group, lane)
            simd.store_prefix(target + first, size - first, load_vector(tile + lane * LANE_COUNT, input_like))
    for lane in range(group.sequence_count):
        target, size = locate_lane(arguments, outputs, group, lane)
        for index in range(0 if math.isfinite(scores[lane]) else size):
            target[index] = 0.0 if scores[lane] < 0 else math.nan


def compile_kernel(dtype_name: str) -> Any:
    """Compile the kernel for shared transitions. It computes scores, and posteriors if they are requested."""
    dtype, is_exact = getattr(numba, dtype_name), dtype_name == "float64"

    @inlined
    def run_groups(arguments: Any, task: int, graph: Graph, log_scale: float, like: Vector) -> None:
        padded_count, task_bounds = get_padded_count(graph.state_count), cast_pointer(arguments.task_bounds, int64)
        graph_size, transitions = 16 * padded_count**2, cast_pointer(arguments.transitions, dtype)
        transposed = transpose_graph(graph, graph.address + graph_size)
        pack_graph(transitions, False, log_scale, graph, like)
        if arguments.frame_outputs:
            pack_graph(transitions, True, log_scale, transposed, like)
        lengths, input_like = (
            cast_pointer(graph.address + 2 * graph_size, int64),
            simd.make_zero_vector(dtype, LANE_COUNT),
        )
        log_scales = cast_pointer(graph.address + 2 * graph_size, float64) + 2 * LANE_COUNT
        tables = graph.address + 2 * graph_size + 8 * (5 * LANE_COUNT + padded_count)
        for first in range(task_bounds[task], task_bounds[task + 1], LANE_COUNT):
            sequence_count, frame_count = min(LANE_COUNT, task_bounds[task + 1] - first), 0
            for lane in range(LANE_COUNT):
                length = cast_pointer(arguments.lengths, int64)[first + lane] if lane < sequence_count else 0
                lengths[lane], frame_count = length, max(frame_count, length)
                first_row = cast_pointer(arguments.starts, int64)[first + lane] if length else 0
                lengths[LANE_COUNT + lane] = first_row * graph.state_count
            group = Group(first, sequence_count, frame_count, lengths, log_scales, log_scales + LANE_COUNT, tables)
            scores = cast_pointer(arguments.scores, float64) + first
            prepare_factors(arguments, group, graph, is_exact, input_like, like)
            run_forward_pass(group, graph, arguments.frame_outputs != 0, log_scale, scores, like)
            if arguments.frame_outputs:
                run_backward_pass(group, transposed, like)
                store_posteriors(arguments, group, graph, scores, input_like, like)

    @merged
    def run_task(arguments: Any, task: int) -> None:
        state_count, address = arguments.state_count, cast_pointer(arguments.workspaces, int64)[task]
        is_scaled, first, last, log_scale = analyze_graph(cast_pointer(arguments.transitions, dtype), state_count, True)
        if is_scaled:
            graph = Graph(address, state_count, False, first, last, 0)
            run_groups(arguments, task, graph, log_scale, simd.make_zero_vector(dtype, LANE_COUNT))
        else:
            task_bounds, max_length = cast_pointer(arguments.task_bounds, int64), 0
            for sequence in range(task_bounds[task], task_bounds[task + 1]):
                max_length = max(max_length, cast_pointer(arguments.lengths, int64)[sequence])
            gap = (2 * max_length * state_count + get_padded_count(state_count)) * LANE_COUNT
            graph = Graph(address, state_count, True, first, last, gap)
            run_groups(arguments, task, graph, log_scale, simd.make_zero_vector(float64, LANE_COUNT))

    return simd.compile_task_loop(run_task, KernelArguments._fields)
