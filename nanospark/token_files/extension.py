"""Add tokens to an existing tokenizer by training it further on new text.

A BPE gets new merges, which rank after all the old ones. They only join tokens that the old tokenizer would have
left side by side, so no text in any language gets longer. WordPiece and Unigram have no merges: they get the
characters that they lack, and then the sequences of old tokens that BPE would merge first.
We follow the base's tokenizer.json, even where transformers rebuilds it differently.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer
from tokenizer import fit, in_pieces

# We write each old token as one Unicode character, so that the BPE trainer merges tokens as it would letters.
FIRST_CHARACTER = 0x10000
MAX_OLD_TOKENS = 0x110000 - FIRST_CHARACTER
SPACE = ord(" ")


def extend_tokenizer(base: Tokenizer, texts: list[str], n_tokens: int, min_frequency: int) -> Tokenizer:
    """The BPE `base` with up to `n_tokens` new tokens, whose ids follow the old ones."""
    spec = json.loads(base.pipeline.to_str())
    reserved = {token["content"] for token in spec["added_tokens"]}
    # Llama 3 numbers its special tokens from the end of the BPE's vocabulary. Moved into it, they keep their ids.
    vocab = spec["model"]["vocab"] = dict(base.vocab)
    free_ids = iter(range(base.vocab_size, base.vocab_size + n_tokens))

    characters = missing_characters(base, texts, n_tokens // 2, min_frequency)  # the other half is left for merges
    vocab.update(zip(characters, free_ids, strict=False))
    so_far = rebuilt(base, spec) if characters else base
    # Some merges produce a token that already exists, so learn more merges than we need tokens.
    for left, right in learn_merges(so_far, texts, 2 * n_tokens + 100, min_frequency):
        if len(vocab) == len(base.vocab) + n_tokens:
            break
        if left in vocab and right in vocab and reserved.isdisjoint([left, right, left + right]):
            spec["model"]["merges"].append([left, right])
            if left + right not in vocab:
                vocab[left + right] = next(free_ids)
    return rebuilt(base, spec)


def rebuilt(base: Tokenizer, spec: dict[str, Any]) -> Tokenizer:
    """`base`, with `spec` as its tokenizer.json."""
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return Tokenizer(pipeline, base.roles, None, base.chat_template, base.settings)


def missing_characters(base: Tokenizer, texts: list[str], limit: int, min_frequency: int) -> list[str]:
    """Frequent characters that a byte-fallback tokenizer such as Llama 2's encodes as bytes, which can't be merged."""
    if not base.pipeline.model.byte_fallback:
        return []
    frequent = frequent_characters(base, texts, min_frequency)
    return [character for character in frequent if not character.isascii() and character not in base.vocab][:limit]


def frequent_characters(base: Tokenizer, texts: list[str], min_frequency: int) -> list[str]:
    """The characters of the normalised texts, the most frequent first."""
    normalizer = base.pipeline.normalizer
    counts: Counter[str] = Counter()
    for piece in in_pieces(texts):
        counts.update(normalizer.normalize_str(piece) if normalizer else piece)
    return [character for character, count in counts.most_common() if count >= min_frequency]


def has_merges(base: Tokenizer) -> bool:
    return isinstance(base.pipeline.model, models.BPE)


def check_extendable(base: Tokenizer) -> None:
    model: Any = base.pipeline.model
    if not has_merges(base) and (base.settings.ours is None or "unk_token" not in base.roles):
        raise UserError(
            f"this model's tokenizer is {type(model).__name__}. Unless nanospark trained it, it must be a BPE."
        )
    if has_merges(base) and (model.continuing_subword_prefix or model.end_of_word_suffix):
        raise UserError("this model's BPE marks the inside or the end of a word, and extending that is not supported.")
    if base.vocab_size > MAX_OLD_TOKENS:
        raise UserError(f"a tokenizer to extend may have {MAX_OLD_TOKENS:,} tokens, not {base.vocab_size:,}.")


def learn_merges(base: Tokenizer, texts: list[str], limit: int, min_frequency: int) -> list[tuple[str, str]]:
    """Pairs of tokens, the most frequent first."""
    trainer = trainers.BpeTrainer(
        vocab_size=base.vocab_size + limit,
        min_frequency=min_frequency,
        initial_alphabet=[chr(FIRST_CHARACTER + token_id) for token_id in range(base.vocab_size)],
        show_progress=False,
    )
    trained = fit(models.BPE(), pre_tokenizers.WhitespaceSplit(), trainer, list(as_characters(base, texts)))
    spelling = {FIRST_CHARACTER + token_id: token for token, token_id in base.vocab.items()}
    merges = json.loads(trained.to_str())["model"]["merges"]
    return [(left.translate(spelling), right.translate(spelling)) for left, right in merges]


def as_characters(base: Tokenizer, texts: list[str]) -> Iterator[str]:
    """The texts with a character for each old token, and a space wherever no merge may cross."""
    codes, starts_word = np.arange(base.vocab_size) + FIRST_CHARACTER, np.zeros(base.vocab_size, dtype=bool)
    for token, token_id in base.vocab.items():
        starts_word[token_id] = token.startswith("▁")  # Llama 2's tokenizer has no other sign of a word
        if has_merges(base) and base.pipeline.model.byte_fallback and len(token) == 6 and token.startswith("<0x"):
            codes[token_id] = SPACE  # byte tokens can't be merged: <0xC3><0xB6> is not text
    codes[list(base.pipeline.get_added_tokens_decoder())] = SPACE
    pieces = in_pieces(texts)
    while batch := list(itertools.islice(pieces, 64)):
        for encoding in base.text_pipeline.encode_batch(batch, add_special_tokens=False):
            ids, words = np.array(encoding.ids, dtype=np.int64), np.array(encoding.word_ids, dtype=np.int64)
            firsts = np.flatnonzero((np.diff(words, prepend=-1) != 0) | starts_word[ids])
            yield np.insert(codes[ids], firsts, SPACE).astype("<u4").tobytes().decode("utf-32-le")


def old_pieces(base: Tokenizer, extended: Tokenizer) -> list[list[int]]:
    """For each new token, the ids that the old tokenizer encodes it as.

    A token that ends a turn stands for the EOS instead. From the pieces of its name, a model would learn to say "end".
    """
    pieces = []
    for token_id in range(base.vocab_size, extended.vocab_size):
        spelled = [piece.id for piece in base.pipeline.model.tokenize(extended.pipeline.id_to_token(token_id))]
        pieces.append([base.eos_id] if token_id in extended.stop_ids else spelled)
    return pieces


def extend_pieces(base: Tokenizer, texts: list[str], n_tokens: int, min_frequency: int) -> Tokenizer:
    """The WordPiece or Unigram `base` with up to `n_tokens` new tokens, whose ids follow the old ones."""
    spec = json.loads(base.pipeline.to_str())
    model, is_unigram = spec["model"], spec["model"]["type"] == "Unigram"
    prefix = model.get("continuing_subword_prefix", "")
    scores = dict(model["vocab"]) if is_unigram else {}  # log-probabilities, of which WordPiece has none
    rarest = min(scores.values(), default=0.0)
    scores = {token: scores.get(token, rarest) for token in sorted(base.vocab, key=base.vocab.__getitem__)}

    def so_far() -> Tokenizer:
        model["vocab"] = list(scores.items()) if is_unigram else {token: n for n, token in enumerate(scores)}
        return rebuilt(base, spec)

    for character in unknown_characters(base, texts, min_frequency):
        for piece in (character, prefix + character):
            if len(scores) < len(base.vocab) + n_tokens // 2:  # the other half is left for longer pieces
                scores.setdefault(piece, rarest)
    for left, right in learn_merges(so_far(), texts, 2 * n_tokens + 100, min_frequency):
        # Remove the "##" of every old token but the first.
        left, right = (part[:1] + part[1:].replace(prefix, "") for part in (left, right))
        if len(scores) < len(base.vocab) + n_tokens and left in scores and right in scores:
            # Give it the score of its rarer half, which beats the sum of the two log-probabilities.
            scores.setdefault(left + right.removeprefix(prefix), min(scores[left], scores[right]))
    return so_far()


def unknown_characters(base: Tokenizer, texts: list[str], min_frequency: int) -> list[str]:
    """Characters that become the unknown token at the start of a word or inside one, the most frequent first."""
    unknown = base.vocab[base.roles["unk_token"]]
    return [letter for letter in frequent_characters(base, texts, min_frequency) if unknown in base.encode(2 * letter)]
