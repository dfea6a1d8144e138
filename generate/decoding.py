"""Cached decoding: prompts to a stream of tokens, and tokens to a stream of text."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from common.errors import say
from generate.one_token import one_token_kernels
from model import KVCache, Llama
from runtime.route import scoring_route, varying_lengths
from runtime.weights import check_outputs
from tokenizer import Tokenizer


def pick(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator) -> Tensor:
    """(B, V) logits to (B,) ids."""
    check_outputs(logits.amax(dim=-1))
    if temperature < 1e-30:  # also what fp32 would round to zero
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
    """Each step's new id for every prompt, or None for one that has reached a stop token."""
    device, context = model.frequencies.device, model.shape.seq_len
    generator = torch.Generator().manual_seed(seed)
    texts, running = [list(prompt) for prompt in prompts], [True] * len(prompts)
    caches: list[KVCache] = []
    with one_token_kernels(model), varying_lengths():
        for step in range(max_new_tokens):
            if not caches or caches[0].length == context:
                # Prefill. A full context starts again from its second half: the model never saw further.
                recent = [text[-(context // 2 if caches else context) :] for text in texts]
                width = max(map(len, recent))
                padding = [width - len(text) for text in recent]  # on the left; RoPE sees only distances
                rows = [[0] * n + text for n, text in zip(padding, recent, strict=True)]
                caches = [KVCache(min(context, width + max_new_tokens - step)) for _ in model.layers]
            else:
                rows = [text[-1:] for text in texts]
            mask = padding_mask(padding, caches[0].length, len(rows[0]), device) if any(padding) else None
            # Only a pass over many tokens is bound by arithmetic, which another library may do faster.
            with scoring_route(device, model.shape.dim) if len(rows) * len(rows[0]) >= 128 else nullcontext():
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
    """(B, 1, new, all): causal, and blind to padding, which sees only itself so that its softmax is defined."""
    keys = torch.arange(n_cached + n_new, device=device)
    queries = keys[n_cached:, None]
    return (keys <= queries) & (keys >= torch.tensor(padding, device=device).view(-1, 1, 1, 1)) | (keys == queries)


class TextStream:
    """Turns ids into text as they come, and holds back a character until its last byte is there."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.tokenizer = tokenizer
        self.ids = prompt[-8:]  # a token's spacing depends on the ones before it
        while "\ufffd" in tokenizer.decode(self.ids):  # under byte fallback, half a character spoils those after it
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
    """Each step's new text for every prompt. A character that the token limit cuts short is left out."""
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    if (longest := max(map(len, encoded))) > model.shape.seq_len:
        say(f"warning: a prompt has {longest:,} tokens, and the model reads only the last {model.shape.seq_len:,}")
    streams = [TextStream(tokenizer, ids) for ids in encoded]
    for ids in generate(model, tokenizer, encoded, max_new_tokens, **sampling):
        yield ["" if token is None else stream.add(token) for stream, token in zip(streams, ids, strict=True)]
    yield [stream.pending().rstrip("\ufffd") for stream in streams]


def print_samples(model: Llama, tokenizer: Tokenizer, prompts: list[str], max_new_tokens: int, **sampling: Any) -> None:
    """The first prompt streams as it goes. The others are computed beside it, and follow it."""
    others = prompts[1:]
    print(prompts[0], end="", flush=True)
    for first, *rest in stream_text(model, tokenizer, prompts, max_new_tokens, **sampling):
        print(first, end="", flush=True)
        others = [text + more for text, more in zip(others, rest, strict=True)]
    print("".join(f"\n---\n{text}" for text in others), flush=True)
