"""Tell local paths from Hugging Face hub ids, fetch models, and send requests that outlast a busy hub.

huggingface_hub retries only some of its requests, and those for under half a minute. `ask_hub` gives its backoff more.
"""

import itertools
import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError, first_line, say_once
from nanospark.common.storage import expand

TIMEOUT_SECONDS = 10
BUSY = (408, 429, 500, 502, 503, 504)  # HTTP statuses
MAX_RETRIES = 60  # about eight minutes, which is longer than the hub's rate limit lasts
RATE_LIMIT_REMEDY = "The hub allows more requests with an account: set HF_TOKEN, or run `hf auth login`."
HUB_SOURCE = re.compile(r"(?P<name>[^:@]+)(:(?P<subset>[^:@]*))?(:(?P<split>[^:@]+))?(@(?P<revision>.+))?")


def could_be_hub_id(name: str) -> bool:
    """False for a name that can only be a mistyped path, so that it fails at once and without the network."""
    owner, slash, _ = name.partition("/")
    well_formed = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(well_formed) and not name.endswith(".json") and not (slash and Path(owner).exists())


def local_or_hub_folder(name: str, what: str, patterns: list[str], revision: str | None = None) -> Path:
    """The local folder `name`, or else a cached download of that hub model's files that match `patterns`."""
    if expand(name).is_dir():
        return expand(name)
    if not could_be_hub_id(name):
        raise UserError(f"there is no {what} at {name}. Give a folder or a hub id.")
    return download(name, tuple(patterns), revision)


@cache
def download(name: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    """If the hub does not answer, use the files that are already in the cache."""
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, name, allow_patterns=list(patterns), revision=revision)
    with hub_request(name, progress_bars="*.safetensors" in "".join(patterns)):
        error = hub_error(name)
        if error:
            with suppress(OSError):  # they are not in the cache either
                return Path(fetch(local_files_only=True))
            if status_of(error) not in BUSY:
                raise error
            ask_hub(f"/api/models/{name}")
        return Path(fetch())


@cache
def hub_error(name: str) -> Exception | None:
    """Ask once, with a timeout. snapshot_download asks without one, and would wait forever for a stalled hub."""
    from huggingface_hub import model_info

    try:
        model_info(name, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        return error
    return None


def ask_hub(url: str, headers: dict[str, str] | None = None, reconnect: bool = True) -> Any:
    """GET a URL, or a path on the hub. It waits for a busy hub, and repeats a request whose connection fails.

    We repeat those ourselves. After a refused connection http_backoff closes the client that all threads share.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    url = constants.ENDPOINT + url if url.startswith("/") else url
    options: dict[str, Any] = {"headers": build_hf_headers() | (headers or {}), "timeout": 2 * TIMEOUT_SECONDS}
    options |= {"max_retries": MAX_RETRIES, "retry_on_status_codes": BUSY, "retry_on_exceptions": ()}
    for attempt in itertools.count():
        try:
            response = http_backoff("GET", url, **options)
            break
        except Exception as error:
            if status_of(error) or not reconnect or attempt == MAX_RETRIES:
                raise
            say_once(f"the connection to the hub failed, so we try again ({first_line(error)[:80]})")
            time.sleep(min(2**attempt, 8))
    hf_raise_for_status(response)
    return response


class RateLimitAdvice(logging.Handler):
    """huggingface_hub logs that it is waiting, but not how to avoid that."""

    def emit(self, record: logging.LogRecord) -> None:
        if "HTTP Error 429" in record.getMessage():
            say_once(RATE_LIMIT_REMEDY)


@contextmanager
def hub_request(name: str, progress_bars: bool = True) -> Iterator[None]:
    """Turn the exceptions of huggingface_hub and datasets into short messages."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as undo:
        logger, advice = logging.getLogger("huggingface_hub"), RateLimitAdvice()
        logger.addHandler(advice)
        undo.callback(logger.removeHandler, advice)
        if not progress_bars and not are_progress_bars_disabled():
            undo.callback(enable_progress_bars)
            disable_progress_bars()
        try:
            yield
        except Exception as error:
            raise UserError(explain(name, error)) from None


def explain(name: str, error: BaseException) -> str:
    chain = [error]  # the libraries wrap each other's exceptions
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = " ".join(type(link).__name__ for link in chain)
    if "GatedRepo" in kinds or "is a gated dataset" in str(error):
        return f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN."
    if "RepositoryNotFound" in kinds or "DatasetNotFound" in kinds:
        return f"{name} is neither a local path nor on the hub. If it is private, run `hf auth login`."
    if re.search("Connect|Timeout|Offline", kinds):
        return f"{name} is not a local path, and the hub can't be reached. Check the network and run the command again."
    statuses = set(map(status_of, chain))
    message = f"could not load {name}: {first_line(error)}"
    if 429 in statuses:
        return f"{message}\n{RATE_LIMIT_REMEDY}"
    if 404 in statuses:
        return f"{message}\nThe hub does not have that file or revision. Check the name, or name another revision."
    if statuses.intersection(BUSY) or re.search("Protocol|ReadError|Chunked", kinds):
        return f"{message}\nThe hub is busy, so run the same command again later."
    return message


def status_of(error: BaseException) -> int | None:
    """The HTTP status, if the hub has answered."""
    return getattr(getattr(error, "response", None), "status_code", None)
