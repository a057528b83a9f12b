"""The encoder's layers in numba, for inference on a CPU.

Each SIMD lane holds one frame, so the weights are read in place, and a frame's result does not depend on its batch.
A buffer is an array of elements, each of which has one value for each of `GROUP_SIZE` frames, in three vectors.
"""

import math
from typing import Any

import numba

from gender_torch.models.encoder_cpu import FIELD_NAMES, GROUP_SIZE, LANE_COUNT, PRODUCT_LANE_COUNT, Layer
from gender_torch.tensors import simd
from gender_torch.tensors.simd import cast_pointer, get_maximum, inlined, load_vector, make_zero_vector, store_vector

Pointer = Any
Arguments = Any
Element = tuple[Any, Any, Any]
FLOAT32, INT64 = numba.float32, numba.int64
LAYER_SIZE = len(Layer._fields)


@inlined
def gather_rows(arguments: Arguments, first_row: int, buffer: Pointer) -> None:
    """Copy to `buffer` the input rows t − distance, t and t + distance of each frame, or with one tap only t."""
    zeros, column_count = make_zero_vector(FLOAT32, LANE_COUNT), arguments.input_column_count
    tile, table = simd.allocate_on_stack(zeros, LANE_COUNT), cast_pointer(arguments.input_rows, INT64)
    offsets = simd.reinterpret_pointer(simd.allocate_on_stack(zeros, 2), INT64)
    for tap in range(arguments.tap_count):
        shift = (tap - arguments.tap_count // 2) * arguments.distance
        for first_lane in range(0, GROUP_SIZE, LANE_COUNT):
            for lane in range(LANE_COUNT):
                entry = table + 3 * min(first_row + first_lane + lane, arguments.row_count - 1)
                offsets[lane] = min(max(entry[0] + shift, entry[1]), entry[2]) * arguments.input_stride
            for column in range(0, column_count, LANE_COUNT):
                source = cast_pointer(arguments.input, zeros) + column
                for lane in range(LANE_COUNT):
                    values = simd.load_prefix(source + offsets[lane], column_count - column, zeros)
                    store_vector(tile + lane * LANE_COUNT, values)
                simd.transpose_vectors(tile, zeros)
                for index in range(LANE_COUNT):
                    element = tap * arguments.tap_step + (column + index) * arguments.column_step
                    store_vector(
                        buffer + element * GROUP_SIZE + first_lane, load_vector(tile + index * LANE_COUNT, zeros)
                    )


@inlined
def store_rows(arguments: Arguments, first_row: int, buffer: Pointer) -> None:
    """Copy `buffer` to the output, whose rows are padded to whole vectors. Add the input if the pass is residual."""
    zeros, stride = make_zero_vector(FLOAT32, LANE_COUNT), arguments.output_stride
    tile = simd.allocate_on_stack(zeros, LANE_COUNT)
    for first_lane in range(0, GROUP_SIZE, LANE_COUNT):
        for column in range(0, stride, LANE_COUNT):
            for index in range(LANE_COUNT):
                values = load_vector(buffer + (column + index) * GROUP_SIZE + first_lane, zeros)
                store_vector(tile + index * LANE_COUNT, values)
            simd.transpose_vectors(tile, zeros)
            for lane in range(LANE_COUNT):
                offset = (first_row + first_lane + lane) * stride + column
                values = load_vector(tile + lane * LANE_COUNT, zeros)
                if arguments.is_residual:
                    values += load_vector(cast_pointer(arguments.input, zeros) + offset, zeros)
                store_vector(cast_pointer(arguments.output, zeros) + offset, values)


@inlined
def broadcast_element(value: float) -> Element:
    vector = simd.broadcast_scalar(value, make_zero_vector(FLOAT32, PRODUCT_LANE_COUNT))
    return vector, vector, vector


@inlined
def multiply_add(total: Element, values: Element, weight: float) -> Element:
    return total[0] + values[0] * weight, total[1] + values[1] * weight, total[2] + values[2] * weight


@inlined
def store_element(pointer: Pointer, values: Element, floor: float) -> None:
    store_vector(pointer, get_maximum(floor, values[0]))
    store_vector(pointer + PRODUCT_LANE_COUNT, get_maximum(floor, values[1]))
    store_vector(pointer + 2 * PRODUCT_LANE_COUNT, get_maximum(floor, values[2]))


@simd.outlined
def apply_layer(layer: Pointer, inputs: Pointer, outputs: Pointer) -> None:
    """Apply the `Layer` whose fields are at `layer`. Four outputs at a time fill the registers of AVX2."""
    zeros = make_zero_vector(FLOAT32, PRODUCT_LANE_COUNT)
    weight, bias = cast_pointer(layer[0], zeros), cast_pointer(layer[1], zeros)
    input_count, output_count, position_count, step, valid_count = layer[2], layer[3], layer[4], layer[5], layer[6]
    floor = 0.0 if layer[7] else -math.inf
    for index in range(-step, 0):
        store_element(inputs + index * GROUP_SIZE, (zeros, zeros, zeros), 0.0)
    for index in range(valid_count, (position_count - 2) * step + input_count):
        store_element(inputs + index * GROUP_SIZE, (zeros, zeros, zeros), 0.0)
    for position in range(position_count):
        patch, results = inputs + (position - 1) * step * GROUP_SIZE, outputs + position * output_count * GROUP_SIZE
        for a in range(0, output_count, 4):
            b, c, d = min(a + 1, output_count - 1), min(a + 2, output_count - 1), min(a + 3, output_count - 1)
            sum_a, sum_b = broadcast_element(bias[a]), broadcast_element(bias[b])
            sum_c, sum_d = broadcast_element(bias[c]), broadcast_element(bias[d])
            for index in range(input_count):
                pointer = patch + index * GROUP_SIZE
                values = (
                    load_vector(pointer, zeros),
                    load_vector(pointer + PRODUCT_LANE_COUNT, zeros),
                    load_vector(pointer + 2 * PRODUCT_LANE_COUNT, zeros),
                )
                sum_a = multiply_add(sum_a, values, weight[a * input_count + index])
                sum_b = multiply_add(sum_b, values, weight[b * input_count + index])
                sum_c = multiply_add(sum_c, values, weight[c * input_count + index])
                sum_d = multiply_add(sum_d, values, weight[d * input_count + index])
            store_element(results + a * GROUP_SIZE, sum_a, floor)
            store_element(results + b * GROUP_SIZE, sum_b, floor)
            store_element(results + c * GROUP_SIZE, sum_c, floor)
            store_element(results + d * GROUP_SIZE, sum_d, floor)


@simd.merged
def run_task(arguments: Arguments, task: int) -> None:
    group_count, task_count = -(-arguments.row_count // GROUP_SIZE), arguments.task_count
    for group in range(group_count * task // task_count, group_count * (task + 1) // task_count):
        inputs = cast_pointer(arguments.workspace + 2 * task * arguments.buffer_size, FLOAT32)
        outputs = cast_pointer(arguments.workspace + (2 * task + 1) * arguments.buffer_size, FLOAT32)
        gather_rows(arguments, group * GROUP_SIZE, inputs)
        for index in range(arguments.layer_count):
            apply_layer(cast_pointer(arguments.layers, INT64) + index * LAYER_SIZE, inputs, outputs)
            inputs, outputs = outputs, inputs
        store_rows(arguments, group * GROUP_SIZE, inputs)


def compile_kernel(group_size: int) -> Any:
    """Compile the kernel for one pass over all frames. A task is a range of groups of `group_size` frames."""
    assert group_size == GROUP_SIZE  # an argument, so that the name of the cached code depends on it
    return simd.compile_task_loop(run_task, FIELD_NAMES)
