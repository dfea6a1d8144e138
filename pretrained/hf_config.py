"""A shape's spelling in a Hugging Face config.json, for the LLaMA and its near relatives."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.model_folder import find_model
from common.storage import FORMAT_VERSIONS, check_version, read_json
from model import ModelConfig

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
# What a family's class assumes for a key that config.json leaves out, where that is not what Llama's does.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen2": {"use_sliding_window": False, "sliding_window": 4096},
    "qwen2_moe": {"use_sliding_window": False, "sliding_window": 4096, "qkv_bias": True},
    "qwen3": {"use_sliding_window": False, "sliding_window": 4096, "head_dim": 128},
    "smollm3": {"rope_theta": 2e6, "tie_word_embeddings": True},
}
LLAMA3_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "max_position_embeddings")
# The most that a count may be, by its name in config.json. For any other it is 2^24.
LIMITS = {"num_hidden_layers": 1024, "hidden_size": 2**16, "head_dim": 2**16, "max_position_embeddings": 2**31}
LIMITS |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts", "num_local_experts"), 4096)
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


def model_type_of(shape: ModelConfig) -> str:
    """That of the pretrained model that it came from, or else the plainest transformers class that can express it."""
    if shape.family:
        return shape.family
    if not shape.n_experts:
        return (
            "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "smollm3" if shape.no_rope_layers else "llama"
        )
    is_mixtral = shape.renormalize and not (shape.shared_dim or shape.dense_layers or shape.qkv_bias)
    return "mixtral" if is_mixtral else "qwen2_moe"


def to_hf_config(shape: ModelConfig) -> dict[str, Any]:
    kind = model_type_of(shape)
    scaling: dict[str, Any] = {"rope_type": "llama3", **shape.rope_scaling} if shape.rope_scaling else {}
    uses_rope = [int(layer not in shape.no_rope_layers) for layer in range(shape.n_layers)]
    of_family: dict[str, dict[str, Any]] = {
        "mistral": {"sliding_window": None},
        "qwen2_moe": {"qkv_bias": shape.qkv_bias},
        "smollm3": {"no_rope_layers": uses_rope, "pad_token_id": None},
    }
    return {
        "architectures": [CLASSES[kind]],
        "model_type": kind,
        **{theirs: getattr(shape, ours) for ours, theirs in (HF_NAMES | MOE_NAMES.get(kind, {})).items()},
        **of_family.get(kind, {}),
        **(shape.window or {}),
        "max_position_embeddings": max(shape.seq_len, (shape.window or {}).get("max_position_embeddings", 0)),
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
    if not isinstance(ours := config.get("nanospark", {}), dict):
        raise UserError(f"{folder}/config.json has nanospark={ours!r:.60}, which must be an object.")
    check_version(ours, "model folder", folder / "config.json")
    if fork := ours.get("fork"):  # forks.py checks that this code is that fork
        config |= fork["was"] | {"hidden_act": "silu"}
    return config, ours.get("objective", "causal")


def objective_of(name: str | Path) -> str:
    """What a model was pretrained to do."""
    return read_config(find_model(name, []))[1]


def read_model_config(folder: Path) -> ModelConfig:
    config, objective = read_config(folder)
    if objective != "causal":
        raise UserError(
            f"{folder} is a {config['model_type']} model, pretrained with objective={objective}, "
            f"and this takes a causal one. To go on training it, start from configs/{objective}_small.py."
        )
    try:
        config = DEFAULTS.get(config.get("model_type", ""), {}) | config
        check_implemented(config, folder)
        return shape_of(config)
    except KeyError as key:
        raise UserError(f"{folder}/config.json does not give a whole shape: it lacks {key}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder}/config.json describes no model: {error}.") from None


def read_denoiser_config(folder: Path) -> ModelConfig:
    """Of an encoder, or of each half of an encoder-decoder."""
    config = read_config(folder)[0]
    try:
        stack = config.get("decoder", config)
        stack = stack | stack["rope_parameters"] | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
        return ModelConfig(**{ours: checked_value(theirs, stack[theirs]) for ours, theirs in HF_NAMES.items()})
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder}/config.json describes no model: {error}.") from None


def rope_of(config: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": config.get("rope_theta") or 10_000.0}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(given := config.get(key) or {}, dict) or dict in map(type, given.values()):
            raise ValueError(f"{key} must be one object for all layers, not {given!r:.60}")
        rope |= given
    return rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}


def check_implemented(config: dict[str, Any], folder: Path) -> None:
    rope = rope_of(config)
    for what, value, supported in (
        ("the architecture", config.get("model_type", ""), list(CLASSES)),
        ("the RoPE type", rope["rope_type"], ["default", "llama3"]),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1, [1]),
        ("the activation", config.get("hidden_act", "silu"), ["silu"]),
        ("is_causal", config.get("is_causal", True), [True]),
        # Qwen2 has its three biases whatever this key says. For the others it would add a fourth.
        ("attention_bias", config.get("attention_bias", False) and config["model_type"] != "qwen2", [False]),
        ("mlp_bias", config.get("mlp_bias", False), [False]),
        ("quantization_config", (config.get("quantization_config") or {}).get("quant_method"), [None]),
    ):
        if value not in supported:
            raise UserError(
                f"{folder} has {what} {value!r}, and nanospark implements only {', '.join(map(repr, supported))}."
            )


def checked_value(key: str, value: Any) -> Any:
    """What config.json gives for `key`, or ValueError."""
    if key in ("tie_word_embeddings", "norm_topk_prob", "qkv_bias"):
        is_sound, wanted = type(value) is bool, "true or false"
    elif key in ("rope_theta", "rms_norm_eps", *LLAMA3_ROPE_KEYS):
        is_sound, wanted = type(value) in (int, float) and 1e-38 < value < 1e38, "a number above 0"
    elif key in ("mlp_only_layers", "no_rope_layers"):
        is_sound, wanted = type(value) is list and set(map(type, value)) <= {int, bool}, "a list of whole numbers"
    else:
        low, high = int(key != "shared_expert_intermediate_size"), LIMITS.get(key, 2**24)
        is_sound, wanted = type(value) is int and low <= value <= high, f"a whole number from {low} to {high:,}"
    if not is_sound:
        raise ValueError(f"{key} must be {wanted}, not {value!r:.60}")
    return value


def shape_of(config: dict[str, Any]) -> ModelConfig:
    def get(key: str, default: Any = None) -> Any:
        return default if config.get(key) is None and default is not None else checked_value(key, config[key])

    kind, rope = config["model_type"], rope_of(config)
    config = config | {"rope_theta": rope["rope_theta"]}
    n_heads, layers = get("num_attention_heads"), range(get("num_hidden_layers"))
    defaults = {"n_kv_heads": n_heads, "head_dim": get("hidden_size") // n_heads, "dense_layers": []}
    defaults |= {"tie_embeddings": False, "norm_eps": 1e-6}
    fields = {ours: get(theirs, defaults.get(ours)) for ours, theirs in (HF_NAMES | MOE_NAMES.get(kind, {})).items()}
    if kind == "qwen2_moe":
        stride = get("decoder_sparse_step", 1)
        fields["dense_layers"] = tuple(n for n in layers if n in fields["dense_layers"] or (n + 1) % stride)
    if kind == "smollm3":  # in whose list a 1 means that the layer does have RoPE
        uses_rope = get("no_rope_layers", [(n + 1) % get("no_rope_layer_interval", 4) for n in layers])
        if len(uses_rope) < len(layers):
            raise ValueError("no_rope_layers must have an entry for each layer")
        fields["no_rope_layers"] = tuple(n for n in layers if not uses_rope[n])
    if config.get("sliding_window") and (
        config.get("use_sliding_window", True) or "sliding_attention" in (config.get("layer_types") or ())
    ):
        fields["window"] = {key: config[key] for key in WINDOW_KEYS if key in config}
        fields["seq_len"] = min(fields["seq_len"], get("sliding_window"))  # so far, the window hides nothing
    if rope["rope_type"] == "llama3":
        fields["rope_scaling"] = {key: checked_value(key, rope[key]) for key in LLAMA3_ROPE_KEYS}
    if (first_new := config.get("nanospark", {}).get("first_new_token")) is not None:
        fields["first_new_token"] = checked_value("first_new_token", first_new)
    has_bias = kind == "qwen2" or (kind == "qwen2_moe" and get("qkv_bias"))
    shape = ModelConfig(**fields, qk_norm=kind == "qwen3", qkv_bias=has_bias)
    for is_sound, rule in (
        (fields["head_dim"] and shape.head_dim % 2 == 0, "a head's width must be even"),
        (shape.n_heads % shape.n_kv_heads == 0, "num_attention_heads must be a multiple of num_key_value_heads"),
        (shape.experts_per_token <= shape.n_experts, "num_experts_per_tok must not exceed the experts"),
        (shape.n_new_tokens >= 0, "first_new_token must lie in the vocabulary"),
        (not shape.rope_scaling or rope["low_freq_factor"] < rope["high_freq_factor"], "low_freq_factor is too high"),
    ):
        if not is_sound:
            raise ValueError(rule)
    return shape if model_type_of(shape) == kind else replace(shape, family=kind)
