"""Choose data_dir and out_dir for a command that names a corpus, from what is on the disk."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from os.path import abspath, expanduser
from pathlib import Path
from typing import Any

from config import OWN_CORPUS_KEYS, PLANNED_DATA_KEYS, Config, Given
from nanospark.common.model_folder import checkpoints_in, find_model, is_hub_id, is_unfinished, weights_digest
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

    # A run goes on with the data that it started with, even if the text has changed.
    out_dir = Path(folders.get("out_dir", cfg.out_dir))
    if cfg.init_from and "data_dir" in folders and checkpoints_in(out_dir) and is_run_of(out_dir, cfg):
        folders["data_dir"] = run_config_in(out_dir)["data_dir"]
    return replace(cfg, **folders), given


def is_run_of(out_dir: Path, cfg: Config) -> bool:
    """Whether the run in out_dir has this corpus, and started from the model that init_from names or from none."""
    run = run_config_in(out_dir)
    base, weights = run.get("init_from", ""), record_in(out_dir / "run.json").get("base_weights")
    if not (run and is_from_corpus(out_dir, cfg)):
        return False
    if not (base and cfg.init_from):
        return bool(base == cfg.init_from)
    if Path(base) == Path(run["out_dir"], "base"):  # chat trains a copy, which says where it came from
        copied = record_in(out_dir / "base/extension.json")
        base, weights = copied.get("base", ""), copied.get("base_digest")
    if not (expand(base.removesuffix("/best")).exists() or is_hub_id(base)):  # then the manual advises this init_from
        return is_same_corpus(run["out_dir"], cfg.init_from) or is_same_corpus(base, cfg.init_from)
    if not is_same_corpus(base, cfg.init_from):
        return False
    # A run needs its base only at the start. Once it has finished, other weights in that place make it another run.
    return not weights or is_hub_id(base) or is_unfinished(out_dir) or weights == weights_digest(find_model(base, []))


def is_from_corpus(folder: Path, cfg: Config) -> bool:
    """Also if the corpus has moved since."""
    used_for = corpus_in(folder)
    old_path, new_path = expand(str(used_for)), expand(cfg.corpus_name)
    has_moved = old_path.name == new_path.name and new_path.exists() and not old_path.exists()
    return is_same_corpus(used_for, cfg.corpus) or has_moved


def with_recorded_plan(cfg: Config, given: Given, recorded: dict[str, Any]) -> Config:
    """Take the keys that a plan chooses for the data from `recorded`, unless they were given."""
    return replace(cfg, **{key: recorded[key] for key in PLANNED_DATA_KEYS if key in recorded and key not in given})


def run_config_in(folder: Path) -> dict[str, Any]:
    return record_in(folder / "run.json").get("config", {})


def corpus_in(folder: Path) -> Any:
    """The corpus that a data folder or a run was made from. A run that was given only a data_dir names none."""
    run = run_config_in(folder)
    return run.get("corpus") or record_in(Path(str(run.get("data_dir", folder)), "meta.json")).get("corpus")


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
        if run_config_in(folder):
            return is_run_of(folder, cfg)
        if corpus_in(folder):
            return is_from_corpus(folder, cfg) and data_fits(folder)
        return (folder / ".lock").exists() or not (folder.is_file() or any(folder.glob("*")))  # ours, or empty

    name = prefix + "+".join(map(short_name, cfg.corpora))[:60]
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return str(next(filter(is_usable, map(Path, itertools.chain([name], numbered)))))
