"""Work ahead of a loop: load the next batch, or download the next piece, while the caller uses this one."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def ahead(items: Iterator[T], n_ahead: int) -> Iterator[T]:
    """The same items, each of which is produced `n_ahead` items before it is yielded."""
    pending = deque(itertools.islice(items, n_ahead))
    while pending:
        pending.extend(itertools.islice(items, 1))
        yield pending.popleft()


def prefetch(items: Iterable[T], n_ahead: int = 1) -> Generator[T, None, None]:
    """Like `ahead`, but another thread produces the items. None of them may be None."""
    iterator = iter(items)
    thread = ThreadPoolExecutor(max_workers=1)
    futures = (thread.submit(next, iterator, None) for _ in itertools.count())
    try:
        for future in ahead(futures, n_ahead):
            item = future.result()
            if item is None:
                return
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C or an error, don't wait for a slow download
