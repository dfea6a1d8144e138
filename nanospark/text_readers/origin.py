"""What a data folder, a half-prepared one and a tokenizer were made from, and how a command differs from that.

Each of them records the content of its text and its settings, and is reused only after a comparison here.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from config import CORPUS_KEYS, LATER_CORPUS_KEYS, TOKENIZER_KEYS, Config
from nanospark.common.errors import UserError, say
from nanospark.common.storage import differences, expand, quick_digest
from nanospark.text_readers.default_folders import is_same_corpus
from nanospark.text_readers.files import list_files
from nanospark.text_readers.sources import MAX_LISTED_FILES
from nanospark.text_readers.splits import SplitCorpus

READER_VERSION = 3  # in meta.json; raise it when the same corpus and settings would give different tokens
TEXT_KEYS = CORPUS_KEYS + LATER_CORPUS_KEYS
# What older releases did, without recording it.
UNRECORDED = {key: getattr(Config, key) for key in LATER_CORPUS_KEYS} | {"split_pattern": "gpt2"}


def values_of(cfg: Config, keys: Iterable[str]) -> dict[str, Any]:
    return {key: getattr(cfg, key) for key in keys}


def origin_of(cfg: Config, corpus: SplitCorpus) -> dict[str, Any]:
    return {
        "corpus": cfg.corpus_name,
        "sources": {"corpus": corpus.train.identity(), "val_corpus": corpus.val and corpus.val.identity()},
        "settings": values_of(cfg, TEXT_KEYS + TOKENIZER_KEYS),
        "listed_with": values_of(cfg, ("exclude", "val_corpus", "corpus_format", "text_field")),
        "files": {key: source.contents() for key, source in corpus.sources.items()},
        "large_files": {key: source.known_digests for key, source in corpus.sources.items()},
    }


def recipe_of(cfg: Config, texts: list[str]) -> dict[str, Any]:
    """The origin of a tokenizer that is trained on `texts`."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode())
    return values_of(cfg, TOKENIZER_KEYS) | {"text": f"sha256:{digest.hexdigest()[:16]}"}


def changed_settings(recorded: dict[str, Any], cfg: Config, keys: Iterable[str]) -> list[str]:
    """Adopted .bin files and a tokenizer from elsewhere record no settings, and so they match any."""
    return differences(recorded and UNRECORDED | recorded, values_of(cfg, keys))


def changed_text(meta: dict[str, Any], cfg: Config, is_lenient: bool = False) -> list[str]:
    """Describe how corpus and val_corpus differ from the text that a data folder was made from.

    An older release chose and split files differently, so we look up the files that it recorded. Any other file may be
    new, or may have been left out then. With `is_lenient` that is only a warning.
    """
    is_old, phrases = meta.get("reader_version") != READER_VERSION, []
    try:
        sources = SplitCorpus(cfg).sources
    except UserError:
        if not is_old:
            raise
        sources = {}  # today we may find no file to read where an older release did
    for key, identity in meta["sources"].items():
        name, before = cfg.corpus_name if key == "corpus" else cfg.val_corpus, meta.get("files", {}).get(key, {})
        if source := sources.get(key):
            source.known_digests, source.samples_files = dict(meta.get("large_files", {}).get(key, {})), is_old
        if identity == (source and source.identity()) or (is_old and not identity and not name):
            continue
        if not str(identity).startswith("sha256:") or not (source.files if source else is_old):
            now_is = name or (source and source.source)
            phrases.append(f"{key} was {'a different source' if identity else 'not given'}, now {now_is!r}")
            continue
        now = source.contents() if source else {}
        if is_old:
            places = [name] if key == "val_corpus" and name else cfg.corpora
            now = as_recorded(before, places, source.files if source else [])
        changes = [f"{file} is gone" for file in before if file not in now]
        changes += [f"{file} has changed" for file in before if now.get(file, before[file]) != before[file]]
        is_listed = 0 < len(before) < MAX_LISTED_FILES
        new = [f"{file} is new" for file in now if file not in before and before]
        new = new or ["a file that it did not list differs"] * (not is_listed and not changes)
        may_be_same = is_listed or (is_same_corpus(meta["corpus"], cfg.corpus) and not expand(name).is_file())
        if is_old and is_lenient and may_be_same and new and not changes:
            say(f"warning: {key} may have changed since an older release prepared it: {some_of(new)}")
        elif new or changes or not is_old:
            phrases.append(f"{key} has changed: {some_of(new + changes) or 'its files are in another order'}")
    return phrases


def as_recorded(recorded: dict[str, str], sources: Sequence[str], listed: list[Path]) -> dict[str, str]:
    """The recorded files that still exist, hashed as an older release did, and the names of the other listed files."""
    files = [file.absolute() for source in sources for file in list_files(expand(source)).files]
    # The recorded names are relative to some folder above the files.
    roots = Counter(root for file in files for root in file.parents if str(file.relative_to(root)) in recorded)
    root = max(roots, key=roots.__getitem__, default=Path.cwd())
    found = {name: quick_digest(root / name).hex()[:8] for name in recorded if roots and (root / name).is_file()}
    return {os.path.relpath(file, root): "" for file in listed} | found


def some_of(phrases: list[str]) -> str:
    return ", ".join(phrases[:5]) + f" and {len(phrases) - 5:,} more" * (len(phrases) > 5)
