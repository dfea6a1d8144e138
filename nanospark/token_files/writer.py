"""Write a data folder, or make one out of existing train.bin and val.bin files such as nanoGPT's.

A preparation writes into a hidden draft folder, its tokenizer included, and saves its progress there, so that it can
resume after an interruption. The files are moved into place when they are complete.
"""

import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanospark.common.errors import UserError, say
from nanospark.common.ownership import move_in, not_ours, record_in
from nanospark.common.storage import FORMAT_VERSIONS, check_version, differences, sync, write_file, write_json
from nanospark.text_readers.origin import READER_VERSION
from nanospark.text_readers.records import Document
from nanospark.text_readers.splits import Batch, digests, keys_of
from nanospark.token_files.data_folder import COUNTS, DTYPES, OFFSET, SPLITS, dtype_name, file_sizes, make_meta
from nanospark.token_files.leaks import Leaks
from nanospark.token_files.report import Tally, report_on_tokens, unknown_tokens
from tokenizer import Tokenizer, check_free_for_tokenizer

DRAFT = ".partial"  # inside the data folder
HASHES = "hashes"  # in the draft, two uint64 for each document: its key and, with dedup, its digest
HEADER = ("format_version", "identity", "commits")  # the keys of progress.json that never change
SECONDS_BETWEEN_SAVES = 1.0


class Encoded(NamedTuple):
    """A batch of documents, each ending in its EOS."""

    ids: np.ndarray  # (tokens,) all documents, concatenated
    lengths: np.ndarray  # (documents,) in tokens
    n_bytes: np.ndarray  # (documents,) of text
    sentence_starts: np.ndarray | None  # (tokens,) True where a sentence starts
    scored: np.ndarray | None = None  # (tokens,) True in the answers of conversations
    sequence_ends: np.ndarray | None = None  # (tokens,) True at the end of each sequence that a conversation became


def open_draft(folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """The progress of a preparation of the same text with the same settings. Any other draft is deleted."""
    progress = record_in(file := folder / DRAFT / "progress.json")
    check_version(progress, "data folder", file)
    differing = differences({"reader_version": 1} | progress.get("identity", {}), identity)
    if progress and not differing:  # an older release saved no bookmark, so there only its tokenizer is kept
        return progress if "bookmark" in progress else {key: progress[key] for key in HEADER if key in progress}
    if progress:
        say(f"starting again, since the unfinished preparation differs: {'; '.join(differing)}")
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
    (folder / DRAFT).mkdir()
    return {"format_version": FORMAT_VERSIONS["data folder"], "identity": identity}


class BinWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, progress: dict[str, Any], is_chat: bool = False) -> None:
        """`progress` comes from `open_draft`."""
        self.draft, self.tokenizer, self.dtype = folder / DRAFT, tokenizer, dtype_name(tokenizer)
        nothing = {split: dict.fromkeys(COUNTS + ("answers",) * is_chat, 0) for split in SPLITS}
        self.counts, self.header = progress.get("counts", nothing), {key: progress.get(key) for key in HEADER}
        self.n_empty, self.n_hashed = progress.get("n_empty", 0), progress.get("n_hashed", 0)
        self.draft.mkdir(exist_ok=True)
        self.files, sizes = {}, {HASHES: 16 * self.n_hashed}
        for split in SPLITS:
            sizes |= file_sizes(split, self.counts[split], self.dtype)
        for name, size in sizes.items():
            self.files[name] = file = (self.draft / name).open("ab")
            if file.tell() < size:
                raise UserError(f"{self.draft / name} is shorter than it was. Delete {self.draft} to start again.")
            file.truncate(size)  # drop whatever was written after the progress was last saved
        self.saved_at = time.monotonic()

    def add_hashes(self, documents: list[Document], dedup: bool) -> None:
        keys, self.n_hashed = keys_of(documents), self.n_hashed + len(documents)
        self.files[HASHES].write(np.stack([keys, digests(documents) if dedup else keys], axis=1).tobytes())

    def read_hashes(self) -> np.ndarray:
        """(2, documents): the keys, for the report, and the digests, for a resume with dedup."""
        self.files[HASHES].flush()
        return np.fromfile(self.draft / HASHES, np.uint64).reshape(-1, 2).T

    def append(self, split: str, batch: Encoded, chosen: np.ndarray) -> None:
        """Append the batch's `chosen` documents to the split's .bin file and its indexes."""
        if not chosen.any():
            return
        counts, tokens = self.counts[split], np.repeat(chosen, batch.lengths)
        ends = np.cumsum(batch.lengths[chosen])
        if batch.sequence_ends is not None:
            ends = np.flatnonzero(batch.sequence_ends[tokens]) + 1
        starts = np.flatnonzero([] if batch.sentence_starts is None else batch.sentence_starts[tokens])
        self.files[f"{split}.bin"].write(batch.ids[tokens].astype(DTYPES[self.dtype]).data)
        self.files[f"{split}.docs"].write((counts["tokens"] + ends).astype(OFFSET).data)
        self.files[f"{split}.sentences"].write((counts["tokens"] + starts).astype(OFFSET).data)
        if batch.scored is not None:
            edges = np.flatnonzero(np.diff(batch.scored[tokens], prepend=False, append=False))
            self.files[f"{split}.answers"].write((counts["tokens"] + edges).astype(OFFSET).data)
            counts["answers"] += len(edges) // 2
        for name, more in zip(COUNTS, (len(ends), ends[-1], batch.n_bytes[chosen].sum(), len(starts)), strict=True):
            counts[name] += int(more)

    def batch_done(self, batch: Batch, tally: Tally) -> None:
        """A resume goes on from the bookmark that is saved here. Batches of a val_corpus have none."""
        self.n_empty += batch.n_empty
        if batch.bookmark and time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES:
            self.sync_files()
            progress = {"counts": self.counts, "n_empty": self.n_empty, "n_hashed": self.n_hashed}
            progress |= {"bookmark": batch.bookmark, "tally": asdict(tally)}
            write_json(self.draft / "progress.json", self.header | progress)
            self.saved_at = time.monotonic()

    def sync_files(self) -> None:
        for name, file in self.files.items():
            file.flush()
            sync(self.draft / name)

    def remove_leaks(self, val_is_given: bool, dropped: dict[str, int]) -> float:
        """Cut text that is in both splits, and count it in `dropped`. Return the share of validation still shared."""
        self.sync_files()
        leaks = Leaks(self.draft, self.tokenizer)
        if "answers" in self.counts["val"]:  # a conversation can't be cut
            return leaks.shared_share_of_answers()
        for split, spans in leaks.choose_cuts(val_is_given).items():
            n_cut = self.cut(leaks, split, *leaks.passages(split, spans))
            what = "training_tokens_that_copy_validation" if split == "train" else "held_out_tokens_that_copy_training"
            dropped[what] = n_cut
        return min(leaks.n_shared_tokens() / self.counts["val"]["tokens"], 1.0)

    def cut(self, leaks: Leaks, split: str, starts: np.ndarray, ends: np.ndarray) -> int:
        """Cut passages out of a split, and return how many tokens it lost."""
        write_json(self.draft / "progress.json", self.header)  # without the counts, which the files will not match
        changes = leaks.cut(split, starts, ends)
        self.counts[split] = {name: count + changes[name] for name, count in self.counts[split].items()}
        return -changes["tokens"]

    def move(self, leaks: Leaks, source: str, target: str, starts: np.ndarray, ends: np.ndarray) -> None:
        """Move passages to the end of the other split, where each is a document."""
        bounds, tokenizer = leaks.bounds[source], self.tokenizer
        ids = np.memmap(leaks.file(source, "bin"), leaks.dtype, "r")
        sentences = np.fromfile(leaks.file(source, "sentences"), "<i8")
        edges = np.fromfile(leaks.file(source, "answers"), "<i8") if "answers" in self.counts[source] else None
        needs_bos, needs_eos = ~np.isin(starts, bounds) & (tokenizer.bos_id is not None), ~np.isin(ends, bounds)
        for start, end, bos, eos in zip(starts, ends, needs_bos.tolist(), needs_eos.tolist(), strict=True):
            passage = np.array([tokenizer.bos_id] * bos + ids[start:end].tolist() + [tokenizer.eos_id] * eos)
            places = np.arange(len(passage)) + start - bos
            is_sentence = np.isin(places, sentences[slice(*np.searchsorted(sentences, [start, end]))])
            scored = None if edges is None else np.searchsorted(edges, places, side="right") % 2 == 1
            sizes = np.array([len(passage)]), tokenizer.token_bytes[passage].sum(keepdims=True)
            self.append(target, Encoded(passage, *sizes, is_sentence, scored), np.ones(1, dtype=bool))
        self.cut(leaks, source, starts, ends)

    def finish(self, origin: dict[str, Any]) -> None:
        """`origin` goes into meta.json, and says which text and settings the folder is made from."""
        self.sync_files()
        for file in self.files.values():
            file.close()
        origin = origin | {"reader_version": READER_VERSION, "empty_documents": self.n_empty}
        write_json(self.draft / "meta.json", make_meta(self.draft, self.tokenizer, self.counts, origin))
        move_into_place(self.draft.parent)


def move_into_place(folder: Path) -> None:
    """Move a complete draft into its folder. This too can be interrupted and run again."""
    draft = folder / DRAFT
    if not (draft / "meta.json").exists():
        return
    for name in ("progress.json", HASHES):
        (draft / name).unlink(missing_ok=True)
    for split in SPLITS:
        if (marks := draft / f"{split}.sentences").exists() and not marks.stat().st_size:
            marks.unlink()
    move_in(draft, folder, last="meta.json")


def adopt(folder: Path, tokenizer: Tokenizer) -> None:
    """Add the indexes, the tokenizer and meta.json to a folder's train.bin and val.bin, which are not changed."""
    scanned = {split: scan(folder / f"{split}.bin", tokenizer) for split in SPLITS}
    indexes = {folder / f"{split}.docs": ends.astype(OFFSET).tobytes() for split, (_, ends) in scanned.items()}
    for path, content in indexes.items():
        if path.exists() and path.read_bytes() != content:
            raise not_ours(path, "data_dir")
    if not (folder / "tokenizer.json").exists():
        check_free_for_tokenizer(folder)
        tokenizer.save(folder)
    for path, content in indexes.items():
        write_file(path, content)
    counts, name = {split: scanned[split][0] for split in SPLITS}, "adopted .bin files"
    report = report_on_tokens(folder, tokenizer, Leaks(folder, tokenizer).n_shared_tokens() / counts["val"]["tokens"])
    report["warnings"] += unknown_tokens(folder, tokenizer)
    origin = {"corpus": name, "sources": {"corpus": name}, "settings": {}, "report": report}
    write_json(folder / "meta.json", make_meta(folder, tokenizer, counts, origin))


def scan(path: Path, tokenizer: Tokenizer) -> tuple[dict[str, int], np.ndarray]:
    """Count the documents, tokens and bytes of a .bin file, and find where each document ends."""
    dtype = DTYPES[dtype_name(tokenizer)]
    size = path.stat().st_size if path.exists() else 0
    if size == 0 or size % dtype.itemsize:
        raise UserError(f"{path} is missing, empty or not made of whole {dtype.name} ids, so it can't be adopted.")
    ends, n_tokens, n_bytes = [], 0, 0
    with path.open("rb") as file:
        while len(ids := np.fromfile(file, dtype, count=2**22)):
            if ids.max() >= tokenizer.vocab_size:
                raise UserError(
                    f"{path} holds id {ids.max()}, but this tokenizer has only {tokenizer.vocab_size:,} tokens. "
                    "Name the tokenizer that encoded it."
                )
            ends.append(n_tokens + np.flatnonzero(ids == tokenizer.eos_id) + 1)
            n_tokens, n_bytes = n_tokens + len(ids), n_bytes + int(tokenizer.token_bytes[ids].sum())
    all_ends = np.union1d(np.concatenate(ends), [n_tokens])  # the last document may have no EOS
    return dict(zip(COUNTS, (len(all_ends), n_tokens, n_bytes, 0), strict=True)), all_ends
