"""Append tokens to the files of a data folder, and save how far that has come. The files lie in a hidden draft."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanospark.common.errors import UserError
from nanospark.common.storage import move_in, sync, write_json
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.text_readers.origin import READER_VERSION
from nanospark.text_readers.records import Document
from nanospark.text_readers.splits import Batch, digests, keys_of
from nanospark.token_files.data_folder import COUNTS, DTYPES, OFFSET, SPLITS, dtype_name, file_sizes, make_meta
from nanospark.token_files.leaks import Leaks
from nanospark.token_files.report import Tally

DRAFT = ".partial"  # inside the data folder
HASHES = "hashes"  # in the draft, two uint64 for each document: its key and, with dedup, its digest
HEADER = ("format_version", "identity", "commits")  # the keys of progress.json that never change
SECONDS_BETWEEN_SAVES = 1.0


class Encoded(NamedTuple):
    """A batch of documents as token ids."""

    ids: np.ndarray  # (tokens,) all documents, concatenated
    lengths: np.ndarray  # (documents,) in tokens
    n_bytes: np.ndarray  # (documents,) of text
    sentence_starts: np.ndarray | None  # (tokens,) True where a sentence starts
    scored: np.ndarray | None = None  # (tokens,) True in the answers of conversations
    sequence_ends: np.ndarray | None = None  # (tokens,) True at the end of each sequence that a conversation became

    def only(self, chosen: np.ndarray) -> "Encoded":
        """`chosen` is (documents,), and True for those to keep."""
        tokens = np.repeat(chosen, self.lengths)
        marks = (self.sentence_starts, self.scored, self.sequence_ends)
        kept = (None if each is None else each[tokens] for each in marks)
        return Encoded(self.ids[tokens], self.lengths[chosen], self.n_bytes[chosen], *kept)

    def truncated(self, most: int, tokenizer: Tokenizer) -> "Encoded":
        """At most `most` tokens of each document of plain text."""
        firsts, n_bytes = np.cumsum(self.lengths) - self.lengths, self.n_bytes.copy()
        for row in np.flatnonzero(self.lengths > most):
            n_bytes[row] = len(tokenizer.decode(self.ids[firsts[row] : firsts[row] + most].tolist()).encode())
        kept = np.arange(len(self.ids)) - np.repeat(firsts, self.lengths) < most
        sentence_starts = None if self.sentence_starts is None else self.sentence_starts[kept]
        return Encoded(self.ids[kept], np.minimum(self.lengths, most), n_bytes, sentence_starts)


class BinWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, progress: dict[str, Any], is_chat: bool = False) -> None:
        """`progress` is the draft's progress.json."""
        self.draft, self.tokenizer, self.dtype = folder / DRAFT, tokenizer, dtype_name(tokenizer)
        names = (*COUNTS, "answers") if is_chat else COUNTS
        self.counts = progress.get("counts", {split: dict.fromkeys(names, 0) for split in SPLITS})
        self.header = {key: progress.get(key) for key in HEADER}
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

    def append(self, split: str, batch: Encoded) -> None:
        self.files[f"{split}.bin"].write(batch.ids.astype(DTYPES[self.dtype]).data)
        self.add_to_index(split, batch)

    def add_to_index(self, split: str, batch: Encoded) -> None:
        """For a batch that was just written to SPLIT.bin: record its documents, sentences and answers."""
        counts = self.counts[split]
        ends = np.cumsum(batch.lengths) if batch.sequence_ends is None else np.flatnonzero(batch.sequence_ends) + 1
        starts = np.flatnonzero([] if batch.sentence_starts is None else batch.sentence_starts)
        self.files[f"{split}.docs"].write((counts["tokens"] + ends).astype(OFFSET).data)
        self.files[f"{split}.sentences"].write((counts["tokens"] + starts).astype(OFFSET).data)
        if batch.scored is not None:
            edges = np.flatnonzero(np.diff(batch.scored, prepend=False, append=False))
            self.files[f"{split}.answers"].write((counts["tokens"] + edges).astype(OFFSET).data)
            counts["answers"] += len(edges) // 2
        counts["documents"] += len(ends)
        counts["tokens"] += len(batch.ids)
        counts["bytes"] += int(batch.n_bytes.sum())
        counts["sentences"] += len(starts)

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
            write_json(self.draft / "progress.json", self.header)  # without the counts, which the files will not match
            changes = leaks.cut(split, *leaks.passages(split, spans))
            self.counts[split] = {name: count + changes[name] for name, count in self.counts[split].items()}
            what = "training_tokens_that_copy_validation" if split == "train" else "held_out_tokens_that_copy_training"
            dropped[what] = -changes["tokens"]
        return min(leaks.n_shared_tokens() / self.counts["val"]["tokens"], 1.0)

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
        marks = draft / f"{split}.sentences"
        if marks.exists() and not marks.stat().st_size:
            marks.unlink()
    move_in(draft, folder, last="meta.json")
