"""LoRA: the model is frozen, and each targeted matrix W (out, in) learns an update scale x B (out, r) @ A (r, in).

Tokens that extend.py added need more than a low rank can give, so `new_rows` learns a full update of their rows.
Shapes: V vocabulary, D dim, r rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.shape import Shape
from config import Config
from pretrained.weights import NamedTensors
from runtime.device import product_dtype
from runtime.loss import ChunkedLoss, ChunkFunction, loss_and_gradients, wanted


class LoraLinear(nn.Module):
    def __init__(self, weight: Tensor, cfg: Config, targeted: bool = True, bias: Tensor | None = None) -> None:
        super().__init__()
        self.scale, self.dropout, self.targeted = cfg.lora_scale, cfg.lora_dropout, targeted
        if targeted:
            self.lora_A = nn.Parameter(torch.empty(cfg.lora_rank, weight.size(1)))
            self.lora_B = nn.Parameter(torch.empty(weight.size(0), cfg.lora_rank))
        self.weight, self.bias = weight, bias

    def narrowed(self, x: Tensor) -> Tensor:
        """(..., r). The scale is applied here, where there are the fewest numbers."""
        return F.linear(F.dropout(x, self.dropout, self.training) if self.dropout else x, self.lora_A) * self.scale

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(self.narrowed(x), self.lora_B)


class LoraTable(LoraLinear):
    """A (V, D) matrix. Its last rows may be new, and those train whether or not it is a target."""

    def __init__(self, weight: Tensor, cfg: Config, targeted: bool, n_new: int) -> None:
        super().__init__(weight, cfg, targeted)
        self.new_rows = nn.Parameter(torch.empty(n_new, weight.size(1))) if n_new else None


class LoraEmbedding(LoraTable):
    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.weight).float()  # the updates are added in fp32, whatever the base is
        if self.new_rows is not None:
            index = tokens - (len(self.weight) - len(self.new_rows))
            x = x + F.embedding(index.clamp(min=0), self.new_rows) * (index >= 0)[..., None]
        return x + F.embedding(tokens, self.lora_B) * self.scale @ self.lora_A if self.targeted else x


class LoraHead(LoraTable):
    def corrections(self, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs of inputs and a matrix, whose products add to the last logits."""
        pairs: list[tuple[Tensor, Tensor]] = [(self.narrowed(hidden), self.lora_B)] if self.targeted else []
        return pairs if self.new_rows is None else [*pairs, (hidden, self.new_rows)]

    def corrected_loss(self, hidden: Tensor, targets: Tensor, chunk_loss: ChunkFunction) -> Tensor:
        return corrected_loss(hidden, self.weight, targets, self.corrections(hidden), chunk_loss)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self.weight)
        for inputs, matrix in self.corrections(hidden):
            logits = logits + F.pad(F.linear(inputs, matrix), (len(self.weight) - len(matrix), 0))
        return logits


def corrected_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], chunk_loss: ChunkFunction
) -> Tensor:
    """The chunked loss, where each pair's product adds to the last logits."""
    more = [tensor for inputs, matrix in pairs for tensor in (inputs.flatten(0, -2), matrix)]
    more = more if torch.is_grad_enabled() else [tensor.detach() for tensor in more]
    return CorrectedLoss.apply(
        hidden.flatten(0, -2), weight, targets.flatten(), chunk_loss, *wanted(hidden, weight), *more
    )


class CorrectedLoss(ChunkedLoss):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_loss: ChunkFunction,
        for_hidden: bool,
        for_weight: bool,
        *corrections: Tensor,
    ) -> Tensor:
        factors = [tensor.detach().to(product_dtype(hidden)) for tensor in corrections]  # inputs and matrices in turn
        grads: list[Any] = [torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in corrections]
        bounds = [0]

        def corrected(logits: Tensor, some_targets: Tensor, with_gradient: bool) -> Any:  # torch 2.9 traces no union
            bounds.append(bounds[-1] + len(logits))
            rows = slice(bounds[-2], bounds[-1])
            for inputs, matrix in zip(factors[::2], factors[1::2], strict=True):
                logits[:, -len(matrix) :].addmm_(inputs[rows], matrix.T)
            loss, logit_grad = chunk_loss(logits, some_targets, with_gradient or any(g is not None for g in grads))
            for index in range(0, len(factors), 2):
                inputs, matrix = factors[index][rows], factors[index + 1]
                if grads[index] is not None:
                    grads[index][rows] = logit_grad[:, -len(matrix) :] @ matrix
                if grads[index + 1] is not None:
                    grads[index + 1] += logit_grad[:, -len(matrix) :].T @ inputs
            return loss, logit_grad

        total, *of_head = loss_and_gradients(hidden, weight, targets, corrected, for_hidden, for_weight)
        ctx.save_for_backward(*of_head, *grads)
        return total


def add_adapters(model: nn.Module, shape: Shape, cfg: Config) -> None:
    """Freeze a Llama and give it adapters, which have no values yet."""
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.endswith("_proj") and name.rpartition(".")[2] in cfg.lora_targets:
            model.set_submodule(name, LoraLinear(module.weight, cfg, bias=module.bias))
    embedding = model.get_parameter("embed_tokens.weight")
    head = embedding if shape.tie_embeddings else model.get_parameter("lm_head.weight")
    model.embed_tokens = LoraEmbedding(embedding, cfg, "embed_tokens" in cfg.lora_targets, shape.n_new_tokens)
    model.lm_head = table = LoraHead(head, cfg, "lm_head" in cfg.lora_targets, shape.n_new_tokens)
    if shape.tie_embeddings:  # a tied head has a low-rank update of its own, but shares the new rows
        table.new_rows = model.embed_tokens.new_rows


def store_frozen_as(model: nn.Module, dtype: torch.dtype) -> None:
    """The frozen matrices are only ever multiplied, so they are kept in the precision of the products."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.ndim > 1:
            parameter.data = parameter.data.to(dtype)


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def initial_adapters(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """A is random and the rest is zero, so the first step sees the base model exactly."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in trainable(model).items():
        if name.endswith("lora_A"):
            bound = parameter.size(1) ** -0.5
            yield name, torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
        else:
            yield name, torch.zeros(parameter.shape)


def merged_shape(base: Shape, trained: dict[str, Tensor]) -> Shape:
    """An update of only one side of a tied matrix unties it."""
    untied = "embed_tokens.lora_A" in trained or "lm_head.lora_A" in trained
    return replace(base, tie_embeddings=base.tie_embeddings and not untied)


def with_new_rows(weight: Tensor, update: Tensor | None) -> Tensor:
    weight = weight.to(torch.float32, copy=True)
    if update is not None:
        weight[-len(update) :] += update
    return weight


def merged(
    weights: NamedTensors, base: Shape, trained: dict[str, Tensor], scale: float
) -> Iterator[tuple[str, Tensor]]:
    """The base's weights with their updates added, in fp32, one at a time."""

    def updated(module: str, weight: Tensor) -> tuple[str, Tensor]:
        if f"{module}.lora_A" in trained:
            weight = weight.addmm(trained[f"{module}.lora_B"], trained[f"{module}.lora_A"], alpha=scale)
        return f"{module}.weight", weight

    for name, weight in weights:
        module = name.removesuffix(".weight")
        weight = with_new_rows(weight, trained.get(f"{module}.new_rows"))
        yield (name, weight) if module == name else updated(module, weight)
        if module == "embed_tokens" and base.tie_embeddings and not merged_shape(base, trained).tie_embeddings:
            yield updated("lm_head", weight.clone())
