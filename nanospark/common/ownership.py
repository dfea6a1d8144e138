"""Never overwrite or delete a user's file.

We record a checksum for each file that we write into a checkpoint, final/ or adapter/. A file with no checksum, or
with another one, was added or edited by the user, and its folder is kept.
"""

import filecmp
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError, say, say_once
from nanospark.common.model_folder import checksum
from nanospark.common.storage import draft_of, publish_draft, read_json, remove_folder, sync, write_json

CHECKSUMS = ".checksums.json"  # in final/ and adapter/: the files that we wrote there
# The names that we write into a data folder, a run's out_dir or a model folder.
OUR_NAMES = {
    *("meta.json", "tokenizer.json", "tokenizer_config.json", "run.json", "metrics.jsonl", "extension.json"),
    *(f"{split}.{kind}" for split in ("train", "val") for kind in ("bin", "docs", "sentences", "answers")),
    *("checkpoints", "final", "adapter", "tensorboard", "wandb", "wandb_id", "plan.py", "uncommitted_code"),
}


def record_in(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or {} if the file is missing, huge or not a JSON object."""
    with suppress(UserError, OSError):
        if path.stat().st_size < 2**26:
            return read_json(path)
    return {}


def is_run_record(record: dict[str, Any]) -> bool:
    return {"format_version", "identity"} <= record.keys()


def is_our_model(folder: Path) -> bool:
    return "nanospark" in record_in(folder / "config.json")


def is_our_output(folder: Path) -> bool:
    """Whether this is a run's out_dir, or a finished or half-prepared data folder."""
    return is_run_record(record_in(folder / "run.json")) or "nanospark" in record_in(folder / "tokenizer_config.json")


def not_ours(path: Path, flag: str) -> UserError:
    return UserError(f"{path} is in the way, and nanospark did not write it. Move it, or choose another --{flag}.")


def files_in(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()
    )


def changed_file(folder: Path, record: str, checksums: dict[str, int]) -> str | None:
    """The first file that the user has added or edited. The file `record` holds the checksums of ours."""
    for name in files_in(folder):
        is_known = name in checksums and (folder / name).is_file() and not (folder / name).is_symlink()
        if name != record and not (is_known and checksum(folder / name) == checksums[name]):
            return name
    return None


def remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint, unless the user has added or edited a file in it."""
    written = record_in(path / "state.json").get("crc32", {})
    if (other := changed_file(path, "state.json", written)) or not written or path.is_symlink():
        say_once(f"keeping the old checkpoint {path}: {other or 'it'} was added or changed after this run saved it")
    else:
        remove_folder(path)


def set_aside(path: Path) -> None:
    """Rename a file or folder that we can't show to be ours, so that ours can take its name."""
    names = (path.with_name(f"{path.name.lstrip('.')}.previous" + f"_{n}" * (n > 1)) for n in itertools.count(1))
    path.rename(free := next(name for name in names if not os.path.lexists(name)))
    say(f"{path} may hold your own work, so it is kept as {free.name}")


def publish_with_checksums(folder: Path) -> None:
    """Replace `folder` with its draft. If the user has changed the old folder, it is set aside whole."""
    draft = draft_of(folder)
    write_json(draft / CHECKSUMS, {name: checksum(draft / name) for name in files_in(draft)})
    if folder.exists() and changed_file(folder, CHECKSUMS, record_in(folder / CHECKSUMS)):
        set_aside(folder)
    publish_draft(folder)


def publish_file(path: Path) -> None:
    """Rename the draft of a file into place. A different file that has its name is set aside."""
    sync(draft := draft_of(path))
    if path.exists() and not filecmp.cmp(draft, path, shallow=False):
        set_aside(path)
    draft.replace(path)


def move_in(draft: Path, folder: Path, last: str) -> None:
    """Move a draft's files one by one, since `folder` may be a mount point. The file `last` marks it as complete."""
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} appeared meanwhile, and was kept. Our files are complete, in {draft}.")
    for path in draft.rglob("*"):
        sync(path)
    for name in names:
        if name == last:
            sync(folder)
        (draft / name).rename(folder / name)
    sync(folder)
    draft.rmdir()
