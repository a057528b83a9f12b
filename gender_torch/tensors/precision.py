"""Matrix products in the precision of their inputs, regardless of the caller's settings for its own networks.

A log density is a difference of large terms, so the three digits of TF32 or bfloat16 can cost whole nats.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

BACKENDS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


class _PrecisionOverride:
    """Selects IEEE products. The settings are process-wide, so only the last thread to exit restores them."""

    def __init__(self) -> None:
        self.lock, self.reference_count = threading.Lock(), 0
        self.saved_precisions: list[str] = []  # by backend; empty if nothing is overridden
        self.saved_matmul_precision = "highest"

    def __enter__(self) -> None:
        with self.lock:
            self.reference_count += 1
            precisions = [backend.fp32_precision for backend in BACKENDS]
            if {"none", "ieee"}.issuperset(precisions):
                return
            for backend in BACKENDS:
                backend.fp32_precision = "ieee"
            # torch also has a global setting, and its getters and `allow_tf32` raise if the two disagree.
            self.saved_precisions, self.saved_matmul_precision = precisions, torch.get_float32_matmul_precision()
            torch.set_float32_matmul_precision("highest")

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if self.reference_count or not self.saved_precisions:
                return
            torch.set_float32_matmul_precision(self.saved_matmul_precision)
            for backend, precision in zip(BACKENDS, self.saved_precisions, strict=True):
                backend.fp32_precision = "none"  # inherits `torch.backends.fp32_precision`, if the value came from it
                if backend.fp32_precision != precision:
                    backend.fp32_precision = precision
            self.saved_precisions = []


_PRECISION_OVERRIDE = _PrecisionOverride()


@contextmanager
def full_precision() -> Iterator[None]:
    """Disable autocast and TF32 products inside a `with` block or a decorated function."""
    with _PRECISION_OVERRIDE, ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def get_accumulator_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for running totals on `device`: float64, except on MPS, which lacks it."""
    return torch.float32 if device.type == "mps" else torch.float64
