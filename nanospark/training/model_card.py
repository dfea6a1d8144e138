"""The README.md of final/: what the model is, how it was trained, and how to load it."""

import json
import re
from pathlib import Path
from typing import Any

from config import Config
from data import Dataset
from nanospark.common.cli import commit
from nanospark.common.hub import HUB_SOURCE
from nanospark.common.model_folder import WEIGHT_FILES, is_hub_id, public_name, without_local_paths
from nanospark.common.storage import expand, read_json, read_metrics, write_file
from nanospark.model_files.forks import is_forked
from nanospark.model_files.weights import read_headers
from nanospark.objectives.causal import MODEL_KEYS
from nanospark.training.clock import Progress

# For each model_type: the hub's pipeline tag, and the transformers class that loads it.
USES = {
    "eurobert": ("fill-mask", "AutoModelForMaskedLM"),
    "t5gemma": ("text-generation", "AutoModelForSeq2SeqLM"),
}
ALWAYS_SHOWN = (*MODEL_KEYS, "seq_len", "objective", "optimizer", "lr", "schedule", "max_steps", "batch_size", "seed")


def fenced(text: str, language: str = "") -> str:
    """A Markdown code block whose fence is longer than any in `text`. All of the user's text goes into these."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def hub_sources(meta: dict[str, Any]) -> list[str]:
    """A data folder's `sources` has the name of a hub data set, but a hash for local files."""
    return [name for name in meta["corpus"].split(", ") if name in str(meta["sources"].get("corpus")).split(", ")]


def hub_data_sets(data: Dataset) -> list[str]:
    matches = [HUB_SOURCE.fullmatch(name) for folder in data.folders for name in hub_sources(folder.meta)]
    return sorted({match["name"] for match in matches if match and is_hub_id(match["name"])})


def corpus_name(meta: dict[str, Any], cfg: Config) -> str:
    """Without local paths. meta.json joins several sources with commas, but a path can contain a comma too."""
    names = cfg.corpus if ", ".join(cfg.corpus) == meta["corpus"] else [meta["corpus"]]
    return ", ".join(public_name(name) if name in hub_sources(meta) else Path(name).name or name for name in names)


def hub_base(cfg: Config) -> str | None:
    extension = expand(cfg.init_from) / "extension.json"
    name = read_json(extension)["base"] if cfg.init_from and extension.is_file() else cfg.init_from
    return name if is_hub_id(name) else None


def count_stored(folder: Path) -> int:
    return sum(tensor.numel() for file in folder.glob(WEIGHT_FILES[0]) for _, tensor in read_headers(file))


def write_model_card(folder: Path, cfg: Config, data: Dataset, progress: Progress, tuning_note: str) -> None:
    hf = read_json(folder / "config.json")
    architecture = hf["architectures"][0]
    task, loader = USES.get(hf["model_type"], ("text-generation", "AutoModelForCausalLM"))
    if architecture.endswith("Model"):  # an encoder with no head
        task, loader = "feature-extraction", "AutoModel"
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": task, "tags": ["nanospark"]}
    if is_forked(folder):
        header["library_name"] = "nanospark"
    header |= {"datasets": hub_data_sets(data), "base_model": hub_base(cfg)}

    rows = read_metrics(Path(cfg.out_dir) / "metrics.jsonl")
    last = {key: value for row in rows if row["step"] == progress.step for key, value in row.items()}
    note = ", of a sampled softmax" if "sampled_softmax" in last else ""
    figures = {f"training loss at that step{note}": last.get("loss")}
    scored = "validation sample" if last.get("is_sample") else "validation"
    figures |= {f"{scored} {key[4:].replace('_', ' ')}": last[key] for key in last if key.startswith("val_")}
    sources = [
        f"{corpus_name(source.meta, cfg)!r}: {source.meta['train']['tokens']:,} tokens, {epochs:.3g} epochs, "
        f"{share:.0%} of the batches; {source.meta['val']['tokens']:,} validation tokens"
        for source, share, epochs in zip(data.folders, data.shares, data.epochs(cfg.max_steps), strict=True)
    ]
    defaults, settings = (without_local_paths(each.as_dict()) for each in (Config(), cfg))
    if cfg.init_from:  # the pretrained model decides these keys
        settings |= {key: getattr(cfg.model_config, key) for key in MODEL_KEYS}
    recipe = [
        f"{key} = {value!r}"
        for key, value in settings.items()
        if value != defaults.get(key, value) or key in ALWAYS_SHOWN
    ]
    origin = "adapted from a pretrained model" if cfg.init_from else "trained from scratch"
    sections = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items() if value) + "---",
        f"# A {architecture}, trained with nanospark",
        f"This model was {origin}, on {progress.tokens:,} tokens in {progress.step:,} steps. "
        f"It has {count_stored(folder):,} parameters and a vocabulary of {data.tokenizer.vocab_size:,} tokens, "
        f"and saw {cfg.seq_len:,} tokens of context. "
        f"{tuning_note}, and repeats the errors and biases of its data.",
        "## Load it",
        f"It is not a stock model. Only the nanospark fork that trained it can load it, at commit {commit()}."
        if is_forked(folder)
        else fenced(
            f"from transformers import {loader}, AutoTokenizer\n\n"
            'name = "."  # this folder, or its id on the hub\n'
            f"tokenizer = AutoTokenizer.from_pretrained(name)\nmodel = {loader}.from_pretrained(name)",
            "python",
        ),
        "## Losses",
        "| Measure | Value |\n|---|---|\n"
        + "\n".join(
            f"| {name} | {value:{',' if isinstance(value, int) else '.4f'}} |"
            for name, value in figures.items()
            if isinstance(value, int | float)
        ),
        "## Data",
        fenced("\n".join(sources)),
        "## Recipe",
        "The keys that the run was last started with. The others have their defaults, which `run.json` lists.",
        fenced("\n".join(recipe), "python"),
    ]
    write_file(folder / "README.md", ("\n\n".join(sections) + "\n").encode(errors="backslashreplace"))
