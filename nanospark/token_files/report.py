"""Tell the user about their data: which files are read, its estimated size, and the statistics in meta.json."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config import Config
from nanospark.common.errors import UserError, aligned, say
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.text_readers.files import size_of
from nanospark.text_readers.records import marker_warnings
from nanospark.text_readers.splits import Batch, SplitCorpus
from nanospark.token_files.data_folder import DTYPES, SPLITS, dtype_name, say_warnings
from tokenizer import lost_text, warn_about_gguf

# Thresholds for warnings.
MANY_DUPLICATES, MUCH_OVERLAP, FEW_VAL_TOKENS = 0.1, 0.25, 2000
SAMPLE_BYTES = 64 * 2**20  # the size of a larger corpus is extrapolated from this much
# Measured on two cores: encoding with gigatoken, rendering a chat template, and training a BPE.
TEXT_BYTES_PER_SECOND, CHAT_BYTES_PER_SECOND, TOKENIZER_BYTES_PER_SECOND = 60e6, 0.4e6, 4e6
COMPRESSED = (".parquet", ".gz", ".zst", ".xz", ".bz2")  # one byte of these holds about three bytes of text


@dataclass
class Tally:
    """What the report needs to know about the text."""

    n_replaced: int = 0
    lost: float = 0.0  # the share of the bytes that become the unknown token
    warnings: list[str] | None = None

    def see(self, batch: Batch, tokenizer: Tokenizer) -> None:
        self.n_replaced += sum(document.n_replaced for document in batch.documents)
        if self.warnings is None and not batch.held_out.all():  # the first training batch is sample enough
            texts = [document.text for document in batch.documents]
            self.lost, self.warnings = lost_text(tokenizer, texts)
            self.warnings += marker_warnings(texts, tokenizer.special_tokens)


def count_duplicates(keys: np.ndarray) -> dict[str, float]:
    keys.sort()
    n_repeated = int(np.count_nonzero(keys[1:] == keys[:-1]))
    return {"documents": len(keys), "duplicates": n_repeated, "duplicate_share": round(n_repeated / len(keys), 4)}


def document_lengths(path: Path) -> dict[str, int]:
    lengths = np.diff(np.fromfile(path, "<i8"), prepend=0)
    return {"shortest": int(lengths.min()), "median": int(np.median(lengths)), "longest": int(lengths.max())}


def unknown_tokens(folder: Path, tokenizer: Tokenizer) -> list[str]:
    """A warning for adopted .bin files, where there is no text from which to count the lost characters."""
    unknown = tokenizer.vocab.get(tokenizer.roles.get("unk_token", ""), tokenizer.eos_id)
    share = np.mean(np.fromfile(folder / "train.bin", DTYPES[dtype_name(tokenizer)], 2**22) == unknown)
    if unknown == tokenizer.eos_id or share <= 0.01:  # GPT-2 names its EOS as the unknown token
        return []
    return [f"{share:.1%} of the training tokens are the unknown token, so the tokenizer does not cover this text."]


def report_on_tokens(folder: Path, tokenizer: Tokenizer, overlap: float) -> dict[str, Any]:
    """The part of the report that needs only the token files."""
    dtype, warnings = DTYPES[dtype_name(tokenizer)], []
    if overlap >= MUCH_OVERLAP:
        warnings.append(
            f"{overlap:.0%} of the validation text also occurs in training, such as a template or a repeated header. "
            "Expect a higher loss on text that lacks it."
        )
    n_val = (folder / "val.bin").stat().st_size // dtype.itemsize
    if n_val < FEW_VAL_TOKENS:
        warnings.append(f"the validation split has only {n_val:,} tokens, so its loss is noisy. More text would help.")
    lengths = {split: document_lengths(folder / f"{split}.docs") for split in SPLITS}
    return {"document_tokens": lengths, "val_overlap": round(overlap, 4), "warnings": warnings}


def group_files(corpus: SplitCorpus) -> dict[tuple[str, str], list[Path]]:
    """Every file of the corpus, by what is done with it and by its kind."""
    uses = {file: f"skipped: {why}" for each in corpus.sources.values() for file, why in each.skipped.items()}
    uses |= {file: f"skipped: {split} split" for file, split in corpus.whole.splits.items()}
    for use, source in zip(("train", "validation"), corpus.sources.values(), strict=False):
        uses |= {file: f"{use}, as plain text" if file in source.as_text else use for file in source.files}
    groups = defaultdict(list)
    for file, use in uses.items():
        groups[use, "folder" if file.is_dir() else file.suffix.lower() or "no extension"].append(file)
    return dict(sorted(groups.items(), key=lambda item: (item[0][0].startswith("skipped"), item[0][0], -len(item[1]))))


def print_listing(cfg: Config) -> None:
    """For a dry run: what would be read and skipped, the largest files, and those that can't be read."""
    warn_about_gguf(cfg)
    corpus, rows = SplitCorpus(cfg), [["use", "kind", "files", "kB", "first files"]]
    for (use, kind), files in group_files(corpus).items():
        size = "" if kind == "folder" else f"{size_of(files) / 1e3:,.1f}"
        rows.append([use, kind, f"{len(files):,}", size, ", ".join(file.name[:40] for file in files[:3])])
    if len(rows) > 1:
        print(aligned(rows))
    sizes = {file: file.stat().st_size for file in corpus.train.files}
    if len(sizes) > 1:
        largest, total = Counter(sizes).most_common(10), max(sum(sizes.values()), 1)
        rows = [[str(file)[-70:], f"{size / 1e3:,.1f}", f"{size / total:.1%}"] for file, size in largest]
        print(aligned([["largest training files", "kB", "share"], *rows]))
    for key, source in corpus.sources.items():
        for name in source.streams:
            print(f"{key}: {name}, streamed")
        source.check_extras()
        if (key == "corpus" or cfg.val_corpus) and (errors := source.unreadable({})):  # that covers its named splits
            print(errors)


def report_on_files(corpus: SplitCorpus) -> dict[str, Any]:
    """Say in a line or two which files are read, and return the counts for meta.json."""
    by_use: dict[str, list[Path]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for (use, kind), files in group_files(corpus).items():
        by_use[use] += files
        skipped[kind] += len(files) * use.startswith("skipped")
    if by_use:
        phrases = [
            f"{use} ({files[0].name}{f' and {len(files) - 1:,} more' * (len(files) > 1)})"
            for use, files in by_use.items()
        ]
        say(f"files: {'; '.join(phrases)}")
    n_read = sum(len(source.files) for source in corpus.sources.values())
    return {"files_read": n_read, "files_skipped": dict((+skipped).most_common(20))}


def make_report(
    cfg: Config, folder: Path, tokenizer: Tokenizer, corpus: SplitCorpus, tally: Tally, keys: np.ndarray, overlap: float
) -> dict[str, Any]:
    duplicates, tokens = count_duplicates(keys), report_on_tokens(folder, tokenizer, overlap)
    warnings, caps = tokens.pop("warnings"), [corpus.cap] if corpus.cap else []
    if any(lengths["longest"] == cfg.max_doc_tokens for lengths in tokens["document_tokens"].values()):
        caps.append("max_doc_tokens")
    if duplicates["duplicate_share"] >= MANY_DUPLICATES:
        warnings.append(
            f"{duplicates['duplicate_share']:.0%} of the documents repeat another. If that is not on purpose, "
            "--dedup=True drops exact repeats."
        )
    if tally.n_replaced:
        warnings.append(f"{tally.n_replaced:,} unpaired surrogate(s), such as \\ud83d, were replaced with U+FFFD.")
    warnings += tally.warnings or []
    dropped = {what: count for what, count in corpus.dropped.items() if count}
    counts = duplicates | {"replaced_characters": tally.n_replaced}
    return counts | tokens | {"caps_hit": caps, "dropped": dropped, "warnings": warnings}


def say_report(report: dict[str, Any]) -> None:
    for split, lengths in report["document_tokens"].items():
        say(f"tokens in a {split} document: " + ", ".join(f"{name} {length:,}" for name, length in lengths.items()))
    if "duplicates" in report:
        say(f"duplicate documents: {report['duplicates']:,}; limits reached: {', '.join(report['caps_hit']) or 'none'}")
    if report.get("dropped"):
        say("left out: " + ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in report["dropped"].items()))
    say(f"validation text that also occurs in training, such as boilerplate: {report['val_overlap']:.1%}")
    say_warnings(report)


def bytes_per_token(vocab_size: int) -> float:
    """Roughly, for a BPE on text like its training text: 3.75 with 4,096 tokens on English, and 4.4 for GPT-2's."""
    return min(4.5, max(1.0, 0.31 * math.log2(vocab_size) - 0.3 * max(0, 11 - math.log2(vocab_size))))


def text_bytes(cfg: Config) -> float | None:
    """None for a hub data set."""
    corpus = SplitCorpus(cfg).train
    files = corpus.files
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
    # Parquet is compressed by half.
    download = f", and a download of {speed / 2e6:g} MB/s to keep up" if is_streamed else ""
    return f"roughly {duration(seconds)}, which assumes {speed / 1e6:g} MB of text a second{download}"


def duration(seconds: float) -> str:
    return f"{seconds / 60:,.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def estimate_tokens(cfg: Config, vocab_size: int) -> float | None:
    """The size of the training split, before it is prepared."""
    size: float | None = cfg.corpus_tokens
    if cfg.corpus and not size:
        n_bytes = text_bytes(cfg)
        size = n_bytes and n_bytes / bytes_per_token(vocab_size) * (1 if cfg.val_corpus else 1 - cfg.val_fraction)
    return min(filter(None, (size, cfg.max_tokens)), default=None)


def describe_dry_run(cfg: Config, folder: Path) -> None:
    """What prepare.py would do."""
    if any(folder.glob("*.bin")):
        return print(f"would adopt the .bin files in {folder}; nothing was written")
    print_listing(cfg)
    with suppress(UserError):  # the listing has named what can't be read
        n_tokens = estimate_tokens(cfg, cfg.vocab_size)
        if n_tokens:
            print(f"preparing takes {describe_preparation(cfg, n_tokens, cfg.vocab_size)}")
    print(f"would write {folder}; nothing was written")
