"""Linear layers whose weights are stored in 8 bits. This module does not import numba."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.tensors.kernels import COLUMN_MULTIPLE, Kernel, find_launcher, is_plain_float32, should_defer

KERNEL = Kernel("gender_torch.models.quantization_kernels", dependencies=("quantization",))
MAX_INT8 = 127
REFERENCE_SECONDS_PER_PRODUCT = 3e-11  # about what torch takes
MIN_TASK_PRODUCT_COUNT = 1 << 20


class KernelArguments(NamedTuple):
    """int64 values. Arrays are given by address."""

    next_task: int
    task_count: int
    row_count: int
    input_count: int
    output_count: int
    inputs: int
    weight: int  # int8 (input_count, output_count)
    scale: int
    bias: int  # or 0
    outputs: int


class QuantizedLinear(nn.Module):
    """A constant linear map whose weight is int8, with a scale for each output. The arithmetic is in floats."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(self, input_count: int, output_count: int, bias: bool = True) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(input_count, output_count, dtype=torch.int8).T)  # for the kernel
        self.register_buffer("scale", torch.zeros(output_count))
        self.register_buffer("bias", torch.zeros(output_count) if bias else None)

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` (..., input_count) to (..., output_count)."""
        if (outputs := self.run_kernel(values)) is not None:
            return outputs
        weight = self.weight.to(values.dtype)
        outputs = (values * weight).sum(-1, keepdim=True) if len(weight) == 1 else F.linear(values, weight)
        return outputs * self.scale if self.bias is None else outputs * self.scale + self.bias

    def run_kernel(self, values: Tensor) -> Tensor | None:
        """Return `forward(values)`, or None unless this is float32 inference on a CPU that has the kernel.

        Unlike BLAS, the kernel rounds a row in the same way for every row count and thread count.
        """
        if not torch.is_inference_mode_enabled() or torch.compiler.is_compiling():
            return None
        values, weight, scale, bias = values.contiguous(), self.weight, self.scale, self.bias
        (output_count, input_count), product_count = weight.shape, values.numel() * len(weight)
        if not product_count or not all(is_plain_float32(x) for x in (values, scale, bias) if x is not None):
            return None
        layout = weight.dtype, weight.stride(), values.shape[-1], output_count % COLUMN_MULTIPLE
        if layout != (torch.int8, (1, output_count), input_count, 0):
            return None
        if should_defer(KERNEL, product_count * REFERENCE_SECONDS_PER_PRODUCT) or not (launch := find_launcher(KERNEL)):
            return None
        outputs = values.new_empty(*values.shape[:-1], output_count)
        task_count = min(torch.get_num_threads(), product_count // MIN_TASK_PRODUCT_COUNT + 1)
        addresses = (0 if x is None else x.data_ptr() for x in (values, weight, scale, bias, outputs))
        shape = values.numel() // input_count, input_count, output_count
        launch(KernelArguments(0, task_count, *shape, *addresses), task_count)
        return outputs


def quantize_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the `state` of a module with `nn.Linear` layers to that of the same module with `QuantizedLinear`."""
    quantized = dict(state)
    for name, weight in state.items():
        if name.endswith("weight") and weight.dim() == 2:
            scale = weight.abs().amax(1).clamp(min=1e-30) / MAX_INT8
            quantized[name] = (weight / scale[:, None]).round().to(torch.int8)
            quantized[name.removesuffix("weight") + "scale"] = scale
    return quantized
