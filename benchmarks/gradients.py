"""Compare one step's gradients from the real train.py with plain fp32 on the CPU, tensor by tensor.

A wrong kernel hardly changes the loss, but it does change the gradients. With a learning rate and a beta1 of zero,
AdamW's first moment in a checkpoint is the last step's gradient. So we need no hook in the loop, and we see the
gradients after DDP or FSDP has reduced them.
"""

import contextlib
import io
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import train
from benchmarks.common import overridden, python
from nanospark.common.model_folder import checkpoints_in
from nanospark.model_files.weights import read_tensors
from nanospark.training.named_state import distributed_checkpoint

# Several steps, so that CUDA graphs are replayed and fp16's scale has settled. Large weights sharpen attention.
NO_UPDATES = ["--optimizer=adamw", "--lr=0", "--embedding_lr=0", "--betas=(0,0.9)", "--grad_clip=0", "--max_steps=14"]
NO_UPDATES += ["--init_std=0.15", "--zero_init_outputs=False"]
PLAIN = ["--device=cpu", "--precision=fp32", "--compile=False", "--fsdp=False"]


def train_with(flags: Sequence[str], n_ranks: int = 0) -> None:
    """A GPU run gets its own process, because after a CUDA error every later call in that process fails."""
    if n_ranks:
        python("-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={n_ranks}", "train.py", *flags)
    elif torch.cuda.is_available() and "--device=cpu" not in flags:
        python("train.py", *flags)
    else:
        with contextlib.redirect_stderr(io.StringIO()):
            train.main(overridden(flags))


def plain_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Attention on (B, H, T, K), written out without SDPA."""
    group = queries.size(1) // keys.size(1)
    scores = queries @ keys.repeat_interleave(group, 1).mT * queries.size(3) ** -0.5
    if is_causal:
        mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ values.repeat_interleave(group, 1)


def plain_grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    groups = itertools.pairwise([0, *ends.tolist()])
    return torch.cat([x[start:end] @ matrix for (start, end), matrix in zip(groups, matrices, strict=True)])


def unchunked_loss(loss_fn: Callable[..., Tensor], parameters: Any, vocab_size: int, *per_token: Tensor) -> Tensor:
    return loss_fn(*per_token)


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Replace everything in fused.py with plain PyTorch, whose gradients come from an ordinary backward pass."""
    with (
        # This comes first: it may import that module, which must not pick up the patched fused.chunked_loss.
        patch("nanospark.objectives.denoise.objectives.chunked_loss", unchunked_loss),
        patch("fused.chunked_loss", unchunked_loss),
        patch("fused.attention", plain_attention),
        patch("moe.grouped_matmul", plain_grouped_matmul),
    ):
        yield


def gradients_in(out_dir: Path, like: dict[str, Tensor]) -> dict[str, Tensor]:
    checkpoint = checkpoints_in(out_dir)[0]
    if (checkpoint / "optimizer").is_dir():
        found = {name: torch.empty_like(x) for name, x in like.items()}
        distributed_checkpoint("load", found, checkpoint / "optimizer")
        return found
    return {name: x.clone() for name, x in read_tensors(checkpoint / "optimizer.safetensors") if name.endswith("_avg")}


def worst_gradient(flags: Sequence[str], n_ranks: int = 0) -> tuple[float, str]:
    """The largest relative error of any tensor's gradient, and that tensor's name."""
    with tempfile.TemporaryDirectory() as folder:
        plain, fast = Path(folder) / "plain", Path(folder) / "fast"
        with plain_kernels():
            train_with([*flags, *NO_UPDATES, *PLAIN, f"--out_dir={plain}"])
        train_with([*flags, *NO_UPDATES, f"--out_dir={fast}"], n_ranks)
        expected = gradients_in(plain, {})
        found = gradients_in(fast, expected)
    errors = {name: (found[name] - x).norm() / x.norm().clamp(min=1e-12) for name, x in expected.items()}
    return max((error.nan_to_num(math.inf).item(), name.removesuffix(".exp_avg")) for name, error in errors.items())
