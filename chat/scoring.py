"""Measure a model's loss on the answers in conversations, as validation does during training."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from tqdm import tqdm

from chat.template import Template, default_template, for_chat
from common.errors import UserError, say
from corpus.records import Document
from corpus.sources import conversations_in
from fused import chunk_tokens
from model import Llama
from pretrained.weights import check_outputs
from runtime.device import fastest_backends
from tokenizer import Tokenizer
from tokens.data_folder import OFFSET, DataFolder

Sequences = Iterator[tuple[np.ndarray, np.ndarray]]  # token ids, and the loss mask, which is True in the answers


def encode_corpus(batches: Iterable[list[Document]], tokenizer: Tokenizer) -> Sequences:
    """A base model that has ChatML's tokens but no template is scored with ChatML, as it would be trained."""
    with_template = for_chat(tokenizer)
    template = Template(with_template if with_template.vocab_size == tokenizer.vocab_size else tokenizer)
    return (each for batch in batches for chat in conversations_in(batch) for each in template.encode(chat))


def read_val_split(folder: DataFolder, tokenizer: Tokenizer, limit: int | None) -> Sequences:
    if default_template(for_chat(tokenizer)) != default_template(folder.tokenizer):
        raise UserError(f"{folder.path} was prepared with another chat template. Score the original file instead.")
    ends, edges = (np.fromfile(folder.path / f"val.{kind}", OFFSET).astype(np.int64) for kind in ("docs", "answers"))
    ids = np.memmap(folder.path / "val.bin", folder.dtype, mode="r")
    for start, end in zip([0, *ends], ends[:limit], strict=False):
        yield ids[start:end].astype(np.int64), np.searchsorted(edges, np.arange(start, end), "right") % 2 == 1


@torch.inference_mode()
def score_answers(model: Llama, tokenizer: Tokenizer, conversations: Sequences, seq_len: int) -> dict[str, float]:
    device, total = model.frequencies.device, 0.0
    size, n_targets, n_bytes, n_cut = chunk_tokens(model.config.vocab_size, device.type), 0, 0, 0
    with fastest_backends(device, model.config.dim):
        for ids, mask in tqdm(conversations, unit=" conversations", leave=False, delay=2):
            ends = np.flatnonzero(mask & ~np.append(mask[1:], False)) + 1  # of the answers
            n_cut += ends[-1] > seq_len + 1
            if length := ends[ends <= seq_len + 1].max(initial=0):
                positions, row = np.flatnonzero(mask[1:length]), torch.tensor(ids[:length], device=device)
                hidden = model.hidden_states(row[None, :-1])[0, positions]
                chunks = zip(hidden.split(size), row[positions + 1].split(size), strict=True)
                total += float(sum(model.validation_loss(x, targets) for x, targets in chunks))
                n_targets += len(positions)
                n_bytes += int(tokenizer.token_bytes[ids[positions + 1]].sum())
    if not n_targets:
        raise UserError(f"no conversation has an answer that ends within {seq_len:,} tokens.")
    if n_cut:
        say(f"warning: {n_cut:,} conversations are cut at a turn, or left out, to fit {seq_len:,} tokens")
    check_outputs(torch.tensor(loss := total / n_targets))
    perplexity, bits_per_byte = math.exp(min(loss, 700)), total / math.log(2) / max(n_bytes, 1)
    return dict(loss=loss, perplexity=perplexity, bits_per_byte=bits_per_byte, tokens=n_targets, bytes=n_bytes)
