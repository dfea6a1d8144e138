"""A byte-level BPE in GGUF, which stores no regex: only the name of a split that llama.cpp has built in."""

import json
from typing import Any

import gguf
from tokenizers import models

from common.errors import UserError
from corpus.byte_level import FAST_GPT2_PATTERN
from tokenizer import Tokenizer
from tokens.engines import LLAMA3_PATTERN, QWEN2_PATTERN, split_pattern

SPLITS = {FAST_GPT2_PATTERN: "gpt-2", LLAMA3_PATTERN: "llama-bpe", QWEN2_PATTERN: "qwen2"}


def split_name(spec: dict[str, Any]) -> str:
    model, pre = spec["model"], spec["pre_tokenizer"] or {}
    steps = pre.get("pretokenizers", [pre])
    if model["type"] != "BPE" or not any(step.get("type") == "ByteLevel" for step in steps):
        kind = "a SentencePiece-style BPE" if model["type"] == "BPE" else model["type"]
        raise UserError(f"this model's tokenizer is {kind}, and only byte-level BPE exports to GGUF.")
    if normalizer := spec["normalizer"]:
        names = " and ".join(step["type"] for step in normalizer.get("normalizers", [normalizer]))
        raise UserError(f"GGUF can't express this tokenizer's normaliser, {names}: llama.cpp would give other ids.")
    splits_digits = steps[0] == {"type": "Digits", "individual_digits": True}
    pattern = split_pattern(spec | {"added_tokens": [], "pre_tokenizer": {"pretokenizers": steps[splits_digits:]}})
    if splits_digits and pattern == FAST_GPT2_PATTERN:
        return "smollm"
    if splits_digits or pattern not in SPLITS:
        raise UserError(
            "GGUF can't express this pre-tokenizer. The splits of GPT-2, SmolLM, Llama 3 and Qwen 2 export."
        )
    return SPLITS[pattern]


def check_whole_words(model: dict[str, Any], ordinary: list[str], split: str) -> None:
    """With ignore_merges, a word that is a token is taken whole. In llama.cpp only llama-bpe does that."""
    if bool(model.get("ignore_merges")) != (split == "llama-bpe"):
        by_merges = models.BPE(model["vocab"], [(left, right) for left, right in model["merges"]])
        if token := next((token for token in ordinary if len(by_merges.tokenize(token)) != 1), None):
            raise UserError(f"GGUF can't express this tokenizer's ignore_merges, which changes the ids of {token!r}.")


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    spec = json.loads(tokenizer.pipeline.to_str())
    split, added = split_name(spec), {token["content"] for token in spec["added_tokens"]}
    check_whole_words(spec["model"], [token for token in tokenizer.vocab if token not in added], split)
    tokens = [f"[unused {number}]" for number in range(tokenizer.vocab_size)]
    types = [gguf.TokenType.UNUSED] * tokenizer.vocab_size
    for token, token_id in tokenizer.vocab.items():
        kind = "CONTROL" if token in tokenizer.special_tokens else "USER_DEFINED" if token in added else "NORMAL"
        tokens[token_id], types[token_id] = token, gguf.TokenType[kind]
    if not spec["model"]["merges"]:
        raise UserError("llama.cpp can't load a BPE that has no merges. Train one with a larger vocab_size.")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_bos_token_id(tokenizer.encode_prompt("")[0])  # llama.cpp starts an empty prompt with it
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
