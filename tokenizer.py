"""Train a tokenizer, or copy an existing one, into a data folder, and report how well it compresses.

    python tokenizer.py --corpus=books/ --data_dir=data/books --vocab_size=8192
    python tokenizer.py --corpus=books/ --data_dir=data/books_gpt2 --tokenizer=openai-community/gpt2

prepare.py does this step by itself; run it alone to compare tokenizers before encoding a corpus.
"""

import hashlib
import heapq
import json
import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from config import TOKENIZER_KEYS, Config, changed_settings, read_given
from nanospark.common.errors import UserError, run_script, say
from nanospark.common.storage import locked
from nanospark.common.tokenizer_files import (
    EOS_NAMES,
    Tokenizer,
    check_free_for_tokenizer,
    named_tokenizer,
    save_tokenizer,
    tokenizer_in,
)
from nanospark.text_readers.default_folders import with_folders
from nanospark.text_readers.files import check_exclude
from nanospark.text_readers.records import PIECE_CHARS, Document, piece_bounds, warn_of_markers
from nanospark.text_readers.splits import SplitCorpus
from nanospark.text_readers.splitter import draw

MAX_WORD_CHARS = 128  # merging is quadratic in a word's length, so longer ones are cut for training
HELD_OUT_BYTES = 2**20
# GPT-2's pattern ends a word at each combining mark (\p{M}), such as a vowel sign of Hindi. This one, which is
# Qwen 3.5's, does not. We can't write our own, since llama.cpp and gigatoken know only a few patterns.
MARKS_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# As in BERT, WordPiece takes each Chinese character as a word. None of BERT's other normalisation is applied.
SPACES_AROUND_CJK = normalizers.BertNormalizer(
    clean_text=False, handle_chinese_chars=True, strip_accents=False, lowercase=False
)


def sample_texts(corpus: SplitCorpus) -> tuple[list[str], list[str]]:
    """A sample of distinct training documents, within tokenizer_docs and tokenizer_mb, and some validation text.

    Each document gets a seeded random number, and those with the lowest numbers are kept.
    """
    cfg, budget = corpus.cfg, int(corpus.cfg.tokenizer_mb * 1e6)
    kept: list[tuple[float, int, str]] = []  # a heap of (-random number, cost, text)
    draws_kept: set[float] = set()
    held_out: list[str] = []
    cost = bytes_read = held_out_bytes = 0
    cutoff = 2.0
    for batch in corpus.training_batches():
        draws = draw(batch.documents, cfg.split_seed, 1)
        for document, is_val, drawn in zip(batch.documents, batch.held_out, draws, strict=True):
            if is_val and held_out_bytes < HELD_OUT_BYTES:
                held_out.append(document.text[:HELD_OUT_BYTES])
                held_out_bytes += document.n_bytes
            if not is_val and drawn < cutoff and drawn not in draws_kept:
                size = memory_cost(document)
                heapq.heappush(kept, (-drawn, size, document.text[:budget]))
                draws_kept.add(drawn)
                cost += size
            while len(kept) > 1 and (len(kept) > cfg.tokenizer_docs or cost > budget):
                negated, size, _ = heapq.heappop(kept)
                cutoff, cost = -negated, cost - size
                draws_kept.remove(cutoff)
            bytes_read += document.n_bytes
        # Stop early where reading everything would download a data set twice, or go far past max_tokens.
        if (corpus.train.streams and cutoff <= 1) or (cfg.max_tokens and bytes_read > 4 * cfg.max_tokens):
            break
    if not kept:
        raise corpus.empty_split_error("train", len(held_out))
    for batch in corpus.val_batches():
        held_out = [document.text[:HELD_OUT_BYTES] for document in batch.documents]
        break
    return [text for _, _, text in sorted(kept)], held_out


def memory_cost(document: Document) -> int:
    """A trainer stores each distinct word once. Without spaces no word repeats, so such text counts 20-fold."""
    n_words = document.text.count(" ") + document.text.count("\n") + 1
    bytes_in_long_words = document.n_bytes - 20 * n_words
    return max(document.n_bytes, 20 * bytes_in_long_words)


def in_pieces(texts: list[str]) -> Iterator[str]:
    """Cut long texts, because tokenizers needs many bytes of memory per character of the text that it is splitting."""
    return (text[start:end] for text in texts for start, end in piece_bounds(text, PIECE_CHARS))


def recipe_of(cfg: Config, texts: list[str]) -> dict[str, Any]:
    """What a tokenizer is made from: its settings, and a hash of its training text."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode())
    return cfg.values_of(TOKENIZER_KEYS) | {"text": f"sha256:{digest.hexdigest()[:16]}"}


def train_tokenizer(cfg: Config, texts: list[str]) -> Tokenizer:
    warn_about_gguf(cfg)
    say(f"training a {cfg.tokenizer_kind} tokenizer of {cfg.vocab_size:,} tokens on {len(texts):,} documents")
    roles = {"eos_token": cfg.eos_token} if cfg.eos_token else {}
    tokenizer = Tokenizer(train_pipeline(texts, cfg), roles, recipe_of(cfg, texts))
    if cuts_at_marks(tokenizer, texts):
        say("warning: split_pattern=gpt2 cuts this script's words at each combining mark. Use --split_pattern=marks.")
    elif tokenizer.vocab_size < cfg.vocab_size:
        say(f"warning: the text is only enough for {tokenizer.vocab_size:,} of the {cfg.vocab_size:,} tokens")
    return tokenizer


def special_tokens_for(cfg: Config) -> list[str]:
    """The user's special tokens in their order, followed by an EOS and an unknown token if those are missing."""
    defaults = {
        "bpe": ["<|endoftext|>"],
        "wordpiece": ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        "unigram": ["<pad>", "</s>", "<unk>"],
    }[cfg.tokenizer_kind]
    tokens = [*(cfg.special_tokens or defaults), *filter(None, [cfg.eos_token])]
    if not cfg.eos_token and not set(tokens) & set(EOS_NAMES):
        tokens += [token for token in defaults if token in EOS_NAMES]
    tokens += [token for token in defaults if "unk" in token.lower()]
    short = [token for token in tokens if len(token) < 2]
    if short:
        raise UserError(f"the special token {short[0]!r} would replace an ordinary character. Give it a longer name.")
    return list(dict.fromkeys(tokens))


def train_pipeline(texts: list[str], cfg: Config) -> tokenizers.Tokenizer:
    specials = special_tokens_for(cfg)
    smallest = len(specials) + (256 if cfg.tokenizer_kind == "bpe" else 32)
    if cfg.vocab_size < smallest:
        raise UserError(
            f"vocab_size={cfg.vocab_size} can't hold the alphabet and the special tokens. Use at least {smallest}."
        )
    steps = []
    if cfg.nfc:
        steps.append(normalizers.NFC())
    if cfg.lowercase:
        steps.append(normalizers.Lowercase())
    if cfg.tokenizer_kind == "wordpiece":
        steps.append(SPACES_AROUND_CJK)
    normalizer = normalizers.Sequence(steps) if steps else None
    pieces = [normalizer.normalize_str(piece) if normalizer else piece for piece in in_pieces(texts)]
    train = {"bpe": train_bpe, "wordpiece": train_wordpiece, "unigram": train_unigram}[cfg.tokenizer_kind]
    pipeline = train(pieces, specials, cfg)
    if normalizer:
        pipeline.normalizer = normalizer
    pipeline.add_special_tokens(specials)
    return pipeline


def fit(
    model: models.Model, splitter: pre_tokenizers.PreTokenizer, trainer: trainers.Trainer, texts: list[str]
) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer(model)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.FixedLength(MAX_WORD_CHARS)])
    pipeline.train_from_iterator(texts, trainer)
    pipeline.pre_tokenizer = splitter
    return pipeline


def train_bpe(texts: list[str], specials: list[str], cfg: Config) -> tokenizers.Tokenizer:
    trainer = trainers.BpeTrainer(
        vocab_size=cfg.vocab_size,
        min_frequency=cfg.min_frequency,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=cfg.split_pattern == "gpt2")
    if cfg.split_pattern == "marks":
        splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(MARKS_PATTERN), "isolated"), splitter])
    pipeline = fit(models.BPE(), splitter, trainer, texts)
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def train_wordpiece(texts: list[str], specials: list[str], cfg: Config) -> tokenizers.Tokenizer:
    # A quarter of the vocabulary is left for tokens of several characters.
    texts, alphabet = with_common_characters(texts, (cfg.vocab_size - len(specials)) * 3 // 4, wordpiece_cost)
    # The trainer would number the "##a" in hash order, and its merges would then differ from run to run.
    letters = [char for char in alphabet if not char.isspace() and wordpiece_cost(char) == 2]
    trainer = trainers.WordPieceTrainer(
        vocab_size=cfg.vocab_size,
        min_frequency=cfg.min_frequency,
        special_tokens=specials + [f"##{char}" for char in letters],
        show_progress=False,
    )
    vocab = fit(models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainer, texts).get_vocab()
    pipeline = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    if "[CLS]" in specials and "[SEP]" in specials:
        pipeline.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    return pipeline


def wordpiece_cost(char: str) -> int:
    """A character takes two tokens, "a" and "##a", unless it is Chinese and so never inside a word."""
    return 2 if SPACES_AROUND_CJK.normalize_str(char) == char else 1


def train_unigram(texts: list[str], specials: list[str], cfg: Config) -> tokenizers.Tokenizer:
    texts, _ = with_common_characters(texts, (cfg.vocab_size - len(specials)) * 3 // 4, lambda char: 1)
    trainer = trainers.UnigramTrainer(
        vocab_size=cfg.vocab_size, special_tokens=specials, unk_token="<unk>", show_progress=False
    )
    # Split at line breaks, or a token such as ".\nThe" would hide where a word and a sentence begin.
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Split(Regex("\n+"), "isolated")])
    pieces = json.loads(fit(models.Unigram(), splitter, trainer, texts).to_str())["model"]["vocab"]
    # The trainer's scores depend on hash order: in their last digits, and for the rarest characters.
    # Rounding and clamping them makes training reproducible.
    scores = {piece: score for piece, score in pieces if piece not in specials}
    floor = min(scores.values()) + 1e-4 * sum(len(piece) == 1 for piece in scores)
    scored = sorted(
        ((piece, round(max(score, floor), 3)) for piece, score in scores.items()), key=lambda p: (-p[1], p[0])
    )
    pipeline = tokenizers.Tokenizer(
        models.Unigram([(token, 0.0) for token in specials] + scored, specials.index("<unk>"), False)
    )
    pipeline.pre_tokenizer, pipeline.decoder = splitter, decoders.Metaspace()
    return pipeline


def with_common_characters(texts: list[str], n_tokens: int, cost: Callable[[str], int]) -> tuple[list[str], list[str]]:
    """Keep the most frequent characters that fit in `n_tokens`. Return the texts without the rest, and those kept."""
    counts = np.zeros(0x110000, dtype=np.int64)
    for text in texts:
        np.add.at(counts, np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32), 1)
    by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    limit = np.count_nonzero(np.cumsum([cost(chr(code)) for code in by_count]) <= n_tokens)
    rare = dict.fromkeys(by_count[limit:], " ")
    return [text.translate(rare) if rare else text for text in texts], sorted(map(chr, by_count[:limit]))


def warn_about_gguf(cfg: Config) -> None:
    """Export would say this too, but by then the run is paid for."""
    if cfg.objective != "causal" or cfg.tokenizer or cfg.init_from:
        return
    if cfg.lowercase or cfg.tokenizer_kind != "bpe":
        say("this tokenizer can't be exported to GGUF, which needs --tokenizer_kind=bpe without --lowercase")
    elif cfg.nfc:
        say(
            "warning: llama.cpp does not normalise text, so in a GGUF of this model, text that is not already NFC, "
            "such as decomposed Korean, takes several times the tokens. If you plan to export one, leave out --nfc."
        )


def cuts_at_marks(tokenizer: Tokenizer, texts: list[str]) -> bool:
    """Whether the texts have many combining marks, and the tokenizer lets no token span a letter and its mark."""
    sample, splitter = "".join(excerpts(texts)), tokenizer.pipeline.pre_tokenizer
    has_marks = sum(unicodedata.category(char)[0] == "M" for char in sample) > 0.05 * len(sample)
    return bool(has_marks and splitter and len(splitter.pre_tokenize_str("कि")) > 1)


def excerpts(texts: list[str]) -> list[str]:
    """The starts of up to 256 of the texts, with about 65,000 characters in all."""
    some = texts[:: len(texts) // 256 + 1]
    return [text[: 2**16 // len(some)] for text in some]


def limit_threads(workers: int | None) -> None:
    """tokenizers and gigatoken read this variable when they first encode."""
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)


def lost_text(tokenizer: Tokenizer, texts: list[str]) -> tuple[float, list[str]]:
    """The share of the texts' bytes that become the unknown token, and a warning if that is over 1%."""
    unknown, texts = tokenizer.roles.get("unk_token"), excerpts(texts)
    if unknown in (None, tokenizer.roles["eos_token"]):  # GPT-2 names its EOS as the unknown token
        return 0.0, []
    lost, whole = "", "".join(texts) or " "
    for text, encoding in zip(texts, tokenizer.text_pipeline.encode_batch(texts), strict=True):
        spans = zip(encoding.ids, encoding.offsets, strict=True)  # one unknown token may stand for many characters
        lost += "".join(text[start:end] for token, (start, end) in spans if token == tokenizer.vocab[str(unknown)])
    warning = (
        f"{len(lost) / len(whole):.0%} of the characters become {unknown} and are lost: a sample has "
        f"{len(set(whole)):,} distinct characters, and these {tokenizer.vocab_size:,} tokens cover "
        f"{len(set(whole) & set(''.join(tokenizer.vocab))):,} of them. "
        "Train a tokenizer with a larger --vocab_size, or with --tokenizer_kind=bpe, which loses nothing."
    )
    return len(lost.encode()) / len(whole.encode()), [warning] if len(lost) > 0.01 * len(whole) else []


def encode_sample(tokenizer: Tokenizer, texts: list[str]) -> tuple[list[int], float]:
    """The ids of all the texts, and the tokens per word."""
    ids = [token for piece in tokenizer.encode_batch(list(in_pieces(texts))) for token in piece]
    return ids, len(ids) / max(sum(len(text.split()) for text in texts), 1)


def check_recipe(tokenizer: Tokenizer | None, wanted: dict[str, Any], folder: Path) -> None:
    """Refuse a folder whose tokenizer we trained with other settings, or on other text."""
    differing = changed_settings(tokenizer.recipe, wanted) if tokenizer else []
    if differing:
        raise UserError(f"{folder} already has a tokenizer: {'; '.join(differing)}. Choose another --data_dir.")


def main(argv: list[str]) -> None:
    cfg, given = with_folders(read_given(argv, __doc__))
    if not isinstance(cfg.data_dir, str) or not cfg.corpus:
        raise UserError("give some text with --corpus, and one folder with --data_dir.")
    check_exclude(given.flags.get("exclude", ()), [*cfg.corpora, cfg.val_corpus])
    limit_threads(cfg.workers)
    named = named_tokenizer(cfg)
    texts, held_out = sample_texts(SplitCorpus(cfg))
    if cfg.dry_run:
        n_characters = sum(map(len, texts))
        return print(f"would train on {len(texts):,} documents, {n_characters:,} characters; nothing was written")

    folder = Path(cfg.data_dir)
    with locked(folder, wait=True):
        check_free_for_tokenizer(folder)
        existing = tokenizer_in(folder, cfg.eos_token)
        if not named:
            wanted = {key: value for key, value in recipe_of(cfg, texts).items() if key == "text" or key in given}
            check_recipe(existing, wanted, folder)
        tokenizer = save_tokenizer(named or existing or train_tokenizer(cfg, texts), folder, cfg.eos_token)

    warn_of_markers(texts, tokenizer.special_tokens)
    ids, per_word = encode_sample(tokenizer, held_out)
    lost, warnings = lost_text(tokenizer, held_out)
    bytes_per_token = (1 - lost) * len("".join(held_out).encode()) / max(len(ids), 1)
    say("\nwarning: ".join([f"{cfg.data_dir}/tokenizer.json has {tokenizer.vocab_size:,} tokens", *warnings]))
    without = f", not counting the {lost:.0%} of its bytes that are lost" if warnings else ""
    print(f"held-out text: {bytes_per_token:.3f} bytes per token, {per_word:.3f} tokens per word{without}")


if __name__ == "__main__":
    run_script(main)
