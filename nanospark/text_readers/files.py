"""Decide which files of a folder or a glob are read, how they are read, and which split each belongs to.

Files are left out by --exclude, by our defaults, and by .gitignore files as git reads them.
"""

import functools
import glob
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nanospark.common.errors import UserError, say_once
from nanospark.common.storage import OUR_NAMES, expand, is_our_model, is_our_output, record_in
from nanospark.text_readers.chat_exports import NoAssistant, is_export
from nanospark.text_readers.records import COMPRESSIONS, KINDS, Document, kind_of, naming, open_bytes, read_documents
from nanospark.text_readers.secrets import HOLDS_SECRETS, holds_secrets
from nanospark.text_readers.tables import NoTextColumn

PACKAGES = ("node_modules/", "bower_components/", "site-packages/", "dist-packages/", "__pycache__/")
SYSTEM_FILES = ["[Dd]esktop.ini", "[Tt]humbs.db", "~$*", "*:Zone.Identifier", "Icon\r", "__MACOSX/", "lost+found/"]
SYSTEM_FILES += ["$RECYCLE.BIN/", "System Volume Information/"]
CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z", "space": r"\s"}
GLOB_PART = re.compile(r"(?<![^/])\*\*+(?:/|$)|\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^]])*\]|\\.|.")

Rule = tuple[re.Pattern[str], str]  # matches an absolute path, and gives a reason to leave it out, or "" to read it
DATA_SET_KINDS = ("json", "csv", "tsv", "parquet", "arrow")
DATA_SET_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
README = re.compile(r"(readme|licen[cs]e|copying|citation)(\.\w+)?", re.IGNORECASE)
HEAD_BYTES = 8192
IN_GITIGNORE = "in .gitignore"
# The words by which the datasets library recognises a split in a file or folder name.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def regex_of(part: str) -> str:
    if part[0] == "*":
        return "(?:.*/)?" if part[-1] == "/" else ".*[^/]" if part == "**" else "[^/]*"
    if part[0] == "[" and len(part) > 1:
        inside = re.sub(r"\[:(\w+):\]", lambda name: CLASSES.get(name[1], ""), part[1:-1])
        return f"(?!/)[{re.sub('^!', '^', inside)}]"
    return {"?": "[^/]", "[": "(?!)", "\\": "(?!)"}.get(part) or re.escape(part[-1])  # a stray [ or \ matches nothing


def rules_of(lines: Iterable[str], folder: Path, reason: str) -> list[Rule]:
    """Translate gitignore patterns. As in git, a pattern matches a file or a folder itself, and not what is inside.

    The pathspec library also matches what is inside, and so misreads `!*/` and `foo/**`.
    """
    rules = []
    for line in (re.sub(r"(?<!\\) +$", "", line) for line in lines if line[:1] != "#"):
        glob = line.removeprefix("!").removesuffix("/")
        glob = glob.removeprefix("/") if "/" in glob else f"**/{glob}"  # with no slash, it matches at any depth
        body = "".join(map(regex_of, GLOB_PART.findall(re.sub(r"(?<=[^/*])\*\*+", "*", glob))))
        ending = "/" if line.endswith("/") else "/?"  # the name of a folder ends in a slash
        regex = f"{re.escape(str(folder).rstrip('/'))}/{body}(?<!/){ending}"
        with suppress(re.error):  # git too passes over an invalid pattern
            rules.append((re.compile(regex, re.DOTALL), "" if line.startswith("!") else reason))
    return rules


def exclude_rules(pattern: str, root: Path) -> list[Rule]:
    """An --exclude is a gitignore pattern. It is also a path, which is the form that tab completion gives."""
    negation, body = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    lines = []
    for choice in expand_braces(body):
        lines.append(re.sub(r"^\./", "/", choice))
        for whole in (os.path.abspath, os.path.realpath):  # the corpus or the path may be named through a link
            path = Path(whole(expand(choice)))
            if choice and Path(whole(root)) in path.parents:
                inside = str(path.relative_to(whole(root)))
                lines.append(f"/{escaped(inside) if path.exists() else inside}")
    return rules_of((negation + line for line in lines), root, "--exclude")


def escaped(name: str) -> str:
    """The pattern that matches only this name."""
    return re.sub(r"[*?[\\]", r"\\\g<0>", name)


def check_exclude(patterns: str | Sequence[str], sources: Sequence[str]) -> None:
    """A mistyped --exclude would let private text in, so refuse one that matches nothing in these sources."""
    paths = [expand(name) for name in sources if name and not name.startswith("hf:")]
    roots = [root_of(path) for path in paths if path.is_dir() or (glob.has_magic(str(path)) or "{" in str(path))]

    def matches_in(root: Path, pattern: str) -> bool:
        regexes = [regex for regex, _ in exclude_rules(pattern, root)]
        entries = (entry for folder in folders_below(root, lambda _: False) for entry in folder.glob("*"))
        return any(regex.fullmatch(as_matched(entry)) for entry in entries for regex in regexes)

    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not any(matches_in(root, pattern) for root in roots):
            raise UserError(
                f"--exclude={pattern} matches nothing in {', '.join(filter(None, sources))}. "
                "Give the path of something inside a folder of the corpus, or a gitignore pattern."
            )


def as_matched(path: Path) -> str:
    """The name of a folder ends in a slash."""
    return f"{path}/" if path.is_dir() else str(path)


class Ignored:
    """The last rule that matches a path decides. --exclude overrides both our defaults and the .gitignore files."""

    def __init__(self, root: Path, exclude: Sequence[str], top: Path | None) -> None:
        """The .gitignore files from the folder `top` down apply, or none. Both folders are absolute."""
        self.top, self.in_folder = top, dict[Path, list[Rule]]()
        self.defaults = rules_of(SYSTEM_FILES, root, "system files") + rules_of(PACKAGES, root, "installed packages")
        self.asked = [rule for pattern in exclude for rule in exclude_rules(pattern, root)]

    def gitignores(self, folder: Path) -> list[Rule]:
        if self.top and folder not in self.in_folder:
            rules = [] if folder == self.top or (folder / ".git").exists() else self.gitignores(folder.parent)
            for file in filter(Path.is_file, (folder / ".git/info/exclude", folder / ".gitignore")):
                rules = rules + rules_of(file.read_text("utf-8-sig", "replace").split("\n"), folder, IN_GITIGNORE)
            self.in_folder[folder] = rules
        return self.in_folder.get(folder, [])

    def reason(self, path: Path) -> str:
        """Why the absolute `path` is left out, or "". A `!` in a .gitignore does not bring back a secret."""
        name = as_matched(path)
        asked, default, of_git = (
            next((reason for regex, reason in reversed(rules) if regex.fullmatch(name)), None)
            for rules in (self.asked, self.defaults, self.gitignores(path.parent))
        )
        if asked is not None:
            return asked
        if os.path.exists(path / "pyvenv.cfg"):
            return "installed packages"
        if path.is_file() and not (default or of_git) and holds_secrets(path, lambda: start_of_text(path)):
            return HOLDS_SECRETS
        return default or of_git or ""


class Listing(NamedTuple):
    files: list[Path]
    skipped: dict[Path, str]  # with the reason


def folders_below(root: Path, is_ignored: Callable[[Path], bool]) -> Iterator[Path]:
    """Visit each folder once, so that a loop of links ends. Links come last, so that real names are preferred."""
    seen, pending = set(), deque([root])
    while pending:
        folder = pending.popleft()
        real = folder.resolve()
        if real not in seen:
            seen.add(real)
            yield folder
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except PermissionError:  # such as a disk's lost+found
                say_once(f"warning: skipping {folder}: permission denied")
                continue
            for entry in entries:
                if entry.name[0] != "." and os.path.isdir(entry) and not is_ignored(folder / entry.name):
                    (pending.append if entry.is_symlink() else pending.appendleft)(folder / entry.name)


def matches(pattern: Path, is_ignored: Callable[[Path], bool] = lambda path: False) -> list[Path]:
    """Like glob.glob, whose `**` would follow a loop of links until the path is too long."""
    parts = pattern.parts
    if "**" not in parts:
        return [path for path in map(Path, glob.glob(str(pattern))) if not is_ignored(path)]
    before, after = parts[: parts.index("**")], parts[parts.index("**") + 1 :] or ("*",)
    roots = [root for root in map(Path, glob.glob(str(Path(*before)))) if root.is_dir()]
    folders = [folder for root in roots for folder in folders_below(root, is_ignored)]
    return [found for folder in folders for found in matches(Path(glob.escape(str(folder)), *after), is_ignored)]


def expand_braces(pattern: str) -> list[str]:
    """
    >>> expand_braces("{a,b}/*.{md,rst}")
    ['a/*.md', 'a/*.rst', 'b/*.md', 'b/*.rst']
    """
    found = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if not found:
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [expanded for choice in found[1].split(",") for expanded in expand_braces(before + choice + after)]


def root_of(path: Path) -> Path:
    """The folder that --exclude patterns are relative to: the one named, or the part of a glob before any wildcard."""
    is_root = lambda folder: folder.is_dir() or not re.search(r"[*?\[{]", str(folder))  # noqa: E731
    return Path(os.path.abspath(path if path.is_dir() else next(filter(is_root, path.parents))))


def list_files(path: Path, leave_out: Sequence[Path] = (), exclude: Sequence[str] | None = None) -> Listing:
    """The files that a file name, a folder or a glob stands for, sorted by name, and without nanospark's output.

    Unless `exclude` is None, it applies together with our default patterns and, for a folder, .gitignore files.
    """
    excluded = {other.resolve() for other in leave_out}
    is_output, is_model = functools.cache(is_our_output), functools.cache(is_our_model)
    skipped: dict[Path, str] = {}

    def is_ours(file: Path) -> bool:
        return is_model(file.parent) or any(
            part.name in OUR_NAMES and is_output(part.parent) for part in (file, *file.parents)
        )

    def text_size(files: list[Path]) -> int:
        files = [file for file in files if file.is_file() and not is_ours(file)]
        return size_of([file for file in files if kind_of(file) or not is_binary(head_of(file))])

    def is_ignored(file: Path) -> bool:
        """A glob can reach a file without visiting its folders, so we check those too."""
        whole = Path(os.path.abspath(file))
        if exclude is None or not whole.parent.is_relative_to(root):
            return False
        reason = ignored.reason(whole)
        if reason:
            skipped[file] = reason
        return bool(reason) or (not path.is_dir() and is_ignored(file.parent))

    found, root = [path], root_of(path)
    if path.is_dir():
        repository = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        listings = []
        for top in dict.fromkeys([repository, root]):  # with the .gitignore files above the folder, and without them
            ignored, skipped = Ignored(root, exclude or (), top), {}
            listings.append((matches(Path(glob.escape(str(path)), "**"), is_ignored), skipped))
            if IN_GITIGNORE not in skipped.values():
                break
        # People keep their data out of git, and they have named this folder on purpose.
        is_mostly_ignored = len(listings) == 2 and text_size(listings[0][0]) < text_size(listings[1][0]) / 2
        found, skipped = listings[is_mostly_ignored]
    elif not path.is_file():
        ignored = Ignored(root, exclude or (), None)
        found = [file for pattern in expand_braces(str(path)) for file in matches(Path(pattern), is_ignored)]
    if not path.is_file():
        found = [file for file in found if not os.path.isdir(file) and not is_ours(file)]
    chosen: dict[Path, Path] = {}  # by real path, so that a file is read once however many links lead to it
    for file in sorted(found, key=lambda file: file.parts):
        real = Path(os.path.realpath(file))
        if not excluded.isdisjoint([real, *real.parents]):
            continue
        if not os.path.isfile(file):
            skipped[file] = "broken link"
        elif real not in chosen or (chosen[real].is_symlink() and not file.is_symlink()):
            chosen[real] = file
    return Listing(sorted(chosen.values(), key=lambda file: file.parts), skipped)


def head_of(file: Path) -> bytes:
    with suppress(UserError), naming(file), open_bytes(file) as stream:
        return stream.read(HEAD_BYTES)
    return b""  # reading the file will report the error


def start_of_text(file: Path) -> str:
    if kind_of(file) in ("document", "parquet", "arrow"):
        with suppress(UserError):
            return " ".join(each.text for each in itertools.islice(read_documents(file, "auto", "text"), 50))[
                :HEAD_BYTES
            ]
    return head_of(file).decode("utf-8-sig", errors="replace")


def reasons_to_skip(files: list[Path]) -> dict[Path, str]:
    """Binary files, and the files that only describe a data set or an export."""
    state_of = functools.cache(lambda folder: record_in(folder / "state.json"))
    exports = [file for file in files if file.name.startswith("conversations") and is_export(file, head_of(file))]
    reasons = {}
    for file in files:
        saved = state_of(file.parent).get("_data_files")  # save_to_disk lists its data files; the others are caches
        if file.name in DATA_SET_METADATA or (isinstance(saved, list) and {"filename": file.name} not in saved):
            reasons[file] = "data set metadata"
        elif file not in exports and file.suffix != ".jsonl" and any(each.parent in file.parents for each in exports):
            reasons[file] = "part of a chat export"  # such as the account's e-mail address
        elif not kind_of(file) and is_binary(head_of(file)):
            reasons[file] = "binary"
    rest = [file for file in files if file not in reasons and not README.fullmatch(file.name)]
    if rest and (all(kind_of(file) in DATA_SET_KINDS for file in rest) or named_splits(rest)):
        reasons |= {file: "data set metadata" for file in files if README.fullmatch(file.name)}
    return reasons


def is_binary(head: bytes) -> bool:
    """Text in another encoding than UTF-8 is not binary: reading it fails with a message, rather than skipping it."""
    return bool(re.search(rb"[\x00-\x06]", head)) and not head.startswith((b"\xff\xfe", b"\xfe\xff"))


def not_data_sets(files: list[Path], read: Callable[[Path], Iterator[Document]]) -> list[Path]:
    """The JSON files and tables among notes or code that have no text column, such as a package.json.

    If such files hold prose or conversations and make up most of the corpus, they are a data set after all.
    """
    if all(kind_of(file) in DATA_SET_KINDS for file in files):
        return []
    found, prose = [], []
    for file in (file for file in files if kind_of(file) in DATA_SET_KINDS):
        try:
            if not next((document.chat for document in read(file) if document.text), None):
                continue  # it has a text column
            prose.append(file)
        except UserError as error:
            if isinstance(error, NoAssistant) or (kind_of(file) != "json" and not isinstance(error, NoTextColumn)):
                continue  # it is broken, and reading it will say so; JSON is checked even when it is read as text
            head = head_of(file)  # count the spaces between words, and the bytes of other alphabets
            if len(re.findall(rb"[a-zA-Z] [a-zA-Z]|[\x80-\xff]", head)) > 0.04 * len(head):
                prose.append(file)
        found.append(file)
    return [] if size_of(prose) > size_of(files) / 2 else found


def size_of(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def split_in_name(path: Path) -> tuple[str, frozenset[str]] | None:
    """The split that the outermost part of the path names, and the other words of that part.

    >>> [split_in_name(Path(name)) for name in ("wiki.valid.txt", "train/test_1.txt", "A Test.txt", "test_train.py")]
    [('validation', frozenset({'wiki'})), ('train', frozenset()), None, None]
    """
    is_data_set = kind_of(path) in DATA_SET_KINDS  # its name is no title, so the other words don't matter
    for part in path.parts:
        words = set(re.split(r"[-._ 0-9]" if is_data_set else r"[-._0-9]", part.lower())) - {""}
        splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
        if splits:
            others = (word for word in words - SPLIT_WORDS.keys() if f".{word}" not in KINDS | COMPRESSIONS)
            return (splits.pop(), frozenset(() if is_data_set else others)) if len(splits) == 1 else None
    return None


def named_splits(files: list[Path]) -> dict[Path, str]:
    """The split of each file that has one. A repository with a train.py and some tests has no splits."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    parsed = {file: found for file in files if (found := split_in_name(file.absolute().relative_to(root)))}
    # The names of splits differ in that one word only, unlike the_night_train.txt and the_turing_test.txt.
    of_train = {others for split, others in parsed.values() if split == "train"}
    named = {file: split for file, (split, others) in parsed.items() if others in of_train or not others}
    known = {file: split for file, split in named.items() if kind_of(file)}  # which leaves out source code
    for some, share in ((known, 0.4), (named, 1.0)):  # other kinds, such as wiki.train.raw, only if all files are named
        if {"train"} < set(some.values()) and size_of(list(some)) >= share * size_of(files):
            return some
    # Otherwise only a data set that is called just valid.jsonl or the like counts, as beside a corpus.jsonl.
    named = {
        file: split
        for file, split in known.items()
        if split != "train" and kind_of(file) in DATA_SET_KINDS and file.absolute().parent == Path(root)
        if file.name.partition(".")[0].lower() in SPLIT_WORDS
    }
    return named if len(named) < len(files) else {}
