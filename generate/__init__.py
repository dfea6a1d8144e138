"""Open a model and let it write. In Python:

model, tokenizer = load("out/quickstart")
print(complete(model, tokenizer, "import os", max_new_tokens=20))
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.errors import UserError
from common.moved import keep_old_names
from generate.decoding import print_samples, stream_text
from model import Llama
from pretrained.hf_config import objective_of
from pretrained.models import load_model
from tokenizer import Tokenizer


def load(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Any, Tokenizer]:
    """The model and the tokenizer of a model folder, a hub id, a checkpoint or a run's out_dir."""
    if objective_of(name) == "causal":
        return load_model(name, device, dtype)
    from denoise.folders import load_denoiser

    return load_denoiser(name, device, dtype)


def complete(model: Llama, tokenizer: Tokenizer, prompt: str, max_new_tokens: int = 200, **sampling: Any) -> str:
    """What a causal model writes after the prompt. `sampling` takes temperature, top_k, top_p and seed."""
    if hasattr(model, "encode"):
        raise UserError("only a causal model continues a prompt. sample.py lets this one fill gaps.")
    return "".join(texts[0] for texts in stream_text(model, tokenizer, [prompt], max_new_tokens, **sampling))


def open_sampler(name: str | Path, device: torch.device, dtype: torch.dtype = torch.float32) -> Callable[..., None]:
    """A function that prints samples, of the prompts, `max_new_tokens` and the keys of `generate`."""
    device = torch.device("cpu") if device.type == "xla" else device  # which would compile each new length
    if (objective := objective_of(name)) == "causal":
        return partial(print_samples, *load(name, device, dtype))
    from generate.gaps import print_filled

    return partial(print_filled, *load(name, device, dtype), objective)


keep_old_names(__name__)
