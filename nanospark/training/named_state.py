"""Store the entries of train.py's `state` in a checkpoint, except the model, which the run folder writes itself.

An entry is a flat dict of tensors and plain values, or an object with such a `state_dict`. Its tensors go into
NAME.safetensors, and a resume copies them back in place. Its other values go into state.json. Every rank calls these.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from nanospark.common.errors import UserError, first_line, say
from nanospark.devices.device import to_host
from nanospark.devices.distributed import on_rank0
from nanospark.model_files.weights import fill, read_tensors, write_tensors

State = dict[str, Any]
RESERVED = ("format_version", "progress", "identity", "kept", "route", "crc32", "trained", "generator", "classifier")


def contents(state: State) -> Iterator[tuple[str, dict[str, Tensor], dict[str, Any]]]:
    """Each entry's name, its tensors, and its other values."""
    for name, entry in state.items():
        if name != "model":
            items = (entry if isinstance(entry, dict) else entry.state_dict()).items()
            tensors = {key: value for key, value in items if isinstance(value, Tensor)}
            yield name, tensors, {key: value for key, value in items if key not in tensors}


def all_tensors(state: State) -> list[Tensor]:
    return [*state["model"].parameters(), *(each for _, tensors, _ in contents(state) for each in tensors.values())]


def check_storable(state: State) -> None:
    """Before the first step, so that a run does not find this out at its first save."""
    for name, _, values in contents(state):
        if name in RESERVED:
            raise UserError(f"a checkpoint has a {name} of its own. Give that entry of `state` another name.")
        for key, value in values.items():
            if not isinstance(value, int | float | str | None):
                raise UserError(f"a checkpoint can't store state[{name!r}][{key!r}]. Use a tensor, a number or text.")


def save_state(state: State, folder: Path, is_sharded: bool) -> dict[str, Any]:
    """Write the tensors, and return what goes into state.json."""
    stored = {}
    for name, tensors, values in contents(state):
        stored[name] = values
        if tensors and is_sharded:
            distributed_checkpoint("save", tensors, folder / name)
        elif tensors:
            on_rank0(partial(write_tensors, folder / f"{name}.safetensors", unshared(to_host(tensors))))
    return stored


def load_state(state: State, folder: Path, stored: dict[str, Any]) -> None:
    for name, tensors, _ in contents(state):
        if (folder / name).is_dir():
            distributed_checkpoint("load", tensors, folder / name)
        elif (folder / f"{name}.safetensors").exists():
            fill(tensors, read_tensors(folder / f"{name}.safetensors"))
        elif name not in stored:
            say(f"warning: {folder} has no {name}, so that starts as in a new run")
        if stored.get(name):
            restore = state[name].update if isinstance(state[name], dict) else state[name].load_state_dict
            restore(tensors | stored[name])


def unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    n_users = Counter(tensor.untyped_storage() for tensor in tensors.values())
    return {name: each.clone() if n_users[each.untyped_storage()] > 1 else each for name, each in tensors.items()}


def distributed_checkpoint(action: str, tensors: dict[str, Tensor], folder: Path) -> None:
    """Save or load with torch.distributed.checkpoint, where each rank handles its own shards."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns when there is only one process
            getattr(dcp, action)(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise OSError(first_line(next(iter(error.failures.values()))[0])) from None
