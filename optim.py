"""AdamW and Muon."""

import math
from collections import defaultdict
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from common.errors import UserError, say_once
from config import Config
from pretrained.weights import local, own_part, whole
from runtime.device import Route, route_by_flags, switched
from runtime.xla import adamw_update, varying

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
MUON_STACK_ELEMENTS = 2**26  # bounds the scratch memory of one batched orthogonalisation


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of (count, rows, columns) matrices towards 1, keeping their directions."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # so that x @ x.mT is the smaller square
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def orthogonalize_together(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """The same, where every rank holds the same matrices: each does a share, and all gather the results."""
    n_ranks = dist.get_world_size()
    shares = F.pad(matrices, (0, 0, 0, 0, 0, -len(matrices) % n_ranks)).chunk(n_ranks)
    mine = orthogonalize(shares[dist.get_rank()], dtype).contiguous()
    gathered = mine.new_empty(n_ranks, *mine.shape)
    dist.all_gather(list(gathered), mine)
    return gathered.flatten(0, 1)[: len(matrices)]


def group_of(name: str, parameter: Tensor, cfg: Config) -> str:
    """Muon suits the projections inside blocks, not embeddings, heads or routers."""
    if parameter.ndim <= 1:
        return "norms"
    if name.endswith(("embed_tokens.weight", "embed_tokens.lora_B", "lm_head.lora_B", ".new_rows")):
        return "embedding"  # a row a token
    return "muon" if cfg.optimizer == "muon" and "_proj" in name else "adamw"


class Optimizer(torch.optim.Optimizer):
    """Fused AdamW; with optimizer="muon", Muon takes over the blocks' matrices.

    All state is allocated at once, so a resume copies into it and needs no more memory than a new run.
    """

    _step_supports_amp_scaling = True  # fp16's scaler hands us `found_inf` and does not wait for the device

    def __init__(self, model: nn.Module, cfg: Config, route: Route | None = None) -> None:
        self.cfg = cfg
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        members = defaultdict(list)
        for parameter, name in self.names.items():
            members[group_of(name, parameter, cfg)].append(parameter)
        settings = {
            "adamw": {"peak_lr": cfg.lr, "weight_decay": cfg.weight_decay},
            "embedding": {
                "peak_lr": cfg.lr if cfg.embedding_lr is None else cfg.embedding_lr,
                "weight_decay": cfg.weight_decay,
            },
            "norms": {"peak_lr": cfg.lr, "weight_decay": 0.0},
            "muon": {"peak_lr": cfg.muon_lr, "weight_decay": cfg.muon_weight_decay},
        }
        self.lr_scale = cfg.lr_scale
        if cfg.lr_width and not cfg.lora_rank:  # a wider matrix adds more of AdamW's steps into each output
            self.lr_scale *= min(1, cfg.lr_width / cast(Any, model).shape.dim)
        for group in settings.values():
            group["peak_lr"] *= self.lr_scale
        super().__init__([{"params": members[kind], "kind": kind, **settings[kind]} for kind in members], {"lr": 0.0})
        for kind, parameters in members.items():
            for parameter in parameters:
                moments = ["momentum"] if kind == "muon" else ["exp_avg", "exp_avg_sq"]
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
                self.state[parameter]["step"] = torch.zeros((), device=parameter.device)
        route = route or route_by_flags(cfg, next(iter(self.names)).device)
        self.muon_dtype = torch.bfloat16 if cfg.muon_bf16 and route.fast_bf16 else torch.float32
        self.muon_tf32 = route.device == "cuda" and route.precision != "fp32"
        self.shares_muon = route.fast_paths and dist.is_initialized() and dist.get_world_size() > 1

    def rates(self, key: str = "lr") -> dict[str, float]:
        return {group["kind"]: group[key] for group in self.param_groups}

    def state_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": value
            for parameter, name in self.names.items()
            for key, value in self.state[parameter].items()
        }

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        found_inf = getattr(self, "found_inf", None)
        assert getattr(self, "grad_scale", None) is None, "call scaler.unscale_ first"
        for group in self.param_groups:
            if parameters := list(filter(self.has_gradient, group["params"])):
                (self.muon_step if group["kind"] == "muon" else self.adamw_step)(
                    group | {"params": parameters, "lr": varying(group["lr"], parameters[0])}, found_inf
                )

    def has_gradient(self, parameter: nn.Parameter) -> bool:
        if parameter.grad is None:
            if dist.is_initialized() and dist.get_world_size() > 1 and not self.cfg.fsdp:  # DDP would wait for it
                raise UserError(f"{self.names[parameter]} gets no gradient. Use it in the loss, or remove it.")
            say_once(f"warning: {self.names[parameter]} gets no gradient, and so does not train")
        return parameter.grad is not None

    def adamw_step(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        parameters = group["params"]
        if parameters[0].device.type == "xla":
            for parameter in parameters:
                adamw_update(parameter, self.state[parameter], group["lr"], self.cfg.betas, group["weight_decay"])
            return
        state = {key: [local(self.state[p][key]) for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")}
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            state["exp_avg"],
            state["exp_avg_sq"],
            [],
            state["step"],
            fused=True,
            found_inf=found_inf,
            amsgrad=False,
            beta1=self.cfg.betas[0],
            beta2=self.cfg.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def muon_step(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        """Nesterov momentum, orthogonalised. Matrices of one shape go through together."""
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            by_shape[parameter.shape].append(parameter)
        for shape, same in by_shape.items():
            size = max(1, MUON_STACK_ELEMENTS // shape.numel())
            for start in range(0, len(same), size):
                self.muon_update(same[start : start + size], group["lr"], group["weight_decay"], found_inf)

    def muon_update(self, parameters: list[Tensor], lr: Any, weight_decay: float, found_inf: Tensor | None) -> None:
        beta = self.cfg.muon_momentum
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        grads: list[Any] = [parameter.grad for parameter in parameters]
        if found_inf is not None:  # an overflowed step must change nothing, and only the device knows of it
            grads = [torch.where(found_inf > 0, momentum, grad) for momentum, grad in zip(momenta, grads, strict=True)]
        torch._foreach_lerp_(momenta, grads, 1 - beta)
        torch._foreach_lerp_(grads, momenta, beta)  # in place: up to torch 2.11, shards have no other form
        ahead = torch.stack([whole(update) for update in grads])
        rows, columns = ahead.shape[-2:]
        newton_schulz = orthogonalize_together if self.shares_muon else orthogonalize
        with switched(torch.backends.cuda.matmul, "fp32_precision", "tf32", self.muon_tf32):
            updates = newton_schulz(ahead.view(-1, rows, columns), self.muon_dtype).float().reshape(ahead.shape)
        weights = [local(parameter) for parameter in parameters]
        steps = [own_part(update, parameter) for update, parameter in zip(updates, parameters, strict=True)]
        torch._foreach_mul_(steps, math.sqrt(max(1, rows / columns)))
        if weight_decay:
            torch._foreach_add_(steps, weights, alpha=weight_decay)
        if found_inf is not None:
            torch._foreach_mul_(steps, (1 - found_inf.clamp(max=1)).reshape(()))
        if isinstance(lr, Tensor):  # on XLA
            steps, lr = [step * lr for step in steps], 1.0
        torch._foreach_add_(weights, steps, alpha=-lr)
