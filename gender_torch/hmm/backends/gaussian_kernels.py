"""Scores and moments of diagonal Gaussian mixtures in numba, on float32 frames. `hmm/densities.py` is the reference.

Both read each frame once, in blocks of `GAUSSIAN_BLOCK_SIZE`, and keep their intermediate values in the level-1 cache.
Scores have a frame in each SIMD lane. Moments have a dimension in each, and skip a Gaussian with no weight in a block.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.core import cgutils

from gender_torch.hmm.backends.cpu_arguments import GAUSSIAN_BLOCK_SIZE as BLOCK_SIZE
from gender_torch.hmm.backends.cpu_arguments import GAUSSIAN_GROUP_SIZE as GROUP_SIZE
from gender_torch.hmm.backends.cpu_arguments import MAX_GAUSSIAN_DIM, MOMENT_LANE_COUNT, GaussianArguments
from gender_torch.hmm.backends.cpu_kernels import LOG_2, Pointer, Vector, compute_scaled_exponential
from gender_torch.hmm.backends.protocol import LOG_ZERO, MIN_FRAME_WEIGHT
from gender_torch.tensors import simd
from gender_torch.tensors.simd import broadcast_scalar, cast_pointer, inlined, load_vector, merged, store_vector

PREFETCH_DISTANCE = 2 * BLOCK_SIZE  # frames
TILE_SIZE = 8  # rows and columns that are transposed at once
# A near-minimax polynomial for log(1.5 + x) on [−0.5, 0.5], highest power first, accurate to float32.
LOG_COEFFICIENTS = tuple(
    np.polynomial.Chebyshev.interpolate(lambda x: np.log(1.5 + x), 8, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
)


@simd.intrinsic
def prefetch_line(typing_context: Any, pointer: Any) -> Any:
    """Start loading the cache line at `pointer`, which may be invalid. The CPU's own prefetcher misses short bursts."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = [builder.bitcast(values[0], cgutils.voidptr_t), *map(simd.INT32, (0, 3, 1))]  # a read of data
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), arguments)

    return types.none(pointer), emit_code


@inlined
def compute_logarithm(values: Vector) -> Vector:
    exponents = simd.get_exponent(values)
    mantissas = values * simd.compute_power_of_two(0 - exponents)
    return simd.evaluate_polynomial(mantissas - 1.5, LOG_COEFFICIENTS) + exponents * LOG_2


@inlined
def transpose_frames(frames: Pointer, frame_count: int, dim: int, columns: Pointer) -> None:
    """Write `frames` (frame_count, dim) to `columns` (dim, BLOCK_SIZE). The last frame fills the remaining lanes."""
    zeros = simd.make_zero_vector(float32, TILE_SIZE)
    tile = simd.allocate_on_stack(zeros, TILE_SIZE)
    for first_frame in range(0, BLOCK_SIZE, TILE_SIZE):
        for first_column in range(0, dim, TILE_SIZE):
            for row in range(TILE_SIZE):
                source = frames + (min(first_frame + row, frame_count - 1) * dim + first_column)
                store_vector(tile + row * TILE_SIZE, simd.load_prefix(source, dim - first_column, zeros))
            simd.transpose_vectors(tile, zeros)
            for row in range(TILE_SIZE):
                target = columns + ((first_column + row) * BLOCK_SIZE + first_frame)
                store_vector(target, load_vector(tile + row * TILE_SIZE, zeros))


@inlined
def compute_log_densities(arguments: Any, frames: Pointer, columns: Pointer, densities: Pointer, like: Vector) -> None:
    """densities[g] = constants[g] − Σ (columns[d] × scales[g, d] + shifts[g, d])², for each Gaussian g."""
    coefficients, constants = cast_pointer(arguments.coefficients, like), cast_pointer(arguments.constants, like)
    totals = simd.allocate_on_stack(like, GROUP_SIZE)
    for first in range(0, arguments.class_count * arguments.state_count * arguments.mixture_size, GROUP_SIZE):
        for index in range(GROUP_SIZE):
            store_vector(totals + index * BLOCK_SIZE, like)
        for column in range(arguments.dim):
            prefetch_line(frames + (PREFETCH_DISTANCE * arguments.dim + column * BLOCK_SIZE))
            values = load_vector(columns + column * BLOCK_SIZE, like)
            for index in range(GROUP_SIZE):
                distances, total = (
                    values * coefficients[index] + coefficients[GROUP_SIZE + index],
                    totals + index * BLOCK_SIZE,
                )
                store_vector(total, load_vector(total, like) + distances * distances)
            coefficients += 2 * GROUP_SIZE
        for index in range(GROUP_SIZE):
            log_densities = constants[first + index] - load_vector(totals + index * BLOCK_SIZE, like)
            store_vector(densities + (first + index) * BLOCK_SIZE, log_densities)


@inlined
def combine_mixture(densities: Pointer, mixture_size: int, like: Vector) -> Vector:
    """Return the log of the sum of one state's `densities`, and replace their logarithms by responsibilities."""
    if mixture_size == 1:
        scores = load_vector(densities, like)
        store_vector(densities, broadcast_scalar(1, like))
        return scores
    peaks, totals = broadcast_scalar(LOG_ZERO, like), like
    for index in range(0, mixture_size * BLOCK_SIZE, BLOCK_SIZE):
        peaks = simd.get_maximum(load_vector(densities + index, like), peaks)
    for index in range(0, mixture_size * BLOCK_SIZE, BLOCK_SIZE):
        values = compute_scaled_exponential(load_vector(densities + index, like) - peaks, False)
        store_vector(densities + index, values)
        totals += values
    normalizers = 1 / simd.get_maximum(1, totals)
    for index in range(0, mixture_size * BLOCK_SIZE, BLOCK_SIZE):
        store_vector(densities + index, load_vector(densities + index, like) * normalizers)
    return compute_logarithm(totals) + peaks


@inlined
def score_block(
    arguments: Any, first_frame: int, frame_count: int, densities: Pointer, columns: Pointer, like: Vector
) -> None:
    """Write the scores of one block of frames, and leave their responsibilities in `densities`."""
    state_count, mixture_size = arguments.state_count, arguments.mixture_size
    lanes = simd.allocate_on_stack(like, 1)
    frames = cast_pointer(arguments.frames, like) + first_frame * arguments.dim
    transpose_frames(frames, frame_count, arguments.dim, columns)
    compute_log_densities(arguments, frames, columns, densities, like)
    for class_index in range(arguments.class_count):
        scores = (
            cast_pointer(arguments.scores, like) + (class_index * arguments.frame_count + first_frame) * state_count
        )
        for state in range(state_count):
            store_vector(lanes, combine_mixture(densities, mixture_size, like))
            densities += mixture_size * BLOCK_SIZE
            for frame in range(frame_count):
                scores[frame * state_count + state] = lanes[frame]


@inlined
def add_weighted_moments(rows: Pointer, weights: Pointer, padded_dim: int, moments: Pointer) -> None:
    """Add the weighted sums of `rows` (BLOCK_SIZE, padded_dim) and of their squares to `moments` (2, padded_dim)."""
    zeros = simd.make_zero_vector(float32, MOMENT_LANE_COUNT)
    for column in range(0, padded_dim, MOMENT_LANE_COUNT):
        sums = squares = zeros
        for frame in range(BLOCK_SIZE):
            values = load_vector(rows + (frame * padded_dim + column), zeros)
            products = values * weights[frame]
            sums, squares = sums + products, squares + products * values
        store_vector(moments + column, load_vector(moments + column, zeros) + sums)
        store_vector(moments + (padded_dim + column), load_vector(moments + (padded_dim + column), zeros) + squares)


@inlined
def accumulate_block(
    arguments: Any,
    task: int,
    first_frame: int,
    frame_count: int,
    responsibilities: Pointer,
    rows: Pointer,
    like: Vector,
) -> None:
    """Add the moments of one block of frames to those of `task`."""
    dim, state_count, zeros = arguments.dim, arguments.state_count, simd.make_zero_vector(float32, MOMENT_LANE_COUNT)
    padded_dim = (dim + MOMENT_LANE_COUNT - 1) & -MOMENT_LANE_COUNT
    frames = cast_pointer(arguments.frames, like) + first_frame * dim
    for column in range(0, dim, MOMENT_LANE_COUNT):
        center = simd.load_prefix(cast_pointer(arguments.center, like) + column, dim - column, zeros)
        for frame in range(BLOCK_SIZE):
            for offset in range(0, MOMENT_LANE_COUNT, BLOCK_SIZE):
                prefetch_line(frames + ((PREFETCH_DISTANCE + frame) * dim + column + offset))
            values = simd.load_prefix(frames + (min(frame, frame_count - 1) * dim + column), dim - column, zeros)
            store_vector(rows + (frame * padded_dim + column), values - center)
    row_size, lanes = BLOCK_SIZE + 2 * padded_dim, simd.allocate_on_stack(like, 1)
    moments = cast_pointer(arguments.moments, like) + task * state_count * arguments.mixture_size * row_size
    for state in range(state_count):
        column_start = cast_pointer(arguments.occupancy, like) + (first_frame * state_count + state)
        for frame in range(BLOCK_SIZE):
            lanes[frame] = column_start[frame * state_count] if frame < frame_count else float32(0)
        prefetch_line(column_start + (PREFETCH_DISTANCE * state_count + state * (BLOCK_SIZE - 1)))
        occupancy = load_vector(lanes, like)
        occupancy = simd.select_greater(MIN_FRAME_WEIGHT, occupancy, 0, occupancy)
        for _ in range(arguments.mixture_size):
            prefetch_line(responsibilities + arguments.responsibilities_stride // 2)  # two blocks of float32
            weights = occupancy * load_vector(responsibilities, like)
            weights = simd.select_greater(MIN_FRAME_WEIGHT, weights, 0, weights)
            if simd.reduce_sum(weights) != 0:
                store_vector(lanes, weights)
                store_vector(moments, load_vector(moments, like) + weights)
                add_weighted_moments(rows, lanes, padded_dim, moments + BLOCK_SIZE)
            responsibilities += BLOCK_SIZE
            moments += row_size


def compile_kernel() -> Any:
    """Compile the kernel, which computes the moments if they are requested, and else the scores."""

    @merged
    def run_task(arguments: Any, task: int) -> None:
        like, first_frame = simd.make_zero_vector(float32, BLOCK_SIZE), task * arguments.task_frame_count
        buffer = simd.allocate_on_stack(like, MAX_GAUSSIAN_DIM)  # once for all blocks, because it is zero-filled
        for frame in range(
            first_frame, min(arguments.frame_count, first_frame + arguments.task_frame_count), BLOCK_SIZE
        ):
            frame_count = min(BLOCK_SIZE, arguments.frame_count - frame)
            block_index = frame // BLOCK_SIZE if arguments.keeps_responsibilities else task
            densities = cast_pointer(arguments.responsibilities + block_index * arguments.responsibilities_stride, like)
            if arguments.moments:
                accumulate_block(arguments, task, frame, frame_count, densities, buffer, like)
            else:
                score_block(arguments, frame, frame_count, densities, buffer, like)

    return simd.compile_task_loop(run_task, GaussianArguments._fields)
