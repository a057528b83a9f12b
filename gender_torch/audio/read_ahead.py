"""Runs decoding on a thread of its own, so that one long recording can use several cores."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

INLINE_ITEM_COUNT = 4  # a recording with no more blocks than this does not repay a thread
PENDING_ITEM_COUNT = 4


def read_ahead[T](items: Iterator[T]) -> Generator[T, None, None]:
    """Yield `items`, none of which is None, while another thread computes the next few.

    Closing the generator waits for that thread, after which `items` may be closed.
    """
    yield from (first_items := list(islice(items, INLINE_ITEM_COUNT)))
    if len(first_items) < INLINE_ITEM_COUNT:
        return
    with ThreadPoolExecutor(1) as pool:
        futures = deque(pool.submit(next, items, None) for _ in range(PENDING_ITEM_COUNT))
        while (item := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, items, None))
            yield item
