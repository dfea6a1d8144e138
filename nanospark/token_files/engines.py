"""Encode batches of text. The tokenizers library defines the ids; a faster one is used only if it gives the same."""

import importlib.util
import itertools
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models

from nanospark.common.byte_level_bpe import FAST_GPT2_PATTERN, every_merge, to_bytes, to_token
from nanospark.common.errors import UserError
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.text_readers.records import Document
from tokenizer import MARKS_PATTERN

# Takes texts. Returns their concatenated ids, (tokens,), and the number of ids in each text, (texts,).
Engine = Callable[[list[str]], tuple[np.ndarray, np.ndarray]]

# Regexes that are tested to split alike in tokenizers and tiktoken: Llama 3, Qwen 2, cl100k, o200k and our default.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++\z|\s*[\r\n]|\s+(?!\S)|\s"
)
_UPPER, _LOWER, _SUFFIX = (
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
)
_O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_SUFFIX}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
KNOWN_PATTERNS = (LLAMA3_PATTERN, QWEN2_PATTERN, _CL100K, _O200K, MARKS_PATTERN)
# tiktoken's regex runs out of stack on about a million spaces in a row.
TIKTOKEN_MAX_CHARS = 500_000


def choose_engine(tokenizer: Tokenizer, wanted: str = "auto", workers: int | None = None) -> tuple[str, Engine]:
    """The name of the fastest installed library that reproduces `tokenizer`, and its encoder."""
    has_gigatoken = importlib.util.find_spec("gigatoken") is not None
    if wanted == "gigatoken" and not has_gigatoken:
        raise UserError("gigatoken is not installed. Run pip install gigatoken, or leave out --engine.")
    spec = json.loads(tokenizer.text_pipeline.to_str())
    pattern = split_pattern(spec) if wanted != "tokenizers" else None
    ranks = equivalent_ranks(spec) if pattern else None
    if pattern and ranks:
        ids = np.array([spec["model"]["vocab"][token] for token in ranks], dtype=np.uint32)  # the token id of each rank
        by_tiktoken = tiktoken_engine(tokenizer, pattern, ranks, workers)
        if has_gigatoken and wanted != "tiktoken" and pattern in (FAST_GPT2_PATTERN, MARKS_PATTERN):
            return "gigatoken", with_ids(gigatoken_engine(spec, ranks, by_tiktoken), ids)
        if wanted != "gigatoken":
            return "tiktoken", with_ids(by_tiktoken, ids)
    if wanted not in ("auto", "tokenizers"):
        raise UserError(f"{wanted} does not reproduce this tokenizer. Leave out --engine.")
    return "tokenizers", lambda texts: joined(tokenizer.encode_batch(texts))


def split_pattern(spec: dict[str, Any]) -> str | None:
    """The regex of a plain byte-level BPE, or None for a pipeline that does anything more."""
    model, pre = spec["model"], spec["pre_tokenizer"] or {}
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(map(model.get, extras)) or spec["normalizer"] or spec["added_tokens"]:
        return None
    match pre.get("pretokenizers", [pre]):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return FAST_GPT2_PATTERN
        case [
            {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern in KNOWN_PATTERNS:
            return pattern
    return None


def equivalent_ranks(spec: dict[str, Any]) -> dict[str, int] | None:
    """Ranks under which tiktoken merges as this BPE does, or None if there are none.

    tiktoken merges any two neighbours that form a token, and BPE only the listed pairs. They agree if
    every such pair is listed, or if the merges build each token from its own bytes: then no unlisted
    pair that forms a token is ever adjacent.
    """
    vocab, merges = spec["model"]["vocab"], [(left, right) for left, right in spec["model"]["merges"]]
    tokens = [to_token(bytes([byte])) for byte in range(256)]
    tokens += [token for token, _ in itertools.groupby(left + right for left, right in merges)]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    if len(ranks) != len(tokens) or not ranks.keys() <= vocab.keys():
        return None
    if spec["model"].get("ignore_merges"):  # a whole word is looked up first, as tiktoken does
        unreachable = {token for token in vocab.keys() - ranks.keys() if " " not in token}
        return ranks if not unreachable and set(merges) >= set(every_merge(ranks)) else None
    model = models.BPE(vocab, merges)
    return ranks if all(len(model.tokenize(token)) == 1 for token in tokens) else None


def joined(rows: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    arrays = [np.asarray(row, dtype=np.uint32) for row in rows]
    return np.concatenate([np.empty(0, np.uint32), *arrays]), np.array([len(row) for row in arrays], dtype=np.int64)


def with_ids(engine: Engine, id_of_rank: np.ndarray) -> Engine:
    def encode(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ranks, lengths = engine(texts)
        return id_of_rank.take(ranks, mode="wrap"), lengths

    return encode


def tiktoken_engine(tokenizer: Tokenizer, pattern: str, ranks: dict[str, int], workers: int | None) -> Engine:
    import tiktoken

    byte_ranks = {to_bytes(token): rank for token, rank in ranks.items()}
    encoding = tiktoken.Encoding("nanospark", pat_str=pattern, mergeable_ranks=byte_ranks, special_tokens={})
    n_threads = workers or os.cpu_count() or 1
    pool = ThreadPoolExecutor(n_threads)

    def encode_one(text: str) -> Any:
        if len(text) > TIKTOKEN_MAX_CHARS and has_long_blank(text):
            return [ranks[token] for token in tokenizer.text_pipeline.encode(text, add_special_tokens=False).tokens]
        return encoding.encode_to_numpy(text, disallowed_special=())  # releases the GIL

    def encode(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        size = len(texts) // (4 * n_threads) + 1
        shares = (texts[start : start + size] for start in range(0, len(texts), size))
        return joined([row for rows in pool.map(lambda share: list(map(encode_one, share)), shares) for row in rows])

    return encode


def has_long_blank(text: str) -> bool:
    size = TIKTOKEN_MAX_CHARS // 2
    return any(text[start : start + size].isspace() for start in range(0, len(text) - size, size))


def gigatoken_engine(spec: dict[str, Any], ranks: dict[str, int], fallback: Engine) -> Engine:
    import awkward
    import gigatoken

    def with_model(vocab: dict[str, int], merges: list[Any]) -> str:
        return json.dumps(spec | {"model": spec["model"] | {"vocab": vocab, "merges": merges}})

    encoder = gigatoken.Tokenizer.from_json(with_model(ranks, spec["model"]["merges"]))

    # This BPE merges a letter, a digit or a punctuation mark with the character after it, if both are in one word.
    pairs = [(left, to_token(bytes([byte]))) for left in "a1!" for byte in range(0xC2, 0xF5)]
    prober = with_model({token: n for n, token in enumerate([*list(ranks)[:256], *map("".join, pairs)])}, pairs)
    ours, theirs = tokenizers.Tokenizer.from_str(prober), gigatoken.Tokenizer.from_json(prober)
    agreed, beyond_ascii = np.arange(0x110000) < 128, np.array([not to_bytes(token).isascii() for token in ranks])

    def splits_the_same(code: int) -> bool:
        """gigatoken may know a newer Unicode than tokenizers, and so treat a new character as a letter."""
        probe = f"a{chr(code)} 1{chr(code)} !!{chr(code)}"
        agreed[code] = theirs.encode(probe).tolist() == ours.encode(probe).ids
        return bool(agreed[code])

    def encode(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        rows = encoder.encode_batch(texts)
        ids = awkward.to_numpy(awkward.flatten(rows))
        # Decoding only the tokens that are not ASCII is much faster than searching the text for such characters.
        rare = encoder.decode(ids[beyond_ascii.take(ids, mode="wrap")]).decode()
        codes = np.frombuffer(rare.encode("utf-32-le"), "<u4")
        if not all(map(splits_the_same, np.unique(codes[~agreed[codes]]).tolist())):
            return fallback(texts)
        return ids, awkward.to_numpy(awkward.num(rows))

    return encode


def find_sentences(documents: list[Document], lengths: np.ndarray, tokenizer: Tokenizer) -> np.ndarray | None:
    """(tokens,) True at the first token of each sentence. Only the tokenizers library gives offsets."""
    if not any(document.sentence_starts for document in documents):
        return None
    starts = np.zeros(lengths.sum(), dtype=bool)
    encodings = tokenizer.text_pipeline.encode_batch(
        [document.text for document in documents], add_special_tokens=False
    )
    for document, encoding, first in zip(documents, encodings, np.cumsum(lengths) - lengths, strict=True):
        # The joining space belongs to the sentence after it, even if it is a token of its own.
        spaces = np.maximum(np.array(document.sentence_starts) - 1, 0)
        tokens = np.searchsorted([end for _, end in encoding.offsets], spaces, side="right")
        starts[first + tokens[tokens < len(encoding)]] = True
    return starts
