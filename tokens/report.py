"""Tell the user about their data: which files are read, and statistics that are also stored in meta.json."""

from array import array
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import aligned, say
from config import Config
from corpus.files import size_of
from corpus.records import Document, marker_warnings
from corpus.sources import SplitCorpus
from tokenizer import Tokenizer
from tokens.data_folder import DTYPES, OFFSET, SPLITS, dtype_name

# Thresholds for warnings.
MANY_DUPLICATES, MUCH_OVERLAP, MANY_UNKNOWN, FEW_VAL_TOKENS = 0.1, 0.25, 0.01, 2000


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

    def duplicates(self) -> dict[str, float]:
        """Count the documents that repeat another. A document and its copies are always in the same split."""
        n_repeated = 0
        for keys in self.keys.values():
            (ordered := np.frombuffer(keys, np.uint64)).sort()
            n_repeated += int(np.count_nonzero(ordered[1:] == ordered[:-1]))
        n_documents = sum(map(len, self.keys.values()))
        return {
            "documents": n_documents,
            "duplicates": n_repeated,
            "duplicate_share": round(n_repeated / n_documents, 4),
        }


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


def report_on_tokens(folder: Path, tokenizer: Tokenizer, overlap: float) -> dict[str, Any]:
    """The part of the report that needs only the token files."""
    dtype, warnings = DTYPES[dtype_name(tokenizer)], []
    if overlap >= MUCH_OVERLAP:
        warnings.append(
            f"{overlap:.0%} of the validation text also occurs in training, such as a template or a repeated header. "
            "Expect a higher loss on text that lacks it."
        )
    if (n_val := (folder / "val.bin").stat().st_size // dtype.itemsize) < FEW_VAL_TOKENS:
        warnings.append(f"the validation split has only {n_val:,} tokens, so its loss is noisy. More text would help.")
    warnings += unknown_tokens(folder, dtype, tokenizer)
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
    """For a dry run: what would be read and skipped, by kind and size."""
    corpus, rows = SplitCorpus(cfg), [["use", "kind", "files", "kB", "first file"]]
    for (use, kind), files in group_files(corpus).items():
        size = "" if kind == "folder" else f"{size_of(files) / 1e3:,.1f}"
        rows.append([use, kind, f"{len(files):,}", size, files[0].name[:40]])
    if len(rows) > 1:
        print(aligned(rows))
    for key, source in corpus.sources.items():
        for name in source.streams:
            print(f"{key}: {name}, streamed")
        source.check_extras()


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
    cfg: Config, folder: Path, tokenizer: Tokenizer, corpus: SplitCorpus, tally: Tally, overlap: float
) -> dict[str, Any]:
    duplicates, tokens = tally.duplicates(), report_on_tokens(folder, tokenizer, overlap)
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
    warnings += tally.marker_warnings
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


def say_warnings(report: dict[str, Any], where: str = "") -> None:
    for warning in report.get("warnings", []):
        say(f"warning: {where}{warning}")
