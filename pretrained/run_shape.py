"""The shape that a run trains: from its config, or from the model that it starts from."""

import math
from dataclasses import replace

from common.errors import UserError
from common.model_folder import find_model
from common.shape import Shape
from common.storage import differences
from config import Config
from pretrained.hf_config import read_config, read_denoiser_shape, read_shape

# The fields that a config sets under the same name.
SHAPE_KEYS = ("dim", "n_layers", "n_heads", "ffn_dim", "tie_embeddings", "rope_theta", "norm_eps", "qk_norm")
MOE_KEYS = ("n_experts", "experts_per_token", "expert_dim", "dense_layers", "renormalize")


def shape_for(cfg: Config, n_tokens: int) -> Shape:
    """`n_tokens` is the tokenizer's size."""
    if not cfg.init_from:
        dense = Shape(
            vocab_size=math.ceil(n_tokens / cfg.vocab_multiple) * cfg.vocab_multiple,
            n_kv_heads=cfg.n_kv_heads or cfg.n_heads,
            head_dim=cfg.dim // cfg.n_heads,
            seq_len=cfg.seq_len,
            first_new_token=n_tokens - cfg.new_tokens if cfg.dry_run and cfg.new_tokens else None,
            **{key: getattr(cfg, key) for key in SHAPE_KEYS},
        )
        return with_experts(dense, cfg, cfg.expert_dim or cfg.ffn_dim)
    folder = find_model(cfg.init_from, [])
    if cfg.denoises and (objective := read_config(folder)[1]) != cfg.objective:
        raise UserError(f"{folder} was pretrained with objective={objective}, and can't go on with {cfg.objective}.")
    base = read_denoiser_shape(folder) if cfg.denoises else read_shape(folder)
    shape = base if base.n_experts else with_experts(base, cfg, base.ffn_dim)
    if cfg.lora_rank and shape.n_experts:
        raise UserError("LoRA adapts dense models only. Train a mixture of experts in full, with --lora_rank=0.")
    asked = {key: getattr(cfg, key) for key in (*SHAPE_KEYS, *MOE_KEYS, "n_kv_heads") if key in cfg.flags}
    if differing := differences(vars(shape) | {"dense_layers": list(shape.dense_layers)}, asked):
        raise UserError(f"init_from decides the shape, and {'; '.join(differing)}. Leave out that flag.")
    if shape.window and cfg.seq_len > shape.window["sliding_window"]:
        raise UserError(
            f"{cfg.init_from} has a sliding_window of {shape.window['sliding_window']:,} tokens, and nanospark "
            f"implements only a context that fits in it. Lower seq_len={cfg.seq_len}."
        )
    return replace(shape, seq_len=max(shape.seq_len, cfg.seq_len))


def with_experts(dense: Shape, cfg: Config, width: int) -> Shape:
    if not cfg.n_experts:
        return dense
    if dense.qk_norm or dense.no_rope_layers:
        raise UserError("experts do not go with qk_norm, or with layers without RoPE. Leave out n_experts.")
    if not set(cfg.dense_layers) < set(range(dense.n_layers)):
        raise UserError(
            f"dense_layers={list(cfg.dense_layers)} must name some, but not all, of layers 0 to {dense.n_layers - 1}."
        )
    if width % 8:
        raise UserError(
            f"an expert's width must be a multiple of 8 for grouped products, not {width}. Set --expert_dim."
        )
    return replace(
        dense,
        family="",
        window=dense.window and {key: dense.window[key] for key in ("sliding_window", "max_position_embeddings")},
        n_experts=cfg.n_experts,
        experts_per_token=cfg.experts_per_token,
        expert_dim=width,
        shared_dim=cfg.n_shared_experts * width,
        dense_layers=tuple(sorted(set(cfg.dense_layers))),
        renormalize=cfg.experts_per_token > 1 if cfg.renormalize is None else cfg.renormalize,
    )
