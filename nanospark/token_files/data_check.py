"""Check that a finished data folder holds what a command asks for, and say how to go on if it doesn't."""

import itertools
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from config import DATA_KEYS, TOKENIZER_KEYS, Config, Request
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import checkpoints_after_final
from nanospark.common.settings import read_arguments
from nanospark.common.storage import differences, expand
from nanospark.text_readers.default_folders import is_same_corpus, with_recorded_plan
from nanospark.text_readers.files import list_files
from nanospark.text_readers.origin import TEXT_KEYS, changed_settings, changed_text
from nanospark.token_files.chat_template import for_chat
from nanospark.token_files.data_folder import DataFolder
from nanospark.token_files.earlier import earlier_folders, warn_if_trained_on
from tokenizer import (
    model_tokenizer,
    named_tokenizer,
)

MIN_KEPT_TOKENS = 1_000_000


class TextChanged(UserError):
    """A finished folder was made from other text."""


def is_prepared(cfg: Config) -> bool:
    return all(Path(path, "meta.json").exists() for path in cfg.data_dirs)


def check_folders(cfg: Request, argv: list[str]) -> None:
    if isinstance(cfg.data_dir, dict):
        if flags := sorted(cfg.flags & set(DATA_KEYS)):
            raise UserError(f"--{flags[0]} can't apply to a mixture. Prepare each folder first, then mix them.")
        for path in cfg.data_dir:
            say(f"using {DataFolder(path).describe()}")
        return
    folder = Path(cfg.data_dir)
    cfg = with_recorded_plan(cfg, DataFolder(folder).meta["settings"]) if cfg.plans else cfg
    with suggesting_commands(cfg, argv):
        check_folder(cfg, folder)
        if cfg.keep_corpus:
            check_folder(for_kept_text(cfg, DataFolder(folder)), folder / "keep")


def check_folder(cfg: Request, folder: Path) -> None:
    finished = DataFolder(folder)
    check_matches(cfg, finished)
    say(f"using {finished.describe()}")
    if not (Path(cfg.out_dir) / "run.json").exists():  # only before the run's first start, since it reads all tokens
        warn_if_trained_on(finished, earlier_folders(cfg.init_from))


@contextmanager
def suggesting_commands(cfg: Request, argv: list[str]) -> Iterator[None]:
    try:
        yield
    except TextChanged as error:
        raise UserError(f"{error}\n{ways_to_go_on(cfg, argv)}") from None


def ways_to_go_on(cfg: Request, argv: list[str]) -> str:
    """The command that trains the run's model on the changed text, and the one that starts over."""
    old = {"data_dir": str(Path(str(cfg.data_dir))), "out_dir": str(Path(cfg.out_dir))}
    numbered = ({key: f"{path}_{n}" for key, path in old.items()} for n in itertools.count(2))
    free = next(folders for folders in numbered if not any(map(os.path.exists, folders.values())))
    if not any((Path(cfg.out_dir) / name).exists() for name in ("final", "checkpoints")):
        return f"To prepare the text as it is now, give --data_dir={shlex.quote(free['data_dir'])}."

    def command(**changes: str) -> str:
        kept = [(key, text) for key, text, _ in read_arguments(Config, argv) if key not in changes]
        kept += [(key, text) for key, text in changes.items() if text]
        flags = [f"--{key}={text}" if key else text for key, text in kept]
        return shlex.join(["python", "train.py", *flags])

    # With init_from, train.py finds new folders by itself, unless they are given.
    given = {key: path for key, path in free.items() if key in cfg.given}
    train_on = command(params="", branch_from="", **given, init_from=cfg.out_dir)
    return f"To train the model on:  {train_on}\nTo start over:  {command(**free)}"


def for_kept_text(cfg: Request, main: DataFolder) -> Request:
    """The config that prepares keep_corpus. It reads as many tokens as the main corpus has, so a stream ends too."""
    return replace(
        cfg,
        corpus=cfg.keep_corpus,
        corpus_format="auto" if cfg.corpus_format == "chat" else cfg.corpus_format,
        val_corpus="",
        keep_corpus="",
        data_dir=str(main.path / "keep"),
        tokenizer=str(main.path),
        init_from="",
        lora_rank=0,
        max_docs=None,
        max_tokens=max(main.meta["train"]["tokens"], MIN_KEPT_TOKENS),
        flags=cfg.flags - set(DATA_KEYS) | ({"corpus"} if "keep_corpus" in cfg.flags else set()),
        given=cfg.given - {"max_tokens"},
    )


def is_made_from(folder: str | Path, cfg: Request) -> bool:
    """Whether this is a finished data folder of the config's corpus as it is now, with its settings and tokenizer."""
    return (Path(folder) / "meta.json").exists() and not (
        changed_options(cfg, data := DataFolder(folder)) or (cfg.corpus and changed_text(data.meta, cfg))
    )


def changed_options(cfg: Request, folder: DataFolder) -> list[str]:
    """Describe the settings and the tokenizer of `cfg` that differ from the folder's."""
    recorded, planned = folder.meta["settings"], ("val_fraction", "max_tokens") if cfg.plans else ()
    keys = [key for key in TEXT_KEYS if key in cfg.given or (cfg.corpus and key not in planned)]
    differing = changed_settings(recorded, cfg, keys)
    if named := named_tokenizer(cfg):
        named = for_chat(named) if folder.is_chat else named.as_read_for(folder.tokenizer)
        return differing + differences({"tokenizer": folder.tokenizer.fingerprint}, {"tokenizer": named.fingerprint})
    # If the folder already had a tokenizer when it was prepared, the config file's values were ignored then too.
    keys = [
        key
        for key in TOKENIZER_KEYS
        if key in cfg.flags or (key in cfg.given and changed_settings(recorded, cfg, [key]))
    ]
    return differing + changed_settings(folder.tokenizer.recipe, cfg, keys)


def check_matches(cfg: Request, folder: DataFolder) -> None:
    """Refuse a folder made from other text or settings.

    A --data_dir with no other data flags is used as it is, unless the config's corpus is its source and has changed.
    """
    meta, run = folder.meta, Path(cfg.out_dir)
    as_it_is = "data_dir" in cfg.flags and not cfg.flags & set(DATA_KEYS)
    is_its_corpus = meta["settings"] or "corpus" in cfg.flags  # an adopted folder records no corpus
    # A run must resume even if today's release would read more of its files.
    is_unfinished = (run / "run.json").exists() and (not (run / "final").exists() or checkpoints_after_final(run))
    is_lenient = bool(is_unfinished) or "reader_version" not in meta
    if as_it_is:  # the tokens may have been copied to this machine without the text
        is_its_corpus = is_same_corpus(meta["corpus"], cfg.corpus) and list_files(expand(cfg.corpora[0])).files
        cfg, is_lenient = replace(cfg, **meta.get("listed_with", {})), is_lenient or meta["sources"].get("val_corpus")
        meta = meta | {"sources": {"corpus": meta["sources"]["corpus"]}}
    changed = changed_text(meta, cfg, is_lenient) if cfg.corpus and is_its_corpus else []
    if differing := changed + ([] if as_it_is else changed_options(cfg, folder)):
        cause = f"{folder.path} holds tokens from {meta['corpus']}, and doesn't match this command: "
        cause += f"{'; '.join(differing)}."
        if changed:
            raise TextChanged(cause)
        fits_model = not cfg.init_from or model_tokenizer(cfg.init_from, cfg.eos_token).vocab == folder.tokenizer.vocab
        remedy = f", or pass --data_dir={folder.path} and no data flags to use it as it is" * fits_model
        raise UserError(f"{cause}\nChoose another --data_dir{remedy}.")
