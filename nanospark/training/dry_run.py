"""--dry_run prepares, writes and allocates nothing. For a model on the hub, it downloads only config.json."""

from dataclasses import replace
from pathlib import Path

from config import Config, Given
from nanospark.common.errors import UserError, say
from nanospark.common.storage import read_json
from nanospark.devices.device import device_name, named_gpus, total_memory
from nanospark.devices.distributed import planned_devices, rank
from nanospark.objectives.choose import objective_for
from nanospark.token_files.data_check import is_made_from, is_prepared
from nanospark.token_files.report import describe_preparation, duration, estimate_tokens, print_listing
from nanospark.training.estimates import (
    DataSize,
    checkpoint_bytes,
    count_parameters,
    eager_speed,
    expected_mfu,
    flops_per_token,
    memory_bytes,
    vocab_size_without_download,
)
from nanospark.training.plan import with_data_plan
from nanospark.training.summary import (
    describe_epochs,
    describe_model,
    describe_steps,
    warn_about_data,
    warn_about_epochs,
)


def with_estimated_data(cfg: Config, given: Given) -> Config:
    """What resolve() does in place of preparing the data."""
    if cfg.plans:
        cfg = with_data_plan(cfg, given)
    if is_prepared(cfg):
        first = next(iter(cfg.data_dirs))
        if "corpus" not in given.flags or is_made_from(first, cfg, given):
            return replace(cfg, data_size=DataSize.of_folders(cfg))
        corpus = read_json(Path(first, "meta.json"))["corpus"]
        say(f"warning: {cfg.data_dir} was prepared from {corpus}, with other text or settings than these")
    if cfg.corpus and rank() == 0:
        print_listing(cfg)
    vocab_size = vocab_size_without_download(cfg)
    n_tokens = estimate_tokens(cfg, vocab_size) or 0
    if (cfg.epochs or cfg.plans) and not n_tokens:
        raise UserError("this needs the size of the data. Run prepare.py first, or give --corpus_tokens.")
    val_tokens = max(2, round(n_tokens * cfg.val_fraction))
    return replace(cfg, data_size=DataSize(vocab_size, n_tokens, [val_tokens], is_prepared=False))


def print_estimates(cfg: Config) -> None:
    device, n_ranks = planned_devices(cfg)
    vocab_size, corpus_tokens, val_tokens, has_data = cfg.data_size
    model = objective_for(cfg).model(cfg, cfg.model_config)
    config = model.config
    tokens = cfg.max_steps * cfg.batch_size * cfg.window
    flops = flops_per_token(cfg, model)
    memory = memory_bytes(cfg, model, cfg.micro_batch, device, cfg.precision, n_ranks)
    seconds = cfg.timing.of_run(cfg, cfg.max_steps, val_tokens)
    mfu = expected_mfu(config.dim, device.type) * (1 if cfg.compile else eager_speed(device.type))
    name = named_gpus(cfg)[1] if cfg.hardware else device_name(device)
    # With LoRA, merging may untie the head, and the adapter holds the whole embedding and head.
    final_weights = count_parameters(model)[0] + (2 * config.vocab_size * config.dim if cfg.lora_rank else 0)
    # While a new checkpoint is being written, the recent ones and the best one still exist.
    run_disk = 4 * final_weights + (cfg.keep_checkpoints + 2) * checkpoint_bytes(cfg, model)
    epochs, data_disk = "unknown until the data is prepared, or corpus_tokens is given", ""
    if has_data:
        data = objective_for(cfg).dataset(cfg)
        epochs = describe_epochs(data)
        warn_about_data(data)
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
        "preparing": describe_preparation(cfg, corpus_tokens, vocab_size) if corpus_tokens and not has_data else "",
        "device": f"{n_ranks} x {name}, {cfg.precision}, {megabytes(total_memory(cfg, device))}",
        "memory": f"{megabytes(sum(memory.values()))} per rank: "
        + ", ".join(f"{part} {size / 1e6:,.0f}" for part, size in memory.items() if size),
        "disk": f"at most {megabytes(run_disk)} in {cfg.out_dir}{data_disk}",
    }
    if rank() == 0:
        print("\n".join(f"{name:<11}{value}" for name, value in lines.items() if value))


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
