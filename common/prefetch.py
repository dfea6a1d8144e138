"""Run an iterator a little ahead of its reader, on another thread."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterable[T], depth: int = 2) -> Iterator[T]:
    """The same items, none of which may be None, and the same exception if there is one."""
    iterator = iter(items)
    pool = ThreadPoolExecutor(max_workers=1)
    try:
        pending = deque(pool.submit(next, iterator, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, iterator, None))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
