"""Estimate a run's FLOPs, memory and time from a model on the meta device, and size its micro-batch."""

import bisect
import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from config import Config
from fused import QUERY_BLOCK, blockwise_is_faster, chunk_tokens
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import checkpoints_in
from nanospark.common.storage import expand, read_json
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.devices.device import choose_precision, n_chips, total_memory
from nanospark.objectives.causal import n_skipped_logits
from optim import MUON_STACK_ELEMENTS, parameter_groups, trainable

CPU_PASS_ELEMENTS = 2**19  # tokens x dim; a larger micro-batch falls out of a CPU's cache and runs slower
USABLE_MEMORY = 0.8  # the rest is left for fragmentation and for the estimate's error
PROCESS_BYTES = {"eager": 400e6, "compiled": 550e6}  # Python, torch and its compiler, on a CPU
START_SECONDS, COMPILE_SECONDS, DISK_BYTES_PER_SECOND = 6, 25, 300e6  # measured on two cores
GPU_SECONDS_PER_LAYER = 3.2e-4  # H200: what a compiled step's many small kernels take, even in a CUDA graph
MANY_EPOCHS = 4  # up to about here, a repeated token is worth almost as much as a new one
VALIDATION_COMPILE_SECONDS = 12  # on an H200
# The FLOPs of fused.py's custom ops, from the shapes of their arguments and of their result.
GROUPED_FLOPS = {
    torch.ops.nanospark.grouped_matmul: lambda x, *_, out_shape: 2 * math.prod(x) * out_shape[1],
    torch.ops.nanospark.grouped_weight_grad: lambda grad, x, *_, out_shape: 2 * math.prod(grad) * x[1],
}


class DataSize(NamedTuple):
    vocab_size: int
    train_tokens: float  # of all data folders together; 0 if a dry run can't tell
    val_tokens: list[int]  # of each folder
    is_prepared: bool = True  # if not, these are estimates

    @classmethod
    def of_folders(cls, cfg: Config) -> "DataSize":
        metas = [read_json(Path(path, "meta.json")) for path in cfg.data_dirs]
        train_tokens = sum(meta["train"]["tokens"] for meta in metas)
        return cls(metas[0]["vocab_size"], train_tokens, [meta["val"]["tokens"] for meta in metas])


def vocab_size_without_download(cfg: Config) -> int:
    """The size of the tokenizer if it is on this disk, and otherwise the vocab_size key."""
    for name in (cfg.tokenizer, str(Path(next(iter(cfg.data_dirs))) / "tokenizer.json")):
        if name and expand(name).exists():
            return load_tokenizer(name, cfg.eos_token).vocab_size
    return cfg.vocab_size


def count_parameters(model: Any) -> tuple[int, int, int]:
    """All of them, the trainable ones, and the active ones that a token passes through."""
    config, total = model.config, sum(p.numel() for p in model.parameters())
    n_unused = sum(map(config.has_experts, range(config.n_layers))) * (config.n_experts - config.experts_per_token)
    n_trainable = sum(p.numel() for p in trainable(model).values())
    return total, n_trainable, total - n_unused * 3 * config.dim * config.expert_dim


def flops_per_token(cfg: Config, model: Any) -> float:
    """From torch's counter, for a forward and a backward pass of one row. `model` must be on the meta device."""
    tokens = torch.zeros(1, cfg.seq_len, dtype=torch.long, device="meta")
    model.to("meta").eval()
    counter = FlopCounterMode(display=False, custom_mapping=GROUPED_FLOPS)
    if hasattr(model, "dummy_loss"):  # a model that is not a plain Llama says what to count
        with counter:
            model.dummy_loss(tokens).backward()
        return counter.get_total_flops() / cfg.window
    try:
        with counter:
            model.logits(model.hidden_states(tokens)).sum().backward()
    except RuntimeError:  # a fork whose model reads values from its tensors can't run on the meta device
        return rough_flops_per_token(cfg, model)
    # On meta, SDPA is two bmm. A fused kernel skips the half of them that a causal mask hides.
    masked = counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0) / 2
    skipped = 6 * n_skipped_logits(cfg, model.config) * model.config.dim
    return (counter.get_total_flops() - masked) / cfg.window - skipped


def rough_flops_per_token(cfg: Config, model: Any) -> float:
    """The planner tries too many models to count each one. So: 6 per matmul weight, or 4 if it is frozen."""
    if hasattr(model, "dummy_loss"):
        return flops_per_token(cfg, model)
    config, (total, n_trainable, active) = model.config, count_parameters(model)
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding) or m is model.embed_tokens}
    lookups = sum(table.numel() for table in tables - {model.lm_head.weight})
    attention = config.n_layers * cfg.seq_len * config.n_heads * config.head_dim
    frozen = total - n_trainable - lookups if total > n_trainable else 0
    return 6 * (active - lookups - n_skipped_logits(cfg, config) * config.dim + attention) - 2 * frozen


def optimizer_bytes(cfg: Config, model: Any) -> tuple[int, int]:
    """The optimizer's state, and Muon's temporary memory: about three fp32 copies of a stack of same-shape matrices."""
    state, stacks = 0, Counter[torch.Size]()
    for parameter, group in parameter_groups(model, cfg).items():
        is_muon = group == "muon"
        state += parameter.numel() * (4 if is_muon else 8)
        stacks[parameter.shape] += parameter.numel() * is_muon
    return state, 3 * 4 * min(max(stacks.values()), MUON_STACK_ELEMENTS)


def checkpoint_bytes(cfg: Config, model: Any) -> int:
    n_copies = getattr(model, "copies_in_checkpoint", 1)
    return 4 * n_copies * count_parameters(model)[1] + optimizer_bytes(cfg, model)[0]


def activation_bytes_per_token(cfg: Config, model: Any, device: torch.device, precision: str) -> float:
    """What the blocks save for the backward pass."""
    config, compiled, depth = model.config, cfg.compile, getattr(model, "depth", model.config.n_layers)
    itemsize = 4 if precision == "fp32" else 2  # of a matmul's inputs and outputs
    attention = 2 * (config.n_heads + config.n_kv_heads) * config.head_dim * (1 + config.qk_norm / 2)
    choices = config.experts_per_token * (cfg.capacity_factor or 1)
    if device.type == "xla" and not cfg.capacity_factor:  # every expert then has a slot for every token
        choices = config.n_experts
    hidden = choices * config.expert_dim + config.shared_dim if config.n_experts else config.ffn_dim
    per_block = 4 * 2 * config.dim + itemsize * (2 * (1 + choices) * config.dim + attention + 3 * hidden)
    if not compiled:  # the compiler recomputes the norms and the activation instead
        per_block += 4 * 2 * config.dim + itemsize * hidden
    may_be_blockwise = device.type == "cpu" and precision != "fp16" and cfg.pack
    if may_be_blockwise and blockwise_is_faster(cfg.seq_len, compiled, precision == "bf16"):
        per_block += itemsize * config.n_heads * (cfg.seq_len + QUERY_BLOCK) / 2
    scores = 0
    if device.type in ("mps", "xla"):  # these have no fused attention for training, and save the weights in fp32
        per_block += 4 * config.n_heads * (cfg.seq_len + 3 * config.head_dim)
        scores = 4 * config.n_heads * cfg.seq_len
    if cfg.activation_checkpointing:
        return scores + 4 * config.dim * depth + 2 * per_block
    return scores + (depth + 1) * per_block


def memory_bytes(
    cfg: Config, model: Any, micro_batch_size: int, device: torch.device, precision: str, world_size: int
) -> dict[str, float]:
    """The peak memory of one rank, or on XLA of one chip, by what uses it."""
    micro_batch_size, world_size = math.ceil(micro_batch_size / n_chips(device)), world_size * n_chips(device)
    (total, n_trainable, _), tokens = count_parameters(model), micro_batch_size * cfg.seq_len
    config, itemsize, compiled = model.config, 4 if precision == "fp32" else 2, cfg.compile
    head, block = config.vocab_size * config.dim, sum(p.numel() for p in model.layers[-1].parameters())
    n_shards = world_size if cfg.fsdp else 1

    copies = 2 * (head + block * (1 if cfg.activation_checkpointing else config.n_layers))  # that autocast makes
    if cfg.lora_rank:  # only the adapters and the new rows are cast, and only they have gradients
        head, copies = sum(parameter.numel() for parameter in trainable(model.lm_head).values()), 2 * n_trainable
    copies = itemsize * 2 * (head + block) if cfg.fsdp else copies * (precision != "fp32")  # FSDP gathers them instead
    # Gradients that are being accumulated sit outside DDP's buckets until the last micro-batch.
    accumulates = world_size > 1 and not cfg.fsdp and micro_batch_size * world_size < cfg.batch_size
    chunk = chunk_tokens(config.vocab_size, device.type, total_memory(cfg, device) if device.type == "cuda" else 0)
    n_logits = max(min(tokens, chunk) * config.vocab_size, tokens * min(cfg.sampled_softmax, config.vocab_size))
    state, muon_scratch = optimizer_bytes(cfg, model)
    return {
        "weights": 4 * n_trainable / n_shards + itemsize * (total - n_trainable) + copies,
        "gradients": 4 * n_trainable * (1 + accumulates) / n_shards + 2 * 4 * head,
        "optimizer": state / n_shards + muon_scratch,
        "activations": tokens * activation_bytes_per_token(cfg, model, device, precision)
        + n_logits * (2 * itemsize if compiled else 16),
        "process": PROCESS_BYTES["compiled" if compiled else "eager"] if device.type == "cpu" else 0,
    }


def bytes_for_one_row(cfg: Config, model: Any, device: torch.device, n_ranks: int) -> float:
    precision = choose_precision(cfg, device, dim=0)  # 0 skips timing a CPU
    return sum(memory_bytes(cfg, model, n_chips(device), device, precision, n_ranks).values())


def check_memory(cfg: Config, model: Any, device: torch.device, n_ranks: int) -> None:
    needed, memory = bytes_for_one_row(cfg, model, device, n_ranks), total_memory(cfg, device)
    if needed <= memory or checkpoints_in(Path(cfg.out_dir)):  # a run that has saved did fit, whatever we think
        return
    message = (
        f"this run needs about {needed / 1e9:,.1f} GB per device for a single row, of {memory / 1e9:,.1f} GB.\n"
        "Choose a smaller model or seq_len, a larger GPU, or more GPUs with --fsdp."
    )
    if not cfg.dry_run:
        raise UserError(message)
    say(f"warning: {message}")  # the dry run's table then shows what takes the memory


def with_micro_batch(cfg: Config, model: Any, device: torch.device, n_ranks: int, may_recompute: bool) -> Config:
    """Size the micro-batch. If even one row does not fit, `may_recompute` lets us turn on activation checkpointing."""
    is_tight = bytes_for_one_row(cfg, model, device, n_ranks) > USABLE_MEMORY * total_memory(cfg, device)
    if is_tight and may_recompute:
        say("turning on activation_checkpointing, because one row would not fit in memory without it")
        cfg = replace(cfg, activation_checkpointing=True)
    precision = choose_precision(cfg, device, dim=0)
    return replace(cfg, micro_batch=choose_micro_batch(cfg, model, device, precision, n_ranks))


def choose_micro_batch(cfg: Config, model: Any, device: torch.device, precision: str, world_size: int) -> int:
    """The largest that fits. We go by the device's total memory, not its free memory, so a resume chooses the same."""
    config, chips = model.config, n_chips(device)  # on XLA, each chip gets a micro-batch
    largest = per_rank = math.ceil(cfg.batch_size / world_size / chips)
    if cfg.micro_batch_size:
        return chips * min(cfg.micro_batch_size, per_rank)
    ranks_per_device = 1 if device.type == "cuda" else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    limit = USABLE_MEMORY * total_memory(cfg, device) / ranks_per_device
    if device.type == "cpu":  # stay in the cache, but give each expert 128 rows or so for an efficient matmul
        tokens = max(CPU_PASS_ELEMENTS // config.dim, 128 * config.n_experts // max(1, config.experts_per_token))
        largest = min(largest, max(1, tokens // cfg.seq_len))
    while (
        largest > 1 and sum(memory_bytes(cfg, model, chips * largest, device, precision, world_size).values()) > limit
    ):
        largest = min(largest - 1, largest * 9 // 10)
    # A size that divides the batch needs no empty rows, so take one unless it is much smaller.
    divisors = [size for size in range(largest, largest // 2, -1) if per_rank % size == 0]
    return chips * (divisors[0] if divisors else math.ceil(per_rank / math.ceil(per_rank / largest)))


def expected_mfu(dim: int, device_type: str) -> float:
    """The MFU of a large, compiled step at this width. Measured on a CPU, and at widths 256 to 2,048 on an H200."""
    return 0.6 * dim / (dim + 50) if device_type == "cpu" else 0.64 * dim / (dim + 500)


def eager_speed(device_type: str) -> float:
    """As a share of the compiled speed. On the H200, both ran as CUDA graphs."""
    return 0.6 if device_type == "cpu" else 0.4


def count_evaluated(cfg: Config, n_steps: int, val_tokens: list[int]) -> int:
    """The tokens that all of a run's evaluations score. `val_tokens` has the size of each folder's validation split."""
    sample = sum(min(size, cfg.eval_tokens or size) for size in val_tokens)
    n_earlier = ((n_steps - 1) // cfg.eval_every if cfg.eval_every else 0) + bool(cfg.init_from)
    return (n_earlier + (n_earlier > 0 and sample < sum(val_tokens))) * sample + sum(val_tokens)


class Timing(NamedTuple):
    """How many seconds each part of a run takes."""

    start: float  # importing torch, building the model and compiling it
    step: float  # however few tokens it has
    token: float  # training on one token
    evaluated_token: float
    save: float

    def of_step(self, cfg: Config) -> float:
        return self.step + cfg.batch_size * cfg.window * self.token

    def of_run(self, cfg: Config, n_steps: int, val_tokens: list[int]) -> float:
        training = n_steps * self.of_step(cfg)
        n_saves = 2 + ((n_steps - 1) // cfg.eval_every if cfg.eval_every else 0)
        n_saves += n_steps // cfg.save_every if cfg.save_every else 0
        n_saves += int(training / 60 / cfg.save_every_minutes) if cfg.save_every_minutes else 0
        evaluating = count_evaluated(cfg, n_steps, val_tokens) * self.evaluated_token
        return self.start + training + evaluating + n_saves * self.save

    def steps_within(self, seconds: float, cfg: Config, most: int, val_tokens: list[int]) -> int:
        """The most steps that finish in time, but at least one."""
        return max(1, bisect.bisect(range(1, most + 1), seconds, key=lambda n: self.of_run(cfg, n, val_tokens)))


def estimate_timing(cfg: Config, model: Any, device: torch.device, peak_flops: float) -> Timing:
    """From the model's FLOPs. `peak_flops` is the FLOP/s of a large matmul, summed over all ranks."""
    config, flops = model.config, rough_flops_per_token(cfg, model)
    speed = 1 if cfg.compile else eager_speed(device.type)
    flops_per_second = peak_flops * expected_mfu(config.dim, device.type) * speed
    # A forward pass, with the full softmax. The logits that a step skips are one large matmul, which is efficient.
    evaluated = 0.4 * flops / flops_per_second + 2 * n_skipped_logits(cfg, config) * config.dim / (0.6 * peak_flops)
    step = config.n_layers * GPU_SECONDS_PER_LAYER / speed if device.type == "cuda" else 0
    save = 0.1 + checkpoint_bytes(cfg, model) / DISK_BYTES_PER_SECOND
    start = START_SECONDS + (COMPILE_SECONDS if cfg.compile else 0)
    return Timing(start, step, flops / flops_per_second, evaluated, save)


def compiling_validation_pays(cfg: Config) -> bool:
    """On a GPU. Evaluating needs a compilation of its own."""
    n_tokens = count_evaluated(cfg, cfg.max_steps, cfg.data_size.val_tokens)
    seconds_saved = n_tokens * cfg.timing.evaluated_token * (1 / eager_speed("cuda") - 1)
    return seconds_saved > VALIDATION_COMPILE_SECONDS
