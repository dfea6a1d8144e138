"""Decode one token at a time with a KV cache. On a GPU, each step and its sampling replay as one CUDA graph.

Shapes: B rows, V vocabulary size.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from config import MODEL_OPTIONS
from model import KVCache, Llama, ModelConfig
from nanospark.common.errors import say
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.devices import graphs
from nanospark.devices.device import fastest_backends, rows_per_batch, without_cudnn_attention
from nanospark.model_files.forks import fingerprint, probe_model, tiny_copy
from nanospark.model_files.weights import check_outputs

CACHE_VERDICTS: WeakKeyDictionary[Llama, dict[bool, bool]] = WeakKeyDictionary()  # of can_use_cache


def is_denoiser(model: Any) -> bool:
    """Such a model fills masks, and does not continue a prompt."""
    return hasattr(model, "encode")


def sample_ids(logits: Tensor, draws: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """For (B, V) logits: the (B,) ids at which the cumulative probability reaches `draws`, which are in [0, 1)."""
    if temperature < 1e-30:  # fp32 would round anything smaller to zero
        return logits.argmax(dim=-1)
    logits, ids = logits.float(), None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.size(1), logits.size(1)))
    probabilities = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature).softmax(dim=-1)
    if top_p < 1:  # keep the fewest ids that reach top_p
        probabilities[:, 1:] *= probabilities.cumsum(dim=-1)[:, :-1] < top_p
    cumulative = probabilities.cumsum(dim=-1)
    chosen = (cumulative < (1 - draws[:, None]) * cumulative[:, -1:]).sum(dim=-1, keepdim=True)
    return (chosen if ids is None else ids.gather(1, chosen))[:, 0]


def pick(logits: Tensor, generator: torch.Generator, **sampling: Any) -> Tensor:
    """The draws come from the CPU, so that a seed gives the same text on any device."""
    check_outputs(logits.amax(dim=-1))
    return sample_ids(logits, torch.rand(len(logits), generator=generator).to(logits.device), **sampling)


class FixedCache(NamedTuple):
    """A KVCache's buffers, written at a position that is a tensor, and read whole. No shape then changes."""

    keys: Tensor
    values: Tensor
    position: Tensor  # (1,)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)


class CacheRows(NamedTuple):
    """Some rows of a new KVCache, of which the first `length` positions are padding that needs no computing."""

    cache: KVCache
    rows: slice
    n_rows: int  # of the whole cache
    length: int

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache, rows, end = self.cache, self.rows, self.length + keys.size(2)
        if rows.start == 0:
            cache.keys, cache.values = keys.new_zeros(2, self.n_rows, keys.size(1), cache.capacity, keys.size(3))
        cache.keys[rows, :, self.length : end], cache.values[rows, :, self.length : end] = keys, values
        return cache.keys[rows, :, :end], cache.values[rows, :, :end]


def padding_mask(padding: Tensor, positions: Tensor, n_keys: int) -> Tensor:
    """(B, 1, positions, keys): causal, and without the padding. Padding attends to itself, or it would be NaN."""
    keys, queries = torch.arange(n_keys, device=padding.device), positions[:, None]
    return (keys <= queries) & (keys >= padding.view(-1, 1, 1, 1)) | (keys == queries)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def cache_gives_same_logits(config: ModelConfig, n_padding: int) -> bool:
    """Whether this model.py computes with a KV cache, and after left padding, what its forward pass computes.

    As in check_is_causal, we use a tiny fp32 model with large weights, where rounding can't hide a difference.
    """
    tiny, tokens = tiny_copy(config)
    n_padding = min(n_padding, tiny.seq_len - 1)
    tokens = tokens[:, n_padding:]
    padded, length = torch.nn.functional.pad(tokens, (n_padding, 0)), tiny.seq_len
    ends = sorted({max(1, end) for end in (length // 2, length - 2, length - 1, length)})  # two prompts, then steps
    try:
        model, found = probe_model(Llama, tiny), []
        caches = model.new_caches(length)
        for start, end in itertools.pairwise([0, *ends]):
            mask = padding_mask(torch.tensor([n_padding]), torch.arange(start, end), end) if n_padding else None
            found.append(model.logits(model.hidden_states(padded[:, start:end], mask, caches)))
        expected = model(tokens)
        return bool((torch.cat(found, dim=1)[:, n_padding:] - expected).abs().max() <= 0.01 * expected.std())
    except (RuntimeError, IndexError, AssertionError):
        return False


def can_use_cache(model: Llama, is_padded: bool) -> bool:
    verdicts = CACHE_VERDICTS.setdefault(model, {})
    if is_padded not in verdicts:
        verdicts[is_padded] = cache_gives_same_logits(model.config, n_padding=3 * is_padded)
        if not verdicts[is_padded]:
            fault = "a KV cache and padding" if is_padded else "a KV cache"
            say(f"this fork's model gives other logits with {fault}, so it generates without, which is slower")
    return verdicts[is_padded]


def decode_without_cache(
    model: Llama, texts: dict[int, list[int]], n_steps: int, n_ids: int, draw: Callable[[], Tensor], **sampling: Any
) -> Iterator[dict[int, int]]:
    """Like `decode`, with a whole forward pass for each text and token."""
    device, so_far = model.frequencies.device, {row: list(text) for row, text in texts.items()}
    for _ in range(n_steps):
        rows = list(texts)
        if not rows:
            return
        hidden = [model.hidden_states(torch.tensor([so_far[row]], device=device))[:, -1] for row in rows]
        logits = model.logits(torch.cat(hidden))[:, :n_ids]
        check_outputs(logits.amax(dim=-1))
        ids = dict(zip(rows, sample_ids(logits, draw()[rows].to(device), **sampling).tolist(), strict=True))
        for row, token in ids.items():
            so_far[row].append(token)
        yield ids


@torch.inference_mode()
def decode(
    model: Llama,
    caches: list[KVCache],
    texts: dict[int, list[int]],
    n_ids: int,
    draw: Callable[[], Tensor],
    max_new_tokens: int,
    cuda_graphs: bool | None = None,
    **sampling: Any,
) -> Iterator[dict[int, int]]:
    """Add `texts` to the caches, and yield each one's next id, until they are full or after `max_new_tokens`.

    Ids from `n_ids` on are padding. Texts go by their number, which also indexes the random numbers that `draw`
    returns. Remove a text from `texts` when it is finished.
    """
    device, width, rows = model.frequencies.device, max(map(len, texts.values())), list(texts)
    padding = torch.tensor([width - len(texts[row]) for row in rows], device=device)  # RoPE sees only distances
    is_padded = bool(padding.any())
    n_positions = min(caches[0].capacity, caches[0].length + width + max_new_tokens - 1)  # that we will fill

    def next_ids(hidden: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.logits(hidden[:, -1])[:, :n_ids]
        return sample_ids(logits, draws, **sampling), logits.amax(dim=-1)

    def plain_step(tokens: Tensor, start: int, draws: Tensor) -> tuple[Tensor, Tensor]:
        end = start + tokens.size(1)
        mask = padding_mask(padding[: len(rows)], torch.arange(start, end, device=device), end) if is_padded else None
        return next_ids(model.hidden_states(tokens, mask, caches), draws)

    def prefill_in_parts(tokens: Tensor, start: int, draws: Tensor) -> tuple[Tensor, Tensor]:
        """A few rows at a time, which skips most padding and bounds the memory."""
        size, hidden = rows_per_batch(width, device), []
        for part in (slice(first, first + size) for first in range(0, len(rows), size)):
            start = int(padding[part].min())
            views: list[Any] = [CacheRows(cache, part, len(rows), start) for cache in caches]
            mask = padding_mask(padding[part], torch.arange(start, width, device=device), width)
            hidden.append(model.hidden_states(tokens[part, start:], mask, views)[:, -1:].clone())
        return next_ids(torch.cat(hidden), draws)

    def fixed_step(tokens: Tensor, start: Any, draws: Tensor) -> tuple[Tensor, Tensor]:
        position = torch.as_tensor(start, device=device).view(1)
        fixed: list[Any] = [
            FixedCache(cache.keys[:, :, :n_positions], cache.values[:, :, :n_positions], position) for cache in caches
        ]
        mask = padding_mask(padding, position, n_positions)
        return next_ids(model.hidden_states(tokens, mask, fixed, positions=position), draws)

    def run(step: Callable[..., Any], tokens: Tensor) -> tuple[Tensor, dict[int, int]]:
        start = caches[0].length
        # Only a pass over many tokens is compute-bound, so only then is a faster matmul library worth it.
        with fastest_backends(device, model.config.dim) if tokens.numel() >= 128 else nullcontext():
            ids, largest = step(tokens, start, draw()[rows].to(device))
        check_outputs(largest)
        for cache in caches:
            cache.length = start + tokens.size(1)
        return ids[:, None], {row: token for row, token in zip(rows, ids.tolist(), strict=True) if row in texts}

    def drop_finished(tokens: Tensor) -> Tensor:
        """The last row takes a finished row's place, so that only one row of the caches is copied."""
        for place in reversed([place for place, row in enumerate(rows) if row not in texts]):
            for per_row in (padding, tokens, *(x for cache in caches for x in (cache.keys, cache.values))):
                per_row[place] = per_row[len(rows) - 1]
            rows[place] = rows[-1]
            rows.pop()
        for cache in caches if len(rows) < len(tokens) else ():
            cache.keys, cache.values = cache.keys[: len(rows)], cache.values[: len(rows)]
        return tokens[: len(rows)]

    # A fork's attention may work out its position from the number of keys, which a fixed cache would get wrong.
    use_graph = graphs.wants_graphs(cuda_graphs, device) and not (MODEL_OPTIONS or fingerprint(Llama, model.config))
    with without_cudnn_attention(), graphs.own_stream(device, use_graph):
        if not can_use_cache(model, is_padded):
            yield from decode_without_cache(model, texts, n_positions - width + 1, n_ids, draw, **sampling)
            return
        left_padded = [[0] * (width - len(text)) + text for text in texts.values()]
        prefill = prefill_in_parts if len(rows) > rows_per_batch(width, device) else plain_step
        tokens, ids = run(prefill, torch.tensor(left_padded, device=device))
        yield ids
        for cache in caches if use_graph else ():  # masked keys still reach the kernel, so they must not be NaN
            cache.keys[:, :, cache.length : n_positions] = cache.values[:, :, cache.length : n_positions] = 0
        step = graphs.Graphed(fixed_step, device) if use_graph else plain_step
        while texts and caches[0].length < n_positions:
            tokens, ids = run(step, tokens if use_graph else drop_finished(tokens))  # a graph's shapes are fixed
            yield ids


def generate(
    model: Llama,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    max_new_tokens: int,
    seed: int = 0,
    should_stop: Callable[[int, int], bool] = lambda row, token: False,
    **sampling: Any,
) -> Iterator[list[int | None]]:
    """For each step, yield the new id of every prompt, or None from its stop token on."""
    context, n_left = model.config.seq_len, max_new_tokens
    draw = partial(torch.rand, len(prompts), generator=torch.Generator().manual_seed(seed))
    texts = {row: prompt[-context:] for row, prompt in enumerate(prompts)}
    while n_left and texts:
        caches = model.new_caches(min(context, max(map(len, texts.values())) + n_left - 1))
        for ids in decode(model, caches, texts, tokenizer.vocab_size, draw, n_left, **sampling):
            for row, token in ids.items():
                texts[row].append(token)
                if token in tokenizer.stop_ids or should_stop(row, token):
                    del texts[row]
            n_left -= 1
            if texts:
                yield [ids[row] if row in texts else None for row in range(len(prompts))]
        # A text that has filled the context goes on from its second half. The others keep all of theirs.
        texts = {row: text[-(context // 2) :] if len(text) > context else text for row, text in texts.items()}


def text_stream(tokenizer: Tokenizer, prompt: list[int]) -> Callable[[int], str]:
    """A function from each new id to its text. It holds back a multi-byte character until that is complete."""
    stream = DecodeStream(list(prompt), skip_special_tokens=True)

    def add(token: int) -> str:
        nonlocal stream
        try:
            return stream.step(tokenizer.pipeline, token) or ""
        except Exception:  # under byte fallback, bytes that form no character garble the text that was already shown
            stream = DecodeStream(tokenizer.encode("."), skip_special_tokens=True)
            return "\ufffd" + (stream.step(tokenizer.pipeline, token) or "")

    return add
