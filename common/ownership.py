"""Replace and remove only what nanospark wrote, and only while it is as it was written."""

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
# What a data folder, a run's out_dir and a model folder hold of ours.
OUR_NAMES = {
    *("meta.json", "tokenizer.json", "tokenizer_config.json", "run.json", "metrics.jsonl", "extension.json"),
    *(f"{split}.{kind}" for split in ("train", "val") for kind in ("bin", "docs", "sentences", "answers")),
    *("checkpoints", "final", "adapter", "tensorboard", "wandb", "wandb_id", "plan.py"),
}


def record_in(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one where that file is missing or holds anything else."""
    with suppress(UserError, OSError):
        if path.stat().st_size < 2**26:
            return read_json(path)
    return {}


def is_run_record(record: dict[str, Any]) -> bool:
    return {"format_version", "identity"} <= record.keys()


def is_our_model(folder: Path) -> bool:
    return "nanospark" in record_in(folder / "config.json")


def is_our_output(folder: Path) -> bool:
    """A data folder, whole or not, or a run's out_dir."""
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
    """One that someone has added to or changed stays whole."""
    written = record_in(path / "state.json").get("crc32", {})
    names = (name for name in files_in(path) if name != "state.json")
    other = next((name for name in names if not is_unchanged(path / name, written.get(name))), None)
    if other or not written or path.is_symlink():
        say_once(f"keeping the old checkpoint {path}: {other or 'it'} is not as this run wrote it")
    else:
        remove_folder(path)


def previous_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def publish_keeping_theirs(folder: Path) -> None:
    """Put the draft of `folder` in its place. Whatever a user has added to the old one, or edited, is carried over."""
    draft = draft_of(folder)
    write_json(draft / CHECKSUMS, {name: checksum(draft / name) for name in files_in(draft)})
    if folder.exists():
        folder.rename(previous_of(folder))
    publish_draft(folder)
    carry_over(folder)


def carry_over(folder: Path) -> None:
    """The second half of publishing, which a kill can interrupt and the next start repeats."""
    if not (previous := previous_of(folder)).exists():
        return
    if not folder.exists():
        previous.rename(folder)
        return
    written, kept = record_in(previous / CHECKSUMS), []
    ours = {name.partition("/")[0] for name in [*written, *record_in(folder / CHECKSUMS)]}
    names = [path.name for path in previous.iterdir() if path.name not in ours]  # a .git moves whole
    names += [name for name in files_in(previous) if name.partition("/")[0] in ours]
    for name in sorted(names, key=lambda name: name == CHECKSUMS):
        old, new = previous / name, folder / name
        is_model = new.exists() and any(old.match(pattern) for pattern in (*WEIGHTS, "run.json"))
        # The first release left no checksums. Its weights are taken to be its own, and any other file to be edited.
        is_ours = is_unchanged(old, written.get(name)) or name == CHECKSUMS or (is_model and not written)
        if is_ours or (old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)):
            old.unlink()
            continue
        if is_model:  # the folder must load as the new model
            new = unused(new, "previous")
        elif new.exists():
            new.rename(beside := unused(new, "new"))
            write_json(
                folder / CHECKSUMS, record_in(folder / CHECKSUMS) | {str(beside.relative_to(folder)): checksum(beside)}
            )
            name += f" (ours is {beside.name})"
        new.parent.mkdir(exist_ok=True)
        old.rename(new)
        kept.append(new.name if is_model else name)
    sync(folder)
    shutil.rmtree(previous)  # only empty folders are left
    if kept:
        say(f"kept in {folder}, as they were for the earlier model: {', '.join(kept)}")


def unused(path: Path, suffix: str) -> Path:
    while (path := path.with_name(f"{path.name}.{suffix}")).exists():
        pass
    return path


def move_in(draft: Path, folder: Path, last: str) -> None:
    """Move a draft's files into a folder that may be a mount point, or have gained files. `last` marks it as whole."""
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} has appeared meanwhile, and stays. Our files are whole, in {draft}.")
    for path in draft.rglob("*"):
        sync(path)
    for name in names:
        if name == last:
            sync(folder)
        (draft / name).rename(folder / name)
    sync(folder)
    draft.rmdir()
