"""Calls of the CPU kernel that runs ICA steps. It reads the rows where they are stored."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gender_torch.ica.segments import Rows, SegmentPool
from gender_torch.tensors.kernels import COLUMN_MULTIPLE, Kernel, find_launcher

KERNEL = Kernel("gender_torch.ica.cpu_kernels", dependencies=("cpu", "prior"))
LANE_COUNT = 16
TILE_ROW_COUNT = 64
MOMENT_COUNT = 7  # those of `prior.compute_moments`, then those of `measures.compute_raw_moments`
DIM_RANGE = range(16, 257)  # smaller problems do not repay the compilation, and larger ones need BLAS's blocking
MIN_TASK_ROW_COUNT = 128


class KernelArguments(NamedTuple):
    """int64 values. Arrays are given by address."""

    next_task: int
    task_count: int
    row_count: int
    indices: int  # int64 (row_count,)
    offsets: int  # int64 (row_count,), a workspace
    samples: int
    row_stride: int
    ends: int  # `SegmentPool.ends`
    end_count: int
    dim: int
    source_count: int
    filters: int
    mean: int
    exponents: int
    stride: int
    workspaces: int  # for each task the products, the transposed filters and three tiles
    computes_products: int
    moments: int  # float64 (task_count, MOMENT_COUNT, stride), or 0
    rate: int  # float32 (1,)
    update_workspace: int  # two matrices
    summed_task_count: int = 0  # if positive, the kernel updates the filters from the products of that many tasks


class StatisticsKernel:
    """Statistics of `row_count` rows of `data` at a time. It follows in-place changes of the model's tensors.

    `filters` (source_count, dim), `mean` (dim,) and `exponents` (source_count,) are those of an `Infomax`.
    """

    def __init__(
        self,
        launch: Callable[[Sequence[int], int], None],
        data: Tensor | SegmentPool,
        row_count: int,
        filters: Tensor,
        mean: Tensor,
        exponents: Tensor,
    ) -> None:
        source_count, dim = filters.shape
        stride = -(-dim // COLUMN_MULTIPLE) * COLUMN_MULTIPLE + LANE_COUNT  # a power of two would cause cache conflicts
        task_count = max(1, min(torch.get_num_threads(), row_count // MIN_TASK_ROW_COUNT))
        self.launch, self.indices = launch, torch.arange(row_count, device="cpu")
        workspaces = filters.new_zeros(task_count, 2 * stride + 3 * TILE_ROW_COUNT, stride)
        self.products = workspaces[:, :source_count, :source_count]
        self.moments = filters.new_zeros(task_count, MOMENT_COUNT, stride, dtype=torch.float64)[..., :source_count]
        is_pool, offsets = isinstance(data, SegmentPool), torch.empty_like(self.indices)
        samples, ends = (data.samples, data.ends) if isinstance(data, SegmentPool) else (data, self.indices[:0])
        self.rate, update_workspace = array("f", [0]), filters.new_zeros(2 * stride, stride)
        self.buffers = offsets, samples, ends, filters, mean, exponents, update_workspace  # the kernel has addresses
        self.arguments = KernelArguments(
            *(0, task_count, row_count, self.indices.data_ptr(), offsets.data_ptr()),
            *(samples.data_ptr(), 1 if is_pool else samples.stride(0), ends.data_ptr(), len(ends), dim, source_count),
            *(filters.data_ptr(), mean.data_ptr(), exponents.data_ptr(), stride, workspaces.data_ptr(), True, 0),
            *(self.rate.buffer_info()[0], update_workspace.data_ptr()),
        )
        self.update_arguments = self.arguments._replace(task_count=1, summed_task_count=task_count)

    @classmethod
    def from_tensors(cls, data: Rows, row_count: int, filters: Tensor, mean: Tensor, exponents: Tensor) -> Self | None:
        """Return the kernel for these arguments, or None unless they are float32 on the CPU and it can be loaded."""
        if not isinstance(data, Tensor | SegmentPool) or data.shape[1:] != filters.shape[1:] or not data.shape[0]:
            return None
        tensors = data.samples if isinstance(data, SegmentPool) else data[0], filters, mean, exponents
        is_supported = all(x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
        launch = find_launcher(KERNEL) if is_supported and filters.shape[1] in DIM_RANGE else None
        return launch and cls(launch, data, row_count, filters, mean, exponents)

    def accumulate_products(self, with_moments: bool) -> Tensor | None:
        """Set `products` (task_count, source_count, source_count), whose sum is Σφsᵀ of the rows at `indices`.

        With `with_moments`, return the prior moments of those rows.
        """
        if with_moments:
            return self.compute_moments(with_products=True)[:3].float()
        self.launch(self.arguments, self.arguments.task_count)
        return None

    def update_filters(self, rate: float) -> None:
        """Take a step of `rate` with `products`, which it overwrites."""
        self.rate[0] = rate
        self.launch(self.update_arguments, 1)

    def compute_moments(self, with_products: bool = False) -> Tensor:
        """Return the float64 moments (MOMENT_COUNT, source_count) of the rows at `indices`, at first all rows."""
        arguments = self.arguments._replace(computes_products=with_products, moments=self.moments.zero_().data_ptr())
        self.launch(arguments, arguments.task_count)
        return self.moments.sum(0).div_(arguments.row_count)
