"""Describe a run before it starts: in a few lines for a real one, in full for --dry_run."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.errors import UserError, say
from common.ownership import record_in
from common.storage import expand
from config import Config
from corpus.sources import SplitCorpus
from data import Dataset
from model import Objective
from runtime.device import choose_device, choose_route, device_name, total_memory
from runtime.ranks import Runtime
from tokenizer import load_tokenizer
from tokens.conversation_windows import ConversationWindows
from tokens.data_plan import estimate_tokens
from tokens.report import say_warnings
from training.assemble import plan_objective
from training.budget import (
    choose_micro_batch,
    count_active_parameters,
    count_parameters,
    count_trainable,
    flops_per_token,
    memory_bytes,
    optimizer_bytes,
)
from training.checkpoint import newest_state
from training.overfitting import warn_of_epochs, warn_of_many_epochs
from training.pace import estimated_pace, product_rate
from training.plan import Planner, with_data_plan
from training.plan_file import earlier_plan


def announce(objective: Objective, data: Dataset, micro_batch_size: int, runtime: Runtime) -> None:
    cfg = objective.cfg
    say(f"model: {describe_model(objective)}")
    say(f"device: {runtime.world_size} x {device_name(runtime.device)}, {runtime.route}")
    say(f"steps: {describe_steps(cfg, micro_batch_size, runtime.world_size)}")
    say(f"data: {describe_epochs(data)}")
    warn_of_data(data)


def warn_of_data(data: Dataset) -> None:
    for folder in data.folders:
        say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")
    for windows in (*data.train, *data.val):
        if isinstance(windows, ConversationWindows):
            say(windows.describe())
    warn_of_many_epochs(data)


def describe_model(objective: Objective) -> str:
    shape, total = objective.model.shape, count_parameters(objective)
    trainable, active = count_trainable(objective), count_active_parameters(objective)
    if objective.cfg.lora_rank:
        lora = f"LoRA of rank {objective.cfg.lora_rank}, and {shape.n_new_tokens:,} new tokens"
        return f"{total:,} parameters, {trainable:,} trainable: {lora}"
    if not shape.n_experts:
        return f"{total:,} parameters"
    experts = f"{shape.n_experts} experts, {shape.experts_per_token} a token"
    return f"{total:,} parameters, {trainable:,} trainable, {active:,} active ({active / total:.1%}); {experts}"


def describe_steps(cfg: Config, micro_batch_size: int, world_size: int) -> str:
    passes = math.ceil(cfg.batch_size / world_size / micro_batch_size)
    batch = f"{cfg.batch_size} x {cfg.seq_len} tokens"
    return f"{cfg.max_steps:,} of {batch}, in {passes} micro-batch(es) of {micro_batch_size} on each rank"


def describe_epochs(data: Dataset) -> str:
    return ", ".join(
        f"{epochs:.3g} epochs of {folder.path}" for folder, epochs in zip(data.folders, data.epochs(), strict=True)
    )


def vocabulary_without_download(cfg: Config) -> int:
    """A tokenizer's size where one lies on this disk; else vocab_size stands in for it."""
    for name in (cfg.tokenizer, str(Path(next(iter(cfg.data_dirs))) / "tokenizer.json")):
        if name and expand(name).exists():
            return load_tokenizer(name, cfg.eos_token).vocab_size
    return cfg.vocab_size


def is_made_from(meta: dict[str, Any], cfg: Config) -> bool:
    if meta["corpus"] == cfg.corpus or meta["sources"].get("corpus") == SplitCorpus(cfg).train.identity():
        return True
    say(f"warning: {cfg.data_dir} was prepared from {meta['corpus']}. This corpus needs another --data_dir.")
    return False


def dry_run(cfg: Config) -> None:
    """Prepares nothing, writes nothing and allocates nothing. Of a hub model it fetches config.json alone."""
    if cfg.new_tokens and "init_from" not in cfg.flags and not expand(cfg.init_from).exists():
        say(f"{cfg.init_from} is not there yet, so the config's own shape stands in for it")
        cfg = replace(cfg, init_from="")
    device, world_size = choose_device(cfg.device), int(os.environ.get("WORLD_SIZE", 1))
    cfg = with_data_plan(cfg) if cfg.plans else cfg
    metas = [record_in(Path(path) / "meta.json") for path in cfg.data_dirs]
    is_prepared = all(metas) and ("corpus" not in cfg.flags or is_made_from(metas[0], cfg))
    vocab_size = metas[0]["vocab_size"] if is_prepared else vocabulary_without_download(cfg)
    corpus_tokens = sum(meta["train"]["tokens"] for meta in metas) if is_prepared else estimate_tokens(cfg, vocab_size)
    held_out = [max(2, round((corpus_tokens or 0) * cfg.val_fraction))]
    val_tokens = [meta["val"]["tokens"] for meta in metas] if is_prepared else held_out
    if (cfg.epochs or cfg.plans) and not corpus_tokens:
        raise UserError("this needs the size of the data. Run prepare.py first, or give --corpus_tokens.")
    if cfg.plans and corpus_tokens:
        planner = Planner(cfg, vocab_size, corpus_tokens, val_tokens, device, world_size)
        cfg = earlier_plan(cfg) or planner.untimed()
    data = Dataset(cfg) if is_prepared else None
    if cfg.epochs and corpus_tokens:
        rows = cfg.epochs * corpus_tokens / cfg.window
        cfg.max_steps = data.steps_for(cfg.epochs) if data else max(1, round(rows / cfg.batch_size))
    objective = plan_objective(cfg, vocab_size)
    route = choose_route(cfg, device, objective.model.shape.dim, newest_state(Path(cfg.out_dir)))
    objective.cfg = cfg
    micro_batch_size = choose_micro_batch(objective, device, route.precision, world_size)
    memory = memory_bytes(objective, micro_batch_size, device, route.precision, world_size)

    tokens = cfg.max_steps * cfg.batch_size * cfg.window
    seconds = estimated_pace(objective, device, world_size * product_rate(cfg, device)).of_run(cfg, val_tokens)
    checkpoint = 4 * count_trainable(objective) + optimizer_bytes(objective)
    checkpoint += 4 * count_parameters(objective) * cfg.denoises  # as trained, and as a model folder
    # LoRA's merged head may be untied, and its adapter carries the whole embedding and head.
    tables = 2 * objective.model.shape.vocab_size * objective.model.shape.dim if cfg.lora_rank else 0
    # While a checkpoint is being written, the recent ones and the best one are still there.
    run_disk = 4 * (count_parameters(objective) + tables) + (cfg.keep_checkpoints + 2) * checkpoint
    epochs, data_disk = "unknown until the data is prepared, or corpus_tokens is given", ""
    if data:
        epochs = describe_epochs(data)
        warn_of_data(data)
    elif corpus_tokens:
        epochs = f"about {tokens / corpus_tokens:.3g}, of about {corpus_tokens:,.0f} tokens"
        warn_of_epochs(cfg, cfg.corpus_name, tokens / corpus_tokens)
        data_disk = (
            f", and {megabytes(corpus_tokens * (2 if objective.model.shape.vocab_size <= 2**16 else 4))} of data"
        )
    lines = {
        "parameters": describe_model(objective),
        "steps": describe_steps(cfg, micro_batch_size, world_size),
        "tokens": f"{tokens:,}",
        "epochs": epochs,
        "FLOPs": f"{tokens * flops_per_token(objective):.3g}, at {flops_per_token(objective):.3g} a token",
        "time": f"roughly {seconds / 60:,.1f} minutes" if seconds < 7200 else f"roughly {seconds / 3600:,.1f} hours",
        "device": f"{world_size} x {device_name(device)}, {route}, {megabytes(total_memory(device))}",
        "memory": f"{megabytes(sum(memory.values()))} a rank: "
        + ", ".join(f"{part} {size / 1e6:,.0f}" for part, size in memory.items() if size),
        "disk": f"at most {megabytes(run_disk)} in {cfg.out_dir}{data_disk}",
    }
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(f"{name:<11}{value}" for name, value in lines.items()))


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
