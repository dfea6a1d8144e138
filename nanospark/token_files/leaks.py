"""Find text that is in both val.bin and train.bin, and cut it from one of them.

Texts are compared by spans of about 128 bytes, without their whitespace tokens. In a large corpus only one span in 16
is hashed. Its first tokens decide whether it is, so a copy yields the same spans wherever it stands. This works on
the token files because a second pass over the text would download a data set twice.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from nanospark.common.shuffle import hash64
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.token_files.data_folder import DTYPES, OFFSET, SPLITS, dtype_name

SPAN_BYTES = 128
EXACT_TOKENS = 2**20  # up to this size every span is hashed; at 16 times the size and above, one in 16
CHUNK = 2**19  # tokens that are read at once
BOILERPLATE = 10  # a span that occurs this often in training is a template, a header or a licence, and not a copy...
LONG_RUN = 16  # ...unless it is part of a shared passage this many spans long
FILTER_SHIFT = np.uint64(64 - 23)  # the top 23 bits of a hash index a Bloom filter
Chunk = tuple[np.ndarray, np.ndarray, np.ndarray]  # the starts, the ends and the hashes of the spans in CHUNK tokens


class Leaks:
    """The spans that a folder's two splits share. `val` and `train` are (spans, 3): start, end, and which hash."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder, self.tokenizer, self.dtype = folder, tokenizer, DTYPES[dtype_name(tokenizer)]
        self.bounds = {split: np.insert(np.fromfile(self.file(split, "docs"), "<i8"), 0, 0) for split in SPLITS}
        self.stride = int(np.clip((self.size("train") + self.size("val")) // EXACT_TOKENS, 1, 16))
        sample = np.fromfile(self.file("val", "bin"), self.dtype, CHUNK)
        bytes_per_token = max(tokenizer.token_bytes[sample].mean(), 1)
        self.span = 4 * max(round(SPAN_BYTES / bytes_per_token / 4), 4)  # in tokens, and a whole number of uint64
        self.is_blank = tokenizer.token_bytes == 0  # special tokens, and whitespace as each kind of tokenizer writes it
        self.is_blank[[n for token, n in tokenizer.vocab.items() if not token.strip("ĠĊĉč▁ \n\t\r")]] = True

        val_spans = {first: self.spans("val", first) for first in range(0, self.size("val"), CHUNK)}
        hashes = np.concatenate([some for _, _, some in val_spans.values()])
        hashes.sort()
        self.train = self.find("train", partial(self.spans, "train"), hashes)
        shared, self.train[:, 2], self.n_in_train = np.unique(self.train[:, 2], return_inverse=True, return_counts=True)
        self.val = self.find("val", val_spans.__getitem__, hashes[shared])

    def file(self, split: str, kind: str) -> Path:
        return self.folder / f"{split}.{kind}"

    def size(self, split: str) -> int:
        return int(self.bounds[split][-1])

    def document_of(self, split: str, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[split], positions, side="right") - 1

    def spans(self, split: str, first: int) -> Chunk:
        """The spans that start in the CHUNK tokens from `first` on."""
        width = self.dtype.itemsize
        multipliers = hash64(np.arange(self.span * width // 8)) | np.uint64(1)
        ids = np.fromfile(self.file(split, "bin"), self.dtype, CHUNK + 4 * self.span, offset=first * width)
        is_blank = self.is_blank.take(ids, mode="wrap")
        blanks = np.flatnonzero(is_blank)
        ids = ids[~is_blank]
        n = max(min(len(ids) - self.span + 1, CHUNK - int(np.searchsorted(blanks, CHUNK))), 0)  # possible starts
        # A span is chosen by a 16-bit hash of its first three tokens, which is cheap to compute at every position.
        low = ids.astype(np.uint16, copy=False)
        quick = low[:n] * 40503 + low[1 : n + 1] * 25033 + low[2 : n + 2] * 54401
        chosen = np.flatnonzero(quick <= 65535 // self.stride)
        windows = np.ndarray(n, f"V{self.span * width}", ids, strides=width)  # overlapping views, with no copy
        hashes = windows[chosen].view("<u8").reshape(-1, len(multipliers)) @ multipliers
        # Back to positions in the file: add the number of blanks that came before.
        n_between = np.diff(blanks, prepend=-1, append=len(is_blank)) - 1
        before = np.repeat(np.arange(len(n_between), dtype=np.int32), n_between)
        lasts = chosen + self.span - 1
        return first + chosen + before[chosen], first + lasts + before[lasts] + 1, hashes

    def find(self, split: str, chunk_at: Callable[[int], Chunk], wanted: np.ndarray) -> np.ndarray:
        """The spans whose hash is in the sorted array `wanted`, and that lie within one document."""
        maybe = np.zeros(2**23, dtype=bool)
        maybe[wanted >> FILTER_SHIFT] = True

        def search(first: int) -> np.ndarray:
            starts, ends, hashes = chunk_at(first)
            rows = np.flatnonzero(maybe[(hashes >> FILTER_SHIFT).view(np.int64)])
            which = np.searchsorted(wanted, hashes[rows]).clip(max=len(wanted) - 1)
            spans = np.stack([starts[rows], ends[rows], which], axis=1)[wanted[which] == hashes[rows]]
            return spans[self.document_of(split, spans[:, 0]) == self.document_of(split, spans[:, 1] - 1)]

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:  # NumPy releases the GIL for most of this
            found = pool.map(search, range(0, self.size(split) if len(wanted) else 0, CHUNK))
            return np.concatenate([np.zeros((0, 3), np.int64), *found])

    def runs(self, split: str, spans: np.ndarray, gap: int) -> tuple[np.ndarray, np.ndarray]:
        """Join spans of one document that are at most `gap` tokens apart. Return the starts and the ends."""
        is_first = np.diff(self.document_of(split, spans[:, 0]), prepend=-1) > 0
        is_first[1:] |= spans[1:, 0] > spans[:-1, 1] + gap
        return spans[is_first, 0], spans[np.roll(is_first, -1), 1]

    def n_shared_tokens(self) -> int:
        """Validation tokens that also occur in training. After `choose_cuts`, those that the cuts leave."""
        starts, ends = self.runs("val", self.val, self.stride)
        return int((ends - starts).sum())

    def shared_share_of_answers(self) -> float:
        """In conversations only the answers are scored, so a system prompt that both splits have is no leak."""
        edges = np.fromfile(self.file("val", "answers"), "<i8")  # start, end, start, ...
        n_before = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))  # answer tokens before each edge
        starts, ends = (np.interp(at, edges, n_before) for at in self.runs("val", self.val, self.stride))
        return float((ends - starts).sum() / n_before[-1])

    def copied_spans(self) -> np.ndarray:
        """(validation spans,) True for copied text, as opposed to boilerplate or a short quotation."""
        starts, ends = self.runs("val", self.val, self.span)
        in_long_run = (ends - starts >= LONG_RUN * self.span)[np.searchsorted(starts, self.val[:, 0], "right") - 1]
        # A span that is a template plus the word before it may be rare, so leave out all that touch boilerplate.
        starts, ends = self.runs("val", self.val[self.n_in_train[self.val[:, 2]] >= BOILERPLATE], 0)
        is_rare = np.searchsorted(starts, self.val[:, 1]) == np.searchsorted(ends, self.val[:, 0], "right")
        starts, ends = self.runs("val", self.val[is_rare], self.stride)
        lengths = np.diff(self.bounds["val"])
        n_shared = np.bincount(self.document_of("val", starts), ends - starts, len(lengths))
        is_copy = n_shared >= np.minimum(lengths / 4, LONG_RUN * self.span / 2)  # for each document
        return in_long_run | (is_rare & is_copy[self.document_of("val", self.val[:, 0])])

    def choose_cuts(self, val_is_given: bool) -> dict[str, np.ndarray]:
        """The spans to cut from each split.

        Validation text that the user chose stays, and its copies are cut from training. If we drew the split, the
        copies are cut from validation instead, unless that leaves less than three quarters of it. Then some stay there
        and are cut from training, which gives up a quarter of its tokens at most.
        """
        copied = self.val[self.copied_spans()]
        staying = copied[np.sort(np.unique(copied[:, 2], return_index=True)[1]), 2]  # each hash once, in order
        if not val_is_given:
            val_tokens = np.cumsum(np.bincount(copied[:, 2])[staying]) * self.stride
            train_tokens = np.cumsum(self.n_in_train[staying]) * self.stride
            needed = self.n_tokens_in("val", copied) - self.size("val") / 4
            staying = staying[(val_tokens <= needed) & (train_tokens <= self.size("train") / 4)]
        cuts = {"train": self.train[np.isin(self.train[:, 2], staying)], "val": copied[~np.isin(copied[:, 2], staying)]}
        if self.n_tokens_in("val", cuts["val"]) > 0.9 * self.size("val"):
            return {}  # the corpus is one short text over and over, so nothing can be held out; the report says so
        self.val = self.val[~np.isin(self.val[:, 2], copied[:, 2])]
        return {split: spans for split, spans in cuts.items() if len(spans)}

    def passages(self, split: str, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and ends of what to cut: the spans, and the scraps between them or at a document's edge."""
        scrap = 2 * self.span
        starts, ends = self.runs(split, spans, scrap)
        documents = self.document_of(split, starts)
        firsts, lasts = self.bounds[split][documents], self.bounds[split][documents + 1]
        return np.where(starts - firsts <= scrap, firsts, starts), np.where(lasts - ends <= scrap, lasts, ends)

    def n_tokens_in(self, split: str, spans: np.ndarray) -> int:
        starts, ends = self.passages(split, spans)
        return int((ends - starts).sum())

    def cut(self, split: str, starts: np.ndarray, ends: np.ndarray) -> dict[str, int]:
        """Cut passages out of a split's files, in place, and return how its counts change.

        A cut inside a document makes two documents of it: its first token becomes an EOS, and its last one a BOS.
        """
        bounds, width = self.bounds[split], self.dtype.itemsize
        needs_eos, needs_bos = ~np.isin(starts, bounds), ~np.isin(ends, bounds) & (self.tokenizer.bos_id is not None)
        path, n_bytes = self.file(split, "bin"), 0
        with path.open("rb") as source, path.open("r+b") as target:  # writing stays behind reading
            target.seek(source.seek(starts[0] * width))
            for start, end, eos, bos, next_start in zip(
                starts, ends, needs_eos, needs_bos, [*starts[1:], bounds[-1]], strict=True
            ):
                passage = np.frombuffer(source.read((end - start) * width), self.dtype)
                n_bytes += self.tokenizer.token_bytes[passage].sum()
                marks = [self.tokenizer.eos_id] * int(eos) + [self.tokenizer.bos_id] * int(bos)
                target.write(np.array(marks, self.dtype).data)
                for first in range(end, next_start, CHUNK):
                    target.write(source.read(min(CHUNK, next_start - first) * width))
            target.truncate()

        starts, ends = starts + needs_eos, ends - needs_bos
        n_cut = np.insert(np.cumsum(ends - starts), 0, 0)  # tokens that are gone after 0, 1, 2... cuts

        def moved(positions: np.ndarray) -> np.ndarray:
            """The new positions of those tokens that are still there."""
            n_before = np.searchsorted(ends, positions, side="right")
            return (positions - n_cut[n_before])[n_before == np.searchsorted(starts, positions, side="right")]

        new_ends = moved(np.sort(np.concatenate([bounds[1:], starts[needs_eos]])) - 1) + 1  # by way of each EOS
        new_ends.astype(OFFSET).tofile(self.file(split, "docs"))
        changes = {"documents": len(new_ends) - (len(bounds) - 1), "tokens": -int(n_cut[-1]), "bytes": -int(n_bytes)}
        sentences = np.fromfile(self.file(split, "sentences"), "<i8")
        new_sentences = moved(sentences)
        new_sentences.astype(OFFSET).tofile(self.file(split, "sentences"))
        path = self.file(split, "answers")
        if path.exists():  # conversations are cut whole, and so are their answers
            edges = np.fromfile(path, "<i8")
            kept = moved(edges[::2])
            np.stack([kept, moved(edges[1::2] - 1) + 1], axis=1).astype(OFFSET).tofile(path)
            changes["answers"] = len(kept) - len(edges) // 2
        return changes | {"sentences": len(new_sentences) - len(sentences)}
