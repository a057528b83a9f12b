"""An ICA step in numba: gather rows, filter them and accumulate, one cache-sized tile at a time; then update.

Matrices are float32 with `stride` values per row, and are padded with zeros to a multiple of `COLUMN_MULTIPLE`.
"""

import math
from typing import Any

import numpy as np
from numba import float32, float64, int64

from gender_torch.ica.cpu import LANE_COUNT, MOMENT_COUNT, TILE_ROW_COUNT, KernelArguments
from gender_torch.ica.prior import MIN_MAGNITUDE, SMOOTHING
from gender_torch.tensors import simd
from gender_torch.tensors.matrix_kernels import Matrix, multiply_matrices
from gender_torch.tensors.simd import allocate_on_stack, cast_pointer, inlined, load_vector, outlined, store_vector

type Pointer = Any
type Vector = Any

LOG2_POLYNOMIAL = simd.fit_polynomial(lambda x: np.log2(x + 1.5), 8)
EXP2_POLYNOMIAL = simd.EXP2_FLOAT32
LOG_2 = math.log(2)


@inlined
def compute_log2(values: Vector) -> Vector:
    exponents = simd.get_exponent(values)
    return exponents + simd.evaluate_polynomial(
        values * simd.compute_power_of_two(0 - exponents) - 1.5, LOG2_POLYNOMIAL
    )


@inlined
def compute_exp2(values: Vector) -> Vector:
    """Return 2 ** `values`, which overflows to infinity."""
    exponents = simd.round_to_integer(values)
    powers = simd.compute_power_of_two(simd.select_greater(exponents, 128, 128, exponents))
    return powers * simd.evaluate_polynomial(values - exponents, EXP2_POLYNOMIAL)


@outlined
def locate_rows(arguments: Any, first_row: int, row_count: int) -> None:
    """Set the `offsets` of `row_count` rows, from their `indices`."""
    offsets, ends = cast_pointer(arguments.offsets, int64) + first_row, cast_pointer(arguments.ends, int64)
    for row in range(row_count):
        offsets[row] = 0
    indices, remaining_count = cast_pointer(arguments.indices, int64) + first_row, arguments.end_count
    while remaining_count > 1:  # a binary search of all rows at once, for the number of ends up to the index
        half = remaining_count >> 1
        for row in range(row_count):
            offsets[row] += half * (ends[offsets[row] + half - 1] <= indices[row])
        remaining_count -= half
    for row in range(row_count):
        offsets[row] = indices[row] * arguments.row_stride + offsets[row] * (arguments.dim - 1)


@outlined
def gather_rows(arguments: Any, offsets: Pointer, row_count: int, tile: Pointer) -> None:
    """Copy the `row_count` rows at `offsets` to `tile`, minus the mean."""
    zeros, dim = simd.make_zero_vector(float32, LANE_COUNT), arguments.dim
    for column in range(0, dim, LANE_COUNT):
        mean = simd.load_prefix(cast_pointer(arguments.mean, float32) + column, dim - column, zeros)
        samples = cast_pointer(arguments.samples, float32) + column
        for row in range(row_count):
            values = simd.load_prefix(samples + offsets[row], dim - column, zeros)
            store_vector(tile + (row * arguments.stride + column), values - mean)


@outlined
def compute_scores(arguments: Any, row_count: int, sources: Pointer, scores: Pointer, next_offsets: Pointer) -> None:
    """`prior.compute_score`, with `SMOOTHING`. Meanwhile the rows at `next_offsets` are loaded from memory."""
    zeros, source_count = simd.make_zero_vector(float32, LANE_COUNT), arguments.source_count
    for column in range(0, source_count, LANE_COUNT):
        exponents = simd.load_prefix(cast_pointer(arguments.exponents, float32) + column, source_count - column, zeros)
        samples = cast_pointer(arguments.samples, float32) + column
        for row in range(row_count):  # two short loops overlap more of their iterations than one long loop
            offset = row * arguments.stride + column
            values = load_vector(sources + offset, zeros)
            store_vector(scores + offset, compute_log2(values * values + SMOOTHING**2) * (exponents * 0.5 - 1))
            simd.prefetch_line(samples + next_offsets[row])
        for row in range(row_count):
            offset = row * arguments.stride + column
            powers = compute_exp2(load_vector(scores + offset, zeros))
            store_vector(scores + offset, powers * load_vector(sources + offset, zeros))
            simd.prefetch_line(samples + (next_offsets[row] + LANE_COUNT - 1))


@outlined
def accumulate_moments(arguments: Any, row_count: int, sources: Pointer, scratch: Pointer, moments: Pointer) -> None:
    """Add the sums of `prior.compute_moments` and `measures.compute_raw_moments` to the float64 `moments`."""
    zeros, source_count = simd.make_zero_vector(float32, LANE_COUNT), arguments.source_count
    totals = allocate_on_stack(zeros, MOMENT_COUNT)
    for column in range(0, source_count, LANE_COUNT):
        exponents = simd.load_prefix(cast_pointer(arguments.exponents, float32) + column, source_count - column, zeros)
        for index in range(MOMENT_COUNT):
            store_vector(totals + index * LANE_COUNT, zeros)
        for row in range(row_count):
            offset = row * arguments.stride + column
            values = load_vector(sources + offset, zeros)
            store_vector(scratch + offset, compute_log2(simd.get_maximum(MIN_MAGNITUDE**2, values * values)) * 0.5)
        for row in range(row_count):
            offset = row * arguments.stride + column
            values, logs = load_vector(sources + offset, zeros), load_vector(scratch + offset, zeros)
            term = compute_exp2(logs * exponents)
            for index in range(MOMENT_COUNT):
                store_vector(totals + index * LANE_COUNT, load_vector(totals + index * LANE_COUNT, zeros) + term)
                term = term * (logs * LOG_2) if index < 2 else values if index == 2 else term * values
        for index in range(MOMENT_COUNT):
            for lane in range(LANE_COUNT):
                moments[index * arguments.stride + column + lane] += totals[index * LANE_COUNT + lane]


@outlined
def update_filters(arguments: Any) -> None:
    """`Infomax._update_filters`, with the sum of the products of `arguments.summed_task_count` tasks."""
    dim, source_count, stride = arguments.dim, arguments.source_count, arguments.stride
    zeros, rate = simd.make_zero_vector(float32, LANE_COUNT), cast_pointer(arguments.rate, float32)[0]
    products, filters = cast_pointer(arguments.workspaces, float32), cast_pointer(arguments.filters, float32)
    padded_filters = cast_pointer(arguments.update_workspace, float32)
    changes = padded_filters + stride * stride
    for task in range(1, arguments.summed_task_count):
        others = products + task * (2 * stride + 3 * TILE_ROW_COUNT) * stride
        for offset in range(0, source_count * stride, LANE_COUNT):
            store_vector(products + offset, load_vector(products + offset, zeros) + load_vector(others + offset, zeros))
    for source in range(source_count):
        row, gain = products + source * stride, float32(4) * cast_pointer(arguments.exponents, float32)[source]
        factor = min(max(gain, float32(1)), float32(8)) * rate / row[source]
        row[source] = 0
        for column in range(0, dim, LANE_COUNT):
            store_vector(row + column, load_vector(row + column, zeros) * factor)
            values = simd.load_prefix(filters + (source * dim + column), dim - column, zeros)
            store_vector(padded_filters + (source * stride + column), values)
    left, right = Matrix(products, stride, 1), Matrix(padded_filters, stride, 1)
    multiply_matrices(left, right, Matrix(changes, stride, 1), (source_count, source_count, dim), False)
    for source in range(source_count):
        for column in range(0, dim, LANE_COUNT):
            offset = source * stride + column
            values = load_vector(padded_filters + offset, zeros) - load_vector(changes + offset, zeros)
            simd.store_prefix(filters + (source * dim + column), dim - column, values)


@outlined
def compute_statistics(arguments: Any, task: int) -> None:
    dim, source_count, stride = arguments.dim, arguments.source_count, arguments.stride
    zeros = simd.make_zero_vector(float32, LANE_COUNT)
    products = cast_pointer(arguments.workspaces, float32) + task * (2 * stride + 3 * TILE_ROW_COUNT) * stride
    transposed_filters = products + stride * stride
    tile = transposed_filters + stride * stride
    sources, scores = tile + TILE_ROW_COUNT * stride, tile + 2 * TILE_ROW_COUNT * stride
    moments = cast_pointer(arguments.moments, float64) + task * MOMENT_COUNT * stride
    filters = cast_pointer(arguments.filters, float32)
    for source in range(source_count):
        for column in range(dim):
            transposed_filters[column * stride + source] = filters[source * dim + column]
    for offset in range(0, source_count * stride, LANE_COUNT):
        store_vector(products + offset, zeros)
    start = arguments.row_count * task // arguments.task_count
    stop = arguments.row_count * (task + 1) // arguments.task_count
    locate_rows(arguments, start, min(TILE_ROW_COUNT, stop - start))
    for first_row in range(start, stop, TILE_ROW_COUNT):
        row_count, offsets = min(TILE_ROW_COUNT, stop - first_row), cast_pointer(arguments.offsets, int64) + first_row
        next_row_count = min(TILE_ROW_COUNT, stop - first_row - row_count)
        locate_rows(arguments, first_row + row_count, next_row_count)
        gather_rows(arguments, offsets, row_count, tile)
        source_matrix, shape = Matrix(sources, stride, 1), (row_count, dim, source_count)
        multiply_matrices(Matrix(tile, stride, 1), Matrix(transposed_filters, stride, 1), source_matrix, shape, False)
        if arguments.computes_products:
            compute_scores(arguments, row_count, sources, scores, offsets + next_row_count)
            shape = source_count, row_count, source_count
            multiply_matrices(Matrix(scores, 1, stride), source_matrix, Matrix(products, stride, 1), shape, True)
        if arguments.moments:
            accumulate_moments(arguments, row_count, sources, scores, moments)


@simd.merged
def run_task(arguments: Any, task: int) -> None:
    if arguments.summed_task_count:
        update_filters(arguments)
    else:
        compute_statistics(arguments, task)


def compile_kernel() -> Any:
    """Compile the kernel that takes `KernelArguments`."""
    return simd.compile_task_loop(run_task, KernelArguments._fields)
