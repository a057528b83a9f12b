"""Runs an `Encoder` with the kernel in `encoder_kernels`. This module does not import numba."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gender_torch.tensors.device import HAS_AVX512
from gender_torch.tensors.kernels import Kernel, find_launcher, get_address, is_plain_float32, should_defer

LANE_COUNT, PRODUCT_LANE_COUNT = 8, 16 if HAS_AVX512 else 8  # of the transpositions, and of the matrix products
GROUP_SIZE, ALIGNMENT = 3 * PRODUCT_LANE_COUNT, 64
KERNEL = Kernel("gender_torch.models.encoder_kernels", (GROUP_SIZE,), ("encoder_cpu",))
ELEMENT_SIZE = 4 * GROUP_SIZE  # bytes
MIN_PARALLEL_ROW_COUNT = 256
REFERENCE_SECONDS_PER_ROW = 1e-5  # about what torch takes
CALL_FIELDS = "next_task", "task_count", "row_count", "workspace", "buffer_size", "layers", "layer_count"
TAP_FIELDS = "tap_count", "distance", "tap_step", "column_step", "is_residual"
ARRAY_FIELDS = "input", "input_stride", "input_column_count", "input_rows", "output", "output_stride"
FIELD_NAMES = *CALL_FIELDS, *TAP_FIELDS, *ARRAY_FIELDS


class Layer(NamedTuple):
    """A linear map, applied to `position_count` patches of `input_count` values. Patch i begins at (i − 1) × `step`."""

    weight: int  # address
    bias: int
    input_count: int
    output_count: int
    position_count: int
    step: int
    valid_count: int  # the inputs outside [0, valid_count) are zeros
    has_relu: bool


class Taps(NamedTuple):
    """Which rows form a frame's input. Column c of tap i becomes input i × `tap_step` + c × `column_step`."""

    tap_count: int
    distance: int
    tap_step: int
    column_step: int
    is_residual: bool = False


class Pass(NamedTuple):
    """Layers that the kernel applies in turn to the `taps` of the first `column_count` columns of its input."""

    table: np.ndarray  # one `Layer` in each row
    taps: Taps
    column_count: int
    margin: int  # elements before a buffer
    buffer_size: int  # bytes
    output_column_count: int  # a multiple of `LANE_COUNT`


Parameters = tuple[tuple[int, int, int, int], ...]  # each layer's addresses of weight and bias, and weight shape


def run_encoder(encoder: Any, values: Tensor, lengths: Tensor) -> Tensor | None:
    """Return `encoder(values, lengths)`, or None unless this is float32 inference on a CPU that has the kernel."""
    if not (torch.is_inference_mode_enabled() and is_plain_float32(values)) or torch.compiler.is_compiling():
        return None
    tensors = [(x.weight, x.bias) for x in (*encoder.spectral, encoder.merge, *encoder.temporal, encoder.head)]
    if not all(is_plain_float32(weight) and is_plain_float32(bias) for weight, bias in tensors):
        return None
    dim, stride, counts, hidden = encoder.dim, encoder.config.stride, lengths.numpy(), values.numpy(force=True)
    if hidden.ndim != 2 or not len(hidden) or hidden.shape[1] < dim or counts.sum() != len(hidden) or counts.min() < 0:
        return None  # the kernel does not check its indices
    if should_defer(KERNEL, len(hidden) * REFERENCE_SECONDS_PER_ROW) or not find_launcher(KERNEL):
        return None

    frame_rows = hidden_rows = _build_row_table(counts)
    if stride > 1:
        is_evaluated = (frame_rows[:, 0] - frame_rows[:, 1]) % stride == 0
        frame_rows, hidden_rows = frame_rows[is_evaluated], _build_row_table(-(-counts // stride))
    parameters = tuple((weight.data_ptr(), bias.data_ptr(), *weight.shape) for weight, bias in tensors)
    for index, kernel_pass in enumerate(_plan_passes(parameters, dim, encoder.config.dilations)):
        hidden = _run_pass(kernel_pass, hidden, hidden_rows if index else frame_rows)
    outputs = hidden[:, : encoder.config.outputs]
    return torch.from_numpy(outputs[is_evaluated.cumsum() - 1] if stride > 1 else outputs[: len(frame_rows)].copy())


@lru_cache(maxsize=16)
def _plan_passes(parameters: Parameters, dim: int, dilations: tuple[int, ...]) -> list[Pass]:
    """The plan holds addresses and no values, so it stays valid when the weights change in place."""
    layers, valid_count, spectral_count = [], 3 * dim, len(parameters) - len(dilations) - 2
    position_count = -(-dim // 2**spectral_count) * 2**spectral_count
    for weight, bias, output_count, input_count in parameters[:spectral_count]:
        position_count //= 2
        layers.append(
            Layer(weight, bias, input_count, output_count, position_count, input_count // 3, valid_count, True)
        )
        valid_count = position_count * output_count
    merge, *temporal, head = (
        Layer(w, b, inputs, outputs, 1, 0, inputs, True) for w, b, outputs, inputs in parameters[spectral_count:]
    )
    width = merge.output_count
    return [
        _plan_pass([*layers, merge._replace(valid_count=valid_count)], Taps(3, 1, 1, 3), dim),
        *(
            _plan_pass([x], Taps(3, distance, width, 1, is_residual=True), width)
            for x, distance in zip(temporal, dilations, strict=True)
        ),
        _plan_pass([head._replace(has_relu=False)], Taps(1, 0, 0, 1), width),
    ]


def _plan_pass(layers: Sequence[Layer], taps: Taps, column_count: int) -> Pass:
    margin = -(-max(layer.step for layer in layers) // 2) * 2  # an even count of elements keeps the alignment
    sizes = (max(x.position_count * x.step + x.input_count, x.position_count * x.output_count) for x in layers)
    buffer_size = (margin + (max(sizes) + 3 * LANE_COUNT + 1) // 2 * 2) * ELEMENT_SIZE
    output_column_count = -(-layers[-1].output_count // LANE_COUNT) * LANE_COUNT
    return Pass(np.array(layers, np.int64), taps, column_count, margin, buffer_size, output_column_count)


def _build_row_table(lengths: np.ndarray) -> np.ndarray:
    """Return each row's index, and the first and last row of its sequence (row_count, 3)."""
    ends = lengths.cumsum()
    table = np.ascontiguousarray(np.array([ends, ends - lengths, ends - 1], np.int64).T.repeat(lengths, 0))
    table[:, 0] = np.arange(len(table))
    return table


def _run_pass(kernel_pass: Pass, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Apply `kernel_pass` to `values` at each of `rows`. The result has a multiple of `GROUP_SIZE` rows."""
    table, taps, column_count, margin, buffer_size, output_column_count = kernel_pass
    thread_count = torch.get_num_threads() if len(rows) >= MIN_PARALLEL_ROW_COUNT else 1
    workspace = np.empty(2 * thread_count * buffer_size + ALIGNMENT, np.uint8)
    output = np.empty((-(-len(rows) // GROUP_SIZE) * GROUP_SIZE, output_column_count), np.float32)
    address = ((get_address(workspace) + ALIGNMENT - 1) & -ALIGNMENT) + margin * ELEMENT_SIZE
    arguments = [0, thread_count, len(rows), address, buffer_size, get_address(table), len(table), *taps]
    arguments += [get_address(values), values.shape[1], column_count, get_address(rows)]
    find_launcher(KERNEL)([*arguments, get_address(output), output_column_count], thread_count)  # type: ignore[misc]
    return output
