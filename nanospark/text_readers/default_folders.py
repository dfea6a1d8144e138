"""Choose data_dir and out_dir for a command that names a corpus, from what is on the disk."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from os.path import abspath, expanduser
from pathlib import Path
from typing import Any

from config import OWN_CORPUS_KEYS, PLANNED_DATA_KEYS, Config, Given
from nanospark.common.model_folder import is_hub_id
from nanospark.common.settings import OneOrMore
from nanospark.common.storage import expand, record_in

HasData = Callable[[Path, Config, Given], bool]  # whether a finished data folder holds this text with this tokenizer


def with_folders(given: Given, has_data: HasData | None = None) -> tuple[Config, Given]:
    """Give the corpus folders that are named after it, and drop the keys that describe a config file's own corpus."""
    cfg = Config(**given)
    if not cfg.corpus:
        return cfg, given
    # Older releases named no folder after the corpus. What they started goes on where it is, with the same keys.
    run = run_config_in(Path(cfg.out_dir))
    meta = record_in(Path(str(cfg.data_dir), "meta.json"))
    has_run = is_same_corpus(run.get("corpus"), cfg.corpus)
    is_its_data = is_same_corpus(meta.get("corpus"), cfg.corpus) or (has_run and run.get("data_dir") == cfg.data_dir)
    has_old_data = bool(meta) and "reader_version" not in meta and is_its_data

    corpus_in_file = given.in_file.get("corpus")
    replaces_corpus = corpus_in_file and not is_same_corpus(corpus_in_file, cfg.corpus)
    if replaces_corpus and not has_old_data:
        given = given.without_file_keys(*OWN_CORPUS_KEYS)
        cfg = Config(**given)

    def fits(folder: Path) -> bool:  # training on from a model needs new data if the text or the tokenizer differs
        return not (cfg.init_from and has_data) or has_data(folder, cfg, given)

    folders: dict[str, Any] = {}
    for key, parent, stays in (("data_dir", "data", has_old_data), ("out_dir", "out", has_run)):
        if stays or key in given.flags:
            continue
        if key not in given:
            folders[key] = folder_for(f"{parent}/", cfg, fits)
        elif replaces_corpus:  # the config's own folder serves this corpus too, unless another one has taken it
            named = folder_for(f"{given[key]}_", cfg, fits)
            owner = corpus_in(Path(str(given[key])))
            if Path(named).exists() or (owner and not is_same_corpus(owner, cfg.corpus)):
                folders[key] = named

    # A run goes on with the data that it started with, so that a change of the text is reported.
    run = run_config_in(Path(folders.get("out_dir", cfg.out_dir)))
    is_resumed = cfg.init_from and is_same_start(run, cfg) and is_same_corpus(run["corpus"], cfg.corpus)
    if is_resumed and "data_dir" in folders:
        folders["data_dir"] = run["data_dir"]
    return replace(cfg, **folders), given


def is_same_start(run: dict[str, Any], cfg: Config) -> bool:
    """Whether a run, given by its config, started from the model that init_from names, or likewise from none."""
    base = run.get("init_from", "")
    if not (base and cfg.init_from):
        return bool(run) and base == cfg.init_from
    is_gone = not (expand(base.removesuffix("/best")).exists() or is_hub_id(base))
    own_copy = Path(run["out_dir"]) / "base"  # chat makes one, and checks where it came from
    resumes_itself = is_gone and is_same_corpus(run["out_dir"], cfg.init_from)  # as the manual advises
    return resumes_itself or Path(base) == own_copy or is_same_corpus(base, cfg.init_from)


def with_recorded_plan(cfg: Config, given: Given, recorded: dict[str, Any]) -> Config:
    """Take the keys that a plan chooses for the data from `recorded`, unless they were given."""
    return replace(cfg, **{key: recorded[key] for key in PLANNED_DATA_KEYS if key in recorded and key not in given})


def run_config_in(folder: Path) -> dict[str, Any]:
    return record_in(folder / "run.json").get("config", {})


def corpus_in(folder: Path) -> Any:
    """The corpus that a data folder or a run was made from."""
    return record_in(folder / "meta.json").get("corpus") or run_config_in(folder).get("corpus")


def is_same_corpus(one: Any, other: OneOrMore) -> bool:
    """Compare names as paths, so that books/ is ./books. meta.json joins several names with commas."""

    def paths(corpus: Any) -> list[str]:
        joined = ", ".join(map(str, corpus)) if isinstance(corpus, list | tuple) else str(corpus)
        return [abspath(expanduser(name)) for name in joined.split(", ")]

    return bool(one) and paths(one) == paths(other)


def short_name(source: str) -> str:
    """
    >>> [short_name(name) for name in ("~/my books/", "web/part-*.jsonl", "a.jsonl.gz", "owner/set:en")]
    ['my_books', 'web', 'a', 'set_en']
    """
    before_glob = re.sub(r"[^/]*[*?\[{].*", "", source)
    name = Path(abspath(expanduser(before_glob))).name.lstrip(".").partition(".")[0]
    return re.sub(r"[^\w-]+", "_", name).strip("_") or "corpus"


def folder_for(prefix: str, cfg: Config, data_fits: Callable[[Path], bool]) -> str:
    """The folder named after the corpus, with a number if that name is taken by other work or by the user."""

    def is_usable(folder: Path) -> bool:
        used_for = corpus_in(folder)
        if not used_for:
            return (folder / ".lock").exists() or not (folder.is_file() or any(folder.glob("*")))  # ours, or empty
        old_path, new_path = expand(str(used_for)), expand(cfg.corpus_name)
        has_moved = old_path.name == new_path.name and new_path.exists() and not old_path.exists()
        if not (is_same_corpus(used_for, cfg.corpus) or has_moved):
            return False
        run = run_config_in(folder)
        return is_same_start(run, cfg) if run else data_fits(folder)

    name = prefix + "+".join(map(short_name, cfg.corpora))[:60]
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return str(next(filter(is_usable, map(Path, itertools.chain([name], numbered)))))
