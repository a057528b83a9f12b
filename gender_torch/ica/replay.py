"""CUDA graph replay of small steps, whose launch overhead exceeds their run time."""

from collections.abc import Callable
from functools import cache

import torch
import torch.distributed as dist


def can_replay(device: torch.device) -> bool:
    """Return whether steps on `device` can be captured: not with several processes, whose steps synchronize."""
    return device.type == "cuda" and not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per `device`, since cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


def replay_cuda_graph(
    prepare: Callable[[], object], step: Callable[[], None], iteration_count: int, device: torch.device
) -> None:
    """Call `prepare` and then `step`, `iteration_count` times. Only `step` is captured; both must work in place."""
    stream = _get_capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        prepare()
        step()  # loads and compiles its kernels, which cannot be done during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()  # captured, not executed
        for _ in range(iteration_count - 1):
            prepare()
            graph.replay()
    stream.synchronize()
