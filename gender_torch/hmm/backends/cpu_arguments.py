"""The argument block and the memory layout that the CPU backend and its kernels share. Does not import numba."""

from typing import NamedTuple

DEPENDENCIES = "cpu_arguments", "cpu_kernels", "protocol"  # modules that every kernel's code depends on
MIN_PARALLEL_SCORE_COUNT = 1 << 15  # scores from which a call is divided among threads
TASKS_PER_THREAD = 4
MAX_LANE_COUNT = 16  # more states than half of this are processed in blocks of this many
WIDE_LANE_COUNT = 8  # sequences that the kernel for wide batches processes at once
MAX_SMALL_SCORE_COUNT = 1 << 17  # emission scores below which no sequence is divided among threads
RUN_FORWARD, RUN_BACKWARD = 1, 2  # bits of `passes`
ROW_BUFFER_SIZE = 10  # float64 values of workspace per padded state, for the rows and their margins
STAGED_SCORE_COUNT = 512  # emissions that are exponentiated at once
GRAPH_BUFFER_COUNT = 5  # matrices of workspace: mantissas and exponents for each direction, and the counts
GAUSSIAN_BLOCK_SIZE = 16  # frames that the Gaussian kernel processes at once
GAUSSIAN_GROUP_SIZE = 5  # Gaussians whose log densities it keeps in registers
MOMENT_LANE_COUNT = 32  # dimensions whose moments it keeps in registers
MAX_GAUSSIAN_DIM = 256  # a block of frames is on its stack


class KernelArguments(NamedTuple):
    """int64 values. Arrays are given by address, and an output whose address is 0 is not computed."""

    next_task: int  # shared by the threads, which increment it
    task_count: int
    task_bounds: int  # (task_count + 1,): task i has the sequences from task_bounds[i] up to task_bounds[i + 1]
    passes: int
    state_count: int
    first_reversed: int  # sequences from this index on are read from their last row to their first
    emissions: int
    starts: int
    lengths: int
    transitions: int
    transitions_stride: int  # bytes between sequences; 0 if they share the weights
    boundary_item_size: int  # bytes in each initial and final weight
    initial: int
    initial_stride: int
    final: int  # 0 for zeros
    final_stride: int
    workspaces: int  # (task_count,) addresses of rows, then graphs, then a table of forward scores or backpointers
    scores: int  # float64 (sequence_count,)
    end_scores: int  # float64 (sequence_count, state_count); an input without RUN_FORWARD
    frame_outputs: int  # posteriors (row_count, state_count), or int64 paths (sample_count or 1, row_count)
    weights: int  # float64 (sequence_count,), which multiply the counts
    transition_counts: int  # float64 (task_count if transitions are shared else sequence_count, source, target)
    uniforms: int  # float64 (sample_count, row_count) in [0, 1), with which the backward pass draws paths instead
    sample_count: int
    row_count: int


class GaussianArguments(NamedTuple):
    """int64 values. Arrays are float32, and given by address. Gaussians are ordered by class, state and mixture."""

    next_task: int
    task_count: int
    task_frame_count: int  # a multiple of GAUSSIAN_BLOCK_SIZE
    frame_count: int
    dim: int
    class_count: int
    state_count: int  # in each class
    mixture_size: int
    frames: int  # (frame_count, dim)
    coefficients: int  # (group_count, dim, 2, GAUSSIAN_GROUP_SIZE): scales and shifts
    constants: int  # (group_count × GAUSSIAN_GROUP_SIZE,)
    responsibilities: int  # (block_count or task_count, group_count × GAUSSIAN_GROUP_SIZE, GAUSSIAN_BLOCK_SIZE)
    responsibilities_stride: int  # bytes along the first axis
    keeps_responsibilities: int  # whether that axis counts blocks; otherwise the array is a workspace
    scores: int = 0  # (class_count, frame_count, state_count)
    occupancy: int = 0  # (frame_count, state_count)
    center: int = 0  # (dim,)
    moments: int = 0  # (task_count, Gaussians, GAUSSIAN_BLOCK_SIZE + 2 × padded dim): weights, sums, sums of squares


def get_lane_count(state_count: int) -> int:
    """Return the vector width of the kernel for `state_count` states."""
    return 4 if state_count <= 4 else 8 if state_count <= 8 else MAX_LANE_COUNT


def get_staging_size(padded_count: int) -> int:
    """Return the number of mantissas, and of exponents, in the staging buffer."""
    return STAGED_SCORE_COUNT + 2 * padded_count
