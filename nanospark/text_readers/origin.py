"""What a data folder was made from, and how a command's text differs from that."""

from pathlib import Path
from typing import Any

from config import TEXT_KEYS, TOKENIZER_KEYS, Config
from nanospark.common.errors import UserError, say, some_of
from nanospark.text_readers.default_folders import is_same_corpus
from nanospark.text_readers.sources import MAX_LISTED_FILES, Corpus
from nanospark.text_readers.splits import SplitCorpus

READER_VERSION = 3  # in meta.json; raise it when the same corpus and settings would give different tokens


def origin_of(cfg: Config, corpus: SplitCorpus) -> dict[str, Any]:
    return {
        "corpus": cfg.corpus_name,
        "sources": {"corpus": corpus.train.identity(), "val_corpus": corpus.val and corpus.val.identity()},
        "settings": cfg.values_of(TEXT_KEYS + TOKENIZER_KEYS),
        "listed_with": cfg.values_of(("exclude", "val_corpus", "corpus_format", "text_field")),
        "files": {key: source.contents() for key, source in corpus.sources.items()},
        "large_files": {key: source.known_digests for key, source in corpus.sources.items()},
    }


def changed_text(meta: dict[str, Any], cfg: Config, is_in_use: bool = False) -> list[str]:
    """Describe how corpus and val_corpus differ from the text that a data folder was made from.

    An older release chose and hashed files in other ways, so for its folders a difference may be ours. That is only a
    warning if the folder `is_in_use`, or if it is the first release's and the files that it lists are unchanged.
    """
    is_old = meta.get("reader_version") != READER_VERSION
    is_old_of_this_corpus = is_old and is_same_corpus(meta["corpus"], cfg.corpus)
    try:
        sources = SplitCorpus(cfg).sources
    except UserError:
        if is_old_of_this_corpus and is_in_use:  # today we may find no file to read where an older release did
            return []
        raise
    phrases = []
    for key, identity in meta["sources"].items():
        source, name = sources.get(key), cfg.corpus_name if key == "corpus" else cfg.val_corpus
        if source:
            source.known_digests = dict(meta.get("large_files", {}).get(key, {}))
        if identity == (source and source.identity()) or (is_old and not identity and not name):
            continue
        if not (source and source.files and str(identity).startswith("sha256:")):
            now_is = name or (source and source.source)
            phrases.append(f"{key} was {'a different source' if identity else 'not given'}, now {now_is!r}")
            continue
        before = meta.get("files", {}).get(key, {})
        changes = changed_files(before, source.contents())
        if is_old_of_this_corpus and (is_in_use or ("reader_version" not in meta and still_has(source, before))):
            say(f"warning: {key} may have changed since an older release prepared it: {changes}")
        else:
            phrases.append(f"{key} has changed: {changes}")
    return phrases


def still_has(source: Corpus, before: dict[str, str]) -> bool:
    """Whether a folder or a glob has each of these files unchanged, even if today we would not read it."""
    now, on_disk = source.contents(), {file.name for file in (*source.roots, *source.skipped)}
    is_kept = (Path(name).name in on_disk and now.get(name, digest) == digest for name, digest in before.items())
    return bool(source.roots) and all(is_kept)


def changed_files(before: dict[str, str], now: dict[str, str]) -> str:
    """Both have a hash for each file's name."""
    changes = [f"{file} is new" for file in now if file not in before]
    changes += [f"{file} is gone" for file in before if file not in now]
    changes += [f"{file} has changed" for file in before if now.get(file, before[file]) != before[file]]
    if not before or (not changes and len(before) == MAX_LISTED_FILES):
        return "a file that it did not list differs"
    return some_of(changes) or "its files are in another order"
