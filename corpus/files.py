"""List the files of a corpus. Each is listed once even if links lead to it, and nanospark's own output is left out."""

import functools
import glob
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import say_once
from common.ownership import OUR_NAMES, is_our_model, is_our_output
from corpus.records import kind_of

HERE = Path(__file__).resolve().parent


class Listing(NamedTuple):
    files: list[Path]
    skipped: list[Path]  # files with an unknown extension, and broken links


def folders_below(root: Path) -> Iterator[Path]:
    """Visit each folder once, so that a loop of links ends. Links come last, so that real names are preferred."""
    seen, pending = set(), deque([root])
    while pending:
        if (real := (folder := pending.popleft()).resolve()) not in seen:
            seen.add(real)
            yield folder
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except PermissionError:  # such as a disk's lost+found
                say_once(f"warning: skipping {folder}: permission denied")
                continue
            for entry in entries:
                if entry.name[0] != "." and os.path.isdir(entry):
                    (pending.append if entry.is_symlink() else pending.appendleft)(folder / entry.name)


def matches(pattern: Path) -> list[Path]:
    """Like glob.glob, whose `**` would follow a loop of links until the path is too long."""
    if "**" not in (parts := pattern.parts):
        return list(map(Path, glob.glob(str(pattern))))
    before, after = parts[: parts.index("**")], parts[parts.index("**") + 1 :] or ("*",)
    roots = [root for root in map(Path, glob.glob(str(Path(*before)))) if root.is_dir()]
    return [
        found for root in roots for at in folders_below(root) for found in matches(Path(glob.escape(str(at)), *after))
    ]


def list_files(path: Path, leave_out: Sequence[Path] = ()) -> Listing:
    """The files that a file name, a folder or a glob stands for, sorted by name."""
    excluded, is_folder = {other.resolve() for other in leave_out}, path.is_dir()
    is_output, is_model = functools.cache(is_our_output), functools.cache(is_our_model)

    def is_ours(file: Path) -> bool:
        if file.suffix in (".py", ".pyc") and path.suffix != ".py" and HERE in file.resolve().parents:
            return True  # the user has put text into this package's folder, corpus/
        return is_model(file.parent) or any(
            part.name in OUR_NAMES and is_output(part.parent) for part in (file, *file.parents)
        )

    if path.is_file():
        found = [path]
    else:
        found = matches(Path(glob.escape(str(path)), "**") if is_folder else path)
        found = [file for file in found if not os.path.isdir(file) and not is_ours(file)]
    chosen: dict[Path, Path] = {}
    skipped = []
    for file in sorted(found, key=lambda file: file.parts):
        real = Path(os.path.realpath(file))
        if not excluded.isdisjoint([real, *real.parents]):
            continue
        if not os.path.isfile(file) or (is_folder and not kind_of(file)):
            skipped.append(file)
        elif real not in chosen or (chosen[real].is_symlink() and not file.is_symlink()):
            chosen[real] = file
    return Listing(sorted(chosen.values(), key=lambda file: file.parts), skipped)


def files_as_first_released(path: Path, leave_out: Sequence[Path]) -> list[Path]:
    """The files that the first release read. It followed no link to a folder, and skipped .xz and .bz2."""
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
        found = [file for file in visible if kind_of(file) and file.suffix.lower() not in (".xz", ".bz2")]
    else:
        found = [path] if path.is_file() else list(map(Path, glob.glob(str(path), recursive=True)))
    excluded = {other.resolve() for other in leave_out}
    found = [
        file for file in found if file.is_file() and excluded.isdisjoint([file.resolve(), *file.resolve().parents])
    ]
    return sorted(found, key=lambda file: file.parts)
