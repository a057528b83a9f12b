import threading
from concurrent.futures import CancelledError

from gender_torch.concurrency import ordered_map, raise_if_cancelled


def test_ordered_map_cancels_workers_on_close():
    started_event, stopped_event = threading.Event(), threading.Event()

    def run_task(is_infinite):
        try:
            while is_infinite and not stopped_event.wait(0.01):
                started_event.set()
                raise_if_cancelled()
        except CancelledError:
            stopped_event.set()
        started_event.wait()

    results = ordered_map(run_task, [False, True], worker_count=2)
    next(results)
    results.close()
    was_cancelled = stopped_event.wait(30)
    stopped_event.set()
    assert was_cancelled
