"""Detect that model.py was edited, so that a fork's weights never load as a stock transformers class.

We run tiny models with fixed weights, and compare a few sums of their outputs (a fingerprint) with those of the stock
code. Edits that don't change the outputs, such as comments or refactoring, don't count. An added option counts whenever
it is not at its default, since it may act only at a size that we don't try.
"""

import json
import math
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import MODEL_OPTIONS
from model import Llama, ModelConfig
from nanospark.common.errors import UserError, first_line, say_once
from nanospark.common.model_folder import model_file
from nanospark.common.shuffle import hash64
from nanospark.common.storage import read_json

FORK = "nanospark_fork"  # a model_type that transformers does not know
PROBES = ((4, 300), (40, 4), (1, 2400))  # (layers, tokens): an edit may affect only late layers or distant tokens
# The stock code's fingerprints. Each probe adds three numbers: its parameter count, and two sums of its outputs.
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
STOCK_VARIANT = [8496, 9.4902, 61.5134]  # an extra probe, for models with QK-norm, QKV biases or layers without RoPE
# Stored fingerprints depend on these sizes. Fields that a fork has added to ModelConfig keep their values.
TINY: dict[str, Any] = dict(vocab_size=32, dim=16, n_layers=4, n_heads=4, n_kv_heads=2, head_dim=4, ffn_dim=24)
TINY |= dict(seq_len=40, rope_theta=100.0, rope_scaling=None, norm_eps=1e-6, first_new_token=None)
TINY |= dict(qk_norm=False, qkv_bias=False, no_rope_layers=(), window=None, family="")
# Only layer 3 has experts, because each further router could meet a tie that rounding decides.
TINY_MOE: dict[str, Any] = dict(n_experts=3, experts_per_token=2, expert_dim=8, shared_dim=8, renormalize=True)
TINY_MOE |= dict(dense_layers=(0, 1, 2, *range(4, 40)))
FINGERPRINTS: dict[str, list[float]] = {}  # a cache


def noise(name: str, *size: int) -> torch.Tensor:
    """Uniform between -1 and 1, and the same in every version of torch."""
    uniform = hash64(zlib.crc32(name.encode()), np.arange(math.prod(size))) / 2.0**63 - 1
    return torch.from_numpy(uniform).float().view(size)


@torch.no_grad()
def probe_model(model_class: type, config: ModelConfig) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for a fork's random buffers
        model = model_class(config).eval()
    scale = 0.8 if config.n_layers < 8 else 0.5  # larger weights in a deep model would amplify rounding errors
    for name, parameter in model.named_parameters():
        is_last_norm = name in ("norm.weight", "decoder.norm.weight")  # large, so the logits reach any cap of a fork
        parameter.copy_(noise(name, *parameter.shape) * (60 if is_last_norm else scale))
    return model


@torch.no_grad()
def run_probe(model_class: type, config: ModelConfig) -> list[float]:
    model = probe_model(model_class, config)
    tokens, lengths = (16 * noise("tokens", 1, config.seq_len) + 16).long(), torch.tensor([config.seq_len])
    if hasattr(model, "decode"):
        outputs = model(tokens, lengths, tokens)
    elif hasattr(model, "encode"):
        outputs = model.encode(tokens, lengths)
    else:
        outputs = model(tokens)
        if not torch.allclose(outputs, model.logits(model.hidden_states(tokens)), equal_nan=True):
            raise UserError(
                "Llama.forward was edited, but sampling and scoring don't call it, so they would miss the edit.\n"
                "Move that change into Llama.hidden_states or Llama.logits."
            )
    sums = (noise("sums", 2, outputs.numel()).double() @ outputs.flatten().double()) / outputs.numel() ** 0.5
    return [sum(parameter.numel() for parameter in model.parameters()), *sums.round(decimals=4).tolist()]


def fingerprint(model_class: type, config: ModelConfig) -> list[float] | None:
    """This code's fingerprint for such a model, or None if it equals the stock code's."""
    family = "seq2seq" if hasattr(model_class, "decode") else "encoder" if hasattr(model_class, "encode") else "causal"
    family += " experts" if config.n_experts else ""
    family += " tied" if config.tie_embeddings else ""
    stock = STOCK.get(family, [])
    tiny = replace(config, **TINY | (TINY_MOE if config.n_experts else {}))
    probes = [replace(tiny, n_layers=n_layers, seq_len=n_tokens) for n_layers, n_tokens in PROBES]
    if config.qk_norm or config.qkv_bias or config.no_rope_layers:
        probes.append(replace(tiny, n_experts=0, tie_embeddings=True, qk_norm=True, qkv_bias=True, no_rope_layers=(1,)))
        stock = stock + STOCK_VARIANT
    key = f"{model_class.__name__} {probes}"
    if key not in FINGERPRINTS:
        try:
            FINGERPRINTS[key] = [number for probe in probes for number in run_probe(model_class, probe)]
        except (RuntimeError, IndexError, AssertionError) as error:  # the stock code runs at any size
            say_once(f"warning: this fork's model does not run at a tiny size ({first_line(error)[:80]})")
            FINGERPRINTS[key] = [0]
    has_default_options = all(getattr(config, option) == default for option, default in MODEL_OPTIONS.items())
    return None if has_default_options and is_close(FINGERPRINTS[key], stock) else FINGERPRINTS[key]


def tiny_copy(config: ModelConfig) -> tuple[ModelConfig, torch.Tensor]:
    """A narrow model with the same options, and (1, T) tokens that fill its context."""
    n_tokens, n_layers = min(config.seq_len, 256), min(config.n_layers, 40)
    tiny = TINY | {key: getattr(config, key) for key in ("qk_norm", "qkv_bias")}
    tiny |= dict(n_layers=n_layers, seq_len=n_tokens)
    if config.n_experts:  # only in the last layer, since further layers would amplify the experts' rounding
        tiny |= TINY_MOE | dict(dense_layers=tuple(range(n_layers - 1)))
    return replace(config, **tiny), (16 * noise("tokens", 1, n_tokens) + 16).long()


@torch.no_grad()
def check_is_causal(config: ModelConfig) -> None:
    """Refuse a fork whose logits depend on later tokens.

    We use a tiny fp32 model with large weights. In the run's own, zero_init_outputs would hide a leak, and rounding
    could look like one.
    """
    tiny, tokens = tiny_copy(config)
    n_tokens, tokens = tiny.seq_len, tokens.expand(2, -1)
    is_changed = torch.arange(n_tokens) >= torch.tensor([[n_tokens - 1], [n_tokens // 3 + 1]])  # (2, T)
    with suppress(RuntimeError, IndexError, AssertionError), torch.random.fork_rng(devices=[]):  # `fingerprint` warns
        model, logits = probe_model(Llama, tiny).train(), []
        for rows in (tokens, (tokens + is_changed) % 32):
            torch.default_generator.manual_seed(0)  # for a fork's own dropout
            logits.append(model(rows)[~is_changed])
        if (logits[0] - logits[1]).abs().max() > 5e-5 * logits[0].std():
            raise UserError(
                "this model can see the future: changing a row's last tokens changes the logits before them.\n"
                "A `mask` replaces the causal mask, so it must be causal itself. Check whatever mixes positions."
            )


def is_close(one: list[float], other: list[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=0.01, equal_nan=True)


def marked_if_forked(hf: dict[str, Any], model_class: type, config: ModelConfig) -> dict[str, Any]:
    """The config.json to save. A fork's gets an unknown model_type, so that transformers' Auto classes refuse it."""
    found = fingerprint(model_class, config)
    if found is None:
        return hf
    say_once(
        f"this fork's model is no longer a stock {hf['architectures'][0]}, so only this fork can open its folders, "
        "and transformers, peft and llama.cpp can't"
    )
    fork = {"fingerprint": found, "was": {key: hf[key] for key in ("model_type", "architectures")}}
    hf = json.loads(json.dumps(hf).replace('"silu"', f'"{FORK}"'))  # an unknown activation also stops LlamaForCausalLM
    return hf | {"model_type": FORK, "architectures": ["NanosparkFork"], "nanospark": hf["nanospark"] | {"fork": fork}}


def is_forked(folder: Path) -> bool:
    return read_json(model_file(folder, "config.json")).get("model_type") == FORK


def check_same_code(folder: Path, model_class: type, config: ModelConfig) -> None:
    """Call this before loading the weights in `folder` into such a model."""
    fork = read_json(model_file(folder, "config.json")).get("nanospark", {}).get("fork")
    ours = fingerprint(model_class, config)
    if fork and not is_close(fork["fingerprint"], ours or []):
        raise UserError(f"{folder} was trained by a fork whose model gives different outputs. Use that fork.")
    if ours and not fork:
        say_once(f"warning: {folder} is a stock model, and this fork's model gives different outputs")
