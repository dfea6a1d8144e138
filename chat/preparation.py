"""What prepare.py does otherwise for conversations: their tokenizer has a template, and they are encoded through it."""

from pathlib import Path

import numpy as np

from chat.template import Template, for_chat
from common.errors import UserError
from config import Config
from corpus.records import Document
from corpus.sources import SplitCorpus, conversations_in
from corpus.tokenizer_training import sample_texts
from tokenizer import Tokenizer, load_tokenizer, tokenizer_for_folder, train_tokenizer
from tokens.bin_writer import Encoded


def tokenizer_for_chat_folder(cfg: Config, folder: Path, named: Tokenizer | None) -> Tokenizer:
    if cfg.max_doc_tokens or cfg.denoises:
        raise UserError("conversations are for objective=causal, and seq_len cuts them, not max_doc_tokens.")
    if not named and (folder / "tokenizer.json").exists():
        named = load_tokenizer(folder, cfg.eos_token)
    chatting = for_chat(named or train_tokenizer(cfg, sample_texts(SplitCorpus(cfg))[0]))

    def check(tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template != chatting.chat_template:
            raise UserError(f"{folder} already has a tokenizer, without this chat template. Choose another --data_dir.")

    return tokenizer_for_folder(cfg, folder, chatting, check=check)


def encode_conversations(documents: list[Document], template: Template) -> Encoded:
    """With no BOS and no EOS but the template's own."""
    encoded = template.encode(conversations_in(documents))
    ids, scored = (np.concatenate([np.zeros(0, bool), *(pair[side] for pair in encoded)]) for side in (0, 1))
    lengths, n_bytes = [len(pair[0]) for pair in encoded], [document.n_bytes for document in documents]
    return Encoded(ids, np.array(lengths, dtype=np.int64), np.array(n_bytes, dtype=np.int64), None, scored)
