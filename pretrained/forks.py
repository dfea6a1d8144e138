"""Notice that a fork's model.py no longer computes the stock class that config.json would name.

Tiny models with fixed weights are run, and a few sums of their outputs are compared with the stock code's. An edit
that changes nothing there, such as a comment or a rearrangement, goes unnoticed, as it should.
"""

import json
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import UserError, first_line, say_once
from common.shuffle import hash64
from common.storage import read_json
from model import ModelConfig

FORK = "nanospark_fork"  # a model_type that transformers does not know
PROBES = ((4, 300), (40, 4), (1, 2400))  # layers and tokens: an edit may act only deep down, or only far back
# For each kind of model, tied or not: each probe's number of parameters and its sums, as `run_probes` gives them.
STOCK: dict[str, list[float]] = {
    "causal": [8848, 21.4898, 2.4485, 79120, 5.1641, -21.7622, 2992, 52.5562, 30.0064],
    "causal tied": [8336, -42.0679, -20.0216, 78608, 13.8373, 3.2473, 2480, 3.826, 27.9073],
    "causal experts": [9296, 22.3471, 6.2154, 79568, -2.1487, -26.1648, 2992, 52.5562, 30.0064],
    "causal experts tied": [8784, -18.1001, -57.2393, 79056, 14.3144, 5.0529, 2480, 3.826, 27.9073],
    "encoder": [8848, -41.0704, 7.619, 79120, -5.337, -0.7374, 2992, 9.9969, -6.1283],
    "encoder tied": [8336, -41.0704, 7.619, 78608, -5.337, -0.7374, 2480, 9.9969, -6.1283],
    "seq2seq": [20128, 8.0998, 5.1611, 191776, -6.3992, -31.5158, 5824, 35.611, 10.5101],
    "seq2seq tied": [19616, 12.5855, 20.556, 191264, -34.5773, 35.4923, 5312, -20.3137, 15.0696],
}
STOCK_RELATIVE = [8496, 9.4902, 61.5134]  # one more probe, for a model with any option of Qwen's or SmolLM3's
FINGERPRINTS: dict[str, list[float]] = {}


def noise(name: str, *size: int) -> torch.Tensor:
    """Between -1 and 1, and the same under any version of torch."""
    uniform = hash64(zlib.crc32(name.encode()), np.arange(math.prod(size))) / 2.0**63 - 1
    return torch.from_numpy(uniform).float().view(size)


def tiny_shape(shape: ModelConfig) -> ModelConfig:
    """Any field that a fork has added keeps its value."""
    sizes: dict[str, Any] = dict(vocab_size=32, dim=16, n_layers=4, n_heads=4, n_kv_heads=2, head_dim=4, ffn_dim=24)
    sizes |= dict(seq_len=2, rope_theta=100.0, rope_scaling=None, norm_eps=1e-6, first_new_token=None)
    sizes |= dict(qk_norm=False, qkv_bias=False, no_rope_layers=(), window=None, family="")
    experts: dict[str, Any] = dict(
        n_experts=3, experts_per_token=2, expert_dim=8, shared_dim=8, dense_layers=(), renormalize=True
    )
    return replace(shape, **sizes | (experts if shape.n_experts else {}))


@torch.no_grad()
def run_tiny(kind: type, shape: ModelConfig) -> list[float]:
    with torch.random.fork_rng(devices=[]):
        model = kind(shape).eval()
    scale = 0.8 if shape.n_layers < 8 else 0.5  # or depth would amplify rounding
    for name, parameter in model.named_parameters():
        # The last norm is large, so that the logits reach any cap that a fork may put on them.
        parameter.copy_(
            noise(name, *parameter.shape) * (60 if name in ("norm.weight", "decoder.norm.weight") else scale)
        )
    tokens, lengths = (16 * noise("tokens", 1, shape.seq_len) + 16).long(), torch.tensor([shape.seq_len])
    if hasattr(model, "decode"):
        outputs = model(tokens, lengths, tokens)
    elif hasattr(model, "encode"):
        outputs = model.encode(tokens, lengths)
    elif not torch.allclose(outputs := model(tokens), model.logits(model.hidden_states(tokens)), equal_nan=True):
        raise UserError(
            "Llama.forward has been changed, but training, sampling and scoring call its two halves.\n"
            "Move that change into Llama.hidden_states or Llama.logits."
        )
    sums = (noise("sums", 2, outputs.numel()).double() @ outputs.flatten().double()) / outputs.numel() ** 0.5
    return [sum(parameter.numel() for parameter in model.parameters()), *sums.round(decimals=4).tolist()]


def run_probes(kind: type, tiny: ModelConfig) -> list[float]:
    """Experts stay in the fourth layer, since each further router could meet a tie that rounding decides."""
    dense = tuple(layer for layer in range(max(PROBES)[0]) if layer != 3) if tiny.n_experts else ()
    shapes = (replace(tiny, n_layers=n_layers, seq_len=n_tokens, dense_layers=dense) for n_layers, n_tokens in PROBES)
    return [number for shape in shapes for number in run_tiny(kind, shape)]


def fingerprint(kind: type, shape: ModelConfig) -> list[float] | None:
    """What this code computes for a model of that class and shape, or None if that is what the stock code does."""
    tiny, is_relative = tiny_shape(shape), bool(shape.qk_norm or shape.qkv_bias or shape.no_rope_layers)
    relative = replace(
        tiny, seq_len=40, n_experts=0, tie_embeddings=True, qk_norm=True, qkv_bias=True, no_rope_layers=(1,)
    )
    if (key := f"{kind.__name__} {tiny} {is_relative}") not in FINGERPRINTS:
        try:
            FINGERPRINTS[key] = run_probes(kind, tiny) + (run_tiny(kind, relative) if is_relative else [])
        except (RuntimeError, IndexError, AssertionError) as error:  # the stock code runs at any size
            say_once(f"warning: this fork's model does not run at a tiny size ({first_line(error)[:80]})")
            FINGERPRINTS[key] = [0]
    family = "seq2seq" if hasattr(kind, "decode") else "encoder" if hasattr(kind, "encode") else "causal"
    stock = STOCK.get(family + " experts" * bool(shape.n_experts) + " tied" * shape.tie_embeddings)
    return None if alike(FINGERPRINTS[key], stock and stock + STOCK_RELATIVE * is_relative) else FINGERPRINTS[key]


def alike(one: list[float] | None, other: list[float] | None) -> bool:
    if one is None or other is None:
        return one is other
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=0.01, equal_nan=True)


def marked_if_forked(config: dict[str, Any], kind: type, shape: ModelConfig) -> dict[str, Any]:
    """A config.json. A fork's names no stock class, and has an activation that stops one from being built by hand."""
    if (found := fingerprint(kind, shape)) is None:
        return config
    say_once(
        f"this fork's model is no longer a stock {config['architectures'][0]}, so its folders open in this fork "
        "alone: not in transformers, peft or llama.cpp"
    )
    fork = {"fingerprint": found, "was": {key: config[key] for key in ("model_type", "architectures")}}
    config = json.loads(json.dumps(config).replace('"silu"', f'"{FORK}"'))
    return config | {
        "model_type": FORK,
        "architectures": ["NanosparkFork"],
        "nanospark": config["nanospark"] | {"fork": fork},
    }


def is_forked(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == FORK


def check_same_code(folder: Path, kind: type, shape: ModelConfig) -> None:
    """Before the weights of `folder` go into a model of that class and shape."""
    fork = read_json(folder / "config.json").get("nanospark", {}).get("fork")
    ours = fingerprint(kind, shape)
    if fork and not alike(fork["fingerprint"], ours):
        raise UserError(f"{folder} was trained by a fork whose model computes otherwise than this one. Use that fork.")
    if ours and not fork:
        say_once(f"warning: {folder} is a stock model, and this fork's model computes otherwise")
