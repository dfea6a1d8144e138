"""Estimate how much text a corpus holds, and how long preparing it takes."""

import math

from config import Config, Request
from nanospark.text_readers.splits import SplitCorpus

SAMPLE_BYTES = 64 * 2**20  # the size of a larger corpus is extrapolated from this much
# Measured on two cores: encoding with gigatoken, rendering a chat template, and training a BPE.
TEXT_BYTES_PER_SECOND, CHAT_BYTES_PER_SECOND, TOKENIZER_BYTES_PER_SECOND = 60e6, 0.4e6, 4e6
COMPRESSED = (".parquet", ".gz", ".zst", ".xz", ".bz2")  # one byte of these holds about three bytes of text


def bytes_per_token(vocab_size: int) -> float:
    """Roughly, for a BPE on text like its training text: 3.75 with 4,096 tokens on English, and 4.4 for GPT-2's."""
    return min(4.5, max(1.0, 0.31 * math.log2(vocab_size) - 0.3 * max(0, 11 - math.log2(vocab_size))))


def text_bytes(cfg: Config) -> float | None:
    """None for a hub data set."""
    files = (corpus := SplitCorpus(cfg).train).files
    sizes = [file.stat().st_size for file in files]
    n_bytes = n_docs = 0
    for number, file in enumerate(files):
        before = n_bytes
        for document in corpus.read(file):
            n_bytes, n_docs = n_bytes + document.n_bytes, n_docs + bool(document.text)
            if n_docs == cfg.max_docs:
                return n_bytes
            if n_bytes > SAMPLE_BYTES:
                density = (
                    before / sum(sizes[:number]) if before > n_bytes / 2 else 3 if file.suffix in COMPRESSED else 1
                )
                return min(max(n_bytes, density * sum(sizes)), (cfg.max_docs or math.inf) * n_bytes / n_docs)
    return n_bytes if files else None


def describe_preparation(cfg: Config, n_tokens: float, vocab_size: int) -> str:
    n_bytes, is_streamed = n_tokens * bytes_per_token(vocab_size), bool(cfg.corpus and SplitCorpus(cfg).train.streams)
    speed = CHAT_BYTES_PER_SECOND if cfg.corpus_format == "chat" else TEXT_BYTES_PER_SECOND
    seconds = n_bytes / speed
    if not (cfg.tokenizer or cfg.init_from):
        seconds += min(n_bytes, cfg.tokenizer_mb * 1e6) / TOKENIZER_BYTES_PER_SECOND
    download = f", and a download of {speed / 2e6:g} MB/s to keep up" * is_streamed  # parquet is compressed by half
    return f"roughly {duration(seconds)}, which assumes {speed / 1e6:g} MB of text a second{download}"


def duration(seconds: float) -> str:
    return f"{seconds / 60:,.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def estimate_tokens(cfg: Request, vocab_size: int) -> float | None:
    """The size of the training split. A config file's corpus_tokens describes only the corpus that it names."""
    size: float | None = cfg.corpus_tokens
    if "corpus_tokens" not in cfg.flags and cfg.corpus and (not size or cfg.flags & {"corpus", "max_docs"}):
        n_bytes = text_bytes(cfg)
        size = n_bytes and n_bytes / bytes_per_token(vocab_size) * (1 if cfg.val_corpus else 1 - cfg.val_fraction)
    return min(filter(None, (size, cfg.max_tokens)), default=None)
