"""What a data folder was made from, and how a command's text differs from that."""

import itertools
from pathlib import Path
from typing import Any

from config import TEXT_KEYS, TOKENIZER_KEYS, Config
from nanospark.common.errors import some_of
from nanospark.text_readers.default_folders import is_same_corpus
from nanospark.text_readers.secrets import HOLDS_SECRETS, without_keys
from nanospark.text_readers.sources import MAX_LISTED_FILES, Corpus, batched
from nanospark.text_readers.splits import SplitCorpus

READER_VERSION = 4  # in meta.json; raise it when the same corpus and settings would give different tokens
CUTS_KEYS_SINCE, CHECKED_BATCHES = 4, 256  # the text of an older folder is searched for keys, up to about 1 GB


def origin_of(cfg: Config, corpus: SplitCorpus) -> dict[str, Any]:
    val = corpus.sources.get("val_corpus")
    return {
        "corpus": cfg.corpus_name,
        "sources": {"corpus": corpus.train.identity(), "val_corpus": val and val.identity()},
        "settings": cfg.values_of(TEXT_KEYS + TOKENIZER_KEYS),
        "listed_with": cfg.values_of(("exclude", "val_corpus", "corpus_format", "text_field")),
        "files": {key: source.contents() for key, source in corpus.sources.items()},
        "large_files": {key: source.known_digests for key, source in corpus.sources.items()},
    }


def changed_text(meta: dict[str, Any], cfg: Config) -> list[str]:
    """Describe how corpus and val_corpus differ from the text that a data folder was made from."""
    sources, phrases = SplitCorpus(cfg).sources, []
    is_first_release = "reader_version" not in meta and is_same_corpus(meta["corpus"], cfg.corpus)
    for key, identity in meta["sources"].items():
        source, name = sources.get(key), cfg.corpus_name if key == "corpus" else cfg.val_corpus
        if source:
            source.known_digests = dict(meta.get("large_files", {}).get(key, {}))
        before = meta.get("files", {}).get(key, {})
        if identity == (source and source.identity()):
            continue
        if is_first_release and (still_has(source, before) if identity else not name):
            continue  # the first release read fewer kinds of file, and knew no named splits
        if source and source.files and str(identity).startswith("sha256:"):
            phrases.append(f"{key} has changed: {changed_files(before, source)}")
        else:
            now_is = name or (source and source.source)
            phrases.append(f"{key} was {'a different source' if identity else 'not given'}, now {now_is!r}")
    if not phrases and meta.get("reader_version", 1) < CUTS_KEYS_SINCE and has_keys(sources["corpus"]):
        return ["it holds a private key or an access token, which we now cut out"]
    return phrases


def still_has(source: Corpus | None, before: dict[str, str]) -> bool:
    """Whether a folder or a glob has each of these files unchanged, and none of them holds secrets."""
    if not (source and source.roots) or (not before and HOLDS_SECRETS in source.skipped.values()):
        return False
    skipped = (file for file, why in source.skipped.items() if why != HOLDS_SECRETS)
    now, on_disk = source.contents(), {file.name for file in (*source.roots, *skipped)}
    return all(Path(name).name in on_disk and now.get(name, digest) == digest for name, digest in before.items())


def has_keys(source: Corpus) -> bool:
    documents = (document for file in source.files for document in source.documents_in(file))
    return any(without_keys(batch)[1] for batch, _ in itertools.islice(batched(documents), CHECKED_BATCHES))


def changed_files(before: dict[str, str], source: Corpus) -> str:
    """`before` has a hash for each file's name."""
    now, skipped = source.contents(), {file.name: f"now left out ({why})" for file, why in source.skipped.items()}
    changes = [f"{file} is new" for file in now if file not in before]
    changes += [f"{file} is {skipped.get(Path(file).name, 'gone')}" for file in before if file not in now]
    changes += [f"{file} has changed" for file in before if now.get(file, before[file]) != before[file]]
    if not before or (not changes and len(before) == MAX_LISTED_FILES):
        return "a file that it did not list differs"
    return some_of(changes) or "its files are in another order"
