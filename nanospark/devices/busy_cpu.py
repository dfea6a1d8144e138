"""Stop OpenMP's threads from spinning while another process needs their cores.

Between two ops, OpenMP's threads spin for some milliseconds before they sleep. That is fastest on a quiet machine. On
a busy one they use up their time slices waiting for a thread that has lost its core, and training is several times
slower. libgomp, torch's OpenMP on Linux, reads GOMP_SPINCOUNT only once. But its manual says that it hardly spins
while there are more OpenMP threads than CPUs, so we keep some idle ones alive for as long as the machine is busy.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

import torch

INTERVAL_SECONDS, BUSY_SHARE = 0.5, 0.1  # the machine is busy if our threads wait for a core this share of the time


@contextmanager
def share_cpu_when_busy(enabled: bool) -> Iterator[None]:
    """A user's own OpenMP settings are left alone."""
    is_set = {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    with ThreadPoolExecutor(max_workers=1) as thread:
        is_over = Event()
        if enabled and torch.get_num_threads() > 1 and not is_set and Path("/proc/self/schedstat").exists():
            thread.submit(watch, is_over)
        try:
            yield
        finally:
            is_over.set()


def seconds_waited() -> float:
    """How long this process's threads have been ready to run, but without a core."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # that thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9


def is_busy(is_over: Event) -> bool:
    """Measures for INTERVAL_SECONDS."""
    before = seconds_waited()
    return not is_over.wait(INTERVAL_SECONDS) and seconds_waited() - before > BUSY_SHARE * INTERVAL_SECONDS


def hold_idle_threads(is_quiet: Event) -> None:
    torch.zeros(2**18).add_(1)  # a thread's first parallel op gives it OpenMP threads of its own, until it ends
    is_quiet.wait()


def watch(is_over: Event) -> None:
    n_holders = max(1, (os.cpu_count() or 1) // (torch.get_num_threads() - 1))
    while not is_over.is_set():
        if is_busy(is_over):
            with ThreadPoolExecutor(n_holders) as threads:
                is_quiet = Event()
                threads.map(hold_idle_threads, [is_quiet] * n_holders)
                while is_busy(is_over):
                    pass
                is_quiet.set()
