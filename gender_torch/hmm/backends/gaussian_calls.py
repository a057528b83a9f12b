"""Calls of the CPU kernel for diagonal Gaussians: its coefficients, its outputs and its division into tasks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from gender_torch.hmm.backends.cpu_arguments import (
    DEPENDENCIES,
    GAUSSIAN_BLOCK_SIZE,
    GAUSSIAN_GROUP_SIZE,
    MIN_PARALLEL_SCORE_COUNT,
    MOMENT_LANE_COUNT,
    TASKS_PER_THREAD,
    GaussianArguments,
)
from gender_torch.tensors.device import allocate_floats
from gender_torch.tensors.kernels import Kernel

GAUSSIAN_KERNEL = Kernel("gender_torch.hmm.backends.gaussian_kernels", (), DEPENDENCIES)
MOMENT_TASK_FRAME_COUNT = 2048  # frames summed in float32. It is fixed, so that no sum depends on the thread count.


class GaussianKernel:
    """The mixtures with `log_weights` (states, mixtures), and `means` and `log_variances` (states, mixtures, dim).

    `launch` is `find_launcher(GAUSSIAN_KERNEL)`.
    All tensors are float32, on the CPU and without gradients. The methods are thread-safe.
    """

    def __init__(self, launch: Callable, log_weights: Tensor, means: Tensor, log_variances: Tensor) -> None:
        self.launch = launch
        self.state_count, self.mixture_size, self.dim = means.shape
        self.gaussian_count, padding = log_weights.numel(), -log_weights.numel() % GAUSSIAN_GROUP_SIZE
        self.constants = pad((log_weights - (log_variances + math.log(2 * math.pi)).sum(2) / 2).flatten(), (0, padding))
        scales = (log_variances / -2).exp() * math.sqrt(0.5)
        coefficients = pad(torch.stack([scales, -means * scales], 3).view(self.gaussian_count, -1), (0, 0, 0, padding))
        self.coefficients = coefficients.unflatten(0, (-1, GAUSSIAN_GROUP_SIZE)).mT.contiguous()

    def compute_scores(
        self, frames: Tensor, class_count: int = 1, keep_responsibilities: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the scores (class_count, frame_count, states / class_count) of `frames` (frame_count, dim), and an
        array that holds the responsibilities for `compute_moments` if `keep_responsibilities`."""
        block_count = -(-len(frames) // GAUSSIAN_BLOCK_SIZE)
        task_count = TASKS_PER_THREAD * self._get_thread_count(frames)
        scores = allocate_floats(class_count, len(frames), self.state_count // class_count)
        row_count = block_count if keep_responsibilities else task_count
        responsibilities = allocate_floats(row_count, len(self.constants), GAUSSIAN_BLOCK_SIZE)
        task_frame_count = max(1, -(-block_count // task_count)) * GAUSSIAN_BLOCK_SIZE
        self._run_tasks(frames, responsibilities, task_frame_count, class_count, keep_responsibilities, scores=scores)
        return scores, responsibilities

    def compute_moments(self, frames: Tensor, responsibilities: Tensor, occupancy: Tensor, center: Tensor) -> Tensor:
        """Return the float64 weighted sums (states, mixtures, 1 + 2 × dim) of 1, `frames` − `center`, and its square.

        `occupancy` is (frame_count, states), and `responsibilities` are those that `compute_scores` kept.
        """
        if occupancy.shape != (expected_shape := (len(frames), self.state_count)):
            raise ValueError(f"occupancy must have shape {expected_shape}, got {tuple(occupancy.shape)}")
        padded_dim = self.dim + -self.dim % MOMENT_LANE_COUNT
        task_count = -(-len(frames) // MOMENT_TASK_FRAME_COUNT)
        moments = frames.new_zeros(
            task_count, self.state_count, self.mixture_size, GAUSSIAN_BLOCK_SIZE + 2 * padded_dim
        )
        arrays = {"occupancy": occupancy.to(frames).contiguous(), "center": center.contiguous(), "moments": moments}
        self._run_tasks(frames, responsibilities, MOMENT_TASK_FRAME_COUNT, 1, True, **arrays)
        counts, sums, squares = moments.double().sum(0).split([GAUSSIAN_BLOCK_SIZE, padded_dim, padded_dim], 2)
        return torch.cat([counts.sum(2, keepdim=True), sums[..., : self.dim], squares[..., : self.dim]], 2)

    def _get_thread_count(self, frames: Tensor) -> int:
        return torch.get_num_threads() if len(frames) * self.gaussian_count >= MIN_PARALLEL_SCORE_COUNT else 1

    def _run_tasks(
        self,
        frames: Tensor,
        responsibilities: Tensor,
        task_frame_count: int,
        class_count: int,
        keeps_responsibilities: bool,
        **arrays: Tensor,
    ) -> None:
        if frames.shape[1:] != (self.dim,):
            raise ValueError(f"frames must have shape (frame_count, {self.dim}), got {tuple(frames.shape)}")
        arrays |= {"frames": frames.contiguous(), "responsibilities": responsibilities}
        arrays |= {"coefficients": self.coefficients, "constants": self.constants}
        arguments = GaussianArguments(
            next_task=0,
            task_count=-(-len(frames) // task_frame_count),
            task_frame_count=task_frame_count,
            frame_count=len(frames),
            dim=self.dim,
            class_count=class_count,
            state_count=self.state_count // class_count,
            mixture_size=self.mixture_size,
            keeps_responsibilities=keeps_responsibilities,
            responsibilities_stride=self.constants.nbytes * GAUSSIAN_BLOCK_SIZE,
            **{name: values.data_ptr() for name, values in arrays.items()},
        )
        self.launch(arguments, self._get_thread_count(frames))
