"""Write files so that they survive a crash, and so that a user's file is never overwritten or deleted.

A file or folder is written as a hidden draft, synced, and renamed into place. We record a checksum for each file of a
checkpoint, final/ or adapter/. A file with no checksum, or with another one, is the user's, and its folder is kept.
"""

import fcntl
import filecmp
import functools
import hashlib
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError, say, say_once

# The newest version of each stored format. tests/fixtures holds a sample of each.
FORMAT_VERSIONS = {"tokenizer": 1, "data folder": 1, "model folder": 1, "checkpoint": 1, "run": 1}
CHECKSUMS = ".checksums.json"  # in final/ and adapter/: the files that we wrote there
# The names that we write into a data folder, a run's out_dir or a model folder.
OUR_NAMES = {
    *("meta.json", "tokenizer.json", "tokenizer_config.json", "run.json", "metrics.jsonl", "extension.json"),
    *(f"{split}.{kind}" for split in ("train", "val") for kind in ("bin", "docs", "sentences", "answers")),
    *("checkpoints", "final", "adapter", "tensorboard", "wandb", "wandb_id", "plan.py", "uncommitted_code"),
}


def expand(path: str | Path) -> Path:
    """A shell does not expand the ~ in --key=~/x, so we do."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    return expand(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nanospark"


def check_version(record: dict[str, Any], kind: str, path: Path) -> None:
    version, known = record.get("format_version", 1), FORMAT_VERSIONS[kind]
    if not isinstance(version, int) or version > known:
        raise UserError(
            f"{path} has {kind} format_version {version}, and this nanospark reads up to {known}. Upgrade nanospark."
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return record


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics.jsonl. A killed or running job can leave half a line, which we skip."""
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, RecursionError):
            rows.append(json.loads(line))
    return rows


def scalars(value: Any, name: str = "") -> dict[str, float]:
    """Flatten the lists and dicts in a row.

    >>> scalars({"loss": 2.0, "grad_norm": None, "drop_rate": [0.1, 0.2]})
    {'loss': 2.0, 'drop_rate/0': 0.1, 'drop_rate/1': 0.2}
    """
    if not isinstance(value, dict | list):
        return {} if value is None else {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in scalars(part, f"{name}/{key}" if name else str(key)).items()}


def write_json(path: Path, record: dict[str, Any]) -> None:
    # A file name may not be valid UTF-8. backslashreplace writes its stray bytes as JSON escapes.
    write_file(path, (json.dumps(record, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def write_file(path: Path, content: bytes) -> None:
    """After a crash, `path` holds its old content or all of the new."""
    draft = draft_of(path)
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(folder: Path) -> Path:
    """The hidden name under which a folder or file is written until it is complete."""
    return folder.with_name(f".{folder.name}.partial")


def start_draft(folder: Path) -> None:
    shutil.rmtree(draft_of(folder), ignore_errors=True)
    draft_of(folder).mkdir(parents=True)


def publish_draft(folder: Path) -> None:
    """Sync the draft of `folder` and rename it into place."""
    draft = draft_of(folder)
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    if folder.exists():
        remove_folder(folder)
    draft.rename(folder)
    sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under its real name."""
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


@contextmanager
def locked(folder: Path, wait: bool, remedy: str = "choose another --out_dir") -> Iterator[None]:
    """Allow one writer per folder. The OS releases the lock when its process dies, so it never goes stale."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise UserError(f"another run is writing to {folder}. Stop it, or {remedy}.") from None
            say(f"waiting for another process that is writing to {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def digest_of(path: Path, sampled: bool = False) -> bytes:
    """Hashes a file's size and content. With `sampled`, a file above 256 MiB gives only 256 evenly spaced MiB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    stride = max(2**20, size // 256) if sampled else 2**20
    with path.open("rb") as file:
        for start in range(0, size, stride):
            file.seek(start)
            digest.update(file.read(2**20))
    return digest.digest()


quick_digest = functools.partial(digest_of, sampled=True)


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describe each key of `now` that has a different value in `before`.

    >>> differences({"dim": 64, "betas": [0.9, 0.95]}, {"dim": 32, "betas": (0.9, 0.95), "new_key": 1})
    ['dim was 64, now 32']
    """
    stored = json.loads(json.dumps(now))  # tuples become lists, as they did when `before` was saved
    return [
        f"{key} was {before[key]!r}, now {stored[key]!r}" for key in now if before.get(key, stored[key]) != stored[key]
    ]


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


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
    other = changed_file(path, "state.json", written)
    if other or not written or path.is_symlink():
        say_once(f"keeping the old checkpoint {path}: {other or 'it'} was added or changed after this run saved it")
    else:
        remove_folder(path)


def set_aside(path: Path) -> None:
    """Rename a file or folder that we can't show to be ours, so that ours can take its name."""
    first = path.with_name(f"{path.name.lstrip('.')}.previous")
    numbered = (Path(f"{first}_{number}") for number in itertools.count(2))
    free = next(name for name in itertools.chain([first], numbered) if not os.path.lexists(name))
    path.rename(free)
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
    draft = draft_of(path)
    sync(draft)
    if path.exists() and not filecmp.cmp(draft, path, shallow=False):
        set_aside(path)
    draft.replace(path)


def move_in(draft: Path, folder: Path, last: str) -> None:
    """Move a draft's files one by one, since `folder` may be a mount point. The file `last` marks it as complete."""
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
    taken = [name for name in names if (folder / name).exists()]
    if taken:
        raise UserError(f"{folder / taken[0]} appeared meanwhile, and was kept. Our files are complete, in {draft}.")
    for path in draft.rglob("*"):
        sync(path)
    for name in names:
        if name == last:
            sync(folder)
        (draft / name).rename(folder / name)
    sync(folder)
    draft.rmdir()
