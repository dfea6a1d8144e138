"""Tell local paths from Hugging Face hub ids, and fetch models and data sets from the hub.

huggingface_hub and datasets retry failed downloads and reads themselves, so nothing here does.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from common.errors import UserError, first_line
from common.storage import expand

TIMEOUT_SECONDS = 10


def could_be_hub_id(name: str) -> bool:
    """False for a name that can only be a mistyped path, so that it fails at once and without the network."""
    owner, slash, _ = name.partition("/")
    well_formed = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(well_formed) and not name.endswith(".json") and not (slash and Path(owner).exists())


def local_or_hub_folder(name: str, what: str, patterns: list[str]) -> Path:
    """The local folder `name`, or else a cached download of that hub model's files that match `patterns`."""
    if expand(name).is_dir():
        return expand(name)
    if not could_be_hub_id(name):
        raise UserError(f"there is no {what} at {name}. Give a folder or a hub id.")
    return download(name, tuple(patterns))


@cache
def download(name: str, patterns: tuple[str, ...]) -> Path:
    """If the hub does not answer, use the files that are already in the cache."""
    from huggingface_hub import snapshot_download

    with hub_request(name, progress_bars="*.safetensors" in "".join(patterns)):
        if error := hub_error(name):
            with suppress(OSError):  # they are not in the cache either
                return Path(snapshot_download(name, allow_patterns=list(patterns), local_files_only=True))
            raise error
        return Path(snapshot_download(name, allow_patterns=list(patterns)))


@cache
def hub_error(name: str) -> Exception | None:
    """Ask once, with a timeout. snapshot_download asks without one, and would wait forever for a stalled hub."""
    from huggingface_hub import model_info

    try:
        model_info(name, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        return error
    return None


def stream_rows(
    name: str, subset: str | None, split: str, revision: str | None = None, column: str = ""
) -> Iterator[dict[str, Any]]:
    """Stream a data set. If it is stored as parquet and has `column`, no other column is downloaded."""
    name = os.path.expanduser(name)
    commit_of(name)  # fails at once without a network, where datasets would retry for half a minute
    import datasets

    with hub_request(name):
        load = partial(datasets.load_dataset, name, subset or None, split=split, revision=revision, streaming=True)
        rows = load()
        if rows.info.builder_name == "parquet" and column in (rows.column_names or ()):
            rows = load(columns=[column], features=datasets.Features({column: rows.features[column]}))
        yield from rows


def subsets_of(name: str) -> list[str]:
    commit_of(name)  # as in stream_rows
    import datasets

    with hub_request(name):
        return list(datasets.get_dataset_config_names(name))


def commit_of(data_set: str, revision: str | None = None) -> str | None:
    """The commit hash of a hub data set, or None for a local folder."""
    from huggingface_hub import dataset_info

    if expand(data_set).is_dir():
        return None
    with hub_request(data_set):
        return dataset_info(data_set, revision=revision, timeout=2 * TIMEOUT_SECONDS).sha


@contextmanager
def hub_request(name: str, progress_bars: bool = True) -> Iterator[None]:
    """Silence huggingface_hub for the length of a request, and turn its exceptions into short messages."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    logger = logging.getLogger("huggingface_hub")
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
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
    return f"could not load {name}: {first_line(error)}\nIf the hub is busy, run the same command again later."
