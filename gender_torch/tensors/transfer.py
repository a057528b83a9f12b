"""Copies between the host and a device. On CUDA they are asynchronous, and overlap with kernels."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Download(NamedTuple):
    """Host tensors, whose content is valid once `event` has completed."""

    tensors: list[Tensor]
    event: Any = None  # a `torch.cuda.Event`; None after a blocking copy

    def is_complete(self) -> bool:
        """Return without waiting whether `wait_for_tensors` would return, or raise, at once."""
        with suppress(RuntimeError):  # a failed kernel, which `wait_for_tensors` reports
            return self.event is None or self.event.query()
        return True

    def wait_for_tensors(self) -> list[Tensor]:
        if self.event is not None:
            self.event.synchronize()
        return self.tensors


class Transfer:
    """Blocking copies to and from any `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def select_device(self) -> AbstractContextManager:
        """Return the context for `upload_buffers`, `start_download` and the kernels between them."""
        return nullcontext()

    def get_free_byte_count(self) -> int:
        """Return the device memory that this process could still use, or a huge number if that is unknown."""
        return sys.maxsize

    def allocate_host_buffer(self, value_count: int) -> Tensor:
        """Return an uninitialized float32 tensor (value_count,) for `upload_buffers`. Any thread may call this."""
        return torch.empty(value_count, dtype=torch.float32, device="cpu")

    def upload_buffers(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """Return `buffers` on the device."""
        return [buffer.to(self.device) for buffer in buffers]

    def start_download(self, tensors: Sequence[Tensor]) -> Download:
        """Start copying `tensors` to the host."""
        return Download([tensor.cpu() for tensor in tensors])


class CudaTransfer(Transfer):
    """Copies through pinned memory. Uploads have a stream of their own, so they do not wait for earlier kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The allocator caches blocks by stream, so every job uses the same one.
        self._upload_stream = _upload_streams.setdefault(device, torch.cuda.Stream(device))

    def select_device(self) -> AbstractContextManager:
        return torch.cuda.device(self.device)

    def get_free_byte_count(self) -> int:
        cached_byte_count = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached_byte_count

    def allocate_host_buffer(self, value_count: int) -> Tensor:
        return torch.empty(value_count, dtype=torch.float32, device="cpu", pin_memory=True)

    def upload_buffers(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._upload_stream):
            tensors = [buffer.to(self.device, non_blocking=True) for buffer in buffers]
        compute_stream.wait_stream(self._upload_stream)
        for tensor in tensors:
            tensor.record_stream(compute_stream)  # or the next upload could reuse its memory while kernels read it
        return tensors

    def start_download(self, tensors: Sequence[Tensor]) -> Download:
        copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
        event = torch.cuda.Event(blocking=True)  # the waiting thread sleeps, and leaves its core to a decoder
        event.record(torch.cuda.current_stream(self.device))
        return Download(copies, event)


_upload_streams: dict[torch.device, Any] = {}


def create_transfer(device: torch.device) -> Transfer:
    """Return the fastest `Transfer` for `device`."""
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation by torch, the driver, cuBLAS or cuFFT."""
    is_library_error = isinstance(error, RuntimeError) and any(
        text in str(error) for text in ("out of memory", "ALLOC_FAILED")
    )
    return is_library_error or isinstance(error, torch.OutOfMemoryError)
