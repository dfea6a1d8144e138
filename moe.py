"""A mixture of experts in place of a block's feed-forward: a router sends each token to k of E SwiGLU experts.

Shapes: B batch size, T sequence length, N = B x T tokens, D dim, E experts, k experts per token.
A "choice" is one of the N x k (token, expert) pairs. Each gets a "slot": a row in a buffer that is sorted by expert.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused import grouped_matmul, matmul_dtype, top_k

if TYPE_CHECKING:
    from model import ModelConfig

RouterStats = dict[str, Tensor]  # each value is summed over the tokens that are not padding
ROUTER_LOSSES = ("balance_loss", "z_loss")
CAPACITY_STEPS = (1.0, 1.25, 1.5, 2.0, 3.0, 4.0)  # for adaptive_capacity; few, because each is compiled separately
HEADROOM = 0.8  # lower the capacity only if the busiest expert would then fill at most this share of its slots


@dataclass
class Routing:
    """Passed through a training forward pass. It marks the padding, and collects each layer's router statistics."""

    is_real: Tensor  # (B, T), False for padding
    layers: list[RouterStats] = field(default_factory=list)

    def sums(self) -> RouterStats:
        """The two losses are averaged over the layers. The other statistics are kept per layer."""
        stacked = {name: torch.stack([layer[name] for layer in self.layers]) for name in self.layers[0]}
        return {name: value.mean() if name in ROUTER_LOSSES else value for name, value in stacked.items()}


class Experts(nn.Module):
    def __init__(self, n_experts: int, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.up_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.down_proj = nn.Parameter(torch.empty(n_experts, dim, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        """x is (slots, D). `ends` is where each expert's slots end, or None if all experts have equally many."""

        def project(rows: Tensor, weight: Tensor) -> Tensor:
            matrices = weight.to(rows.dtype).mT
            if ends is None:
                return (rows.unflatten(0, (len(weight), -1)) @ matrices).flatten(0, 1)
            return grouped_matmul(rows, matrices, ends)

        return project(F.silu(project(x, self.gate_proj)) * project(x, self.up_proj), self.down_proj)


class MoE(nn.Module):
    def __init__(self, config: "ModelConfig", feed_forward: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.n_experts, self.k, self.renormalize = config.n_experts, config.experts_per_token, config.renormalize
        # 100 x capacity_factor, or 0 to drop nothing. It is an int, because the compiler treats those as constants.
        self.capacity_percent = 0
        self.router = nn.Linear(config.dim, config.n_experts, bias=False)
        self.optimizer_groups = {"router": "adamw", "shared_expert_gate": "adamw"}  # never Muon
        self.experts = Experts(config.n_experts, config.dim, config.expert_dim)
        self.shared_expert = None
        if config.shared_dim:  # several shared experts are equivalent to one wide expert
            self.shared_expert = feed_forward(config.dim, config.shared_dim)
            self.shared_expert_gate = nn.Linear(config.dim, 1, bias=False)

    def forward(self, x: Tensor, is_real: Tensor | None) -> tuple[Tensor, RouterStats | None]:
        """(B, T, D) to (B, T, D). Without `is_real`, as in evaluation, no token is dropped and nothing is measured."""
        # The router runs in fp32, because 16-bit rounding would change the choice between nearly tied experts.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            logits = F.linear(x.float(), self.router.weight.float())  # (B, T, E)
        probabilities = logits.softmax(dim=-1)
        weights, chosen = top_k(probabilities, self.k)  # (B, T, k)
        if self.renormalize:
            total = weights.sum(dim=-1, keepdim=True)
            weights = weights / (total if self.k > 1 else total.detach())  # p / p would have no gradient

        # XLA needs fixed shapes, so there each expert has a slot for every token.
        capacity = x.size(0) * x.size(1) if x.device.type == "xla" else 0
        if is_real is not None and self.capacity_percent:
            capacity = -(-self.capacity_percent * chosen.numel() // (100 * self.n_experts))
            chosen = chosen.masked_fill(~is_real[..., None], self.n_experts)  # padding takes no slot
        slot_of_choice, choice_in_slot, ends = assign_slots(chosen.flatten(), self.n_experts, capacity)
        inputs = GatherRows.apply(
            x.flatten(0, 1).to(matmul_dtype(x)), choice_in_slot // self.k, slot_of_choice.view(-1, self.k)
        )
        outputs = GatherRows.apply(self.experts(inputs, ends), slot_of_choice, choice_in_slot[:, None])
        mixed = (outputs.view(*chosen.shape, -1) * weights[..., None]).sum(dim=2).to(x.dtype)
        if self.shared_expert is not None:
            mixed = mixed + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        if is_real is None:
            return mixed, None
        dropped = (slot_of_choice == choice_in_slot.size(0)).view_as(chosen)
        return mixed, router_stats(logits, probabilities, chosen, dropped, is_real)


def assign_slots(experts: Tensor, n_experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each choice's slot, each slot's choice, and where each expert's slots end. An index past the end means none.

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
    starts, slots = ends - counts, torch.arange(capacity, device=order.device)
    position = place - starts[experts.clamp(max=n_experts - 1)]  # a choice's position in its expert's queue
    slot_of_choice = torch.where(
        (position < capacity) & (experts < n_experts), experts * capacity + position, n_experts * capacity
    )
    queued = order[(starts[:, None] + slots).clamp(max=order.size(0) - 1)]  # (E, capacity)
    return slot_of_choice, torch.where(slots < counts[:, None], queued, order.size(0)).flatten(), None


class GatherRows(torch.autograd.Function):
    """rows[index], with zeros for an index past the end. `readers` lists the outputs that read each row.

    With that list the backward pass is a gather too. A scatter would be slower, and not deterministic.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, readers: Tensor) -> Tensor:
        ctx.save_for_backward(readers)
        return rows_or_zeros(rows, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rows_or_zeros(grad, ctx.saved_tensors[0]).sum(dim=1), None, None


def rows_or_zeros(rows: Tensor, index: Tensor) -> Tensor:
    return F.embedding(index.clamp(max=rows.size(0) - 1), rows) * (index < rows.size(0))[..., None]


def router_stats(
    logits: Tensor, probabilities: Tensor, chosen: Tensor, dropped: Tensor, is_real: Tensor
) -> RouterStats:
    """The balance loss is E x sum(share of choices x mean probability): 1 when balanced, E / k when collapsed.

    It is computed per sequence and weighted by its length, so it does not depend on how the batch is split.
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


def capacity_factor(model: nn.Module) -> float | None:
    return next((module.capacity_percent / 100 or None for module in model.modules() if isinstance(module, MoE)), None)


def set_capacity_factor(model: nn.Module, factor: float | None) -> None:
    for module in model.modules():
        if isinstance(module, MoE):
            module.capacity_percent = round(100 * (factor or 0))


def next_capacity(factor: float, drop_rate: float, busiest: float, max_drop_rate: float) -> float:
    """The capacity factor to go on with. `busiest` is the largest load of any expert, relative to an even share.

    >>> next_capacity(1.25, 0.05, 2.0, 0.01), next_capacity(2.0, 0.0, 1.1, 0.01), next_capacity(2.0, 0.0, 1.4, 0.01)
    (1.5, 1.5, 2.0)
    """
    if drop_rate > max_drop_rate:
        return min((step for step in CAPACITY_STEPS if step > factor), default=factor)
    lower = max((step for step in CAPACITY_STEPS if step < factor), default=factor)
    return lower if drop_rate == 0 and busiest <= HEADROOM * lower else factor
