"""Check that a finished data folder holds what a command asks for, and say how to go on if it doesn't.

The readers of text are imported only if the command names a corpus, so prepared data needs none of them.
"""

import itertools
import os
import shlex
from dataclasses import replace
from pathlib import Path

from config import DATA_KEYS, PLANNED_DATA_KEYS, TEXT_KEYS, TOKENIZER_KEYS, Config, Given, changed_settings
from nanospark.common.errors import UserError, first_line, say
from nanospark.common.model_folder import is_unfinished
from nanospark.common.settings import read_arguments
from nanospark.common.storage import differences, expand
from nanospark.common.tokenizer_files import model_tokenizer, named_tokenizer
from nanospark.text_readers.default_folders import is_same_corpus, with_recorded_plan
from nanospark.token_files.data_folder import DataFolder


def is_prepared(cfg: Config) -> bool:
    return all(Path(path, "meta.json").exists() for path in cfg.data_dirs)


def check_exclude_flags(cfg: Config, given: Given) -> None:
    if "exclude" in given.flags and not is_unfinished(Path(cfg.out_dir)):
        from nanospark.text_readers.files import check_exclude

        check_exclude(cfg.exclude, [*cfg.corpora, cfg.val_corpus, cfg.keep_corpus])


def check_folders(cfg: Config, given: Given) -> None:
    if isinstance(cfg.data_dir, dict):
        flags = sorted(given.flags.keys() & DATA_KEYS)
        if flags:
            raise UserError(f"--{flags[0]} can't apply to a mixture. Prepare each folder first, then mix them.")
        for path in cfg.data_dir:
            say(f"using {DataFolder(path).describe()}")
        return
    folder = DataFolder(cfg.data_dir)
    if cfg.plans:
        cfg = with_recorded_plan(cfg, given, folder.meta["settings"])
    check_folder(cfg, given, folder)
    if cfg.keep_corpus:
        from nanospark.token_files.kept_text import for_kept_text

        check_folder(*for_kept_text(cfg, given, folder), DataFolder(folder.path / "keep"))


def check_folder(cfg: Config, given: Given, folder: DataFolder) -> None:
    """Refuse a folder made from other text or settings.

    A --data_dir with no other data flags is used as it is, unless the config's corpus is its source and has changed.
    """
    as_it_is = "data_dir" in given.flags and given.flags.keys().isdisjoint(DATA_KEYS)
    is_adopted = not folder.meta["settings"]  # and so it records no corpus
    has_corpus = cfg.corpus and (not is_adopted or "corpus" in given.flags)
    changed = text_differences(cfg, folder, as_it_is) if has_corpus else []
    differing = changed if as_it_is else changed + changed_options(cfg, given, folder)
    if differing:
        cause = f"{folder.path} holds tokens from {folder.meta['corpus']}, and doesn't match this command: "
        remedy = ways_to_go_on(cfg, given, folder) if changed else other_folder_advice(cfg, folder)
        raise UserError(f"{cause}{'; '.join(differing)}.\n{remedy}")
    say(f"using {folder.describe()}")


def text_differences(cfg: Config, folder: DataFolder, as_it_is: bool) -> list[str]:
    """The changes that rule the folder out. An unfinished run goes on with the data that it began with."""
    from nanospark.text_readers.files import list_files
    from nanospark.text_readers.origin import READER_VERSION, changed_text

    meta, listed_with = folder.meta, folder.meta.get("listed_with", {})
    if as_it_is:
        cfg, meta = replace(cfg, **listed_with), meta | {"sources": {"corpus": meta["sources"]["corpus"]}}
    names_its_text = is_same_corpus(meta["corpus"], cfg.corpus) and not differences(listed_with, cfg.as_dict())
    if as_it_is and not (names_its_text and list_files(expand(cfg.corpora[0])).files):
        return []  # the tokens may have been copied to this machine without the text
    is_resumed = names_its_text and is_unfinished(Path(cfg.out_dir))
    try:
        changes = changed_text(meta, cfg)
    except UserError as error:
        if not is_resumed:
            raise
        changes = [f"its text no longer opens: {first_line(error)}"]
    # An older release chose files in other ways, so for its folders a difference may be ours.
    if changes and (is_resumed or (as_it_is and meta.get("reader_version") != READER_VERSION)):
        say(f"warning: going on with {folder.path} as it was prepared, although {'; '.join(changes)}")
        return []
    return changes


def changed_options(cfg: Config, given: Given, folder: DataFolder) -> list[str]:
    """Describe the settings and the tokenizer of `cfg` that differ from the folder's."""
    recorded = folder.meta["settings"]
    planned = PLANNED_DATA_KEYS if cfg.plans else ()
    keys = [key for key in TEXT_KEYS if key in given or (cfg.corpus and key not in planned)]
    differing = changed_settings(recorded, cfg.values_of(keys))

    named = named_tokenizer(cfg)
    if named and folder.is_chat:
        from nanospark.token_files.chat_template import for_chat

        named = for_chat(named)
    if named:
        fingerprint = named.as_read_for(folder.tokenizer).fingerprint
        return differing + differences({"tokenizer": folder.tokenizer.fingerprint}, {"tokenizer": fingerprint})
    # If the folder already had a tokenizer when it was prepared, the config file's values were ignored then too.
    keys = [key for key in TOKENIZER_KEYS if key in given]
    keys = [key for key in keys if key in given.flags or changed_settings(recorded, cfg.values_of([key]))]
    return differing + changed_settings(folder.tokenizer.recipe, cfg.values_of(keys))


def is_made_from(path: str | Path, cfg: Config, given: Given) -> bool:
    """Whether this is a finished data folder of the config's corpus as it is now, and suits its other keys."""
    from nanospark.text_readers.origin import changed_text
    from nanospark.token_files.held_out import EarlierSplits

    if not Path(path, "meta.json").exists():
        return False
    folder = DataFolder(path)
    if changed_options(cfg, given, folder) or (cfg.corpus and changed_text(folder.meta, cfg)):
        return False
    return not cfg.init_from or EarlierSplits(cfg.init_from).suits(folder)


def other_folder_advice(cfg: Config, folder: DataFolder) -> str:
    if cfg.init_from and model_tokenizer(cfg.init_from, cfg.eos_token).vocab != folder.tokenizer.vocab:
        return "Choose another --data_dir."
    return f"Choose another --data_dir, or pass --data_dir={folder.path} and no data flags to use it as it is."


def ways_to_go_on(cfg: Config, given: Given, folder: DataFolder) -> str:
    """The command that trains the run's model on the changed text, and the one that starts over."""
    is_kept_text = "keep_corpus" in given and folder.path.name == "keep"
    data_dir = folder.path.parent if is_kept_text else folder.path
    old = {"data_dir": data_dir, "out_dir": Path(cfg.out_dir)}
    numbered = ({key: f"{path}_{n}" for key, path in old.items()} for n in itertools.count(2))
    free = next(folders for folders in numbered if not any(map(os.path.exists, folders.values())))
    if not any(Path(cfg.out_dir, name).exists() for name in ("final", "checkpoints")):
        return f"To prepare the text as it is now, give --data_dir={shlex.quote(free['data_dir'])}."

    def command(**changes: str) -> str:
        kept = [(key, text) for key, text, _ in read_arguments(Config, given.argv) if key not in changes]
        kept += [(key, text) for key, text in changes.items() if text]
        flags = [f"--{key}={text}" if key else text for key, text in kept]
        return shlex.join(["python", "train.py", *flags])

    # With init_from, train.py finds new folders by itself, unless they are given.
    needed = {key: path for key, path in free.items() if key in given}
    train_on = command(params="", branch_from="", **needed, init_from=cfg.out_dir)
    return f"To train the model on:  {train_on}\nTo start over:  {command(**free)}"
