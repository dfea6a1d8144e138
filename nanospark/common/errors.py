"""A user's mistake ends a script with a short message; only our own bugs show a traceback."""

import errno
import functools
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

STARTED = time.monotonic()  # roughly when the command started, since every script imports this file first
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class UserError(Exception):
    """Names a cause and its remedy, in one or two lines."""

    status = 1  # the script's exit status


class Diverged(UserError):
    status = 3


def diverged(what: str, step: int) -> Diverged:
    return Diverged(
        f"{what} is not finite at step {step}, so the run stops. Its checkpoints are intact.\n"
        "Run again with a lower --lr (or --muon_lr) to continue from the last one."
    )


class AlreadyReported(UserError):
    """A child process has printed the message."""


def say(message: str) -> None:
    """Progress and warnings go to stderr, from the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message, file=sys.stderr)  # above the progress bar, if there is one


say_once = functools.cache(say)


def aligned(rows: list[list[str]]) -> str:
    """Format a table. The first column is left-aligned, and the others are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def some_of(names: list[str]) -> str:
    """The first five, and the number of the others."""
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def require_extra(package: str, extra: str) -> None:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:  # a plain folder with that name has no origin
        raise UserError(f'{package} is not installed. Run pip install {package}, or pip install ".[{extra}]".')


def ignores_hang_up() -> bool:
    """True under nohup."""
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


@contextmanager
def catching_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Call `handler` instead of dying at one of STOP_SIGNALS, so that the caller can save first."""
    with ExitStack() as restore:
        for number in STOP_SIGNALS:
            if number == signal.SIGHUP and ignores_hang_up():
                continue
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def run_script(main: Callable[[list[str]], object], exit_after: bool = True) -> Any:
    """Call `main` with the command line. An integer that it returns is the exit status."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        result = main(sys.argv[1:])
        if not exit_after:
            return result
        status = result if isinstance(result, int) else 0
    except AlreadyReported:
        status = 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # our output was piped into something like `head`, which has exited
        os._exit(141)
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("nanospark."):
            raise
        part = str(error.name).replace(".", "/")  # an optional one: see docs/code.md
        print(f"error: this needs {part}, which was deleted from this copy of nanospark.", file=sys.stderr)
        status = 1
    except (UserError, OSError) as error:
        disk_full = getattr(error, "errno", None) == errno.ENOSPC
        remedy = ". Free some space and run the same command again." if disk_full else ""
        print(f"error: {error}{remedy}", file=sys.stderr)
        status = error.status if isinstance(error, UserError) else 1
    if "datasets" in sys.modules:
        # A half-read stream leaves threads behind that hang or crash the interpreter's shutdown.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
