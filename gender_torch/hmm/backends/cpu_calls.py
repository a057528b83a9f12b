"""One call of a CPU kernel: its variant, its division into tasks, its workspace and its argument block."""

from array import array
from collections import deque
from ctypes import addressof, c_char
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gender_torch.hmm.backends.cpu_arguments import (
    DEPENDENCIES,
    GRAPH_BUFFER_COUNT,
    MIN_PARALLEL_SCORE_COUNT,
    ROW_BUFFER_SIZE,
    RUN_BACKWARD,
    RUN_FORWARD,
    TASKS_PER_THREAD,
    WIDE_LANE_COUNT,
    get_lane_count,
    get_staging_size,
)
from gender_torch.hmm.backends.protocol import MAX_SCALED_RANGE
from gender_torch.tensors import native_code
from gender_torch.tensors.kernels import Kernel

MAX_STATE_COUNT = 2**15 - 1  # backpointers are int16
# The kernel for wide batches needs this many emission scores in all, at most this many in each sequence, and lanes
# that hold at most this many frames for each real one.
MIN_WIDE_SCORE_COUNT, MAX_WIDE_TABLE_SIZE, MAX_WIDE_PADDING = 1 << 13, 1 << 18, 1.35
MAX_WIDE_EXTENDED_STATE_COUNT = 24  # beyond which it is faster only with scaled probabilities
MAX_RETAINED_WORKSPACE_SIZE = 1 << 27  # bytes
ALIGNMENT = 64  # bytes in a cache line
DTYPE_NAMES = {torch.float32: "float32", torch.float64: "float64"}


_retained_workspaces: deque[np.ndarray] = deque(maxlen=1)


class Outputs(NamedTuple):
    """What a kernel call computes, beside the scores."""

    frame_outputs: np.ndarray | None = None  # posteriors or a path
    weights: np.ndarray | None = None  # float64 (sequence_count,)
    counts_transitions: bool = False
    end_scores: np.ndarray | None = None  # float64 (sequence_count, state_count)
    uniforms: np.ndarray | None = None  # float64 (sample_count, row_count); the frame outputs are then random paths


@cache
def get_kernel(is_viterbi: bool, dtype: torch.dtype, lane_count: int) -> Kernel:
    """Return the kernel that processes one sequence at a time, in vectors of `get_lane_count(state_count)` states."""
    return Kernel("gender_torch.hmm.backends.cpu_kernels", (is_viterbi, DTYPE_NAMES[dtype], lane_count), DEPENDENCIES)


def get_wide_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel("gender_torch.hmm.backends.cpu_wide_kernels", (DTYPE_NAMES[dtype],), DEPENDENCIES)


def _get_address(buffer: np.ndarray | None) -> int:
    return addressof(c_char.from_buffer(buffer)) if buffer is not None and len(buffer) else 0


def _divide_into_tasks(lengths: np.ndarray, task_count: int, group_size: int) -> list[int]:
    """Return the bounds, in multiples of `group_size`, of up to `task_count` runs with about equally many frames."""
    group_lengths = np.add.reduceat(lengths, np.arange(0, len(lengths), group_size))
    ends = group_lengths.cumsum()
    targets = np.arange(1, task_count) * (ends[-1] / task_count)
    bounds = np.searchsorted(ends - group_lengths / 2, targets) * group_size
    return sorted({0, *bounds[bounds < len(lengths)].tolist(), len(lengths)})


@cache
def _load_wide_kernel(dtype: torch.dtype) -> bool:
    """Return whether the kernel for wide batches could be loaded. The other kernel gives the same results."""
    try:
        native_code.load_kernel(get_wide_kernel(dtype))
    except Exception:  # such as a missing numba, where only the other kernel is cached
        return False
    return True


class KernelCall:
    """The tasks and the workspace for a batch. A task is a run of sequences that one thread processes.

    The tensors are those of `PackedLattice`, except that only their last axes are interpreted, and `final` may be None.
    `starts` and `lengths` are contiguous and int64. They and the outputs are NumPy arrays: NumPy's calls cost
    a fraction of torch's, and it allocates huge pages.
    """

    def __init__(
        self,
        log_weights: tuple[Tensor, Tensor, Tensor, Tensor | None],
        starts: np.ndarray,
        lengths: np.ndarray,
        max_length: int,
        is_viterbi: bool,
        outputs: Outputs,
        is_split: bool = False,
    ) -> None:
        emissions, transitions, initial, final = log_weights
        if final is not None and final.dtype != initial.dtype:
            initial, final = initial.double(), final.double()
        self.emissions, self.transitions = emissions.contiguous(), transitions.contiguous()
        self.initial, self.final = initial.contiguous(), None if final is None else final.contiguous()
        self.starts, self.lengths, self.state_count = starts, lengths, emissions.shape[-1]
        if self.state_count > MAX_STATE_COUNT:
            raise ValueError(f"the state count must be at most {MAX_STATE_COUNT}, got {self.state_count}")
        self.first_reversed = len(starts) // 2 if is_split else len(starts)
        self.thread_count = torch.get_num_threads() if emissions.numel() >= MIN_PARALLEL_SCORE_COUNT else 1
        self.kernel, lane_count, group_size, entry_size = self._select_kernel(max_length, is_viterbi, outputs)
        bounds, max_lengths = self._plan_tasks(max_length, group_size, is_split)
        padded_count = -(-self.state_count // lane_count) * lane_count
        self.workspace, addresses = _allocate_workspaces(padded_count, entry_size, max_lengths)
        self.task_count, self.tasks = len(addresses), array("q", bounds + addresses)

    def _select_kernel(self, max_length: int, is_viterbi: bool, outputs: Outputs) -> tuple[Kernel, int, int, int]:
        """Return the kernel, its lane count, the number of sequences that it processes at once, and the bytes
        of its table for each frame and state."""
        is_plain_sum = not (is_viterbi or outputs.counts_transitions)
        if (
            is_plain_sum
            and outputs.end_scores is None
            and outputs.uniforms is None
            and self._suits_wide_kernel(max_length)
        ):
            return (
                get_wide_kernel(self.emissions.dtype),
                WIDE_LANE_COUNT,
                WIDE_LANE_COUNT,
                32 * WIDE_LANE_COUNT,
            )
        lane_count, entry_size = get_lane_count(self.state_count), 2 if is_viterbi else 16
        kernel = get_kernel(is_viterbi, self.emissions.dtype, lane_count)
        return kernel, lane_count, 1, 0 if outputs.frame_outputs is None else entry_size

    def _plan_tasks(self, max_length: int, group_size: int, is_split: bool) -> tuple[list[int], list[int]]:
        """Return the bounds of the tasks' runs of sequences, and the length of the longest sequence in each."""
        sequence_count = len(self.starts)
        if is_split:  # each half of a sequence has a task, whose table outlasts the forward pass
            return [*range(sequence_count + 1)], self.lengths.tolist()
        if self.thread_count == 1 or sequence_count <= 1:
            return [0, sequence_count], [max_length]
        bounds = _divide_into_tasks(self.lengths, TASKS_PER_THREAD * self.thread_count, group_size)
        return bounds, np.maximum.reduceat(self.lengths, bounds[:-1]).tolist()

    def _suits_wide_kernel(self, max_length: int) -> bool:
        """Whether the sequences share a graph, are not long, and have about the lengths of their neighbors."""
        if len(self.starts) < WIDE_LANE_COUNT * self.thread_count or self.emissions.numel() < MIN_WIDE_SCORE_COUNT:
            return False
        if self.transitions.numel() != self.state_count**2:
            return False
        if self.state_count > MAX_WIDE_EXTENDED_STATE_COUNT:
            minimum, maximum = self.transitions.aminmax()
            if not maximum.item() - minimum.item() < MAX_SCALED_RANGE:
                return False
        lengths = self.lengths
        padded_count = np.maximum.reduceat(lengths, np.arange(0, len(lengths), WIDE_LANE_COUNT)).sum() * WIDE_LANE_COUNT
        is_dense = padded_count <= MAX_WIDE_PADDING * lengths.sum()
        return (
            is_dense
            and max_length * self.state_count <= MAX_WIDE_TABLE_SIZE
            and _load_wide_kernel(self.emissions.dtype)
        )

    def run_passes(self, passes: int, outputs: Outputs) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the scores and, if requested, transition counts that are not yet summed over tasks."""
        state_count, task_count, tasks_address = self.state_count, self.task_count, self.tasks.buffer_info()[0]
        transitions, initial, final, item_size = self.transitions, self.initial, self.final, self.initial.itemsize
        scores, counts, is_shared = np.empty(len(self.starts)), None, transitions.numel() == state_count**2
        if outputs.counts_transitions:
            counts = np.zeros((task_count if is_shared else len(scores), state_count, state_count))
        fields = (  # of `KernelArguments`
            *(0, task_count, tasks_address, passes, state_count, self.first_reversed),
            *(self.emissions.data_ptr(), _get_address(self.starts), _get_address(self.lengths)),
            *(transitions.data_ptr(), 0 if is_shared else state_count**2 * transitions.itemsize),
            *(item_size, initial.data_ptr(), 0 if initial.numel() == state_count else state_count * item_size),
            0 if final is None else final.data_ptr(),
            0 if final is None or final.numel() == state_count else state_count * item_size,
            tasks_address + 8 * (task_count + 1),
            *map(_get_address, (scores, outputs.end_scores, outputs.frame_outputs, outputs.weights, counts)),
            *((0, 0, 0) if outputs.uniforms is None else (_get_address(outputs.uniforms), *outputs.uniforms.shape)),
        )
        block = array("q", fields)
        native_code.run_kernel(self.kernel, block.buffer_info()[0], min(self.thread_count, task_count))
        return scores, counts

    def run_all_passes(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray | None]:
        results = self.run_passes(RUN_FORWARD if outputs.frame_outputs is None else RUN_FORWARD | RUN_BACKWARD, outputs)
        self.release_workspace()
        return results

    def release_workspace(self) -> None:
        """Let the next call reuse the workspace. No pass may follow."""
        if len(self.workspace) <= MAX_RETAINED_WORKSPACE_SIZE:
            _retained_workspaces.append(self.workspace)


def _allocate_workspaces(padded_count: int, entry_size: int, max_lengths: list[int]) -> tuple[np.ndarray, list[int]]:
    """Return a buffer, and the aligned address in it of each task's rows, graphs and table of `max_lengths` frames."""
    buffer_size = 8 * padded_count * (ROW_BUFFER_SIZE + GRAPH_BUFFER_COUNT * padded_count)
    buffer_size += 16 * get_staging_size(padded_count) + ALIGNMENT
    offsets = [0]
    for length in max_lengths:
        offsets.append((offsets[-1] + buffer_size + entry_size * padded_count * (length + 1)) & -ALIGNMENT)
    workspace = _acquire_workspace(offsets.pop() + ALIGNMENT)
    address = (_get_address(workspace) + ALIGNMENT - 1) & -ALIGNMENT
    return workspace, [address + offset for offset in offsets]


def _acquire_workspace(size: int) -> np.ndarray:
    """Return the previous call's workspace if it has `size` bytes: faulting in new pages can cost as much as a pass."""
    try:
        workspace = _retained_workspaces.pop()
    except IndexError:
        return np.empty(size, np.uint8)
    return workspace if len(workspace) >= size else np.empty(size, np.uint8)
