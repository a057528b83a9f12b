"""An order-preserving thread pool. Decoders and torch release the interpreter lock, so threads run in parallel."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice

import torch

_worker_state = threading.local()


class WorkerPool(ThreadPoolExecutor):
    """Up to `worker_count` threads, started on demand, in each of which torch uses one thread."""

    def __init__(self, worker_count: int) -> None:
        self._cancel_event, self._torch_thread_count = threading.Event(), torch.get_num_threads()
        super().__init__(worker_count, initializer=_initialize_worker, initargs=(self._cancel_event,))

    def close(self, cancel_futures: bool = True) -> None:
        """Shut down without waiting. Running tasks stop at their next `raise_if_cancelled`."""
        self._cancel_event.set()
        self.shutdown(wait=False, cancel_futures=cancel_futures)
        if self._threads:  # they changed the default for new threads
            torch.set_num_threads(self._torch_thread_count)


def ordered_map[T, R](function: Callable[[T], R], tasks: Iterable[T], worker_count: int | None = None) -> Iterator[R]:
    """Yield `function(task)` for each of `tasks` in order, reading at most `worker_count` + 1 tasks ahead.

    `worker_count` defaults to torch's thread count. Closing the iterator cancels the remaining tasks.
    """
    tasks, worker_count = iter(tasks), worker_count or torch.get_num_threads()
    first_tasks = list(islice(tasks, min(worker_count, 2)))
    if len(first_tasks) < 2:  # one worker, or one task, which torch's own threads parallelize
        yield from map(function, chain(first_tasks, tasks))
        return
    with closing(WorkerPool(worker_count)) as pool:
        futures: deque[Future[R]] = deque()
        for task in chain(first_tasks, tasks):
            futures.append(pool.submit(function, task))
            while futures and (len(futures) > worker_count or futures[0].done()):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def raise_if_cancelled() -> None:
    """Raise `CancelledError` in a worker of a closed `WorkerPool`. Call it between batches to limit shutdown time."""
    if hasattr(_worker_state, "cancel_event") and _worker_state.cancel_event.is_set():
        raise CancelledError


def _initialize_worker(cancel_event: threading.Event) -> None:
    _worker_state.cancel_event = cancel_event
    torch.get_num_threads()  # torch initializes a thread's count on first use, overwriting an earlier setting
    torch.set_num_threads(1)
