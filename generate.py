"""Generate text with a KV cache. In Python:

model, tokenizer = load("out/quickstart")
print(complete(model, tokenizer, "import os", max_new_tokens=20))
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from model import Llama
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import newest_model
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.inference.decoding import generate, is_denoiser, text_stream
from nanospark.model_files.hf_config import objective_of
from nanospark.objectives.choose import objective_named


def load(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Any, Tokenizer]:
    """The model and the tokenizer of a model folder, a hub id, a checkpoint or a run's out_dir."""
    name = newest_model(name)
    return objective_named(objective_of(name)).load(name, device, dtype)


def complete(model: Llama, tokenizer: Tokenizer, prompt: str, max_new_tokens: int = 200, **sampling: Any) -> str:
    """The text that a causal model generates after the prompt. `sampling` takes temperature, top_k, top_p and seed."""
    if is_denoiser(model):
        raise UserError("only a causal model continues a prompt. Use sample.py to fill masks with this one.")
    return "".join(texts[0] for texts in stream_text(model, tokenizer, [prompt], max_new_tokens, **sampling))


def stream_text(
    model: Llama, tokenizer: Tokenizer, prompts: list[str], max_new_tokens: int, **sampling: Any
) -> Iterator[list[str]]:
    """For each step, yield the new text of every prompt. A character that the token limit cuts short is left out."""
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    longest = max(map(len, encoded))
    if longest > model.config.seq_len:
        say(f"warning: a prompt has {longest:,} tokens, and the model reads only the last {model.config.seq_len:,}")
    streams = [text_stream(tokenizer, ids) for ids in encoded]
    for ids in generate(model, tokenizer, encoded, max_new_tokens, **sampling):
        yield ["" if token is None else stream(token) for stream, token in zip(streams, ids, strict=True)]


def print_samples(
    model: Any,
    tokenizer: Tokenizer,
    prompts: list[str],
    max_new_tokens: int,
    cuda_graphs: bool | None = None,
    **sampling: Any,
) -> None:
    """Stream the first prompt's text. The others run in the same batch, and are printed after it."""
    if is_denoiser(model):  # it never decodes with a CUDA graph
        from nanospark.inference.denoisers import print_filled

        return print_filled(model, tokenizer, prompts, max_new_tokens, **sampling)
    others = prompts[1:]
    print(prompts[0], end="", flush=True)
    for first, *rest in stream_text(model, tokenizer, prompts, max_new_tokens, cuda_graphs=cuda_graphs, **sampling):
        print(first, end="", flush=True)
        others = [text + more for text, more in zip(others, rest, strict=True)]
    print("".join(f"\n---\n{text}" for text in others), flush=True)
