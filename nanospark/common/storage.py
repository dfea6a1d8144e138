"""Files that survive a crash: synced writes, atomic renames, locks and format versions."""

import fcntl
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError, say

# The newest version of each stored format. tests/fixtures holds a sample of each.
FORMAT_VERSIONS = {"tokenizer": 1, "data folder": 1, "model folder": 1, "checkpoint": 1, "run": 1}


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
def locked(folder: Path, wait: bool) -> Iterator[None]:
    """Allow one writer per folder. The OS releases the lock when its process dies, so it never goes stale."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise UserError(f"another run is writing to {folder}. Stop it, or choose another --out_dir.") from None
            say(f"waiting for another process that is writing to {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def digest_of(path: Path, sampled: bool = False) -> bytes:
    """Hashes a file's size and content. With `sampled`, a file above 256 MiB gives only 256 evenly spaced MiB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(2**20, sampled * size // 256)):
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
