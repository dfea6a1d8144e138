"""Prompts with gaps: an encoder fills their masks, and an encoder-decoder answers."""

import itertools
import re
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from common.errors import UserError, say
from denoise.encoder import Encoder
from denoise.seq2seq import Caches, Seq2Seq
from generate.decoding import pick
from model import KVCache
from runtime.route import varying_lengths
from runtime.weights import check_outputs
from tokenizer import Tokenizer
from tokens.vocabulary import MODES, SENTINEL


@varying_lengths()
def print_filled(
    model: Encoder | Seq2Seq,
    tokenizer: Tokenizer,
    objective: str,
    prompts: list[str],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
) -> None:
    generator = torch.Generator().manual_seed(seed)
    choose = partial(pick, temperature=temperature, top_k=top_k, top_p=top_p, generator=generator)
    rows = [encode(prompt, tokenizer, objective, model.shape.seq_len) for prompt in prompts]
    if isinstance(model, Encoder):
        texts = [tokenizer.decode(fill_masks(model, tokenizer, row, choose)) for row in rows]
    else:
        answers = zip(prompts, answer(model, tokenizer, rows, max_new_tokens, choose), strict=True)
        texts = [f"{prompt}\n{tokenizer.pipeline.decode(ids, skip_special_tokens=False)}" for prompt, ids in answers]
    print("\n---\n".join(texts), flush=True)


def encode(prompt: str, tokenizer: Tokenizer, objective: str, limit: int) -> list[int]:
    """Any spelling of a mask or a sentinel marks a gap. A prompt that has no gap gets one at its end."""
    mask = tokenizer.roles.get("mask_token", "<mask>")
    first, *rest = re.split(rf"\[MASK\]|<mask>|{re.escape(mask)}|{SENTINEL.format('[0-9]+')}", prompt)
    is_open_ended, rest = not rest, rest or [""]
    gaps = map(SENTINEL.format, itertools.count()) if objective in ("t5", "ul2") else itertools.repeat(mask)
    text = first + "".join(gap + part for gap, part in zip(gaps, rest, strict=False))
    if objective == "ul2" and not text.startswith(MODES):
        text = f"{'[S]' if is_open_ended else '[R]'} {text}"
    ids = tokenizer.pipeline.encode(text).ids
    if len(ids) > limit:
        raise UserError(f"a prompt has {len(ids)} tokens, and this model reads {limit} at most. Shorten it.")
    return ids


@torch.inference_mode()
def fill_masks(model: Encoder, tokenizer: Tokenizer, ids: list[int], choose: Callable[..., torch.Tensor]) -> list[int]:
    """From left to right, so that each choice sees the ones before it."""
    device, mask_id = model.frequencies.device, tokenizer.vocab[tokenizer.roles["mask_token"]]
    tokens, specials = torch.tensor([ids], device=device), [tokenizer.vocab[name] for name in tokenizer.special_tokens]
    for place in (place for place, token in enumerate(ids) if token == mask_id):
        hidden = model.encode(tokens, torch.tensor([len(ids)], device=device))[:, place]
        logits = F.linear(hidden, model.head.weight[: tokenizer.vocab_size]).float()
        check_outputs(logits)
        logits[:, specials] = -torch.inf
        tokens[0, place] = int(choose(logits))
        best = zip(*(part.tolist() for part in logits[0].softmax(dim=0).topk(5)), strict=True)
        say("likeliest: " + ", ".join(f"{tokenizer.decode([token]).strip()!r} {share:.0%}" for share, token in best))
    return tokens[0].tolist()


@torch.inference_mode()
def answer(
    model: Seq2Seq,
    tokenizer: Tokenizer,
    rows: list[list[int]],
    max_new_tokens: int,
    choose: Callable[..., torch.Tensor],
) -> list[list[int]]:
    """The decoder's ids for each row, up to its EOS."""
    device, width, eos_id = model.frequencies.device, max(map(len, rows)), tokenizer.eos_id
    lengths = torch.tensor(list(map(len, rows)), device=device)
    memory = model.encode(torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device), lengths)
    n_steps = min(max_new_tokens, model.shape.seq_len)
    caches: list[Caches] = [(KVCache(n_steps), KVCache(width)) for _ in model.decoder.layers]
    written = torch.full((len(rows), 1), eos_id, device=device)
    while written.size(1) <= n_steps and not (written[:, 1:] == eos_id).any(dim=1).all():
        hidden = model.decode(written[:, -1:], memory, lengths, caches)[:, 0]
        logits = F.linear(hidden, model.head.weight[: tokenizer.vocab_size])
        # No target is empty, but a young tied model tends to repeat the EOS that it starts from.
        if written.size(1) == 1:
            logits[:, eos_id] = -torch.inf
        ids = choose(logits)
        written = torch.cat([written, ids[:, None].to(device)], dim=1)
    return [ids[: [*ids, eos_id].index(eos_id)] for ids in written[:, 1:].tolist()]
