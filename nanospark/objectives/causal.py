"""An objective supplies a run's dataset, its model, the model's first weights, and a way to save it. It has no state.

This one is next-token prediction on plain text. chat.py and denoise/ subclass it, and choose.py picks one.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from config import MODEL_OPTIONS, Config
from data import Batch, Dataset
from model import Llama, ModelConfig, initial_weights
from moe import capacity_factor, next_capacity, set_capacity_factor
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import checkpoints_in, find_model
from nanospark.common.storage import expand, record_in
from nanospark.common.tokenizer_files import Tokenizer, model_tokenizer
from nanospark.model_files.forks import check_is_causal, fingerprint
from nanospark.model_files.hf_config import read_model_config
from nanospark.model_files.meta_init import constructed_weights, weights_on_meta
from nanospark.model_files.models import load_model, open_model, save_model, stored_weights
from nanospark.model_files.weights import (
    NamedTensors,
    fill,
    loading_buffers,
    upcycled,
)
from optim import whole

# The keys of Config that are also fields of ModelConfig.
MODEL_KEYS: tuple[str, ...] = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "tie_embeddings")
MODEL_KEYS += ("rope_theta", "norm_eps", "qk_norm")
MOE_KEYS = ("n_experts", "experts_per_token", "expert_dim", "dense_layers", "renormalize")
DENOISING_KEYS = ("noise_rate", "mean_span", "embedding_dim", "generator_fraction", "detection_weight")
INIT_KEYS = ("init_std", "embedding_std", "zero_init_outputs", "alternate_signs")


class Objective:
    dataset: type[Dataset] = Dataset  # dataset(cfg) opens the run's data folders
    model_class: Any = Llama
    allows_bf16_residual = True
    trains_as_saved = True  # so the model that is being trained can also sample, and be scored on tasks
    tuning_note = "It was not tuned to follow instructions by this run"  # for the model card

    # The model

    def model_config(self, cfg: Config, vocab_size: int) -> ModelConfig:
        if cfg.init_from:
            return adapted_config(cfg, self.read_base_config(cfg, find_model(cfg.init_from, [])))
        return new_config(cfg, vocab_size)

    def model(self, cfg: Config, config: ModelConfig) -> Any:
        """On the meta device: it has shapes but no memory, which is enough to count parameters, FLOPs and bytes."""
        with weights_on_meta():
            return self.construct(cfg, config)

    def construct(self, cfg: Config, config: ModelConfig) -> Any:
        """Call the model's constructor, and apply the keys that are not part of a ModelConfig."""
        model_class = self.model_class
        if n_skipped_logits(cfg, config):
            from nanospark.objectives.sampled_softmax import with_sampled_softmax

            model_class = with_sampled_softmax(model_class)
        model: Any = model_class(config)
        if cfg.lora_rank:
            from lora import add_adapters

            add_adapters(model, cfg)
        model.activation_checkpointing = cfg.activation_checkpointing
        for module in (model, *model.layers):
            module.dropout.p = cfg.dropout
        if config.n_experts:
            model.loss_weights |= {"balance_loss": cfg.balance_coef, "z_loss": cfg.z_coef}
            set_capacity_factor(model, cfg.capacity_factor)
        return model

    def check_model_code(self, cfg: Config, config: ModelConfig) -> None:
        """Refuse a fork whose edit sampling would skip, or that lets a token see later ones."""
        fingerprint(Llama, config)
        check_is_causal(config)

    def unused_keys(self, cfg: Config) -> list[str]:
        return list(DENOISING_KEYS)

    # Its first weights

    def init_weights(self, cfg: Config, model: Any) -> None:
        """Fill the model one tensor at a time, so that under FSDP no rank ever holds all of it."""
        parameters = dict(model.named_parameters())
        if not cfg.init_from:
            construct = partial(self.construct, cfg, model.config)
            return fill(parameters, constructed_weights(construct, partial(random_weights, cfg=cfg), cfg.seed))
        folder, base, tokenizer = open_model(cfg.init_from, cfg.eos_token)
        weights = stored_weights(folder, base)
        if cfg.lora_rank:
            from lora import initial_adapters

            weights = itertools.chain(weights, initial_adapters(model, cfg.seed))
        elif model.config.n_experts > base.n_experts:
            weights = upcycled(weights, random_weights(model, cfg), model.config)
        fill(parameters, loading_buffers(model, weights))
        guard_zero_embeddings(model, tokenizer.vocab_size)

    def read_base_config(self, cfg: Config, folder: Path) -> ModelConfig:
        return read_model_config(folder)

    def check_base(self, cfg: Config) -> None:
        """Refuse a broken init_from now, instead of after hours of preparing data."""
        open_model(cfg.init_from, cfg.eos_token)

    def prepare_base(self, cfg: Config) -> str:
        """Called once the data is prepared. Returns the model to use as init_from."""
        return cfg.init_from

    def base_tokenizer(self, cfg: Config, of_data: Tokenizer) -> Tokenizer:
        return model_tokenizer(cfg.init_from, cfg.eos_token).as_read_for(of_data)

    # Saving it, and using what was saved

    def save(
        self, cfg: Config, model: Any, weights: NamedTensors, tokenizer: Tokenizer, folder: Path, is_final: bool
    ) -> None:
        """Write a Hugging Face model folder. `weights` are the model's parameters, gathered if FSDP shards them."""
        save_model(model.config, weights, tokenizer, folder)

    def saved_class(self, cfg: Config) -> type:
        return Llama

    def identity(self, cfg: Config) -> dict[str, Any]:
        """What else must match for a checkpoint to belong to this run."""
        return {}

    def load(self, name: str | Path, device: str | torch.device, dtype: torch.dtype) -> tuple[Any, Tokenizer]:
        return load_model(name, device, dtype)

    def scoring_config(self, model: Any, seq_len: int) -> Config:
        """The keys with which score.py reads a validation split for a model from `load`."""
        return Config(seq_len=seq_len, pack=False)  # text is packed anyway, and a short row is then not padded

    def losses_of_loaded(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return model(**batch)


def n_skipped_logits(cfg: Config, config: ModelConfig) -> int:
    """How many of a token's logits a training step does not compute, because of sampled_softmax."""
    return max(0, config.vocab_size - (cfg.sampled_softmax or config.vocab_size))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Each transformer block once. A denoiser may share its blocks, or have two stacks of them."""
    stacks = (module.children() for name, module in model.named_modules() if name.rpartition(".")[2] == "layers")
    return list(itertools.chain.from_iterable(stacks))


def random_weights(model: nn.Module, cfg: Config) -> NamedTensors:
    options = cfg.values_of(INIT_KEYS)
    return initial_weights(model, torch.Generator().manual_seed(cfg.seed), **options)


def adapt_capacity(model: Llama, losses: dict[str, Any], step: int, cfg: Config) -> None:
    """For adaptive_capacity: change the experts' capacity to suit the routers' statistics of this step."""
    drop_rate = sum(losses["drop_rate"]) / len(losses["drop_rate"])
    busiest = model.config.n_experts * max(map(max, losses["expert_load"]))
    before: Any = capacity_factor(model)
    factor = next_capacity(before, drop_rate, busiest, cfg.max_drop_rate)
    if factor != before:
        say(f"step {step}: {drop_rate:.1%} of choices were dropped, so capacity_factor is now {factor}")
        set_capacity_factor(model, factor)


def new_config(cfg: Config, n_tokens: int) -> ModelConfig:
    dense = ModelConfig(
        vocab_size=math.ceil(n_tokens / cfg.vocab_multiple) * cfg.vocab_multiple,
        seq_len=cfg.seq_len,
        first_new_token=n_tokens - cfg.new_tokens if cfg.dry_run and cfg.new_tokens else None,
        **cfg.values_of((*MODEL_KEYS, *MODEL_OPTIONS)),
    )
    return with_experts(dense, cfg, cfg.expert_dim or cfg.ffn_dim)


def recorded_identity(cfg: Config) -> dict[str, Any]:
    """The identity of the checkpoints that this run resumes or branches from, or {} if it starts anew."""
    out_dir, branch = Path(cfg.out_dir), expand(cfg.branch_from)
    records = [out_dir / "run.json"] if checkpoints_in(out_dir) or (out_dir / "final").exists() else []
    records += [branch / "state.json", branch / "run.json", branch.parent / "run.json"] if cfg.branch_from else []
    return next(filter(None, (record_in(path).get("identity") for path in records)), {})


def adapted_config(cfg: Config, base: ModelConfig) -> ModelConfig:
    """The pretrained model decides the shape. A run may add experts, a longer context and a fork's options."""
    config = base if base.n_experts else with_experts(base, cfg, base.ffn_dim)
    if cfg.lora_rank and config.n_experts:
        raise UserError("LoRA adapts dense models only. Train a mixture of experts in full, with --lora_rank=0.")
    if config.window and cfg.seq_len > config.window["sliding_window"]:
        raise UserError(
            f"{cfg.init_from} has a sliding_window of {config.window['sliding_window']:,} tokens, and nanospark "
            f"supports only a context that fits in it. Lower seq_len={cfg.seq_len}."
        )
    options = cfg.values_of(MODEL_OPTIONS)
    return replace(
        config, rope_theta=cfg.new_rope_theta or base.rope_theta, seq_len=max(config.seq_len, cfg.seq_len), **options
    )


def with_experts(dense: ModelConfig, cfg: Config, expert_dim: int) -> ModelConfig:
    if not cfg.n_experts:
        return dense
    if dense.qk_norm or dense.no_rope_layers:
        raise UserError("experts can't be combined with qk_norm, or with layers without RoPE. Leave out n_experts.")
    if not set(cfg.dense_layers) < set(range(dense.n_layers)):
        raise UserError(
            f"dense_layers={list(cfg.dense_layers)} must name some, but not all, of layers 0 to {dense.n_layers - 1}."
        )
    if expert_dim % 8:
        raise UserError(
            f"grouped matmul needs an expert width that is a multiple of 8, not {expert_dim}. Set --expert_dim."
        )
    return replace(
        dense,
        family="",
        window=dense.window and {key: dense.window[key] for key in ("sliding_window", "max_position_embeddings")},
        n_experts=cfg.n_experts,
        experts_per_token=cfg.experts_per_token,
        expert_dim=expert_dim,
        shared_dim=cfg.n_shared_experts * expert_dim,
        dense_layers=tuple(sorted(set(cfg.dense_layers))),
        renormalize=cfg.experts_per_token > 1 if cfg.renormalize is None else cfg.renormalize,
    )


def guard_zero_embeddings(model: Llama, n_tokens: int) -> None:
    """Llama 3 has all-zero embeddings for tokens that it never saw, which would make the gradients overflow.

    If a sequence starts with such a token, the residual stream is zero there in every layer, and each RMSNorm
    multiplies the gradient by 1 / sqrt(eps). So in such a model we stop the gradient at those positions.
    """

    def is_zero(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True) < 1e-5 * x.size(-1) ** 0.5

    if is_zero(whole(model.embed_tokens.weight.detach())[:n_tokens]).any():
        for module in model.layers.modules():
            if isinstance(module, nn.RMSNorm):
                module.register_forward_hook(lambda _, inputs, out: torch.where(is_zero(inputs[0]), out.detach(), out))
