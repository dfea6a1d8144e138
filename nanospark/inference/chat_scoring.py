"""Measure a model's loss on the answers in conversations, as validation does during training."""

from collections.abc import Iterable, Iterator

import numpy as np

from model import IGNORE, Llama
from nanospark.common.errors import UserError, say
from nanospark.inference.tasks.likelihood import Batches, loss_scores, summed_loss
from nanospark.text_readers.records import Document
from nanospark.text_readers.sources import conversations_in
from nanospark.token_files.chat_template import Template, default_template, for_chat
from nanospark.token_files.data_folder import OFFSET, DataFolder
from tokenizer import Tokenizer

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


def score_answers(model: Llama, tokenizer: Tokenizer, conversations: Sequences, seq_len: int) -> dict[str, float]:
    n_bytes = n_cut = 0

    def batches() -> Batches:
        """One conversation each, up to the end of its last answer that fits."""
        nonlocal n_bytes, n_cut
        for ids, mask in conversations:
            ends = np.flatnonzero(mask & ~np.append(mask[1:], False)) + 1  # of the answers
            n_cut += ends[-1] > seq_len + 1
            if length := ends[ends <= seq_len + 1].max(initial=0):
                targets, is_scored = ids[1:length], mask[1:length]
                n_bytes += int(tokenizer.token_bytes[targets[is_scored]].sum())
                yield ids[None, : length - 1], np.where(is_scored, targets, IGNORE)

    total, n_targets = summed_loss(model, batches())
    if not n_targets:
        raise UserError(f"no conversation has an answer that ends within {seq_len:,} tokens.")
    if n_cut:
        say(f"warning: {n_cut:,} conversations are cut at a turn, or left out, to fit {seq_len:,} tokens")
    return loss_scores(total, n_targets, n_bytes)
