"""A name is a local path or a Hugging Face hub id. This file tells them apart, and fetches from the hub."""

import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from common.errors import UserError, first_line, say
from common.storage import expand

T = TypeVar("T")
WAITS = (2, 4, 8, 16, 30, 60, 60, 60, 60)  # seconds between attempts while the hub is busy


def could_be_hub_id(name: str) -> bool:
    """False for what can only be a mistyped path, which then fails at once and without the network."""
    owner, slash, _ = name.partition("/")
    well_formed = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(well_formed) and not name.endswith(".json") and not (slash and Path(owner).exists())


def local_or_hub_folder(name: str, what: str, patterns: list[str]) -> Path:
    """The folder `name`, or a cached copy of the files of that hub model that match `patterns`."""
    if expand(name).is_dir():
        return expand(name)
    if not could_be_hub_id(name):
        raise UserError(f"there is no {what} at {name}. Give a folder or a hub id.")
    from huggingface_hub import snapshot_download

    with quiet_hub(progress_bars="*.safetensors" in "".join(patterns)):
        return Path(patiently(name, lambda: snapshot_download(name, allow_patterns=patterns)))


def patiently(name: str, request: Callable[[], T]) -> T:
    waits = iter(WAITS)
    while True:
        try:
            return request()
        except Exception as error:
            wait_or_give_up(name, error, waits)


def wait_or_give_up(name: str, error: Exception, waits: Iterator[float], was_reached: bool = False) -> None:
    """A busy hub is waited for, and so is a connection that was there and broke."""
    kinds = " ".join(type(link).__name__ for link in causes_of(error))
    statuses = [
        getattr(getattr(link, "response", link), "status_code", getattr(link, "status", 0)) for link in causes_of(error)
    ]
    busy = any(status in (429, 500, 502, 503, 504) for status in statuses)
    if not busy and not (was_reached and re.search("Connect|Timeout|Protocol|Payload", kinds)):
        raise hub_error(name, error) from None
    if (seconds := next(waits, None)) is None:
        raise UserError(
            f"the hub has not supplied {name} for {sum(WAITS) / 60:.0f} minutes ({first_line(error)[:80]}).\n"
            "Run the same command again later: it goes on from where it stopped."
        ) from None
    say(f"the hub does not supply {name} just now; trying again in {seconds:g} s")
    time.sleep(seconds)


@contextmanager
def datasets_library(name: str) -> Iterator[Any]:
    """For reading the data set `name`, with its errors put into our words."""
    if not Path(name).is_dir():
        check_reachable(name)
    import datasets

    try:
        with quiet_hub():
            yield datasets
    except Exception as error:
        raise hub_error(name, error) from None


def stream_rows(
    name: str, subset: str | None, split: str, revision: str | None = None, column: str = ""
) -> Iterator[dict[str, Any]]:
    """Of parquet files only `column` is downloaded, if the data set has it. Other formats are stored by the row."""
    name, n_done, waits = os.path.expanduser(name), 0, iter(WAITS)
    with datasets_library(name) as datasets:
        load = partial(datasets.load_dataset, name, subset or None, split=split, revision=revision, streaming=True)
        while True:
            try:
                rows = load()
                if rows.info.builder_name == "parquet" and column in (rows.column_names or ()):
                    rows = load(columns=[column], features=datasets.Features({column: rows.features[column]}))
                for row in itertools.islice(rows, n_done, None):
                    yield row
                    n_done, waits = n_done + 1, iter(WAITS)
                return
            except Exception as error:
                wait_or_give_up(name, error, waits, was_reached=not Path(name).is_dir())


def subsets_of(name: str) -> list[str]:
    with datasets_library(name) as datasets:
        return list(datasets.get_dataset_config_names(name))


def check_reachable(data_set: str) -> None:
    """Without a network this fails at once, where the datasets library would keep trying for half a minute."""
    commit_of(data_set)


def commit_of(data_set: str, revision: str | None = None) -> str | None:
    """None for a local folder."""
    from huggingface_hub import dataset_info

    if expand(data_set).is_dir():
        return None
    return patiently(data_set, lambda: dataset_info(data_set, revision=revision, timeout=20)).sha


@contextmanager
def quiet_hub(progress_bars: bool = True) -> Iterator[None]:
    """No line for each retry. The library's settings are the user's again afterwards."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    logger = logging.getLogger("huggingface_hub")
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if not progress_bars and not are_progress_bars_disabled():
            undo.callback(enable_progress_bars)
            disable_progress_bars()
        yield


def causes_of(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def hub_error(name: str, error: BaseException) -> UserError:
    """What went wrong, from the chain of exceptions that the hub's libraries raise."""
    if isinstance(error, UserError):
        return error
    kinds = " ".join(type(link).__name__ for link in causes_of(error))
    if "GatedRepo" in kinds or "is a gated dataset" in str(error):
        return UserError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN."
        )
    if "RepositoryNotFound" in kinds or "DatasetNotFound" in kinds:
        return UserError(f"{name} is neither a local path nor on the hub. If it is private, run `hf auth login`.")
    if re.search("Connect|Timeout|Offline", kinds):
        return UserError(
            f"{name} is not a local path, and the hub can't be reached. Check the network, or use local files."
        )
    return UserError(f"{name} is not a local path, and the hub could not supply it: {first_line(error)}")
