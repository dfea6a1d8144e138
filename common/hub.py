"""A name is a local path or a Hugging Face hub id. This file tells them apart, and fetches from the hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from common.errors import UserError, first_line


def could_be_hub_id(name: str) -> bool:
    """False for what can only be a mistyped path, which then fails at once and without the network."""
    owner, slash, _ = name.partition("/")
    well_formed = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return bool(well_formed) and not name.endswith(".json") and not (slash and Path(owner).exists())


def local_or_hub_folder(name: str, what: str, patterns: list[str]) -> Path:
    """The folder `name`, or a cached copy of the files of that hub model that match `patterns`."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if not could_be_hub_id(name):
        raise UserError(f"there is no {what} at {name}. Give a folder or a hub id.")
    from huggingface_hub import snapshot_download

    try:
        with quiet_hub(progress_bars="*.safetensors" in "".join(patterns)):
            return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise hub_error(name, error) from None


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
    """With a `column` that the data set has, no other one is downloaded."""
    with datasets_library(name) as datasets:
        rows = datasets.load_dataset(name, subset or None, split=split, revision=revision, streaming=True)
        yield from rows.select_columns([column]) if column in (rows.column_names or ()) else rows


def subsets_of(name: str) -> list[str]:
    with datasets_library(name) as datasets:
        return list(datasets.get_dataset_config_names(name))


def check_reachable(data_set: str) -> None:
    """One request that is not retried. The datasets library would keep trying for half a minute."""
    from huggingface_hub import dataset_info

    try:
        dataset_info(data_set, timeout=20)
    except Exception as error:
        raise hub_error(data_set, error) from None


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


def hub_error(name: str, error: BaseException) -> UserError:
    """What went wrong, from the chain of exceptions that the hub's libraries raise."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = " ".join(type(link).__name__ for link in chain)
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
