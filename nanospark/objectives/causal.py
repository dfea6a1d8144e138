"""An objective is a dataset, a model, and how that model is initialised and saved.

This class is next-token prediction on plain text. chat/ and denoise/ subclass it, and training/setup.py picks one.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from config import MODEL_OPTIONS, Config
from data import Batch, Counts, Dataset, training_batches
from lora import add_adapters, initial_adapters, store_frozen_as, trainable
from model import IGNORE, Llama, ModelConfig, initial_weights
from moe import next_capacity, set_capacity_factor
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import TRAINED, checkpoints_in, find_model
from nanospark.common.ownership import record_in
from nanospark.common.shuffle import hash64
from nanospark.common.storage import expand
from nanospark.devices.device import DTYPES
from nanospark.devices.distributed import pin_memory, rank, to_device
from nanospark.devices.graphs import uses_graphs
from nanospark.model_files.hf_config import read_model_config
from nanospark.model_files.lora_folders import Base, describe_merge, save_merged
from nanospark.model_files.meta_init import constructed_weights, weights_on_meta
from nanospark.model_files.models import check_rows, open_model, save_model, stored_weights
from nanospark.model_files.tensor_files import NamedTensors, write_tensors
from nanospark.model_files.weights import fill, loading_buffers, materialize, persistent_buffers, upcycled
from nanospark.objectives.sampled_softmax import Candidates, SampledLlama
from optim import whole
from tokenizer import Tokenizer, model_tokenizer

# The keys of Config that are also fields of ModelConfig.
MODEL_KEYS = (
    "dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "ffn_dim",
    "tie_embeddings",
    "rope_theta",
    "norm_eps",
    "qk_norm",
)
MOE_KEYS = ("n_experts", "experts_per_token", "expert_dim", "dense_layers", "renormalize")
INIT_KEYS = ("init_std", "embedding_std", "zero_init_outputs", "alternate_signs")
# If one of these differs, a checkpoint belongs to another run. Other keys may change on a resume.
IDENTITY_KEYS = ("objective", "optimizer", "seed", "batch_size", "seq_len", "pack", "lora_rank")
COUNTED_TOKENS = 2**20  # for sampled_softmax


class Objective:
    dataset_class: type[Dataset] = Dataset
    model_classes: tuple[Any, ...] = (Llama, SampledLlama)  # without and with sampled_softmax
    saved_class: type = Llama  # what a saved folder opens as
    tuning_note = "It was not tuned to follow instructions by this run"  # for the model card

    def __init__(self, cfg: Config, vocab_size: int | None = None) -> None:
        """Pass the tokenizer's `vocab_size` to get the model's size before there is any data."""
        self.cfg, self.vocab_size = cfg, vocab_size
        self.lengths_vary = self.n_targets_vary = not cfg.pack  # tells the compiler which shapes are dynamic

    @cached_property
    def data(self) -> Any:
        return self.dataset_class(self.cfg)

    @cached_property
    def model_config(self) -> ModelConfig:
        if self.cfg.init_from:
            return adapted_config(self.cfg, self.read_base_config(find_model(self.cfg.init_from, [])))
        return new_config(self.cfg, self.vocab_size or self.data.tokenizer.vocab_size)

    @property
    def model_class(self) -> type[Llama]:
        return self.model_classes[n_skipped_logits(self.cfg, self.model_config) > 0]

    def adapt(self, model: Any) -> Any:
        """Apply the keys that are not part of a ModelConfig to a new model, on the meta device."""
        cfg = self.cfg
        if cfg.lora_rank:
            add_adapters(model, cfg)
        model.activation_checkpointing = cfg.activation_checkpointing
        for module in (model, *model.layers):
            module.dropout.p = cfg.dropout
        if model.config.n_experts:
            model.loss_weights |= {"balance_loss": cfg.balance_coef, "z_loss": cfg.z_coef}
            set_capacity_factor(model, cfg.capacity_factor)
        return model

    def build(self) -> Any:
        return self.adapt(self.model_class(self.model_config))

    @cached_property
    def meta_model(self) -> Any:
        """A model with shapes but no memory, for counting parameters, FLOPs and bytes."""
        with weights_on_meta():
            return self.build()

    def read_base_config(self, folder: Path) -> ModelConfig:
        return read_model_config(folder)

    def check_base(self) -> None:
        """Refuse a broken init_from now, instead of after hours of preparing data."""
        open_model(self.cfg.init_from, self.cfg.eos_token)

    def prepare_base(self) -> str:
        """Called once the data is prepared. Returns the model to use as init_from."""
        return self.cfg.init_from

    def init_weights(self, model: Any) -> None:
        """Fill the model one tensor at a time, so that under FSDP no rank ever holds all of it."""
        cfg, parameters = self.cfg, dict(model.named_parameters())
        if not cfg.init_from:
            return fill(parameters, constructed_weights(self.build, partial(random_weights, cfg=cfg), cfg.seed))
        folder, base, _ = open_model(cfg.init_from, self.data.tokenizer.roles["eos_token"])
        weights = stored_weights(folder, base)
        if cfg.lora_rank:
            weights = itertools.chain(weights, initial_adapters(model, cfg.seed))
        elif model.config.n_experts > base.n_experts:
            weights = upcycled(weights, random_weights(model, cfg), model.config)
        fill(parameters, loading_buffers(model, weights))
        guard_zero_embeddings(model, self.data.tokenizer.vocab_size)

    def base_tokenizer(self) -> Tokenizer:
        return model_tokenizer(self.cfg.init_from, self.cfg.eos_token).as_read_for(self.data.tokenizer)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The one to save. With init_from it is the base's, since the data's may lack its templates and stop tokens."""
        name, of_data = self.cfg.init_from, self.data.tokenizer
        if not name:
            return of_data
        if not (base := self.base_tokenizer()).has_ids_of(of_data):
            raise UserError(
                f"the data was encoded with another tokenizer than {name}'s. Prepare it in a new --data_dir."
            )
        roles = base.roles | {"eos_token": of_data.roles["eos_token"]}
        base = Tokenizer(base.pipeline, roles, base.recipe, base.chat_template or of_data.chat_template, base.settings)
        check_rows(base, self.model_config, name)
        return base

    @cached_property
    def lora_base(self) -> Base:
        return Base(self.cfg.init_from)

    def identity(self) -> dict[str, Any]:
        """Everything that must match for a checkpoint to belong to this run."""
        cfg, data = self.cfg, self.data
        folders = [f"{f.identity()} x{quota}" for f, quota in zip(data.folders, data.mixture.quotas, strict=True)]
        identity = {"tokenizer": data.tokenizer.fingerprint, "data": folders, **asdict(self.model_config)}
        identity |= {key: getattr(cfg, key) for key in IDENTITY_KEYS}
        if cfg.lora_rank:  # adapters are useless on any other base
            identity |= {"init_from": self.lora_base.digest, "lora_scale": cfg.lora_scale}
            identity |= {"lora_targets": sorted(cfg.lora_targets)}
        return identity

    def save(self, model: Any, weights: NamedTensors, folder: Path, is_final: bool) -> None:
        """Write a Hugging Face model folder. `weights` are the model's parameters, gathered if FSDP shards them."""
        if not self.cfg.lora_rank:
            save_model(model.config, weights, self.tokenizer, folder)
        elif is_final:
            save_merged(model, self.tokenizer, self.cfg, self.lora_base, folder)
        else:  # a LoRA checkpoint holds only the adapters, and points to its base
            describe_merge(model, self.tokenizer, self.cfg, self.lora_base, folder)
            write_tensors(folder / TRAINED, trainable(model) | persistent_buffers(model))


def batches_from(first_step: int, objective: Objective, device: torch.device) -> Iterator[tuple[list[Batch], Counts]]:
    """Each step's micro-batches and token counts. It also seeds torch's RNG for that step."""
    cfg, data, config = objective.cfg, objective.data, objective.model_config
    candidates = None
    if n_skipped_logits(cfg, config):  # we count the targets of the run's first samples, so a resume gets the same
        targets = data.make_batch(data.read(np.arange(1 + COUNTED_TOKENS // cfg.seq_len)))["targets"]
        candidates = Candidates(targets[targets != IGNORE].bincount(minlength=config.vocab_size), cfg.sampled_softmax)
    loader = training_batches(data, first_step, cfg.micro_batch, device, few_shapes=uses_graphs(cfg, device))
    for step, (batches, counts) in enumerate(loader, first_step):
        # Only dropout uses torch's RNG. Seeding it from the step means that a checkpoint needs no RNG state.
        torch.manual_seed(hash64(cfg.seed, step, rank()).item())
        if candidates:  # not on the loader's thread, whose own OpenMP threads would slow a CPU's steps
            drawn = to_device(pin_memory(candidates.draw(hash64(cfg.seed, step + 1).item()), device), device)
            batches = [batch | drawn for batch in batches]
        yield batches, counts


def n_skipped_logits(cfg: Config, config: ModelConfig) -> int:
    """How many of a token's logits a training step does not compute, because of sampled_softmax."""
    return max(0, config.vocab_size - (cfg.sampled_softmax or config.vocab_size))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Each transformer block once. A denoiser may share its blocks, or have two stacks of them."""
    stacks = (module.children() for name, module in model.named_modules() if name.rpartition(".")[2] == "layers")
    return list(itertools.chain.from_iterable(stacks))


def allocate(model: nn.Module, device: torch.device, precision: str) -> None:
    store_frozen_as(model, DTYPES[precision])
    materialize(model, device)


def random_weights(model: nn.Module, cfg: Config) -> NamedTensors:
    options = {key: getattr(cfg, key) for key in INIT_KEYS}
    return initial_weights(model, torch.Generator().manual_seed(cfg.seed), **options)


def adapt_capacity(model: Llama, row: dict[str, Any], cfg: Config) -> None:
    """For adaptive_capacity: change the experts' capacity to suit a row of the log."""
    drop_rate = sum(row["drop_rate"]) / len(row["drop_rate"])
    busiest = model.config.n_experts * max(map(max, row["expert_load"]))
    factor = next_capacity(row["capacity_factor"], drop_rate, busiest, cfg.max_drop_rate)
    if factor != row["capacity_factor"]:
        say(f"step {row['step']}: {drop_rate:.1%} of choices were dropped, so capacity_factor is now {factor}")
        set_capacity_factor(model, factor)


def new_config(cfg: Config, n_tokens: int) -> ModelConfig:
    dense = ModelConfig(
        vocab_size=math.ceil(n_tokens / cfg.vocab_multiple) * cfg.vocab_multiple,
        seq_len=cfg.seq_len,
        first_new_token=n_tokens - cfg.new_tokens if cfg.dry_run and cfg.new_tokens else None,
        **{key: getattr(cfg, key) for key in (*MODEL_KEYS, *MODEL_OPTIONS)},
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
    options = {key: getattr(cfg, key) for key in MODEL_OPTIONS}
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
