"""Generate text with a KV cache. In Python:

model, tokenizer = load("out/quickstart")
print(complete(model, tokenizer, "import os", max_new_tokens=20))
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError, say
from common.model_folder import newest_model
from model import KVCache, Llama
from pretrained.hf_config import objective_of
from pretrained.models import load_model
from pretrained.weights import check_outputs
from runtime.device import fastest_backends, without_cudnn_attention
from tokenizer import Tokenizer


def load(
    name: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Any, Tokenizer]:
    """The model and the tokenizer of a model folder, a hub id, a checkpoint or a run's out_dir."""
    if objective_of(name := newest_model(name)) == "causal":
        return load_model(name, device, dtype)
    from denoise.folders import load_denoiser

    return load_denoiser(name, device, dtype)


def complete(model: Llama, tokenizer: Tokenizer, prompt: str, max_new_tokens: int = 200, **sampling: Any) -> str:
    """The text that a causal model generates after the prompt. `sampling` takes temperature, top_k, top_p and seed."""
    if hasattr(model, "encode"):
        raise UserError("only a causal model continues a prompt. Use sample.py to fill masks with this one.")
    return "".join(texts[0] for texts in stream_text(model, tokenizer, [prompt], max_new_tokens, **sampling))


def open_sampler(name: str | Path, device: torch.device, dtype: torch.dtype = torch.float32) -> Callable[..., None]:
    """Load a model, and return a function of (prompts, max_new_tokens, **sampling) that prints samples."""
    device = torch.device("cpu") if device.type == "xla" else device  # XLA would recompile for every length
    name = newest_model(name)
    if (objective := objective_of(name)) == "causal":
        return partial(print_samples, *load(name, device, dtype))
    from denoise.inference import print_filled

    return partial(print_filled, *load(name, device, dtype), objective)


def pick(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator) -> Tensor:
    """Sample (B,) ids from (B, V) logits."""
    check_outputs(logits.amax(dim=-1))
    if temperature < 1e-30:  # fp32 would round anything smaller to zero
        return logits.argmax(dim=-1)
    logits = logits.float().cpu()  # the same seed then gives the same draws on any device
    ranked, ids = logits.topk(min(top_k or logits.size(1), logits.size(1)))
    probabilities = ((ranked - ranked[:, :1]) / temperature).softmax(dim=-1)
    if top_p < 1:  # keep the fewest ids that reach top_p
        probabilities[:, 1:] *= probabilities.cumsum(dim=-1)[:, :-1] < top_p
    return ids.gather(1, torch.multinomial(probabilities, 1, generator=generator))[:, 0]


@torch.inference_mode()
def generate(
    model: Llama,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[list[int | None]]:
    """For each step, yield the new id of every prompt, or None if that prompt has reached a stop token."""
    device, context = model.frequencies.device, model.config.seq_len
    generator = torch.Generator().manual_seed(seed)
    texts, running = [list(prompt) for prompt in prompts], [True] * len(prompts)
    caches: list[KVCache] = []
    with one_token_kernels(model), without_cudnn_attention():
        for step in range(max_new_tokens):
            if not caches or caches[0].length == context:
                # Prefill. The model can't go past its context, so when that is full we restart from its second half.
                recent = [text[-(context // 2 if caches else context) :] for text in texts]
                width = max(map(len, recent))
                padding = [width - len(text) for text in recent]  # on the left; RoPE depends only on distances
                rows = [[0] * n + text for n, text in zip(padding, recent, strict=True)]
                caches = [KVCache(min(context, width + max_new_tokens - step)) for _ in model.layers]
            else:
                rows = [text[-1:] for text in texts]
            mask = padding_mask(padding, caches[0].length, len(rows[0]), device) if any(padding) else None
            # Only a pass over many tokens is compute-bound, so only then is a faster matmul library worth it.
            with fastest_backends(device, model.config.dim) if len(rows) * len(rows[0]) >= 128 else nullcontext():
                hidden = model.hidden_states(torch.tensor(rows, device=device), mask, caches)
            logits = model.logits(hidden[:, -1])[:, : tokenizer.vocab_size]  # never the vocabulary's padding
            ids = pick(logits, temperature, top_k, top_p, generator).tolist()
            running = [going and token not in tokenizer.stop_ids for going, token in zip(running, ids, strict=True)]
            if not any(running):
                return
            for text, token in zip(texts, ids, strict=True):
                text.append(token)
            yield [token if going else None for going, token in zip(running, ids, strict=True)]


def padding_mask(padding: list[int], n_cached: int, n_new: int, device: torch.device) -> Tensor:
    """(B, 1, new, all): causal, with padding masked. Padding attends to itself, or its softmax would be NaN."""
    keys = torch.arange(n_cached + n_new, device=device)
    queries = keys[n_cached:, None]
    return (keys <= queries) & (keys >= torch.tensor(padding, device=device).view(-1, 1, 1, 1)) | (keys == queries)


class TextStream:
    """Decodes ids as they arrive, and holds back a multi-byte character until it is complete."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.tokenizer = tokenizer
        self.ids = prompt[-8:]  # a token's spacing depends on the ones before it
        while "\ufffd" in tokenizer.decode(self.ids):  # under byte fallback, half a character garbles the next ones
            self.ids = self.ids[1:]
        self.n_shown = len(self.ids)

    def add(self, token: int) -> str:
        self.ids.append(token)
        text = self.pending()
        if not text or text.endswith("\ufffd"):
            return ""
        self.ids = self.ids[self.n_shown :]
        self.n_shown = len(self.ids)
        return text

    def pending(self) -> str:
        text, shown = self.tokenizer.decode(self.ids), self.tokenizer.decode(self.ids[: self.n_shown])
        return text[len(shown) :] if text.startswith(shown) else self.tokenizer.decode(self.ids[self.n_shown :])


def stream_text(
    model: Llama, tokenizer: Tokenizer, prompts: list[str], max_new_tokens: int, **sampling: Any
) -> Iterator[list[str]]:
    """For each step, yield the new text of every prompt. A character that the token limit cuts short is left out."""
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    if (longest := max(map(len, encoded))) > model.config.seq_len:
        say(f"warning: a prompt has {longest:,} tokens, and the model reads only the last {model.config.seq_len:,}")
    streams = [TextStream(tokenizer, ids) for ids in encoded]
    for ids in generate(model, tokenizer, encoded, max_new_tokens, **sampling):
        yield ["" if token is None else stream.add(token) for stream, token in zip(streams, ids, strict=True)]
    yield [stream.pending().rstrip("\ufffd") for stream in streams]


def print_samples(model: Llama, tokenizer: Tokenizer, prompts: list[str], max_new_tokens: int, **sampling: Any) -> None:
    """Stream the first prompt's text. The others run in the same batch, and are printed after it."""
    others = prompts[1:]
    print(prompts[0], end="", flush=True)
    for first, *rest in stream_text(model, tokenizer, prompts, max_new_tokens, **sampling):
        print(first, end="", flush=True)
        others = [text + more for text, more in zip(others, rest, strict=True)]
    print("".join(f"\n---\n{text}" for text in others), flush=True)


def parallel_matvec(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """A faster F.linear(x, weight) for a single token on a CPU.

    torch runs a matrix-vector multiply on one thread. Viewed as a bmm over blocks of rows, it uses all of them.
    """
    n_out, n_in = weight.shape
    n_blocks = math.gcd(n_out, 2 ** math.ceil(math.log2(max(2, torch.get_num_threads()))))
    blocks, column = weight.detach().view(n_blocks, -1, n_in), ((n_blocks, n_in, 1), (0, 1, n_in))

    def matvec(x: Tensor) -> Tensor:
        if x.numel() != n_in or not x.is_cpu:
            return F.linear(x, weight)
        return torch.bmm(blocks, x.contiguous().as_strided(*column)).view(*x.shape[:-1], n_out)

    return matvec


@contextmanager
def one_token_kernels(model: Llama) -> Iterator[None]:
    """Inside this block, every plain fp32 nn.Linear on the CPU uses `parallel_matvec`."""
    layers: list[Any] = [module for module in model.modules() if type(module) is nn.Linear and module.bias is None]
    for layer in layers:
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            vars(layer)["forward"] = parallel_matvec(layer.weight)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
