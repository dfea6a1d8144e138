"""The formulas that turn a time budget or a model size into a run's keys.

The comment on a constant names its source:
    measured    our own runs of a few minutes on a CPU, comparing model sizes and recipes
    nanochat    its published settings, which we use for large runs
    H200        our own steps on that GPU
    repeats     published runs on little text, which do best at 4 to 16 epochs with a strong weight decay
"""

import math
from typing import Any

import numpy as np

from nanospark.training.estimates import COMPILE_SECONDS, eager_speed

Keys = dict[str, Any]

PRINTED_KEYS = {
    "model": ("dim", "n_layers", "n_heads", "ffn_dim", "tie_embeddings"),
    "length": ("max_steps", "batch_size", "seq_len", "compile"),
    "optimizer": ("optimizer", "muon_lr", "lr", "embedding_lr", "weight_decay"),
    "loss": ("sampled_softmax", "dropout", "input_noise"),
}
DATA_MARGIN = 1.2  # of a streamed data set, we prepare this many times the tokens that the plan expects to read
WIDTHS = (32, 64, 96, 128, 192, *range(256, 2048, 128), *range(2048, 8193, 256))


def interpolate(x: float, points: dict[float, float]) -> float:
    """Interpolate between the points along power laws. Beyond the points, the value stays constant.

    >>> round(interpolate(10, {1: 2, 100: 8}), 6), round(interpolate(1e6, {1: 2, 100: 8}), 6)
    (4.0, 8.0)
    """
    return math.exp(np.interp(math.log(max(x, 1e-9)), np.log(list(points)), np.log(list(points.values()))))


def power_of_two(x: float) -> int:
    return 2 ** max(0, round(math.log2(x)))


def rounded(x: float) -> float:
    return float(f"{x:.2g}")


def worth_compiling(device_type: str) -> float:
    """The seconds of eager steps, above which compiling saves more than it costs. We allow for a slow compiler."""
    return 1.2 * COMPILE_SECONDS / (1 - eager_speed(device_type))


def tokens_for(params: float) -> float:
    return 12 * params  # nanochat


def flops_for(params: float) -> float:
    return 6 * params * tokens_for(params)


def most_epochs(corpus_tokens: float) -> int:
    """Measured: 100,000 tokens gain nothing from more than 32 epochs, and 400,000 still do."""
    return round(interpolate(corpus_tokens, {1.5e5: 32, 3e5: 48}))


def regularisation(keys: Keys, tokens: float, corpus_tokens: float, device_type: str) -> Keys:
    """For a run that repeats its text. A model that is small beside its text needs less.

    That rule and the noise are measured only on CPUs: on English, Turkish and Korean, at 32 epochs.
    """
    rate = float(np.interp(tokens / corpus_tokens, [8, 20, 32], [0, 0.1, 0.15]))
    if device_type != "cpu":
        return {"dropout": round(rate, 2)}
    block_params = keys["n_layers"] * keys["dim"] * (4 * keys["dim"] + 3 * keys["ffn_dim"])
    rate *= interpolate(block_params / corpus_tokens, {1: 0.55, 2.5: 1})
    return {"dropout": round(rate, 2), "input_noise": round(rate * 2 / 3, 2)}


def has_enough_tokens(block_params: int, tokens: float, has_time_left: bool) -> bool:
    """Whether a run is long enough for blocks of that size. With time left, a larger model costs it no tokens."""
    per_parameter = 4 if has_time_left else interpolate(tokens, {1e6: 5.5, 1e7: 8, 1e9: 12})  # measured, nanochat
    return tokens >= block_params * per_parameter


def data_keys(flops: float, corpus_tokens: float | None, device_type: str) -> Keys:
    """`corpus_tokens` is None for a streamed data set."""
    tokens = tokens_for(math.sqrt(flops / flops_for(1)))
    by_compute = interpolate(flops, {3e12: 4096, 3e13: 8192, 1e18: 32768})  # measured, nanochat
    if device_type == "cpu":  # measured: the sampled softmax makes a larger vocabulary cheap
        by_compute = interpolate(flops, {3e12: 8192, 6e12: 16384, 3e13: 16384, 1e18: 65536})
    by_text = interpolate(corpus_tokens or math.inf, {3e4: 512, 3e5: 1450, 1e7: 16384, 1e9: 32768})  # the same
    held_out = interpolate(tokens, {1e6: 5e4, 1e10: 5e6})  # enough to tell checkpoints apart, and quick to score
    return {
        "vocab_size": power_of_two(min(by_compute, by_text)),
        "val_fraction": 1 / max(16, power_of_two((corpus_tokens or tokens) / held_out)),
    }


def shapes(given: Keys) -> list[Keys]:
    """The model shapes to choose from, smallest first. They respect the keys that the user gave."""
    group: int = given.get("n_kv_heads") or 1
    multiple, found = 2 * given.get("n_heads", group), []
    for width in WIDTHS:
        dim = given.get("dim", math.ceil(width / multiple) * multiple)
        head_dim = 64 if dim < 768 else 128  # measured, nanochat
        errors = {n: abs(math.log(dim / n / head_dim)) for n in range(group, dim, group) if dim % (2 * n) == 0}
        ffn_dim = 64 * max(1, round(dim * interpolate(dim, {256: 2, 768: 8 / 3}) / 64))  # measured, nanochat's weights
        n_layers = max(2, width // 64)  # measured, and nanochat
        n_heads = min(errors, key=errors.__getitem__, default=group)
        found.append({"dim": dim, "n_layers": n_layers, "n_heads": n_heads, "ffn_dim": ffn_dim})
    return found


def n_candidates(shape: Keys, vocab_size: int, device_type: str) -> int:
    """For sampled_softmax: the head then costs 40% of the blocks, which measured best on a CPU at width 128."""
    count = max(1024, power_of_two(0.4 * shape["n_layers"] * (4 * shape["dim"] + 3 * shape["ffn_dim"])))
    return count if device_type == "cpu" and vocab_size >= 4 * count else 0


def recipe(keys: Keys, tokens: float, corpus_tokens: float, val_tokens: int, n_ranks: int, device_type: str) -> Keys:
    """Every key but the shape and max_steps, for a run of `tokens`. `keys` has the shape and the user's keys."""
    seq_len = power_of_two(interpolate(tokens, {1e6: 64, 3e6: 128, 1e9: 2048}))  # measured, nanochat
    seq_len = min(seq_len, power_of_two(2 * keys["dim"]))  # or attention would be most of a narrow model's time
    seq_len = keys.get("seq_len", max(2, min(seq_len, val_tokens - 1, int(corpus_tokens) - 1)))
    # Tokens per step: measured up to 4e6, and nanochat's at 1.3e9. Past each of those, it grows as tokens^0.38.
    batch = interpolate(tokens, {2e5: 512, 6e5: 2048, 3e6: 4096, 4e6: 4096, 4e7: 9800, 1.3e9: 2**19, 1.3e12: 7.2e6})
    batch_size = keys.get("batch_size", n_ranks * power_of_two(batch / seq_len / n_ranks))
    steps = keys.get("max_steps", max(1, tokens / batch_size / seq_len))

    def by_length(short: float, long: float) -> float:
        return rounded(interpolate(tokens, {3e6: short, 1e9: long}))  # measured, nanochat

    is_tied, is_muon = keys.get("tie_embeddings", False), keys.get("optimizer", "muon") == "muon"
    rates = {
        "lr": rounded(
            (0.004 if is_muon else 0.0006) * math.sqrt(768 / keys["dim"])
        ),  # measured; the square root is nanochat's
        "embedding_lr": by_length(0.025, 0.005) if is_tied else by_length(0.1, 0.03),
        "muon_lr": by_length(0.03, 0.02),
    }
    # How many times a weight would decay by 1/e during the run, at the peak learning rate. Measured, repeats.
    epochs = tokens / corpus_tokens
    forgetting = interpolate(epochs, {1: 0.5, 8: 8, 32: 32})
    decay = rounded(min(1, forgetting / steps / (keys.get("muon_lr") or rates["muon_lr"])))
    return {
        "seq_len": seq_len,
        "batch_size": batch_size,
        "tie_embeddings": is_tied,  # this and the next five: measured
        "alternate_signs": is_tied,
        "embedding_std": None if is_tied else 0.1,
        "zero_init_outputs": True,
        "qk_norm": not keys.get("n_experts"),
        "rope_theta": rounded(interpolate(seq_len, {256: 300, 2048: 10_000})),
        "vocab_multiple": 64,
        "optimizer": "muon",
        **rates,
        "muon_momentum": round(1 - by_length(0.15, 0.05), 3),
        "muon_bf16": True,
        "betas": (by_length(0.6, 0.8) if is_muon else 0.9, 0.95),
        "muon_weight_decay": decay,
        "weight_decay": min(decay, 0.3) if epochs > 2 else 0.0,
        **regularisation(keys, tokens, corpus_tokens, device_type),
        "shift_windows": True,
        "schedule": "wsd",
        "warmup_fraction": 0.02 if is_muon else 0.1,
        "cooldown_fraction": 0.6,  # measured; nanochat has 0.65
        "log_every": max(1, round(steps / 100)),
        "eval_every": math.ceil(steps / 8),
        "eval_tokens": power_of_two(max(2 * seq_len, tokens / 250)),
        "save_every": 0,
    }
