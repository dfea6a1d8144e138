"""Estimates of a run's memory and time, and the micro-batch size that fits."""

import bisect
import math
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from common.errors import UserError, say
from common.model_folder import checkpoints_in
from common.plan_rules import COMPILE_SECONDS, DISK_BYTES_PER_SECOND, START_SECONDS, expected_mfu
from config import Config
from fused import QUERY_BLOCK, blockwise_is_faster, chunk_tokens
from lora import trainable
from objective import Objective
from optim import MUON_STACK_ELEMENTS, parameter_groups
from runtime.compiler import should_compile
from runtime.device import total_memory
from runtime.xla import n_chips

CPU_PASS_ELEMENTS = 2**19  # tokens x dim; a larger micro-batch falls out of a CPU's cache and runs slower
USABLE_MEMORY = 0.8  # the rest is left for fragmentation and for the estimate's error
PROCESS_BYTES = {"eager": 400e6, "compiled": 550e6}  # Python, torch and its compiler, on a CPU


def optimizer_bytes(objective: Objective) -> tuple[int, int]:
    """The optimizer's state, and Muon's temporary memory: about three fp32 copies of a stack of same-shape matrices."""
    state, stacks = 0, Counter[torch.Size]()
    for parameter, group in parameter_groups(objective.meta_model, objective.cfg).items():
        is_muon = group == "muon"
        state += parameter.numel() * (4 if is_muon else 8)
        stacks[parameter.shape] += parameter.numel() * is_muon
    return state, 3 * 4 * min(max(stacks.values()), MUON_STACK_ELEMENTS)


def checkpoint_bytes(objective: Objective) -> int:
    return 4 * objective.checkpoint_weights() + optimizer_bytes(objective)[0]


def activation_bytes_per_token(objective: Objective, device: torch.device, precision: str) -> float:
    """What the blocks save for the backward pass."""
    cfg, config, compiled = objective.cfg, objective.model_config, should_compile(objective.cfg, device)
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
        return scores + 4 * config.dim * objective.depth() + 2 * per_block
    return scores + (objective.depth() + 1) * per_block


def memory_bytes(
    objective: Objective, micro_batch_size: int, device: torch.device, precision: str, world_size: int
) -> dict[str, float]:
    """The peak memory of one rank, or on XLA of one chip, by what uses it."""
    micro_batch_size, world_size = math.ceil(micro_batch_size / n_chips(device)), world_size * n_chips(device)
    cfg, config, model = objective.cfg, objective.model_config, objective.meta_model
    (total, n_trainable, _), tokens = objective.count_parameters(), micro_batch_size * cfg.seq_len
    itemsize, compiled = 4 if precision == "fp32" else 2, should_compile(cfg, device)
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
    state, muon_scratch = optimizer_bytes(objective)
    return {
        "weights": 4 * n_trainable / n_shards + itemsize * (total - n_trainable) + copies,
        "gradients": 4 * n_trainable * (1 + accumulates) / n_shards + 2 * 4 * head,
        "optimizer": state / n_shards + muon_scratch,
        "activations": tokens * activation_bytes_per_token(objective, device, precision)
        + n_logits * (2 * itemsize if compiled else 16),
        "process": PROCESS_BYTES["compiled" if compiled else "eager"] if device.type == "cpu" else 0,
    }


def fit_in_memory(objective: Objective, device: torch.device, precision: str, world_size: int) -> None:
    """If even one row does not fit, turn on activation checkpointing. If that is not enough, refuse the run."""
    cfg, memory = objective.cfg, total_memory(objective.cfg, device)

    def one_row() -> float:
        return sum(memory_bytes(objective, n_chips(device), device, precision, world_size).values())

    may_turn_on = not (cfg.activation_checkpointing or "activation_checkpointing" in cfg.given or device.type == "xla")
    if may_turn_on and one_row() > USABLE_MEMORY * memory:
        cfg.activation_checkpointing = True
        say("turning on activation_checkpointing, because one row would not fit in memory without it")
    if one_row() > memory and not checkpoints_in(Path(cfg.out_dir)):  # a run that has saved did fit, whatever we think
        raise UserError(
            f"this run needs about {one_row() / 1e9:,.1f} GB per device for a single row, of {memory / 1e9:,.1f} GB.\n"
            "Choose a smaller model or seq_len, a larger GPU, or more GPUs with --fsdp."
        )


def choose_micro_batch(objective: Objective, device: torch.device, precision: str, world_size: int) -> int:
    """The largest that fits. We go by the device's total memory, not its free memory, so a resume chooses the same."""
    cfg, config, chips = objective.cfg, objective.model_config, n_chips(device)  # on XLA, each chip gets a micro-batch
    largest = per_rank = math.ceil(cfg.batch_size / world_size / chips)
    if cfg.micro_batch_size:
        return chips * min(cfg.micro_batch_size, per_rank)
    ranks_per_device = 1 if device.type == "cuda" else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    limit = USABLE_MEMORY * total_memory(cfg, device) / ranks_per_device
    if device.type == "cpu":  # stay in the cache, but give each expert 128 rows or so for an efficient matmul
        tokens = max(CPU_PASS_ELEMENTS // config.dim, 128 * config.n_experts // max(1, config.experts_per_token))
        largest = min(largest, max(1, tokens // cfg.seq_len))
    while largest > 1 and sum(memory_bytes(objective, chips * largest, device, precision, world_size).values()) > limit:
        largest = min(largest - 1, largest * 9 // 10)
    # A size that divides the batch needs no empty rows, so take one unless it is much smaller.
    divisors = [size for size in range(largest, largest // 2, -1) if per_rank % size == 0]
    return chips * (divisors[0] if divisors else math.ceil(per_rank / math.ceil(per_rank / largest)))


class Timing(NamedTuple):
    """How many seconds each part of a run takes."""

    start: float  # importing torch, building the model and compiling it
    token: float  # training on one token
    evaluated_token: float
    save: float

    def of_run(self, cfg: Config, n_steps: int, val_tokens: list[int]) -> float:
        """The seconds of a run of `n_steps`. `val_tokens` has the size of each folder's validation split."""
        sample = sum(min(size, cfg.eval_tokens or size) for size in val_tokens)
        n_evaluations = (n_steps - 1) // cfg.eval_every if cfg.eval_every else 0
        n_saves = n_evaluations + 2 + (n_steps // cfg.save_every if cfg.save_every else 0)
        n_evaluations += bool(cfg.init_from) + (sample < sum(val_tokens) and bool(n_evaluations or cfg.init_from))
        training = n_steps * cfg.batch_size * cfg.window * self.token
        n_saves += int(training / 60 / cfg.save_every_minutes) if cfg.save_every_minutes else 0
        evaluating = (n_evaluations * sample + sum(val_tokens)) * self.evaluated_token
        return self.start + training + evaluating + n_saves * self.save

    def steps_within(self, seconds: float, cfg: Config, most: int, val_tokens: list[int]) -> int:
        """The most steps that finish in time, but at least one."""
        return max(1, bisect.bisect(range(1, most + 1), seconds, key=lambda n: self.of_run(cfg, n, val_tokens)))


def estimate_timing(objective: Objective, device: torch.device, peak_flops: float) -> Timing:
    """From the model's FLOPs. `peak_flops` is the FLOP/s of a large matmul, summed over all ranks."""
    compiled, flops = should_compile(objective.cfg, device), objective.rough_flops_per_token()
    flops_per_second = peak_flops * expected_mfu(objective.model_config.dim, device.type, compiled)
    evaluated = 0.4 * (flops + 6 * objective.skipped_head_weights())  # a forward pass, with the full softmax
    save = 0.1 + checkpoint_bytes(objective) / DISK_BYTES_PER_SECOND
    start = START_SECONDS + COMPILE_SECONDS * compiled
    return Timing(start, flops / flops_per_second, evaluated / flops_per_second, save)
