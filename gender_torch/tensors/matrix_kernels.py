"""The float32 matrix product of the numba kernels, for operands that fit in the cache."""

from typing import Any, NamedTuple

from numba import float32, int64

from gender_torch.tensors import simd
from gender_torch.tensors.device import HAS_AVX512
from gender_torch.tensors.simd import allocate_on_stack, load_vector, store_vector

type Pointer = Any

# The part of the result that stays in registers. The column count divides `kernels.COLUMN_MULTIPLE`.
PANEL_ROW_COUNT, PANEL_COLUMN_COUNT = (8, 32) if HAS_AVX512 else (6, 16)


class Matrix(NamedTuple):
    """The element (i, j) is `values[i × row_step + j × column_step]`."""

    values: Pointer
    row_step: int
    column_step: int


@simd.outlined
def multiply_matrices(
    left: Matrix, right: Matrix, result: Matrix, shape: tuple[int, int, int], is_accumulated: bool
) -> None:
    """result = left × right, or if `is_accumulated` result += left × right. `shape` is (rows, terms, columns).

    The rows of `right` and `result` must be contiguous, and padded to a multiple of `PANEL_COLUMN_COUNT`.
    """
    zeros, (row_count, term_count, column_count) = simd.make_zero_vector(float32, PANEL_COLUMN_COUNT), shape
    totals = allocate_on_stack(zeros, PANEL_ROW_COUNT)
    offsets = allocate_on_stack(simd.make_zero_vector(int64, 1), PANEL_ROW_COUNT)
    for column in range(0, column_count, PANEL_COLUMN_COUNT):
        for first_row in range(0, row_count, PANEL_ROW_COUNT):
            for row in range(PANEL_ROW_COUNT):
                store_vector(totals + row * PANEL_COLUMN_COUNT, zeros)
                offsets[row] = min(first_row + row, row_count - 1) * left.row_step
            for term in range(term_count):
                values = load_vector(right.values + (term * right.row_step + column), zeros)
                factors = left.values + term * left.column_step
                for row in range(PANEL_ROW_COUNT):
                    total = totals + row * PANEL_COLUMN_COUNT
                    store_vector(total, load_vector(total, zeros) + values * factors[offsets[row]])
            for row in range(PANEL_ROW_COUNT):
                if first_row + row < row_count:
                    target = result.values + ((first_row + row) * result.row_step + column)
                    previous = load_vector(target, zeros) if is_accumulated else zeros
                    store_vector(target, previous + load_vector(totals + row * PANEL_COLUMN_COUNT, zeros))
