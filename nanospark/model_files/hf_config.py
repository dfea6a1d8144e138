"""Convert between ModelConfig and a Hugging Face config.json (called `hf` here), for LLaMA and its relatives."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from config import MODEL_OPTIONS, Config
from model import ModelConfig
from nanospark.common.errors import UserError
from nanospark.common.model_folder import find_model, is_adapter, model_file
from nanospark.common.settings import conform
from nanospark.common.storage import FORMAT_VERSIONS, check_version, read_json

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
# transformers' defaults for keys that config.json leaves out, where they differ from Llama's.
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
# Upper limits on the integers in config.json. All others are limited to 2^24.
LIMITS = {"num_hidden_layers": 1024, "hidden_size": 2**16, "head_dim": 2**16, "max_position_embeddings": 2**31}
LIMITS |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts", "num_local_experts"), 4096)
# Each field of ModelConfig, and its name in transformers.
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


def model_type_of(config: ModelConfig) -> str:
    """The pretrained model's model_type, or else that of the simplest transformers class that fits."""
    if config.family:
        return config.family
    if config.n_experts:
        is_mixtral = config.renormalize and not (config.shared_dim or config.dense_layers or config.qkv_bias)
        return "mixtral" if is_mixtral else "qwen2_moe"
    if config.qk_norm:
        return "qwen3"
    return "qwen2" if config.qkv_bias else "smollm3" if config.no_rope_layers else "llama"


def to_hf_config(config: ModelConfig) -> dict[str, Any]:
    kind = model_type_of(config)
    scaling: dict[str, Any] = {"rope_type": "llama3", **config.rope_scaling} if config.rope_scaling else {}
    uses_rope = [int(layer not in config.no_rope_layers) for layer in range(config.n_layers)]
    of_family: dict[str, dict[str, Any]] = {
        "mistral": {"sliding_window": None},
        "qwen2_moe": {"qkv_bias": config.qkv_bias},
        "smollm3": {"no_rope_layers": uses_rope, "pad_token_id": None},
    }
    return {
        "architectures": [CLASSES[kind]],
        "model_type": kind,
        **{theirs: getattr(config, ours) for ours, theirs in (HF_NAMES | MOE_NAMES.get(kind, {})).items()},
        **of_family.get(kind, {}),
        **(config.window or {}),
        "max_position_embeddings": max(config.seq_len, (config.window or {}).get("max_position_embeddings", 0)),
        "hidden_act": "silu",
        # transformers 4 reads rope_theta and rope_scaling, and version 5 reads rope_parameters.
        **({"rope_scaling": scaling} if scaling else {}),
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta, **scaling},
        "nanospark": own_section(config),
    }


def own_section(config: ModelConfig) -> dict[str, Any]:
    """What we store in config.json under "nanospark"."""
    ours = {"first_new_token": config.first_new_token, "options": {key: getattr(config, key) for key in MODEL_OPTIONS}}
    return {"format_version": FORMAT_VERSIONS["model folder"]} | {key: value for key, value in ours.items() if value}


def options_in(hf: dict[str, Any]) -> dict[str, Any]:
    """The stored values of the fields that this fork has added. If another fork's fields matter, forks.py notices."""
    stored = hf.get("nanospark", {}).get("options", {})
    return {key: conform(stored[key], Config.keys()[key].type) for key in MODEL_OPTIONS if key in stored}


def read_config(folder: Path) -> tuple[dict[str, Any], str]:
    """A model's config.json, and the objective that it was pretrained with."""
    hf = read_json(model_file(folder, "config.json"))
    ours = hf.get("nanospark", {})
    if not isinstance(ours, dict):
        raise UserError(f"{folder}/config.json has nanospark={ours!r:.60}, which must be an object.")
    check_version(ours, "model folder", folder / "config.json")
    fork = ours.get("fork")
    if fork:  # forks.py checks that this code is that fork
        hf |= fork["was"] | {"hidden_act": "silu"}
    return hf, ours.get("objective", "causal")


def objective_of(name: str | Path) -> str:
    """The objective that a model was pretrained with."""
    return read_config(find_model(name, []))[1]


def read_model_config(folder: Path) -> ModelConfig:
    hf, objective = read_config(folder)
    if objective != "causal":
        raise UserError(
            f"{folder} is a {hf['model_type']} model, pretrained with objective={objective}, "
            f"but a causal one is needed here. To continue training it, start from configs/{objective}_small.py."
        )
    try:
        hf = DEFAULTS.get(hf.get("model_type", ""), {}) | hf
        check_implemented(hf, folder)
        if not is_adapter(folder):
            return from_hf_config(hf)
        from nanospark.model_files.peft_adapters import config_with_adapter

        return config_with_adapter(from_hf_config(hf), folder)
    except KeyError as key:
        raise UserError(f"{folder}/config.json lacks the key {key}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder}/config.json describes no model: {error}.") from None


def rope_of(hf: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": hf.get("rope_theta") or 10_000.0}
    for key in ("rope_parameters", "rope_scaling"):
        given = hf.get(key) or {}
        if not isinstance(given, dict) or dict in map(type, given.values()):
            raise ValueError(f"{key} must be one object for all layers, not {given!r:.60}")
        rope |= given
    return rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}


def check_implemented(hf: dict[str, Any], folder: Path) -> None:
    rope = rope_of(hf)
    for what, value, supported in (
        ("the architecture", hf.get("model_type", ""), list(CLASSES)),
        ("the RoPE type", rope["rope_type"], ["default", "llama3"]),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", hf.get("partial_rotary_factor")) or 1, [1]),
        ("the activation", hf.get("hidden_act", "silu"), ["silu"]),
        ("is_causal", hf.get("is_causal", True), [True]),
        # Qwen2 ignores this key. In other families it also adds a bias to o_proj, which we don't have.
        ("attention_bias", hf.get("attention_bias", False) and hf["model_type"] != "qwen2", [False]),
        ("mlp_bias", hf.get("mlp_bias", False), [False]),
        ("quantization_config", (hf.get("quantization_config") or {}).get("quant_method"), [None]),
    ):
        if value not in supported:
            raise UserError(
                f"{folder} has {what} {value!r}, and nanospark implements only {', '.join(map(repr, supported))}."
            )


def checked_value(key: str, value: Any) -> Any:
    """Return `value` if it is valid for this key of config.json, and otherwise raise ValueError."""
    if key in ("tie_word_embeddings", "norm_topk_prob", "qkv_bias"):
        is_valid, wanted = type(value) is bool, "true or false"
    elif key in ("rope_theta", "rms_norm_eps", *LLAMA3_ROPE_KEYS):
        is_valid, wanted = type(value) in (int, float) and 1e-38 < value < 1e38, "a number above 0"
    elif key in ("mlp_only_layers", "no_rope_layers"):
        is_valid, wanted = type(value) is list and set(map(type, value)) <= {int, bool}, "a list of whole numbers"
    else:
        low, high = int(key != "shared_expert_intermediate_size"), LIMITS.get(key, 2**24)
        is_valid, wanted = type(value) is int and low <= value <= high, f"a whole number from {low} to {high:,}"
    if not is_valid:
        raise ValueError(f"{key} must be {wanted}, not {value!r:.60}")
    return value


def from_hf_config(hf: dict[str, Any]) -> ModelConfig:
    def get(key: str, default: Any = None) -> Any:
        return default if hf.get(key) is None and default is not None else checked_value(key, hf[key])

    kind, rope = hf["model_type"], rope_of(hf)
    hf = hf | {"rope_theta": rope["rope_theta"]}
    n_heads, layers = get("num_attention_heads"), range(get("num_hidden_layers"))
    defaults = {"n_kv_heads": n_heads, "head_dim": get("hidden_size") // n_heads, "dense_layers": []}
    defaults |= {"tie_embeddings": False, "norm_eps": 1e-6}
    fields = {ours: get(theirs, defaults.get(ours)) for ours, theirs in (HF_NAMES | MOE_NAMES.get(kind, {})).items()}
    if kind == "qwen2_moe":
        stride = get("decoder_sparse_step", 1)
        fields["dense_layers"] = tuple(n for n in layers if n in fields["dense_layers"] or (n + 1) % stride)
    if kind == "smollm3":  # despite the key's name, a 1 means that the layer has RoPE
        uses_rope = get("no_rope_layers", [(n + 1) % get("no_rope_layer_interval", 4) for n in layers])
        if len(uses_rope) < len(layers):
            raise ValueError("no_rope_layers must have an entry for each layer")
        fields["no_rope_layers"] = tuple(n for n in layers if not uses_rope[n])
    if hf.get("sliding_window") and (
        hf.get("use_sliding_window", True) or "sliding_attention" in (hf.get("layer_types") or ())
    ):
        fields["window"] = {key: hf[key] for key in WINDOW_KEYS if key in hf}
        fields["seq_len"] = min(fields["seq_len"], get("sliding_window"))  # up to here, the window has no effect
    if rope["rope_type"] == "llama3":
        fields["rope_scaling"] = {key: checked_value(key, rope[key]) for key in LLAMA3_ROPE_KEYS}
    first_new = hf.get("nanospark", {}).get("first_new_token")
    if first_new is not None:
        fields["first_new_token"] = checked_value("first_new_token", first_new)
    has_bias = kind == "qwen2" or (kind == "qwen2_moe" and get("qkv_bias"))
    config = ModelConfig(**fields, qk_norm=kind == "qwen3", qkv_bias=has_bias, **options_in(hf))
    for is_valid, rule in (
        (fields["head_dim"] and config.head_dim % 2 == 0, "head_dim must be even"),
        (config.n_heads % config.n_kv_heads == 0, "num_attention_heads must be a multiple of num_key_value_heads"),
        (config.experts_per_token <= config.n_experts, "num_experts_per_tok must not exceed the experts"),
        (config.n_new_tokens >= 0, "first_new_token must lie in the vocabulary"),
        (not config.rope_scaling or rope["low_freq_factor"] < rope["high_freq_factor"], "low_freq_factor is too high"),
    ):
        if not is_valid:
            raise ValueError(rule)
    return config if model_type_of(config) == kind else replace(config, family=kind)
