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

from config import Config, Request
from fused import QUERY_BLOCK, blockwise_is_faster, chunk_tokens
from lora import LoraEmbedding, trainable
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import checkpoints_in
from nanospark.devices.device import choose_precision, total_memory
from nanospark.devices.xla import n_chips
from nanospark.objectives.causal import n_skipped_logits
from nanospark.training import plan_rules as rules
from optim import MUON_STACK_ELEMENTS, parameter_groups

CPU_PASS_ELEMENTS = 2**19  # tokens x dim; a larger micro-batch falls out of a CPU's cache and runs slower
USABLE_MEMORY = 0.8  # the rest is left for fragmentation and for the estimate's error
PROCESS_BYTES = {"eager": 400e6, "compiled": 550e6}  # Python, torch and its compiler, on a CPU
# The FLOPs of fused.py's custom ops, from the shapes of their arguments and of their result.
GROUPED_FLOPS = {
    torch.ops.nanospark.grouped_matmul: lambda x, *_, out_shape: 2 * math.prod(x) * out_shape[1],
    torch.ops.nanospark.grouped_weight_grad: lambda grad, x, *_, out_shape: 2 * math.prod(grad) * x[1],
}


def count_parameters(model: Any) -> tuple[int, int, int]:
    """All of them, the trainable ones, and the active ones that a token passes through."""
    config, total = model.config, sum(p.numel() for p in model.parameters())
    n_unused = sum(map(config.has_experts, range(config.n_layers))) * (config.n_experts - config.experts_per_token)
    n_trainable = sum(p.numel() for p in trainable(model).values())
    return total, n_trainable, total - n_unused * 3 * config.dim * config.expert_dim


def flops_per_token(cfg: Config, model: Any) -> float:
    """From torch's counter, for a forward and a backward pass of one row. `model` must be on the meta device."""
    tokens, is_causal = torch.zeros(1, cfg.seq_len, dtype=torch.long, device="meta"), cfg.objective == "causal"
    model.to("meta").eval()
    try:
        with FlopCounterMode(display=False, custom_mapping=GROUPED_FLOPS) as counter:
            (model.logits(model.hidden_states(tokens)).sum() if is_causal else model.dummy_loss(tokens)).backward()
    except RuntimeError:  # a fork whose model reads values from its tensors can't run on the meta device
        if not is_causal:
            raise
        return rough_flops_per_token(cfg, model)
    # On meta, SDPA is two bmm. A fused kernel skips the half of them that a causal mask hides.
    masked = counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0) / 2 * is_causal
    return (counter.get_total_flops() - masked) / cfg.window - 6 * n_skipped_logits(
        cfg, model.config
    ) * model.config.dim


def rough_flops_per_token(cfg: Config, model: Any) -> float:
    """The planner tries too many models to count each one. So: 6 per matmul weight, or 4 if it is frozen."""
    if cfg.objective != "causal":
        return flops_per_token(cfg, model)
    config, (total, n_trainable, active) = model.config, count_parameters(model)
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | LoraEmbedding)}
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
    n_copies = 1 if cfg.objective == "causal" else 2  # a denoiser stores its weights as trained, and as they load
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


def with_enough_memory(
    cfg: Request, model: Any, device: torch.device, world_size: int, announce: bool = True
) -> Request:
    """Size the micro-batch. If even one row does not fit, turn on activation checkpointing, or else refuse the run."""
    memory, precision = total_memory(cfg, device), choose_precision(cfg, device, dim=0)  # 0 skips timing a CPU

    def one_row() -> float:
        return sum(memory_bytes(cfg, model, n_chips(device), device, precision, world_size).values())

    may_turn_on = not (cfg.activation_checkpointing or "activation_checkpointing" in cfg.given or device.type == "xla")
    if may_turn_on and one_row() > USABLE_MEMORY * memory:
        cfg = replace(cfg, activation_checkpointing=True)
        if announce:
            say("turning on activation_checkpointing, because one row would not fit in memory without it")
    if one_row() > memory and not checkpoints_in(Path(cfg.out_dir)):  # a run that has saved did fit, whatever we think
        raise UserError(
            f"this run needs about {one_row() / 1e9:,.1f} GB per device for a single row, of {memory / 1e9:,.1f} GB.\n"
            "Choose a smaller model or seq_len, a larger GPU, or more GPUs with --fsdp."
        )
    return replace(cfg, micro_batch=choose_micro_batch(cfg, model, device, precision, world_size))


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

    def of_run(self, cfg: Config, n_steps: int, val_tokens: list[int]) -> float:
        training = n_steps * (self.step + cfg.batch_size * cfg.window * self.token)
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
    speed = 1 if cfg.compile else rules.eager_speed(device.type)
    flops_per_second = peak_flops * rules.expected_mfu(config.dim, device.type) * speed
    evaluated = 0.4 * (flops + 6 * n_skipped_logits(cfg, config) * config.dim)  # a forward pass, with the full softmax
    step = config.n_layers * rules.GPU_SECONDS_PER_LAYER / speed if device.type == "cuda" else 0
    save = 0.1 + checkpoint_bytes(cfg, model) / rules.DISK_BYTES_PER_SECOND
    start = rules.START_SECONDS + rules.COMPILE_SECONDS * cfg.compile
    return Timing(start, step, flops / flops_per_second, evaluated / flops_per_second, save)
