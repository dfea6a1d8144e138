"""One step's gradients from the real train.py, tensor by tensor, against plain fp32 on the CPU.

A loss hardly moves when a kernel is wrong, and a gradient does. With no rate and no momentum, the first moment in a
run's checkpoint is its last step's gradient, so this needs no hook in the loop and sees what DDP and FSDP reduced.
"""

import contextlib
import io
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

import train
from benchmarks.common import python
from common.model_folder import checkpoints_in
from pretrained.weights import read_tensors
from runtime.attention import plain_attention
from runtime.grouped import plain_grouped_matmul
from training.checkpoint import sharded

# Several steps, so that CUDA graphs are replayed and fp16's scale has settled. Large weights sharpen attention.
STILL = ["--optimizer=adamw", "--lr=0", "--embedding_lr=0", "--betas=(0,0.9)", "--grad_clip=0", "--max_steps=8"]
STILL += ["--init_std=0.15", "--zero_init_outputs=False"]
PLAIN = ["--device=cpu", "--precision=fp32", "--compile=False", "--fsdp=False", "--fast_paths=False"]


def train_with(flags: Sequence[str], n_ranks: int = 0) -> None:
    """On a GPU in a process of its own, since a fault there spoils every later call."""
    if n_ranks:
        python("-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={n_ranks}", "train.py", *flags)
    elif torch.cuda.is_available() and "--device=cpu" not in flags:
        python("train.py", *flags)
    else:
        with contextlib.redirect_stderr(io.StringIO()):
            train.main(list(flags))


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    with (
        patch("model.attention", plain_attention),
        patch("denoise.models.attention", plain_attention),
        patch("moe.grouped_matmul", plain_grouped_matmul),
        patch("model.has_plain_loss", lambda _: False),
    ):
        yield


def gradients_in(out_dir: Path, like: dict[str, Tensor]) -> dict[str, Tensor]:
    checkpoint = checkpoints_in(out_dir)[0]
    if (checkpoint / "optimizer").is_dir():
        sharded("load", found := {name: torch.empty_like(x) for name, x in like.items()}, checkpoint / "optimizer")
        return found
    return {name: x.clone() for name, x in read_tensors(checkpoint / "optimizer.safetensors") if name.endswith("_avg")}


def worst_gradient(flags: Sequence[str], n_ranks: int = 0) -> tuple[float, str]:
    """The largest error of any tensor, as a share of its own norm, and that tensor's name."""
    with tempfile.TemporaryDirectory() as folder:
        plain, fast = Path(folder) / "plain", Path(folder) / "fast"
        with plain_kernels():
            train_with([*flags, *STILL, *PLAIN, f"--out_dir={plain}"])
        train_with([*flags, *STILL, f"--out_dir={fast}"], n_ranks)
        expected = gradients_in(plain, {})
        found = gradients_in(fast, expected)
    errors = {name: (found[name] - x).norm() / x.norm().clamp(min=1e-12) for name, x in expected.items()}
    return max((error.nan_to_num(math.inf).item(), name.removesuffix(".exp_avg")) for name, error in errors.items())
