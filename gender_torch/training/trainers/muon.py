"""torch's Muon optimizer, made fast on CPUs that have no bfloat16 instructions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Muon(torch.optim.Muon):
    """Muon multiplies bfloat16 matrices, which such a CPU does over ten times as slowly as float32 ones."""

    def step(self, closure: Any = None) -> Any:
        with _Float32Products():
            return super().step(closure)


class _Float32Products(TorchFunctionMode):
    """Multiplies bfloat16 matrices on the CPU in float32, and rounds the result, which is how they are defined."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function in (torch.addmm, torch.Tensor.matmul) and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return function(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})
