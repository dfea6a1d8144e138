"""Each step's micro-batches, made ahead of the loop and copied to the device without blocking it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch.profiler import record_function

from common.prefetch import prefetch
from data import deal
from model import Batch, Counts, Objective, Sums
from runtime.ranks import Runtime
from tokens.windows import Rows


def make_micro_batches(
    read: Callable[[np.ndarray], Rows], samples: np.ndarray, size: int, objective: Objective, runtime: Runtime
) -> tuple[list[Batch], Counts]:
    """This rank's part of `samples`, on the host, and its counts."""
    dealt = deal(samples, runtime.rank, runtime.world_size, size)
    rows = read(dealt.ravel())
    batches = [
        objective.make_batch(type(rows)(*part)) for part in zip(*(np.split(f, len(dealt)) for f in rows), strict=True)
    ]
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update(objective.count(batch))
    return [runtime.pinned(batch) for batch in batches], dict(counts)


def feed(
    read: Callable[[np.ndarray], Rows], steps: Iterable[np.ndarray], size: int, objective: Objective, runtime: Runtime
) -> Iterator[tuple[list[Batch], Counts]]:
    """For each array of sample numbers: this rank's micro-batches, and the counts of all ranks together."""
    ready = prefetch(make_micro_batches(read, samples, size, objective, runtime) for samples in steps)
    while True:
        with record_function("data"):  # for bench.py --profile
            batches, counts = next(ready, ([], {}))
            if not batches:
                return
            batches = [runtime.to_device(batch) for batch in batches]
            counts = dict(zip(counts, runtime.sum_on_host(list(counts.values())), strict=True))
        yield batches, counts


def add_sums(totals: Sums, sums: Sums) -> None:
    """Accumulate on the device, where it costs no host sync."""
    for name, value in sums.items():
        totals[name] = totals.get(name, 0) + value.detach()
