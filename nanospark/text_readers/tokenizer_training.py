"""Train a byte-level BPE, WordPiece or Unigram tokenizer on a random sample of a corpus."""

import heapq
import json
from collections.abc import Callable, Iterator

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from config import Config
from nanospark.common.errors import UserError
from nanospark.text_readers.records import PIECE_CHARS, Document, piece_bounds
from nanospark.text_readers.splits import SplitCorpus, draw

EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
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
        for document, is_val, drawn in zip(
            batch.documents, batch.held_out, draw(batch.documents, cfg.split_seed, 1), strict=True
        ):
            if is_val and held_out_bytes < HELD_OUT_BYTES:
                held_out.append(document.text[:HELD_OUT_BYTES])
                held_out_bytes += document.n_bytes
            if not is_val and drawn < cutoff and drawn not in draws_kept:
                heapq.heappush(kept, (-drawn, size := memory_cost(document), document.text[:budget]))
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
    return max(
        document.n_bytes, 20 * (document.n_bytes - 20 * (document.text.count(" ") + document.text.count("\n") + 1))
    )


def in_pieces(texts: list[str]) -> Iterator[str]:
    """Cut long texts, because tokenizers needs many bytes of memory per character of the text that it is splitting."""
    return (text[start:end] for text in texts for start, end in piece_bounds(text, PIECE_CHARS))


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
    if short := [token for token in tokens if len(token) < 2]:
        raise UserError(f"the special token {short[0]!r} would replace an ordinary character. Give it a longer name.")
    return list(dict.fromkeys(tokens))


def train_pipeline(texts: list[str], cfg: Config) -> Tokenizer:
    specials = special_tokens_for(cfg)
    smallest = len(specials) + (256 if cfg.tokenizer_kind == "bpe" else 32)
    if cfg.vocab_size < smallest:
        raise UserError(
            f"vocab_size={cfg.vocab_size} can't hold the alphabet and the special tokens. Use at least {smallest}."
        )
    steps = [normalizers.NFC()] * cfg.nfc + [normalizers.Lowercase()] * cfg.lowercase
    steps += [SPACES_AROUND_CJK] * (cfg.tokenizer_kind == "wordpiece")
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
) -> Tokenizer:
    pipeline = Tokenizer(model)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.FixedLength(MAX_WORD_CHARS)])
    pipeline.train_from_iterator(texts, trainer)
    pipeline.pre_tokenizer = splitter
    return pipeline


def train_bpe(texts: list[str], specials: list[str], cfg: Config) -> Tokenizer:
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


def train_wordpiece(texts: list[str], specials: list[str], cfg: Config) -> Tokenizer:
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
    pipeline = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    if "[CLS]" in specials and "[SEP]" in specials:
        pipeline.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    return pipeline


def wordpiece_cost(char: str) -> int:
    """A character takes two tokens, "a" and "##a", unless it is Chinese and so never inside a word."""
    return 2 if SPACES_AROUND_CJK.normalize_str(char) == char else 1


def train_unigram(texts: list[str], specials: list[str], cfg: Config) -> Tokenizer:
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
    pipeline = Tokenizer(models.Unigram([(token, 0.0) for token in specials] + scored, specials.index("<unk>"), False))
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
