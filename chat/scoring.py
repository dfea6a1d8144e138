"""A model's loss on the answers of some conversations, as training validates them."""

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

Encoded = Iterator[tuple[np.ndarray, np.ndarray]]  # each conversation's ids, and True for those that are scored


def of_corpus(batches: Iterable[list[Document]], tokenizer: Tokenizer) -> Encoded:
    """A base that has ChatML's tokens but no template is scored as it would be trained."""
    chatting = for_chat(tokenizer)
    template = Template(chatting if chatting.vocab_size == tokenizer.vocab_size else tokenizer)
    return (each for documents in batches for each in template.encode(conversations_in(documents)))


def of_folder(folder: DataFolder, tokenizer: Tokenizer, limit: int | None) -> Encoded:
    if default_template(for_chat(tokenizer)) != default_template(folder.tokenizer):
        raise UserError(f"{folder.path} was rendered with another chat template. Score the conversations themselves.")
    ends, edges = (np.fromfile(folder.path / f"val.{kind}", OFFSET).astype(np.int64) for kind in ("docs", "answers"))
    ids = np.memmap(folder.path / "val.bin", folder.dtype, mode="r")
    for start, end in zip([0, *ends], ends[:limit], strict=False):
        yield ids[start:end].astype(np.int64), np.searchsorted(edges, np.arange(start, end), "right") % 2 == 1


@torch.inference_mode()
def score_answers(model: Llama, tokenizer: Tokenizer, conversations: Encoded, seq_len: int) -> dict[str, float]:
    device, total = model.frequencies.device, 0.0
    size, n_targets, n_bytes, n_cut = chunk_tokens(model.config.vocab_size, device.type), 0, 0, 0
    with fastest_backends(device, model.config.dim):
        for ids, scored in tqdm(conversations, unit=" conversations", leave=False, delay=2):
            ends = np.flatnonzero(scored & ~np.append(scored[1:], False)) + 1
            n_cut += ends[-1] > seq_len + 1
            if length := ends[ends <= seq_len + 1].max(initial=0):
                places, row = np.flatnonzero(scored[1:length]), torch.tensor(ids[:length], device=device)
                hidden = model.hidden_states(row[None, :-1])[0, places]
                chunks = zip(hidden.split(size), row[places + 1].split(size), strict=True)
                total += float(sum(model.validation_loss(x, targets) for x, targets in chunks))
                n_targets += len(places)
                n_bytes += int(tokenizer.token_bytes[ids[places + 1]].sum())
    if not n_targets:
        raise UserError(f"no conversation has an answer that ends within {seq_len:,} tokens.")
    if n_cut:
        say(f"warning: {n_cut:,} conversations are cut at a turn, or left out, to fit {seq_len:,} tokens")
    check_outputs(torch.tensor(loss := total / n_targets))
    figures = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": total / math.log(2) / max(n_bytes, 1),
    }
    return figures | {"tokens": n_targets, "bytes": n_bytes}
