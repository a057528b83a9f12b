"""`QuantizedLinear` in numba, for inference on a CPU. It converts the weight to floats one block at a time."""

from typing import Any

from numba import float32, int8

from gender_torch.models.quantization import KernelArguments
from gender_torch.tensors import simd
from gender_torch.tensors.kernels import COLUMN_MULTIPLE
from gender_torch.tensors.matrix_kernels import Matrix, multiply_matrices
from gender_torch.tensors.simd import cast_pointer, load_vector, store_vector

BLOCK_ROW_COUNT, BLOCK_TERM_COUNT = 192, 128  # the inputs stay in the level-2 cache, and the weights in level 1


@simd.outlined
def run_task(arguments: Any, task: int) -> None:
    zeros = simd.make_zero_vector(float32, COLUMN_MULTIPLE)
    input_count, output_count = arguments.input_count, arguments.output_count
    weights, group_count = simd.allocate_on_stack(zeros, BLOCK_TERM_COUNT), output_count // COLUMN_MULTIPLE
    start = group_count * task // arguments.task_count * COLUMN_MULTIPLE
    stop = group_count * (task + 1) // arguments.task_count * COLUMN_MULTIPLE
    block_count = -(-arguments.row_count // BLOCK_ROW_COUNT)
    for block in range(block_count):
        first_row = arguments.row_count * block // block_count
        row_count = arguments.row_count * (block + 1) // block_count - first_row
        inputs = cast_pointer(arguments.inputs, float32) + first_row * input_count
        outputs = cast_pointer(arguments.outputs, float32) + first_row * output_count
        for row in range(row_count):
            for column in range(start, stop, COLUMN_MULTIPLE):
                bias = load_vector(cast_pointer(arguments.bias, float32) + column, zeros) if arguments.bias else zeros
                store_vector(outputs + (row * output_count + column), bias)
        for first_term in range(0, input_count, BLOCK_TERM_COUNT):
            term_count = min(BLOCK_TERM_COUNT, input_count - first_term)
            for column in range(start, stop, COLUMN_MULTIPLE):
                scale = load_vector(cast_pointer(arguments.scale, float32) + column, zeros)
                source = cast_pointer(arguments.weight, int8) + (first_term * output_count + column)
                for term in range(term_count):
                    values = load_vector(source + term * output_count, zeros)
                    store_vector(weights + term * COLUMN_MULTIPLE, values * scale)
                    simd.prefetch_line(source + (term + BLOCK_TERM_COUNT) * output_count)
                multiply_matrices(
                    Matrix(inputs + first_term, input_count, 1),
                    Matrix(weights, COLUMN_MULTIPLE, 1),
                    Matrix(outputs + column, output_count, 1),
                    (row_count, term_count, COLUMN_MULTIPLE),
                    True,
                )


def compile_kernel() -> Any:
    """Compile the kernel that takes `KernelArguments`. A task is a range of the outputs."""
    return simd.compile_task_loop(run_task, KernelArguments._fields)
