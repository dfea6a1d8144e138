"""The objective of a run says which model it trains, on which batches, from which weights, and how it is saved.

This class is next-token prediction on plain text. chat/ and denoise/ subclass it, and training/setup.py picks one.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from common.errors import UserError
from common.model_folder import TRAINED, find_model
from common.storage import differences
from config import MODEL_OPTIONS, Config
from data import Dataset
from lora import LoraEmbedding, add_adapters, initial_adapters, trainable
from model import IGNORE, Llama, ModelConfig, initial_weights
from moe import set_capacity_factor
from optim import whole
from pretrained.forks import check_same_code
from pretrained.hf_config import read_model_config
from pretrained.lora_folders import Base, describe_merge, save_merged
from pretrained.models import check_rows, open_model, save_model, stored_weights
from pretrained.weights import NamedTensors, fill, upcycled, write_tensors
from sampled_softmax import Candidates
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
COUNTED_TOKENS = 2**20
# The FLOPs of fused.py's custom ops, from the shapes of their arguments and of their result.
GROUPED_FLOPS = {
    torch.ops.nanospark.grouped_matmul: lambda x, *_, out_shape: 2 * math.prod(x) * out_shape[1],
    torch.ops.nanospark.grouped_weight_grad: lambda grad, x, *_, out_shape: 2 * math.prod(grad) * x[1],
}


class Objective:
    dataset_class: type[Dataset] = Dataset
    model_class: type[Llama] = Llama
    supports_cuda_graphs = True
    masked_share = 0.5  # of the attention scores; fused kernels skip these, so we don't count their FLOPs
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
        """From the run's keys or, with init_from, from the pretrained model."""
        cfg = self.cfg
        if not cfg.init_from:
            n_tokens = self.vocab_size or self.data.tokenizer.vocab_size
            dense = ModelConfig(
                vocab_size=math.ceil(n_tokens / cfg.vocab_multiple) * cfg.vocab_multiple,
                seq_len=cfg.seq_len,
                first_new_token=n_tokens - cfg.new_tokens if cfg.dry_run and cfg.new_tokens else None,
                **{key: getattr(cfg, key) for key in (*MODEL_KEYS, *MODEL_OPTIONS)},
            )
            return with_experts(dense, cfg, cfg.expert_dim or cfg.ffn_dim)
        base = self.read_base_config(find_model(cfg.init_from, []))
        config = base if base.n_experts else with_experts(base, cfg, base.ffn_dim)
        if cfg.lora_rank and config.n_experts:
            raise UserError("LoRA adapts dense models only. Train a mixture of experts in full, with --lora_rank=0.")
        asked = {key: getattr(cfg, key) for key in MODEL_KEYS + MOE_KEYS if key in cfg.flags}
        if differing := differences(vars(config) | {"dense_layers": list(config.dense_layers)}, asked):
            raise UserError(f"init_from decides the shape, but {'; '.join(differing)}. Leave out that flag.")
        if config.window and cfg.seq_len > config.window["sliding_window"]:
            raise UserError(
                f"{cfg.init_from} has a sliding_window of {config.window['sliding_window']:,} tokens, and nanospark "
                f"supports only a context that fits in it. Lower seq_len={cfg.seq_len}."
            )
        options = {key: getattr(cfg, key) for key in MODEL_OPTIONS if key in cfg.given}
        return replace(config, seq_len=max(config.seq_len, cfg.seq_len), **options)

    def read_base_config(self, folder: Path) -> ModelConfig:
        return read_model_config(folder)

    def check_base(self) -> None:
        """Refuse a broken init_from now, instead of after hours of preparing data."""
        open_model(self.cfg.init_from, self.cfg.eos_token)

    def prepare_base(self) -> str:
        """Called once the data is prepared. Returns the model to use as init_from."""
        return self.cfg.init_from

    def new_model(self) -> Any:
        """On the meta device, where it has shapes but takes no memory."""
        with torch.device("meta"):
            model = self.model_class(self.model_config)
            if self.cfg.lora_rank:
                add_adapters(model, self.cfg)
        model.activation_checkpointing = self.cfg.activation_checkpointing
        for module in (model, *model.layers):
            module.dropout.p = self.cfg.dropout
        if model.config.n_experts:
            model.loss_weights |= {"balance_loss": self.cfg.balance_coef, "z_loss": self.cfg.z_coef}
            set_capacity_factor(model, self.cfg.capacity_factor)
        return model

    @cached_property
    def meta_model(self) -> Any:
        """A model for counting parameters, FLOPs and bytes."""
        return self.new_model()

    def skipped_head_weights(self) -> int:
        """How many weights of the head a training step does not use, because of sampled_softmax."""
        config = self.model_config
        return max(0, config.vocab_size - (self.cfg.sampled_softmax or config.vocab_size)) * config.dim

    def candidates(self) -> Candidates | None:
        """For sampled_softmax. We count the targets of the run's first samples, so a resume gets the same counts."""
        if not self.skipped_head_weights():
            return None
        targets = self.data.make_batch(self.data.read(np.arange(1 + COUNTED_TOKENS // self.cfg.seq_len)))["targets"]
        counts = targets[targets != IGNORE].bincount(minlength=self.model_config.vocab_size)
        return Candidates(counts, self.cfg.sampled_softmax)

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.layers)

    def random_weights(self, model: nn.Module, **overrides: Any) -> Iterator[tuple[str, Tensor]]:
        options = {key: getattr(self.cfg, key) for key in INIT_KEYS} | overrides
        return initial_weights(model, torch.Generator().manual_seed(self.cfg.seed), **options)

    def init_weights(self, model: Any) -> None:
        """Fill the model one tensor at a time, so that under FSDP no rank ever holds all of it."""
        cfg, parameters = self.cfg, dict(model.named_parameters())
        if not cfg.init_from:
            return fill(parameters, self.random_weights(model))
        folder, base, _ = open_model(cfg.init_from, self.data.tokenizer.roles["eos_token"])
        weights = stored_weights(folder, base)
        if cfg.lora_rank:
            weights = itertools.chain(weights, initial_adapters(model, cfg.seed))
        elif model.config.n_experts > base.n_experts:
            weights = upcycled(weights, self.random_weights(model), model.config)
        fill(parameters, weights)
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
            write_tensors(folder / TRAINED, trainable(model))

    def check_checkpoint_code(self, folder: Path) -> None:
        """Refuse a checkpoint that was trained by a fork with a different model."""
        check_same_code(folder, Llama, read_model_config(folder) if self.cfg.lora_rank else self.model_config)

    def epoch_tokens(self) -> int | None:
        """The size of an epoch's rows at this seq_len, padding included. None if that is just the data's size."""
        return None

    def count_parameters(self) -> tuple[int, int, int]:
        """All of them, the trainable ones, and the active ones that a token passes through."""
        config, total = self.model_config, sum(p.numel() for p in self.meta_model.parameters())
        n_unused_experts = sum(map(config.has_experts, range(config.n_layers))) * (
            config.n_experts - config.experts_per_token
        )
        n_trainable = sum(p.numel() for p in trainable(self.meta_model).values())
        return total, n_trainable, total - n_unused_experts * 3 * config.dim * config.expert_dim

    def flops_per_token(self) -> float:
        try:
            return self.count_flops() - 6 * self.skipped_head_weights()
        except RuntimeError:  # a fork whose model reads values from its tensors can't run on the meta device
            return self.rough_flops_per_token()

    def count_flops(self) -> float:
        """Per token, from torch's counter, for a forward and a backward pass of one row on the meta device."""
        model, tokens = self.new_model().eval(), torch.zeros(1, self.cfg.seq_len, dtype=torch.long, device="meta")
        with FlopCounterMode(display=False, custom_mapping=GROUPED_FLOPS) as counter:
            self.dummy_loss(model.to("meta"), tokens).backward()
        attention = counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0)  # on meta, SDPA is two bmm
        return (counter.get_total_flops() - self.masked_share * attention) / self.cfg.window

    def dummy_loss(self, model: Any, tokens: Tensor) -> Tensor:
        return model.logits(model.hidden_states(tokens)).sum()

    def rough_flops_per_token(self) -> float:
        """The planner tries too many models to count each one. So: 6 per matmul weight, or 4 if it is frozen."""
        config, (total, n_trainable, active) = self.model_config, self.count_parameters()
        tables = {m.weight for m in self.meta_model.modules() if isinstance(m, nn.Embedding | LoraEmbedding)}
        lookups = sum(table.numel() for table in tables - {self.meta_model.lm_head.weight})
        attention = config.n_layers * self.cfg.seq_len * config.n_heads * config.head_dim
        frozen = total - n_trainable - lookups if total > n_trainable else 0
        return 6 * (active - lookups - self.skipped_head_weights() + attention) - 2 * frozen

    def depth(self) -> float:
        """How many LLaMA blocks' worth of activations a forward pass saves, for the memory estimate."""
        return self.model_config.n_layers

    def checkpoint_weights(self) -> int:
        """How many weights a checkpoint stores, for the disk estimate."""
        return self.count_parameters()[1]

    def describe_row(self, row: dict[str, np.ndarray], length: int) -> dict[str, str]:
        """What --show prints for one row of a batch, which has `length` tokens before its padding."""
        return {"input": self.as_text(row["inputs"], length), "scored": self.as_text(row["targets"])}

    def as_text(self, ids: np.ndarray, length: int | None = None) -> str:
        tokenizer, parts = self.data.tokenizer, []
        special = {tokenizer.vocab[token]: token for token in tokenizer.special_tokens}
        for kind, group in itertools.groupby(ids[:length].tolist(), lambda n: IGNORE if n == IGNORE else n in special):
            run = list(group)
            if kind == IGNORE:
                parts.append(f"⟦{len(run)} not scored⟧")
            else:
                parts.append("".join(f"⟦{special[n]}⟧" for n in run) if kind else tokenizer.decode(run))
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in "".join(parts).replace("\n", "↵"))
        return text + (f"⟦{n_padding} padding⟧" if (n_padding := len(ids) - len(ids[:length])) else "")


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
