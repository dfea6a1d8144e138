"""Fill the masks of a prompt with a denoising model."""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import KVCache
from nanospark.common.errors import UserError, say
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.devices.device import without_cudnn_attention
from nanospark.inference.decoding import pick
from nanospark.model_files.weights import check_outputs
from nanospark.objectives.denoise.models import Caches, Encoder, Seq2Seq
from nanospark.objectives.denoise.vocabulary import MODES, SENTINEL


@without_cudnn_attention()
def print_filled(
    model: Any, tokenizer: Tokenizer, prompts: list[str], max_new_tokens: int, seed: int = 0, **sampling: Any
) -> None:
    choose = partial(pick, generator=torch.Generator().manual_seed(seed), **sampling)
    rows = [encode(prompt, tokenizer, model.objective, model.config.seq_len) for prompt in prompts]
    if isinstance(model, Encoder):
        texts = [tokenizer.decode(fill_masks(model, tokenizer, row, choose)) for row in rows]
    else:
        answers = zip(prompts, decode_answers(model, tokenizer, rows, max_new_tokens, choose), strict=True)
        texts = [f"{prompt}\n{tokenizer.pipeline.decode(ids, skip_special_tokens=False)}" for prompt, ids in answers]
    print("\n---\n".join(texts), flush=True)


def encode(prompt: str, tokenizer: Tokenizer, objective: str, limit: int) -> list[int]:
    """[MASK], <mask> and sentinels all mark a gap to fill. A prompt without one gets one at its end."""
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
def fill_masks(model: Encoder, tokenizer: Tokenizer, ids: list[int], choose: Callable[..., Tensor]) -> list[int]:
    """Fill the masks from left to right, so that each prediction sees the earlier ones."""
    device, mask_id = model.frequencies.device, tokenizer.vocab[tokenizer.roles["mask_token"]]
    tokens, specials = torch.tensor([ids], device=device), [tokenizer.vocab[name] for name in tokenizer.special_tokens]
    for position in (position for position, token in enumerate(ids) if token == mask_id):
        hidden = model.encode(tokens, torch.tensor([len(ids)], device=device))[:, position]
        logits = F.linear(hidden, model.head.weight[: tokenizer.vocab_size]).float()
        check_outputs(logits)
        logits[:, specials] = -torch.inf
        tokens[0, position] = int(choose(logits))
        best = zip(*(part.tolist() for part in logits[0].softmax(dim=0).topk(5)), strict=True)
        say("likeliest: " + ", ".join(f"{tokenizer.decode([token]).strip()!r} {share:.0%}" for share, token in best))
    return tokens[0].tolist()


@torch.inference_mode()
def decode_answers(
    model: Seq2Seq, tokenizer: Tokenizer, rows: list[list[int]], max_new_tokens: int, choose: Callable[..., Tensor]
) -> list[list[int]]:
    """The decoder's ids for each row, up to its EOS."""
    device, width, eos_id = model.frequencies.device, max(map(len, rows)), tokenizer.eos_id
    lengths = torch.tensor(list(map(len, rows)), device=device)
    memory = model.encode(torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device), lengths)
    n_steps = min(max_new_tokens, model.config.seq_len)
    caches: list[Caches] = [(KVCache(n_steps), KVCache(width)) for _ in model.decoder.layers]
    generated = torch.full((len(rows), 1), eos_id, device=device)
    while generated.size(1) <= n_steps and not (generated[:, 1:] == eos_id).any(dim=1).all():
        hidden = model.decode(generated[:, -1:], memory, lengths, caches)[:, 0]
        logits = F.linear(hidden, model.head.weight[: tokenizer.vocab_size])
        # No target is empty, but an undertrained tied model tends to repeat the EOS that it starts from.
        if generated.size(1) == 1:
            logits[:, eos_id] = -torch.inf
        ids = choose(logits)
        generated = torch.cat([generated, ids[:, None].to(device)], dim=1)
    return [ids[: [*ids, eos_id].index(eos_id)] for ids in generated[:, 1:].tolist()]
