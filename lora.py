"""LoRA: the model is frozen, and each targeted matrix W (out, in) learns an update scale x B (out, r) @ A (r, in).

Tokens that extend.py added need more than a low rank can give, so `new_rows` learns a full update of their rows.
A chat run's end-of-turn token may need one too, which `token_rows` holds by token id.
Shapes: V vocabulary, D dim, r rank.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from model import ModelConfig
from optim import trainable


class LoraLinear(nn.Module):
    def __init__(self, weight: Tensor, cfg: Config, targeted: bool = True, bias: Tensor | None = None) -> None:
        super().__init__()
        self.scale, self.dropout, self.targeted = cfg.lora_scale, cfg.lora_dropout, targeted
        if targeted:
            self.lora_A = nn.Parameter(torch.empty(cfg.lora_rank, weight.size(1)))
            self.lora_B = nn.Parameter(torch.empty(weight.size(0), cfg.lora_rank))
        self.weight, self.bias, self.out_features = weight, bias, len(weight)

    def forward(self, x: Tensor) -> Tensor:
        dropped = F.dropout(x, self.dropout, self.training) if self.dropout else x
        low_rank = F.linear(dropped, self.lora_A) * self.scale  # (..., r): the cheapest place to apply the scale
        return F.linear(x, self.weight, self.bias) + F.linear(low_rank, self.lora_B)


class LoraTable(LoraLinear):
    """A (V, D) matrix. Its last rows may belong to new tokens, which are trained even if it is not a LoRA target."""

    def __init__(self, weight: Tensor, cfg: Config, targeted: bool, n_new: int) -> None:
        super().__init__(weight, cfg, targeted)
        self.new_rows = nn.Parameter(torch.empty(n_new, weight.size(1))) if n_new else None
        self.token_rows = nn.ParameterDict()
        self.optimizer_groups = dict.fromkeys(("lora_B", "new_rows", "token_rows"), "embedding")  # one row per token


class LoraEmbedding(LoraTable):
    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.weight).float()  # add the updates in fp32, even to a 16-bit base
        if self.new_rows is not None:
            index = tokens - (len(self.weight) - len(self.new_rows))
            x = x + F.embedding(index.clamp(min=0), self.new_rows) * (index >= 0)[..., None]
        for token, row in self.token_rows.items():
            x = x + row * (tokens == int(token))[..., None]
        return x + F.embedding(tokens, self.lora_B) * self.scale @ self.lora_A if self.targeted else x


class LoraHead(LoraTable):
    def forward(self, hidden: Tensor) -> Tensor:
        logits = super().forward(hidden) if self.targeted else F.linear(hidden, self.weight)
        for token, row in self.token_rows.items():
            logits = logits + F.pad(F.linear(hidden, row), (int(token), len(self.weight) - int(token) - 1))
        if self.new_rows is None:
            return logits
        return logits + F.pad(F.linear(hidden, self.new_rows), (len(self.weight) - len(self.new_rows), 0))


def add_adapters(model: Any, cfg: Config) -> None:
    """Freeze a Llama and add adapters to it. `initial_adapters` gives their values."""
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.endswith("_proj") and name.rpartition(".")[2] in cfg.lora_targets:
            model.set_submodule(name, LoraLinear(module.weight, cfg, bias=module.bias))
    embedding, head, n_new = model.embed_tokens.weight, model.lm_head.weight, model.config.n_new_tokens
    model.embed_tokens = LoraEmbedding(embedding, cfg, "embed_tokens" in cfg.lora_targets, n_new)
    model.lm_head = LoraHead(head, cfg, "lm_head" in cfg.lora_targets, n_new)
    if model.config.tie_embeddings:  # a tied head gets its own low-rank update, but shares the new rows
        model.lm_head.new_rows = model.embed_tokens.new_rows


def train_token_row(model: Any, token: int) -> None:
    """After `add_adapters`: also learn a full update of this token's row in the embedding and in the head."""
    row = model.embed_tokens.token_rows[str(token)] = nn.Parameter(torch.empty(1, model.config.dim))
    model.lm_head.token_rows[str(token)] = row if model.config.tie_embeddings else nn.Parameter(torch.empty_like(row))


def store_frozen_as(model: nn.Module, dtype: torch.dtype) -> None:
    """Frozen matrices are never updated, so we can store them in the dtype that autocast would cast them to."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.ndim > 1:
            parameter.data = parameter.data.to(dtype)


def initial_adapters(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """A is random and the rest is zero, so the first step sees the base model exactly."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in trainable(model).items():
        if name.endswith("lora_A"):
            bound = parameter.size(1) ** -0.5
            yield name, torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
        else:
            yield name, torch.zeros(parameter.shape)


def merged_config(base: ModelConfig, trained: dict[str, Tensor]) -> ModelConfig:
    """A tied embedding and head get separate low-rank updates, so merging either one unties them."""
    untied = "embed_tokens.lora_A" in trained or "lm_head.lora_A" in trained
    return replace(base, tie_embeddings=base.tie_embeddings and not untied)


def token_rows(module: str, trained: dict[str, Tensor]) -> dict[int, Tensor]:
    prefix = f"{module}.token_rows."
    return {int(name.removeprefix(prefix)): row[0] for name, row in trained.items() if name.startswith(prefix)}


def with_trained_rows(module: str, weight: Tensor, trained: dict[str, Tensor]) -> Tensor:
    weight = weight.to(torch.float32, copy=True)
    update = trained.get(f"{module}.new_rows")
    if update is not None:
        weight[-len(update) :] += update
    for token, row in token_rows(module, trained).items():
        weight[token] += row
    return weight


def merged(
    weights: Iterable[tuple[str, Tensor]], base: ModelConfig, trained: dict[str, Tensor], scale: float
) -> Iterator[tuple[str, Tensor]]:
    """The base's weights with their updates added, in fp32, one at a time."""

    def updated(module: str, weight: Tensor) -> tuple[str, Tensor]:
        if f"{module}.lora_A" in trained:
            weight = weight.addmm(trained[f"{module}.lora_B"], trained[f"{module}.lora_A"], alpha=scale)
        return f"{module}.weight", weight

    for name, weight in weights:
        module, weight = name.removesuffix(".weight"), trained.get(name, weight)  # a fork's buffer may have changed
        weight = with_trained_rows(module, weight, trained)
        yield (name, weight) if module == name else updated(module, weight)
        if module == "embed_tokens" and base.tie_embeddings and not merged_config(base, trained).tie_embeddings:
            yield updated("lm_head", weight.clone())
