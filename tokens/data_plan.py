"""How much text a corpus holds, and the keys that a plan has to choose before the data is prepared."""

import math
from dataclasses import replace
from pathlib import Path

from common import plan_rules as rules
from common.ownership import record_in
from config import Config
from corpus.sources import SplitCorpus
from runtime.device import choose_device, matmul_flops
from runtime.distributed import world_size
from tokens.writer import DRAFT

PLANNED_DATA_KEYS = ("vocab_size", "val_fraction", "max_tokens")
SAMPLE_BYTES = 64 * 2**20  # the size of a larger corpus is extrapolated from this much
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


def estimate_tokens(cfg: Config, vocab_size: int) -> float | None:
    """The size of the training split. A config file's corpus_tokens describes only the corpus that it names."""
    size: float | None = cfg.corpus_tokens
    if "corpus_tokens" not in cfg.flags and cfg.corpus and (not size or cfg.flags & {"corpus", "max_docs"}):
        n_bytes = text_bytes(cfg)
        size = n_bytes and n_bytes / bytes_per_token(vocab_size) * (1 if cfg.val_corpus else 1 - cfg.val_fraction)
    return min(filter(None, (size, cfg.max_tokens)), default=None)


def with_data_plan(cfg: Config) -> Config:
    """Choose the vocabulary, the validation split and how much to read. A folder that exists keeps its own."""
    if not isinstance(cfg.data_dir, str) or not cfg.corpus:
        return cfg
    folder = Path(cfg.data_dir)
    unfinished = record_in(folder / DRAFT / "progress.json")
    keys = record_in(folder / "meta.json").get("settings") or unfinished.get("identity")
    if keys is None and not any(folder.glob("*.bin")):
        n_bytes, flops = text_bytes(cfg), rules.flops_for(cfg.params or 0)
        if cfg.budget_minutes and not cfg.params:
            device = choose_device(cfg.device)
            flops_per_second = world_size() * matmul_flops(cfg, device) * rules.expected_mfu(256, device.type)
            flops = 60 * cfg.budget_minutes * flops_per_second
        keys = rules.data_keys(flops, n_bytes and n_bytes / bytes_per_token(4096))
        if not cfg.plans_model:
            keys = {"max_tokens": keys["max_tokens"]}
    chosen = {key: value for key, value in (keys or {}).items() if key in PLANNED_DATA_KEYS and key not in cfg.given}
    return replace(cfg, **chosen)
