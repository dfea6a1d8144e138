"""A mixture of experts in place of a block's feed-forward: a router sends each token to k of E SwiGLUs.

Shapes: B batch, T time, N = B x T tokens, D dim, E experts, k experts a token, W an expert's width.
A token's k picks are its choices. Each choice gets a slot in a buffer that is sorted by expert.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.shape import Shape
from runtime.device import product_dtype
from runtime.grouped import grouped_matmul

RouterSums = dict[str, Tensor]  # each summed over real tokens
ROUTER_LOSSES = ("balance_loss", "z_loss")
ROUTER_SUMS = (*ROUTER_LOSSES, "router_entropy", "expert_load", "drop_rate")


@dataclass
class Routing:
    """Goes through a forward pass in training: says which tokens are real, and collects each layer's sums."""

    is_real: Tensor  # (B, T)
    layers: list[RouterSums] = field(default_factory=list)

    def sums(self) -> RouterSums:
        """The two losses averaged over layers, and the diagnostics a layer."""
        stacked = {name: torch.stack([layer[name] for layer in self.layers]) for name in ROUTER_SUMS}
        return {name: value.mean() if name in ROUTER_LOSSES else value for name, value in stacked.items()}


class Experts(nn.Module):
    def __init__(self, n_experts: int, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.up_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.down_proj = nn.Parameter(torch.empty(n_experts, dim, width))

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        """(slots, D), sorted by expert. `ends` is where each expert's slots end; None means equal shares."""

        def project(rows: Tensor, weight: Tensor) -> Tensor:
            matrices = weight.to(rows.dtype).mT
            if ends is None:
                return (rows.unflatten(0, (len(weight), -1)) @ matrices).flatten(0, 1)
            return grouped_matmul(rows, matrices, ends)

        return project(F.silu(project(x, self.gate_proj)) * project(x, self.up_proj), self.down_proj)


class MoE(nn.Module):
    def __init__(self, shape: Shape, feed_forward: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.n_experts, self.k, self.renormalize = shape.n_experts, shape.experts_per_token, shape.renormalize
        self.capacity_percent = 0  # of an even share; 0 is dropless. An integer, which the compiler treats as fixed.
        self.router = nn.Linear(shape.dim, shape.n_experts, bias=False)
        self.experts = Experts(shape.n_experts, shape.dim, shape.expert_dim)
        self.shared_expert = None
        if shape.shared_dim:  # several shared experts are one wide one
            self.shared_expert = feed_forward(shape.dim, shape.shared_dim)
            self.shared_expert_gate = nn.Linear(shape.dim, 1, bias=False)

    def forward(self, x: Tensor, is_real: Tensor | None) -> tuple[Tensor, RouterSums | None]:
        """(B, T, D) to the same. Without `is_real`, as in evaluation, nothing is dropped or measured."""
        # The router stays in fp32: in 16 bits, near-ties between experts would flip.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            logits = F.linear(x.float(), self.router.weight.float())  # (B, T, E)
        probabilities = logits.softmax(dim=-1)
        weights, chosen = probabilities.topk(self.k, dim=-1)  # (B, T, k)
        if self.renormalize:
            total = weights.sum(dim=-1, keepdim=True)
            weights = weights / (total if self.k > 1 else total.detach())  # p / p would have no gradient

        # XLA needs fixed shapes, so there each expert has a slot for every token.
        capacity = x.size(0) * x.size(1) if x.device.type == "xla" else 0
        if is_real is not None and self.capacity_percent:
            capacity = -(-self.capacity_percent * chosen.numel() // (100 * self.n_experts))
            chosen = chosen.masked_fill(~is_real[..., None], self.n_experts)  # padding takes no slot
        slot_of_choice, choice_in_slot, ends = assign_slots(chosen.flatten(), self.n_experts, capacity)
        inputs = Take.apply(
            x.flatten(0, 1).to(product_dtype(x)), choice_in_slot // self.k, slot_of_choice.view(-1, self.k)
        )
        outputs = Take.apply(self.experts(inputs, ends), slot_of_choice, choice_in_slot[:, None])
        mixed = (outputs.view(*chosen.shape, -1) * weights[..., None]).sum(dim=2).to(x.dtype)
        if self.shared_expert is not None:
            mixed = mixed + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        if is_real is None:
            return mixed, None
        dropped = (slot_of_choice == choice_in_slot.size(0)).view_as(chosen)
        return mixed, router_sums(logits, probabilities, chosen, dropped, is_real)


def assign_slots(experts: Tensor, n_experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each choice's slot, each slot's choice, and where each expert's slots end. One past the end means none.

    With a capacity every expert has that many slots, and keeps its earliest choices:

    >>> assign_slots(torch.tensor([1, 1, 0, 1]), n_experts=2, capacity=2)
    (tensor([2, 3, 0, 4]), tensor([2, 4, 0, 1]), None)
    """
    order = experts.argsort(stable=True)
    place = torch.empty_like(order).scatter(0, order, torch.arange(order.size(0), device=order.device))
    counts = (experts[:, None] == torch.arange(n_experts, device=order.device)).sum(dim=0)  # bincount would sync
    ends = counts.cumsum(dim=0)
    if not capacity:
        return place, order, ends.int()
    starts, turns = ends - counts, torch.arange(capacity, device=order.device)
    turn = place - starts[experts.clamp(max=n_experts - 1)]  # a choice's number in its expert's queue
    slot_of_choice = torch.where(
        (turn < capacity) & (experts < n_experts), experts * capacity + turn, n_experts * capacity
    )
    queued = order[(starts[:, None] + turns).clamp(max=order.size(0) - 1)]  # (E, capacity)
    return slot_of_choice, torch.where(turns < counts[:, None], queued, order.size(0)).flatten(), None


class Take(torch.autograd.Function):
    """rows[index], with zeros for an index past the end. `takers` lists the outputs that read each row.

    Knowing them makes the backward pass a gather too. A scatter is slower, and adds in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, takers: Tensor) -> Tensor:
        ctx.save_for_backward(takers)
        return rows_or_zeros(rows, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rows_or_zeros(grad, ctx.saved_tensors[0]).sum(dim=1), None, None


def rows_or_zeros(rows: Tensor, index: Tensor) -> Tensor:
    return F.embedding(index.clamp(max=rows.size(0) - 1), rows) * (index < rows.size(0))[..., None]


def router_sums(logits: Tensor, probabilities: Tensor, chosen: Tensor, dropped: Tensor, is_real: Tensor) -> RouterSums:
    """The balance loss is E x sum(share of choices x mean probability): 1 when even, E / k when collapsed.

    It is taken for each sequence and weighted by its length, so it doesn't depend on how a batch is divided.
    """
    n_experts, k, real = logits.size(-1), chosen.size(-1), is_real[..., None].float()
    picks = (chosen[..., None] == torch.arange(n_experts, device=chosen.device)).sum(dim=2)  # (B, T, E)
    load, wanted = (picks * real).sum(dim=1) / k, (probabilities * real).sum(dim=1)  # (B, E)
    log_total = logits.logsumexp(dim=-1, keepdim=True)
    return {
        "balance_loss": n_experts * (load * wanted / real.sum(dim=1).clamp(min=1)).sum(),
        "z_loss": (log_total.square() * real).sum(),
        "router_entropy": (probabilities * (log_total - logits) * real).sum().detach(),
        "expert_load": load.sum(dim=0),
        "drop_rate": (dropped * real).sum() / k,
    }
