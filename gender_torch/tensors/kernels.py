"""Names of numba kernels for the CPU. This module imports neither numba nor llvmlite, which may be absent."""

import math
import warnings
from array import array
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    import numpy as np

MAX_DEFERRED_SECONDS = 1.0  # that a process spends in a kernel's reference before it compiles the kernel
MIN_DEFERRED_SECONDS = 0.005  # for one call
COLUMN_MULTIPLE = 32  # to which the rows of `matrix_kernels` are padded


class Kernel(NamedTuple):
    """The result of `simd.compile_task_loop` that `module.compile_kernel(*specialization)` returns."""

    module: str
    specialization: tuple = ()
    dependencies: tuple[str, ...] = ()  # the other modules of its package on which its code depends


def warn_about_fallback(name: str, error: Exception) -> None:
    """Warn that `error` makes the kernels of the compiler `name` unusable, unless numba is merely not installed."""
    if name != "numba" or not isinstance(error, ModuleNotFoundError):  # torch alone is a supported installation
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(f"the {name} kernels cannot be used ({cause}), so the slower reference is", stacklevel=1)


@cache
def find_launcher(kernel: Kernel) -> Callable[[Sequence[int], int], None] | None:
    """Load `kernel`, and return a function of its int64 arguments and a thread count; None if it cannot be loaded."""
    try:
        from gender_torch.tensors import native_code

        native_code.load_kernel(kernel)
    except Exception as error:  # a missing package or an unsupported CPU: each raises its own type
        warn_about_fallback("numba", error)
        return None

    def launch_kernel(arguments: Sequence[int], thread_count: int) -> None:
        block = array("q", arguments)
        native_code.run_kernel(kernel, block.buffer_info()[0], thread_count)

    return launch_kernel


_deferred_seconds: dict[Kernel, float] = {}


def should_defer(kernel: Kernel, reference_seconds: float) -> bool:
    """Whether `kernel` would have to be compiled, which takes seconds, for what is still a small job.

    `reference_seconds` estimates what this call takes without the kernel.
    """
    if (seconds := _deferred_seconds.get(kernel, 0)) > MAX_DEFERRED_SECONDS or not find_spec("llvmlite"):
        return False
    from gender_torch.tensors import native_code

    seconds += math.inf if native_code.is_compiled(kernel) else max(MIN_DEFERRED_SECONDS, reference_seconds)
    _deferred_seconds[kernel] = seconds
    return seconds <= MAX_DEFERRED_SECONDS


def is_plain_float32(values: torch.Tensor) -> bool:
    """Return whether a kernel can read `values` by address: contiguous float32 on the CPU, and not a subclass."""
    is_plain = type(values) is torch.Tensor or type(values) is torch.nn.Parameter
    return is_plain and values.is_cpu and values.dtype == torch.float32 and values.is_contiguous()


def get_address(values: "np.ndarray") -> int:
    """Return the address of `values`, which are contiguous, writable and not empty. `values.ctypes` is slower."""
    return addressof(c_char.from_buffer(values))
