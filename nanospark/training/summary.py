"""Describe a run before it starts: a few lines for a real run, a table for --dry_run, and its rows for --show."""

import itertools
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import Config, Request
from data import IGNORE, Dataset
from generate import open_sampler
from nanospark.common.errors import UserError, say
from nanospark.common.ownership import record_in
from nanospark.common.storage import expand
from nanospark.devices.device import (
    choose_precision,
    describe_precision,
    device_name,
    matmul_flops,
    named_gpus,
    total_memory,
)
from nanospark.devices.distributed import planned_devices, rank, world_size
from nanospark.objectives.causal import Objective
from nanospark.objectives.choose import objective_for, vocab_size_without_download
from nanospark.text_readers.default_folders import with_folders
from nanospark.token_files.corpus_size import describe_preparation, duration, estimate_tokens
from nanospark.token_files.data_check import is_made_from
from nanospark.token_files.report import print_listing, say_warnings
from nanospark.training.diagnostics import warn_about_epochs
from nanospark.training.estimates import (
    checkpoint_bytes,
    count_parameters,
    estimate_timing,
    flops_per_token,
    memory_bytes,
    with_enough_memory,
)
from nanospark.training.plan import Planner, saved_plan, with_data_plan
from nanospark.training.plan_rules import eager_speed, expected_mfu
from nanospark.training.resolve import for_device, with_base
from nanospark.training.run_folder import newest_state
from optim import Optimizer, peak_factor
from tokenizer import Tokenizer

LEGEND = "⟦...⟧ marks a special token or a note, never text. ↵ is a line break."
NOT_PER_ROW = ("may_draw", "scored_places", "scored_targets")  # tensors of a batch that are not indexed by its rows


def announce(objective: Objective, optimizer: Optimizer, device: torch.device, precision: str) -> None:
    say(f"model: {describe_model(objective.cfg, objective.meta_model)}")
    say(f"device: {world_size()} x {device_name(device)}, {describe_precision(precision)}")
    say(f"steps: {describe_steps(objective.cfg, world_size())}")
    say(f"data: {describe_epochs(objective.data)}")
    peak = peak_factor(objective.cfg)
    say(
        "peak learning rates: "
        + ", ".join(f"{group['kind']} {group['peak_lr'] * peak:g}" for group in optimizer.param_groups)
    )
    warn_about_data(objective.data)


def warn_about_data(data: Dataset) -> None:
    for folder, epochs in zip(data.folders, data.epochs(data.cfg.max_steps), strict=True):
        say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")
        warn_about_epochs(data.cfg, folder.path, epochs)
    for line in data.describe():
        say(line)


def describe_model(cfg: Config, model: Any) -> str:
    config, (total, trainable, active) = model.config, count_parameters(model)
    if cfg.lora_rank:
        lora = f"LoRA of rank {cfg.lora_rank}, and {config.n_new_tokens:,} rows for new tokens"
        return f"{total:,} parameters, {trainable:,} trainable: {lora}"
    if not config.n_experts:
        return f"{total:,} parameters"
    experts = f"{config.n_experts} experts, {config.experts_per_token} per token"
    return f"{total:,} parameters, {trainable:,} trainable, {active:,} active ({active / total:.1%}); {experts}"


def describe_steps(cfg: Config, n_ranks: int) -> str:
    n_micro_batches = math.ceil(cfg.batch_size / n_ranks / cfg.micro_batch)
    batch = f"{cfg.batch_size} x {cfg.seq_len} tokens"
    return f"{cfg.max_steps:,} of {batch}, in {n_micro_batches} micro-batch(es) of {cfg.micro_batch} on each rank"


def describe_epochs(data: Dataset) -> str:
    return ", ".join(
        f"{n:.3g} epochs of {folder.path}"
        for folder, n in zip(data.folders, data.epochs(data.cfg.max_steps), strict=True)
    )


def as_text(tokenizer: Tokenizer, ids: np.ndarray, length: int | None = None) -> str:
    special, parts = {tokenizer.vocab[token]: token for token in tokenizer.special_tokens}, []
    for kind, group in itertools.groupby(ids[:length].tolist(), lambda n: IGNORE if n == IGNORE else n in special):
        run = list(group)
        if kind == IGNORE:
            parts.append(f"⟦{len(run)} not scored⟧")
        else:
            parts.append("".join(f"⟦{special[n]}⟧" for n in run) if kind else tokenizer.decode(run))
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in "".join(parts).replace("\n", "↵"))
    return text + (f"⟦{n_padding} padding⟧" if (n_padding := len(ids) - len(ids[:length])) else "")


def print_sample(cfg: Config, device: torch.device) -> None:
    """Of the finished model."""
    if cfg.sample_tokens and rank() == 0:
        open_sampler(Path(cfg.out_dir) / "final", device)([cfg.sample_prompt], cfg.sample_tokens, temperature=0.7)


def show_rows(objective: Objective) -> None:
    warn_about_data(data := objective.data)
    rows = data.read(np.arange(objective.cfg.show))
    batch, lines = data.make_batch(rows), [LEGEND]
    for number, length in enumerate(rows.lengths.tolist()):
        row = {name: tensor[number].numpy() for name, tensor in batch.items() if name not in NOT_PER_ROW}
        lines += [
            "",
            f"row {number + 1}",
            f"  tokens: {len(row['inputs'])} wide, {sum(row['targets'] != IGNORE)} scored",
        ]
        lines += [
            f"  {name}: {text}"
            for name, text in data.describe_row(row, length, partial(as_text, data.tokenizer)).items()
        ]
    if rank() == 0:
        print("\n".join(lines))


def dry_run(cfg: Request) -> None:
    """Prepares, writes and allocates nothing. For a model on the hub, it downloads only config.json."""
    if cfg.new_tokens and "init_from" not in cfg.flags and not expand(cfg.init_from).exists():
        say(f"{cfg.init_from} does not exist yet, so this estimate uses the model keys of the config")
        cfg = replace(cfg, init_from="")
    device, n_ranks = planned_devices(cfg)
    cfg = with_base(for_device(with_folders(cfg, is_made_from), device), announce=True)
    cfg = with_data_plan(cfg) if cfg.plans else cfg
    metas = [record_in(Path(path) / "meta.json") for path in cfg.data_dirs]
    is_prepared = all(metas) and ("corpus" not in cfg.flags or is_made_from(next(iter(cfg.data_dirs)), cfg))
    if all(metas) and not is_prepared:
        say(f"warning: {cfg.data_dir} was prepared from {metas[0]['corpus']}, with other text or settings than these")
    if is_prepared:
        vocab_size, corpus_tokens = metas[0]["vocab_size"], sum(meta["train"]["tokens"] for meta in metas)
        val_tokens = [meta["val"]["tokens"] for meta in metas]
    else:
        if cfg.corpus and rank() == 0:
            print_listing(cfg)
        corpus_tokens = estimate_tokens(cfg, vocab_size := vocab_size_without_download(cfg))
        val_tokens = [max(2, round((corpus_tokens or 0) * cfg.val_fraction))]
    if (cfg.epochs or cfg.plans) and not corpus_tokens:
        raise UserError("this needs the size of the data. Run prepare.py first, or give --corpus_tokens.")
    if cfg.plans:
        cfg = saved_plan(cfg) or Planner(cfg, vocab_size, corpus_tokens, val_tokens, device, n_ranks).plan()
    if cfg.epochs:
        estimated = max(1, round(cfg.epochs * corpus_tokens / cfg.window / cfg.batch_size))
        cfg = replace(cfg, max_steps=objective_for(cfg).data.steps_for(cfg.epochs) if is_prepared else estimated)
    model = (objective := objective_for(cfg, vocab_size)).meta_model

    config, tokens, flops = model.config, cfg.max_steps * cfg.batch_size * cfg.window, flops_per_token(cfg, model)
    precision = choose_precision(cfg, device, config.dim, newest_state(Path(cfg.out_dir)))
    try:
        cfg = with_enough_memory(cfg, model, device, n_ranks)
    except UserError as refusal:  # the table below shows what takes the memory
        say(f"warning: {refusal}")
    memory = memory_bytes(cfg, model, cfg.micro_batch, device, precision, n_ranks)
    timing = estimate_timing(cfg, model, device, n_ranks * matmul_flops(cfg, device))
    seconds = timing.of_run(cfg, cfg.max_steps, val_tokens)
    mfu = expected_mfu(config.dim, device.type) * (1 if cfg.compile else eager_speed(device.type))
    name = named_gpus(cfg)[1] if cfg.hardware else device_name(device)
    # With LoRA, merging may untie the head, and the adapter holds the whole embedding and head.
    final_weights = count_parameters(model)[0] + (2 * config.vocab_size * config.dim if cfg.lora_rank else 0)
    # While a new checkpoint is being written, the recent ones and the best one still exist.
    run_disk = 4 * final_weights + (cfg.keep_checkpoints + 2) * checkpoint_bytes(cfg, model)
    epochs, data_disk = "unknown until the data is prepared, or corpus_tokens is given", ""
    if is_prepared:
        epochs = describe_epochs(objective.data)
        warn_about_data(objective.data)
    elif corpus_tokens:
        epochs = f"about {tokens / corpus_tokens:.3g}, of about {corpus_tokens:,.0f} tokens"
        warn_about_epochs(cfg, cfg.corpus_name, tokens / corpus_tokens)
        data_disk = f", and {megabytes(corpus_tokens * (2 if config.vocab_size <= 2**16 else 4))} of data"
    lines = {
        "parameters": describe_model(cfg, model),
        "steps": describe_steps(cfg, n_ranks),
        "tokens": f"{tokens:,}",
        "epochs": epochs,
        "FLOPs": f"{tokens * flops:.3g}, at {flops:.3g} per token",
        "time": f"roughly {duration(seconds)}: an estimate, which assumes an MFU of {mfu:.0%}",
        "preparing": describe_preparation(cfg, corpus_tokens, vocab_size) if corpus_tokens and not is_prepared else "",
        "device": f"{n_ranks} x {name}, {precision}, {megabytes(total_memory(cfg, device))}",
        "memory": f"{megabytes(sum(memory.values()))} per rank: "
        + ", ".join(f"{part} {size / 1e6:,.0f}" for part, size in memory.items() if size),
        "disk": f"at most {megabytes(run_disk)} in {cfg.out_dir}{data_disk}",
    }
    if rank() == 0:
        print("\n".join(f"{name:<11}{value}" for name, value in lines.items() if value))


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
