"""AdamW and Muon, their parameter groups, and the learning rate schedule."""

import bisect
import math
import warnings
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

if TYPE_CHECKING:
    from config import Config

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
MUON_STACK_ELEMENTS = 2**26  # limits the temporary memory of one batched orthogonalisation


def lr_factor(done: float, cfg: "Config") -> float:
    """The learning rate as a share of its peak, once the share `done` of the run is over."""
    step = done * cfg.max_steps  # with a time budget, max_steps is the plan's estimate
    warmup = round(cfg.warmup_fraction * cfg.max_steps) if cfg.warmup_steps is None else cfg.warmup_steps
    if cfg.schedule == "cosine":  # the same as transformers', whose first update has a learning rate of zero
        if step < warmup:
            return step / warmup
        return 0.5 * (1 + math.cos(math.pi * (step - warmup) / max(1, cfg.max_steps - warmup)))
    cooldown = max(1, cfg.cooldown_fraction * cfg.max_steps)
    return min(1.0, (step + 1) / max(1, warmup), (cfg.max_steps - step) / cooldown)  # warm up, hold, decay


def peak_factor(cfg: "Config") -> float:
    """Below 1 if the decay starts before the warm-up has ended."""
    factor = lambda step: lr_factor(step / cfg.max_steps, cfg)  # noqa: E731
    return factor(bisect.bisect(range(cfg.max_steps - 1), False, key=lambda step: factor(step + 1) <= factor(step)))


def warm_up_again(step: int, extended_at: int, cfg: "Config") -> float:
    """A further factor for a finished run that was extended, whose learning rate had decayed to almost zero."""
    n_added = cfg.max_steps - extended_at
    return min(1, (step + 1 - extended_at) / max(1, 0.1 * n_added))


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def parameter_groups(model: nn.Module, cfg: "Config") -> dict[Tensor, str]:
    """Each trainable parameter's group. Muon suits the matrices inside blocks, but not embeddings, heads or routers.

    A module can assign its own parameters, with an attribute like `optimizer_groups = {"router.weight": "adamw"}`.
    """
    groups: dict[Tensor, str] = {p: "norms" if p.ndim <= 1 else "adamw" for p in model.parameters() if p.requires_grad}
    for module in model.modules():  # parents come before their children, so the more specific rule wins
        if isinstance(module, nn.ModuleList) and cfg.optimizer == "muon":
            groups |= {p: "muon" for p in module.parameters() if groups.get(p) == "adamw"}
        assigned = (
            {"weight": "embedding"} if isinstance(module, nn.Embedding) else getattr(module, "optimizer_groups", {})
        )
        for prefix, group in assigned.items():
            groups |= {p: group for name, p in module.named_parameters() if name.startswith(prefix) and p in groups}
    return groups


class Optimizer(torch.optim.Optimizer):
    """Fused AdamW. With optimizer="muon", Muon updates the blocks' matrices instead.

    All state is allocated up front, so a resume copies into it and needs no more memory than a new run.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets self.found_inf, instead of waiting for the GPU

    def __init__(self, model: nn.Module, cfg: "Config", dim: int) -> None:
        self.cfg, self.lr_scale = cfg, cfg.lr_scale
        if cfg.lr_width and not cfg.lora_rank:  # a wider matrix adds up more updated weights in each output
            self.lr_scale *= min(1, cfg.lr_width / dim)
        lr_and_decay = {
            "adamw": (cfg.lr, cfg.weight_decay),
            "embedding": (cfg.lr if cfg.embedding_lr is None else cfg.embedding_lr, cfg.weight_decay),
            "norms": (cfg.lr, 0.0),
            "muon": (cfg.muon_lr, cfg.muon_weight_decay),
        }
        self.names = {parameter: name for name, parameter in trainable(model).items()}
        groups: dict[str, dict[str, Any]] = {}
        for parameter, kind in parameter_groups(model, cfg).items():
            lr, decay = lr_and_decay[kind]
            new_group = {"params": [], "kind": kind, "peak_lr": lr * self.lr_scale, "weight_decay": decay}
            groups.setdefault(kind, new_group)["params"].append(parameter)
        super().__init__(groups.values(), {"lr": 0.0})
        for kind, group in groups.items():
            for parameter in group["params"]:
                moments = ["momentum"] if kind == "muon" else ["exp_avg", "exp_avg_sq"]
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
                self.state[parameter]["step"] = torch.zeros((), device=parameter.device)

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint stores. Unlike torch's, it is flat, and a resume copies into these very tensors."""
        return {f"{name}.{key}": value for p, name in self.names.items() for key, value in self.state[p].items()}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        found_inf = getattr(self, "found_inf", None)  # in fp16: nonzero if the gradients overflowed
        assert getattr(self, "grad_scale", None) is None, "call scaler.unscale_ first"
        for group in self.param_groups:
            parameters = list(filter(self.has_gradient, group["params"]))
            if parameters:
                update = self.muon_step if group["kind"] == "muon" else self.adamw_step
                update(group | {"params": parameters, "lr": as_device_scalar(group["lr"], parameters[0])}, found_inf)

    def has_gradient(self, parameter: nn.Parameter) -> bool:
        if parameter.grad is None:
            if dist.is_initialized() and dist.get_world_size() > 1 and not self.cfg.fsdp:  # DDP would wait for it
                raise RuntimeError(f"{self.names[parameter]} gets no gradient. Use it in the loss, or remove it.")
            warnings.warn(f"{self.names[parameter]} gets no gradient, so it is not trained", stacklevel=1)
        return parameter.grad is not None

    def adamw_step(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        parameters, lr, (beta1, beta2) = group["params"], group["lr"], self.cfg.betas
        if parameters[0].device.type == "xla":  # which has no fused kernel, so this is the same update written out
            for weight in parameters:
                state = self.state[weight]
                step = state["step"].add_(1)
                mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**step)
                square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2) / (1 - beta2**step)
                weight.sub_(lr * (mean / (square.sqrt() + 1e-8) + group["weight_decay"] * weight))
            return
        weights, grads = [local(p) for p in parameters], [local(p.grad) for p in parameters]
        means, squares, steps = (
            [local(self.state[p][k]) for p in parameters] for k in ("exp_avg", "exp_avg_sq", "step")
        )
        options = dict(lr=lr, beta1=beta1, beta2=beta2, eps=1e-8, weight_decay=group["weight_decay"], amsgrad=False)
        adamw(weights, grads, means, squares, [], steps, fused=True, found_inf=found_inf, maximize=False, **options)

    def muon_step(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        """Matrices of the same shape are stacked, so that each Newton-Schulz step is one batched matmul."""
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            by_shape[parameter.shape].append(parameter)
        for shape, same in by_shape.items():
            size = max(1, MUON_STACK_ELEMENTS // shape.numel())
            for start in range(0, len(same), size):
                self.muon_update(same[start : start + size], group["lr"], group["weight_decay"], found_inf)

    def muon_update(self, parameters: list[Tensor], lr: Any, weight_decay: float, found_inf: Tensor | None) -> None:
        """SGD with Nesterov momentum, where each matrix's update is orthogonalised before it is applied."""
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        grads: list[Any] = [parameter.grad for parameter in parameters]
        if found_inf is not None:  # an overflowed step must change nothing, and we don't wait for the GPU to find out
            grads = [torch.where(found_inf > 0, momentum, grad) for momentum, grad in zip(momenta, grads, strict=True)]
        torch._foreach_lerp_(momenta, grads, 1 - self.cfg.muon_momentum)
        torch._foreach_lerp_(grads, momenta, self.cfg.muon_momentum)  # torch 2.11's DTensor has only the in-place op
        stacked = torch.stack([whole(grad) for grad in grads])
        rows, columns = stacked.shape[-2:]
        dtype = torch.bfloat16 if self.cfg.muon_bf16 and self.cfg.precision == "bf16" else torch.float32
        tf32 = self.cfg.precision in ("bf16", "fp16")
        updates = orthogonalize_on_all_ranks(stacked.view(-1, rows, columns), dtype, tf32)
        updates = updates.float().reshape(stacked.shape)
        weights = [local(parameter) for parameter in parameters]
        steps = [own_shard(update, parameter) for update, parameter in zip(updates, parameters, strict=True)]
        torch._foreach_mul_(steps, math.sqrt(max(1, rows / columns)))
        if weight_decay:
            torch._foreach_add_(steps, weights, alpha=weight_decay)
        if found_inf is not None:
            torch._foreach_mul_(steps, (1 - found_inf.clamp(max=1)).reshape(()))
        if isinstance(lr, Tensor):  # on XLA, and in a CUDA graph
            steps, lr = [step * lr for step in steps], 1.0
        torch._foreach_add_(weights, steps, alpha=-lr)


def orthogonalize(matrices: Tensor, dtype: torch.dtype, tf32: bool = False) -> Tensor:
    """Newton-Schulz: move the singular values of (count, rows, columns) matrices towards 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # so that x @ x.mT is the smaller of the two squares
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else before
    try:
        for a, b, c in NEWTON_SCHULZ:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    finally:  # a run goes on after an error in a CUDA graph's capture
        torch.backends.cuda.matmul.fp32_precision = before
    return x.mT if tall else x


def orthogonalize_on_all_ranks(matrices: Tensor, dtype: torch.dtype, tf32: bool) -> Tensor:
    """Every rank has the same matrices, so each one orthogonalises a share of them and the results are gathered."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if world_size == 1:
        return orthogonalize(matrices, dtype, tf32)
    shares = F.pad(matrices, (0, 0, 0, 0, 0, -len(matrices) % world_size)).chunk(world_size)
    mine = orthogonalize(shares[dist.get_rank()], dtype, tf32).contiguous()
    gathered = mine.new_empty(world_size, *mine.shape)
    dist.all_gather(list(gathered), mine)
    return gathered.flatten(0, 1)[: len(matrices)]


def as_device_scalar(number: float, like: Tensor) -> Any:
    """XLA can recompile when a Python number changes, so there it becomes a tensor. Elsewhere it stays a number."""
    return torch.tensor([number], dtype=torch.float32).to(like.device)[0] if like.device.type == "xla" else number


# Under FSDP a parameter is a DTensor, and each rank holds some of its rows. On a plain tensor these three do nothing.


def whole(tensor: Any) -> Tensor:
    """An all-gather, so every rank must call it."""
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor


def own_shard(value: Tensor, like: Any) -> Tensor:
    """The rows of the unsharded `value` that this rank holds of `like`."""
    if not hasattr(like, "device_mesh"):
        return value
    start = math.ceil(len(value) / like.device_mesh.size()) * like.device_mesh.get_local_rank()
    return value[start : start + len(local(like))]
