"""A shape's spelling in a Hugging Face config.json: Llama, Mixtral or Qwen2Moe."""

from pathlib import Path
from typing import Any

from common.errors import UserError
from common.model_folder import find_model
from common.shape import LLAMA3_ROPE_KEYS, Shape
from common.storage import FORMAT_VERSIONS, check_version, read_json

CLASSES = {"llama": "LlamaForCausalLM", "mixtral": "MixtralForCausalLM", "qwen2_moe": "Qwen2MoeForCausalLM"}
# Our name for each number, and transformers' name.
HF_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "seq_len": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
MOE_NAMES = {
    "llama": {},
    "mixtral": {
        "n_experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_dim": "intermediate_size",
    },
    "qwen2_moe": {
        "n_experts": "num_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_dim": "moe_intermediate_size",
        "shared_dim": "shared_expert_intermediate_size",
        "dense_layers": "mlp_only_layers",
        "renormalize": "norm_topk_prob",
    },
}


def to_hf_config(shape: Shape) -> dict[str, Any]:
    scaling: dict[str, Any] = {"rope_type": "llama3", **shape.rope_scaling} if shape.rope_scaling else {}
    return {
        "architectures": [CLASSES[shape.model_type]],
        "model_type": shape.model_type,
        **{theirs: getattr(shape, ours) for ours, theirs in (HF_NAMES | MOE_NAMES[shape.model_type]).items()},
        **({"qkv_bias": False} if shape.model_type == "qwen2_moe" else {}),
        "hidden_act": "silu",
        # transformers 4 reads rope_theta and rope_scaling, and version 5 reads rope_parameters.
        **({"rope_scaling": scaling} if scaling else {}),
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta, **scaling},
        "nanospark": {"format_version": FORMAT_VERSIONS["model folder"]}
        | ({"first_new_token": shape.first_new_token} if shape.first_new_token else {}),
    }


def read_config(folder: Path) -> tuple[dict[str, Any], str]:
    """A model's config.json, and the objective that it was pretrained with."""
    config = read_json(folder / "config.json")
    ours = config.get("nanospark", {})
    check_version(ours, "model folder", folder / "config.json")
    if fork := ours.get("fork"):  # forks.py checks that this code is that fork
        config |= fork["was"] | {"hidden_act": "silu"}
    return config, ours.get("objective", "causal")


def objective_of(name: str | Path) -> str:
    """What a model was pretrained to do."""
    return read_config(find_model(name, []))[1]


def read_shape(folder: Path) -> Shape:
    config, objective = read_config(folder)
    if objective != "causal":
        raise UserError(
            f"{folder} is a {config['model_type']} model, pretrained with objective={objective}, "
            "and this takes a causal one. "
            "Use it with sample.py, or in transformers."
        )
    rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    kind, window = config.get("model_type", ""), config.get("sliding_window")
    windowed = config.get("use_sliding_window", True) and window and window < config.get("max_position_embeddings", 0)
    for what, value, supported in (
        ("the architecture", kind, list(CLASSES)),
        ("sliding_window", window if windowed else None, [None]),
        ("qkv_bias", config.get("qkv_bias", kind == "qwen2_moe"), [False]),
        ("the RoPE type", rope_type, ["default", "llama3"]),
        ("the activation", config.get("hidden_act", "silu"), ["silu"]),
        ("attention_bias", config.get("attention_bias", False), [False]),
        ("mlp_bias", config.get("mlp_bias", False), [False]),
        ("quantization_config", (config.get("quantization_config") or {}).get("quant_method"), [None]),
    ):
        if value not in supported:
            raise UserError(
                f"{folder} has {what} {value!r}, and nanospark implements only {', '.join(map(repr, supported))}."
            )
    fields = {ours: config[theirs] for ours, theirs in HF_NAMES.items() if config.get(theirs) is not None}
    try:
        fields |= {ours: config[theirs] for ours, theirs in MOE_NAMES[kind].items()}
        stride, listed = config.get("decoder_sparse_step", 1), fields.get("dense_layers") or ()
        fields["dense_layers"] = tuple(n for n in range(fields["n_layers"]) if n in listed or (n + 1) % stride)
        defaults = {
            "n_kv_heads": fields["n_heads"],
            "head_dim": fields["dim"] // fields["n_heads"],
            "tie_embeddings": False,
        }
        fields["rope_theta"] = rope.get("rope_theta", fields.get("rope_theta", 10_000.0))
        scaling = {key: rope[key] for key in LLAMA3_ROPE_KEYS} if rope_type == "llama3" else None
        fields["first_new_token"] = config.get("nanospark", {}).get("first_new_token")
        return Shape(**(defaults | fields), rope_scaling=scaling)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder}/config.json does not give a whole shape: {error}") from None
