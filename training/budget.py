"""What a run will cost in parameters, FLOPs, memory and disk, and the micro-batch that fits."""

import math
import os
from collections import Counter
from typing import Any, cast

import torch

from config import Config
from lora import trainable
from model import Objective
from optim import MUON_STACK_ELEMENTS, group_of
from runtime.attention import QUERY_BLOCK, blocks_pay
from runtime.compiler import compiles
from runtime.device import total_memory
from runtime.loss import chunk_tokens
from runtime.xla import n_chips

CPU_PASS_ELEMENTS = 2**19  # tokens x width: larger passes fall out of a CPU's cache and run slower
USABLE_MEMORY = 0.8  # the rest is left for fragmentation and for the estimate's error
PROCESS_BYTES = {"eager": 400e6, "compiled": 550e6}  # Python, torch and its compiler, on a CPU


def count_parameters(objective: Objective) -> int:
    return sum(parameter.numel() for parameter in objective.parameters())


def count_trainable(objective: Objective) -> int:
    return sum(parameter.numel() for parameter in trainable(objective).values())


def count_active_parameters(objective: Objective) -> int:
    """Those that one token passes through."""
    shape = objective.model.shape
    n_routed = sum(map(shape.is_routed, range(shape.n_layers)))
    return (
        count_parameters(objective)
        - n_routed * (shape.n_experts - shape.experts_per_token) * 3 * shape.dim * shape.expert_dim
    )


def flops_per_token(objective: Objective) -> float:
    """Forward and backward: six for each active weight of a matrix product, and the causal half of attention."""
    if objective.cfg.denoises:
        return cast(Any, objective).flops_per_row() / objective.cfg.window
    shape = objective.model.shape
    looked_up = 0 if shape.tie_embeddings else shape.vocab_size * shape.dim
    attention = shape.n_layers * objective.cfg.seq_len * shape.n_heads * shape.head_dim
    frozen = count_parameters(objective) - count_trainable(objective)
    no_gradient = frozen - looked_up if frozen else 0  # which saves one product of the three
    return 6 * (count_active_parameters(objective) - looked_up + attention) - 2 * no_gradient


def optimizer_bytes(objective: Objective) -> int:
    parameters = trainable(objective).items()
    return sum(p.numel() * (4 if group_of(name, p, objective.cfg) == "muon" else 8) for name, p in parameters)


def muon_scratch_bytes(objective: Objective) -> int:
    """Muon holds about three fp32 copies of the stack of same-shape matrices that it is orthogonalising."""
    stacks: Counter[torch.Size] = Counter()
    for name, parameter in trainable(objective).items():
        if group_of(name, parameter, objective.cfg) == "muon":
            stacks[parameter.shape] += parameter.numel()
    return 3 * 4 * min(max(stacks.values(), default=0), MUON_STACK_ELEMENTS)


def memory_bytes(
    objective: Objective, micro_batch_size: int, device: torch.device, precision: str, world_size: int
) -> dict[str, float]:
    """One rank's peak, or on XLA one chip's, by what takes it."""
    micro_batch_size, world_size = -(-micro_batch_size // n_chips(device)), world_size * n_chips(device)
    cfg, shape = objective.cfg, objective.model.shape
    n_trainable, tokens = count_trainable(objective), micro_batch_size * cfg.seq_len
    n_frozen = count_parameters(objective) - n_trainable
    width = 4 if precision == "fp32" else 2
    head, block = shape.vocab_size * shape.dim, sum(p.numel() for p in objective.model.layers[-1].parameters())
    shards = world_size if cfg.fsdp else 1

    compiled, fast_bf16 = compiles(cfg, device), True and precision == "bf16"
    residual = 2 if fast_bf16 else 4

    # What a block keeps for its backward pass, a token.
    attention = 2 * (shape.n_heads + shape.n_kv_heads) * shape.head_dim
    choices = shape.experts_per_token * (cfg.capacity_factor or 1)
    hidden = choices * shape.expert_dim + shape.shared_dim if shape.n_experts else shape.ffn_dim
    kept: float = (residual if compiled else 4) * 2 * shape.dim
    kept += width * (2 * (1 + choices) * shape.dim + attention * (1 + shape.qk_norm / 2) + 3 * hidden)
    if not compiled:
        kept += 4 * 2 * shape.dim + width * hidden
    if (
        device.type == "cpu"
        and precision != "fp16"
        and cfg.pack
        and blocks_pay(cfg.seq_len, compiled, precision == "bf16")
    ):
        kept += width * shape.n_heads * (cfg.seq_len + QUERY_BLOCK) / 2
    blocks: float = 0
    if device.type in ("mps", "xla"):  # no fused attention has a backward pass there, and the plain one works in fp32
        kept += 4 * shape.n_heads * (cfg.seq_len + 3 * shape.head_dim)
        blocks += 4 * shape.n_heads * cfg.seq_len  # the scores beside their softmax
    recomputed = residual * shape.dim * objective.depth + 2 * kept
    blocks += recomputed if cfg.activation_checkpointing else (objective.depth + 1) * kept
    logits = (
        min(tokens, chunk_tokens(shape.vocab_size, device.type)) * shape.vocab_size * (2 * width if compiled else 16)
    )
    casts = 0 if precision == "fp32" else 2 * (head + block * (1 if cfg.activation_checkpointing else shape.n_layers))
    if cfg.lora_rank:  # only the adapters are cast, and only they and the new rows have a gradient
        head = sum(parameter.numel() for parameter in trainable(objective.model.head).values())
        casts = 0 if precision == "fp32" else 2 * n_trainable
    if cfg.fsdp and fast_bf16:  # they are gathered in bf16
        casts = 0
    # Gradients that accumulate lie outside DDP's buckets until the last micro-batch.
    accumulates = world_size > 1 and not cfg.fsdp and micro_batch_size * world_size < cfg.batch_size
    return {
        "weights": 4 * n_trainable / shards
        + width * n_frozen
        + casts
        + (residual * (2 * head + 2 * block) if cfg.fsdp else 0),
        "gradients": 4 * n_trainable * (1 + accumulates) / shards + 2 * 4 * head,
        "optimizer": optimizer_bytes(objective) / shards + muon_scratch_bytes(objective),
        "activations": tokens * blocks + logits,
        "process": PROCESS_BYTES["compiled" if compiled else "eager"] if device.type == "cpu" else 0,
    }


def choose_micro_batch(objective: Objective, device: torch.device, precision: str, world_size: int) -> int:
    """The fewest equal passes that fit. It follows the device's size, not its free memory, so a resume repeats it."""
    cfg: Config = objective.cfg
    chips = n_chips(device)  # on XLA, one pass has a micro-batch for each
    per_rank = math.ceil(cfg.batch_size / world_size / chips)
    if cfg.micro_batch_size:
        return chips * min(cfg.micro_batch_size, per_rank)
    sharing = 1 if device.type == "cuda" else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    room = USABLE_MEMORY * total_memory(device) / sharing
    largest = per_rank
    if device.type == "cpu":
        shape = objective.model.shape
        # Each expert needs a hundred or so rows of its own to multiply efficiently.
        tokens = max(CPU_PASS_ELEMENTS // shape.dim, 128 * shape.n_experts // max(1, shape.experts_per_token))
        largest = min(largest, max(1, tokens // cfg.seq_len))
    while largest > 1 and sum(memory_bytes(objective, chips * largest, device, precision, world_size).values()) > room:
        largest = min(largest - 1, largest * 9 // 10)
    # A divisor wastes no pass on empty rows, so take one unless it is much smaller.
    divisors = [size for size in range(largest, largest // 2, -1) if per_rank % size == 0]
    return chips * (divisors[0] if divisors else math.ceil(per_rank / math.ceil(per_rank / largest)))
