"""Never overwrite or delete a user's file.

We record a checksum for each file that we write into a checkpoint, final/ or adapter/. A file with no checksum, or
with another one, was added or edited by the user, and is kept.
"""

import filecmp
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.errors import UserError, say, say_once
from common.model_folder import WEIGHT_FILES, checksum
from common.storage import draft_of, publish_draft, read_json, remove_folder, sync, write_json

CHECKSUMS = ".checksums.json"  # in final/ and adapter/: the files that we wrote there
WEIGHTS = (*WEIGHT_FILES, "adapter_model.safetensors")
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


def is_unchanged(path: Path, crc: int | None) -> bool:
    return crc is not None and path.is_file() and not path.is_symlink() and checksum(path) == crc


def remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint, unless the user has added or edited a file in it."""
    written = record_in(path / "state.json").get("crc32", {})
    names = (name for name in files_in(path) if name != "state.json")
    other = next((name for name in names if not is_unchanged(path / name, written.get(name))), None)
    if other or not written or path.is_symlink():
        say_once(f"keeping the old checkpoint {path}: {other or 'it'} was added or changed after this run saved it")
    else:
        remove_folder(path)


def previous_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def publish_keeping_theirs(folder: Path) -> None:
    """Replace `folder` with its draft, and keep any files that the user added to the old folder or edited there."""
    draft = draft_of(folder)
    write_json(draft / CHECKSUMS, {name: checksum(draft / name) for name in files_in(draft)})
    if folder.exists():
        folder.rename(previous_of(folder))
    publish_draft(folder)
    carry_over(folder)


def carry_over(folder: Path) -> None:
    """Move the user's files from the replaced folder to the new one. If this is killed, the next start reruns it."""
    if not (previous := previous_of(folder)).exists():
        return
    if not folder.exists():
        previous.rename(folder)
        return
    written, kept = record_in(previous / CHECKSUMS), []
    ours = {name.partition("/")[0] for name in [*written, *record_in(folder / CHECKSUMS)]}
    names = [path.name for path in previous.iterdir() if path.name not in ours]  # such as all of .git
    names += [name for name in files_in(previous) if name.partition("/")[0] in ours]
    for name in sorted(names, key=lambda name: name == CHECKSUMS):
        old, new = previous / name, folder / name
        is_model = new.exists() and any(old.match(pattern) for pattern in (*WEIGHTS, "run.json"))
        # Older folders have no checksums. There we assume that the weights are ours, and that the rest was edited.
        is_ours = is_unchanged(old, written.get(name)) or name == CHECKSUMS or (is_model and not written)
        if is_ours or (old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)):
            old.unlink()
            continue
        if is_model:  # the folder must load as the new model
            new = unused(new, "previous")
        elif new.exists():  # the user's edit keeps its name
            new.rename(beside := unused(new, "new"))
            renamed = {str(beside.relative_to(folder)): checksum(beside)}
            write_json(folder / CHECKSUMS, record_in(folder / CHECKSUMS) | renamed)
            name += f" (ours is {beside.name})"
        new.parent.mkdir(exist_ok=True)
        old.rename(new)
        kept.append(new.name if is_model else name)
    sync(folder)
    shutil.rmtree(previous)  # only empty folders are left
    if kept:
        say(f"kept your files from the earlier model in {folder}: {', '.join(kept)}")


def unused(path: Path, suffix: str) -> Path:
    """`path`, with `.suffix` appended as often as it takes to get a name that is free."""
    while (path := path.with_name(f"{path.name}.{suffix}")).exists():
        pass
    return path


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
