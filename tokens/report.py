"""Statistics and warnings about prepared data. They are printed at the end, and stored in meta.json."""

from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import say
from common.shuffle import hash64
from config import Config
from corpus.records import Document, marker_warnings
from corpus.sources import SplitCorpus
from tokenizer import Tokenizer
from tokens.data_folder import OFFSET, SPLITS

# Thresholds for warnings.
MANY_SKIPPED, MANY_DUPLICATES, MUCH_OVERLAP, MANY_UNKNOWN, FEW_VAL_TOKENS = 0.1, 0.1, 0.1, 0.01, 10_000

# val_overlap compares spans of 32 tokens. It hashes a sample of val.bin at every position and all of train.bin at
# every eighth, so it finds every shared run of 39 tokens.
STRIDE, SPAN = 8, 32
PIECE, N_PIECES = 4096, 64  # the sample: up to 64 evenly spaced pieces of 4,096 tokens
MULTIPLIERS = hash64(np.arange(STRIDE)) | np.uint64(1)
FILTER_BITS = np.uint64(23)


class Tally:
    """Collects what the report needs to know about the text. It keeps 8 bytes per document."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.keys = {split: array("Q") for split in SPLITS}
        self.special_tokens, self.n_replaced = tokenizer.special_tokens, 0
        self.marker_warnings: list[str] = []

    def see(self, split: str, documents: list[Document], chosen: np.ndarray) -> None:
        documents = [documents[row] for row in np.flatnonzero(chosen).tolist()]
        self.keys[split].extend([document.key for document in documents])
        self.n_replaced += sum(document.n_replaced for document in documents)
        if split == "train" and len(self.keys[split]) == len(documents):  # the first batch is sample enough
            self.marker_warnings = marker_warnings([document.text for document in documents], self.special_tokens)

    def duplicates(self) -> tuple[dict[str, float], np.ndarray]:
        """Count the repeated documents, and mark the validation documents that are also in training."""
        train, val = (np.frombuffer(self.keys[split], np.uint64) for split in SPLITS)
        train.sort()
        is_copied = train[np.searchsorted(train, val).clip(max=len(train) - 1)] == val
        n_distinct = np.count_nonzero(train[1:] != train[:-1]) + 1 + len(np.unique(val[~is_copied]))
        n_repeated = int(len(train) + len(val) - n_distinct)
        return {"duplicates": n_repeated, "duplicate_share": round(n_repeated / (len(train) + len(val)), 4)}, is_copied


def document_lengths(path: Path) -> dict[str, int]:
    """The shortest, median and longest length in tokens. The median is that of the first million documents."""
    shortest, longest, end, median = 2**63, 0, 0, 0
    with path.open("rb") as file:
        while len(ends := np.fromfile(file, OFFSET, 2**20).astype(np.int64)):
            lengths, end = np.diff(ends, prepend=end), ends[-1]
            shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
            median = median or int(np.median(lengths))
    return {"shortest": shortest, "median": median, "longest": longest}


def unknown_tokens(folder: Path, dtype: np.dtype, tokenizer: Tokenizer) -> list[str]:
    unknown = tokenizer.roles.get("unk_token")
    if unknown is None or unknown == tokenizer.roles["eos_token"]:  # GPT-2 names its EOS as the unknown token
        return []
    ids = np.fromfile(folder / "train.bin", dtype, count=2**22)
    if (share := np.mean(ids == tokenizer.vocab[unknown])) <= MANY_UNKNOWN:
        return []
    return [
        f"{share:.0%} of the first {len(ids):,} tokens are {unknown}, and their text is lost. "
        "A tokenizer trained here with --tokenizer_kind=bpe keeps all of it."
    ]


def report_on_tokens(folder: Path, dtype: np.dtype, tokenizer: Tokenizer, is_copied: Any = None) -> dict[str, Any]:
    """The part of the report that needs only the token files."""
    ends = np.fromfile(folder / "val.docs", OFFSET).astype(np.int64)
    if is_copied is None or len(is_copied) != len(ends):  # a conversation may have become several sequences
        is_copied = np.zeros(len(ends), bool)
    overlap = val_overlap(folder, dtype, ends, is_copied)
    warnings = []
    if overlap >= MUCH_OVERLAP:
        warnings.append(
            f"{overlap:.0%} of the validation text also occurs in training, so its loss will look better than it is. "
            "Prepare again with --dedup=True."
        )
    if ends[-1] < FEW_VAL_TOKENS:
        warnings.append(
            f"the validation split has only {ends[-1]:,} tokens, too few to trust its loss. "
            "Raise --val_fraction, or give --val_corpus."
        )
    warnings += unknown_tokens(folder, dtype, tokenizer)
    lengths = {split: document_lengths(folder / f"{split}.docs") for split in SPLITS}
    return {"document_tokens": lengths, "val_overlap": round(overlap, 4), "warnings": warnings}


def report_on_files(corpus: SplitCorpus) -> dict[str, Any]:
    sources = corpus.sources.values()
    skipped = [file for source in sources for file in source.skipped]
    kinds = Counter(file.suffix.lower() or "no extension" if file.exists() else "broken link" for file in skipped)
    n_files = sum(len(source.files) for source in sources)
    report: dict[str, Any] = {"files_read": n_files, "files_skipped": dict(kinds.most_common(20)), "warnings": []}
    if len(skipped) >= MANY_SKIPPED * (n_files + len(skipped)) > 0:
        report["warnings"].append(
            f"{len(skipped):,} of {n_files + len(skipped):,} files were skipped "
            f"({list_kinds(report['files_skipped'])}). A quoted glob reads any file as text."
        )
    return report


def list_kinds(counts: dict[str, int]) -> str:
    return ", ".join(f"{kind}: {count:,}" for kind, count in counts.items())


def make_report(
    cfg: Config, folder: Path, dtype: np.dtype, tokenizer: Tokenizer, corpus: SplitCorpus, tally: Tally
) -> dict[str, Any]:
    duplicates, is_copied = tally.duplicates()
    files, tokens = report_on_files(corpus), report_on_tokens(folder, dtype, tokenizer, is_copied)
    warnings, caps = files.pop("warnings") + tokens.pop("warnings"), [corpus.cap] if corpus.cap else []
    # No warning if a config limits its own hub data set, or if we chose the limit for a plan or a keep_corpus.
    if caps and caps[0] in cfg.given and (corpus.train.files or "corpus" in cfg.flags):
        origin = "" if caps[0] in cfg.flags else "the config's "
        warnings.append(
            f"{origin}{caps[0]}={getattr(cfg, caps[0]):,} was reached before the end of the corpus. "
            f"--{caps[0]}=None reads all of it."
        )
    if any(lengths["longest"] == cfg.max_doc_tokens for lengths in tokens["document_tokens"].values()):
        caps.append("max_doc_tokens")
    if duplicates["duplicate_share"] >= MANY_DUPLICATES:
        warnings.append(
            f"{duplicates['duplicate_share']:.0%} of the documents are exact duplicates of others. "
            "--dedup=True drops them."
        )
    if tally.n_replaced:
        warnings.append(f"{tally.n_replaced:,} unpaired surrogate(s), such as \\ud83d, were replaced with U+FFFD.")
    warnings += tally.marker_warnings
    counts = {"documents": sum(map(len, tally.keys.values())), **duplicates, "replaced_characters": tally.n_replaced}
    return files | counts | tokens | {"caps_hit": caps, "dropped": corpus.dropped, "warnings": warnings}


def say_report(report: dict[str, Any]) -> None:
    if report.get("files_read"):
        say(f"files: {report['files_read']:,} read; skipped: {list_kinds(report['files_skipped']) or 'none'}")
    for split, lengths in report["document_tokens"].items():
        say(f"tokens in a {split} document: " + ", ".join(f"{name} {length:,}" for name, length in lengths.items()))
    if "duplicates" in report:
        say(f"duplicate documents: {report['duplicates']:,}; limits reached: {', '.join(report['caps_hit']) or 'none'}")
    if report.get("dropped"):
        say("dropped by dedup: " + ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in report["dropped"].items()))
    say(f"validation text that also occurs in training: {report['val_overlap']:.1%}")
    say_warnings(report)


def say_warnings(report: dict[str, Any], where: str = "") -> None:
    for warning in report.get("warnings", []):
        say(f"warning: {where}{warning}")


def span_hashes(ids: np.ndarray) -> np.ndarray:
    """Hash the spans that start at 0, STRIDE, 2 x STRIDE and so on."""
    if len(ids) < SPAN:
        return np.zeros(0, np.uint64)
    words = ids[: len(ids) // STRIDE * STRIDE].view(np.uint64).reshape(len(ids) // STRIDE, -1)
    strides = sum(words[:, column] * MULTIPLIERS[column] for column in range(words.shape[1]))
    strides ^= strides >> np.uint64(29)
    n_spans = len(words) - SPAN // STRIDE + 1
    return np.add.reduce([strides[k : k + n_spans] * MULTIPLIERS[4 + k] for k in range(SPAN // STRIDE)])  # type: ignore[index]


def val_overlap(folder: Path, dtype: np.dtype, ends: np.ndarray, is_copied: np.ndarray) -> float:
    """The share of validation tokens that also occur in training. A document that `is_copied` counts in full."""
    n_pieces = -(-int(ends[-1]) // PIECE)
    firsts = np.unique(np.arange(N_PIECES) * n_pieces // N_PIECES) * PIECE
    pieces = [np.fromfile(folder / "val.bin", dtype, PIECE, offset=first * dtype.itemsize) for first in firsts.tolist()]
    sample = np.concatenate(pieces)
    places = np.concatenate([first + np.arange(len(piece)) for first, piece in zip(firsts, pieces, strict=True)])
    hashes = np.zeros(max(len(sample) - SPAN + 1, 0), np.uint64)
    for shift in range(STRIDE):
        hashes[shift::STRIDE] = span_hashes(sample[shift:])
    distinct, which = np.unique(hashes, return_inverse=True)

    found, maybe = np.zeros(len(distinct), dtype=bool), np.zeros(2 ** int(FILTER_BITS), dtype=bool)
    maybe[distinct >> (np.uint64(64) - FILTER_BITS)] = True  # a Bloom filter, so that few spans need the binary search
    train, size = folder / "train.bin", 2**19
    for start in range(0, train.stat().st_size // dtype.itemsize if len(distinct) else 0, size):
        spans = span_hashes(np.fromfile(train, dtype, size + SPAN - STRIDE, offset=start * dtype.itemsize))
        spans = spans[maybe.take((spans >> (np.uint64(64) - FILTER_BITS)).view(np.int64))]
        at = np.searchsorted(distinct, spans).clip(max=len(distinct) - 1)
        found[at[distinct[at] == spans]] = True
    covered, is_shared = is_copied[np.searchsorted(ends, places, side="right")], found[which]
    counted = np.ones(len(places), dtype=bool)
    if (folder / "val.answers").exists():  # only answers are scored, so a shared system prompt is no leak
        part = np.searchsorted(np.fromfile(folder / "val.answers", OFFSET), places, side="right")  # odd in an answer
        counted, is_shared = part % 2 == 1, is_shared & (part[: len(which)] == part[SPAN - 1 :])
    for offset in range(SPAN):
        covered[offset : offset + len(which)] |= is_shared
    return float(covered[counted].sum() / max(counted.sum(), 1))
