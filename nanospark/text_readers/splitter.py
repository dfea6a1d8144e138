"""Decide which text is held out. The text itself decides, so it stays held out when files are added or moved.

Each candidate gets a draw, a random number that is a hash of its text without white space. Those with the lowest draws
are held out. A short document is one candidate. In a long one, a candidate is the passage that starts at a mark, and
marks are places that the text chooses: about every 64th byte, by a hash of the bytes that follow.

A model stores its split's numbers, and a run that trains it on uses the same. An edit or a joined file can still put
old text into a new candidate, so the model also stores a sample of its training text's marks, which we then avoid.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from config import Config
from nanospark.common.shuffle import hash64
from nanospark.text_readers.conversations import first_question, stock_questions, text_key
from nanospark.text_readers.records import Document, make_document

SMALL_CORPUS_BYTES = 16 * 2**20  # a corpus up to this size is read whole before it is split
SAMPLE_BYTES = 2**21  # of a larger corpus, only this much is compared with a model's training text
LONG_DOCUMENT_BYTES = 2**15  # in a larger corpus, a document above this size is held out in passages
MIN_VAL_BYTES = 40_000  # about 10,000 tokens, which is enough to compare checkpoints
MARK_SPACING, MARK_BYTES = 64, 32  # the mean distance between marks, and the length that a mark's hash covers
PASSAGE_BYTES, MIN_PASSAGE_BYTES = 4096, 128
MAX_STORED_MARKS = 8192
MAX_DRAW = 16  # a passage's draw can exceed 1, since passages overlap
MAX_LEAK = 0.02  # the share of the validation text that an earlier run may have trained on


def draw(documents: list[Document], *seeds: int, stock: Collection[int] = ()) -> np.ndarray:
    """A number in [0, 1] for each document, which depends on its text, or its first question, and the seeds alone."""
    questions = (each.chat and first_question(each.chat, stock) for each in documents)
    keys = [text_key(question) if question else each.key for each, question in zip(documents, questions, strict=True)]
    return hash64(*seeds, np.array(keys, dtype=np.uint64)) / 2.0**64


class Marks(NamedTuple):
    """Offsets count the bytes of some documents without their white space, one document after another."""

    bounds: np.ndarray  # (documents + 1,) where each document starts, and the last one ends
    is_long: np.ndarray  # (documents,) True where passages are held out, and not the whole
    offsets: np.ndarray  # (marks,)
    hashes: np.ndarray  # (marks,) uint32

    @classmethod
    def of(cls, documents: list[Document], whole_bytes: int) -> Self:
        texts = [document.letters() for document in documents]
        bounds = np.cumsum([0, *map(len, texts)])
        letters = np.frombuffer(b"".join([*texts, bytes(MARK_BYTES)]), np.uint8) | 32  # A to Z become lower case
        quick: np.ndarray = letters  # an 8-bit hash of eight bytes, which is cheap to compute at every offset
        for width, multiplier in ((1, 37), (2, 101), (4, 203)):
            quick = quick[:-width] * multiplier + quick[width:]
        is_mark = quick[: bounds[-1]] * 157 < 256 // MARK_SPACING
        is_long = (np.diff(bounds) > whole_bytes) & np.array([not each.chat for each in documents], dtype=bool)
        is_mark[bounds[:-1][is_long]] = True  # so that even a repeated sentence has one
        offsets = np.flatnonzero(is_mark)
        offsets = offsets[offsets + MARK_BYTES <= bounds[np.searchsorted(bounds, offsets, "right")]]
        windows = np.ndarray(bounds[-1], f"V{MARK_BYTES}", letters, strides=1)  # overlapping views, with no copy
        words = windows[offsets].view("<u8").reshape(-1, MARK_BYTES // 8)
        return cls(bounds, is_long, offsets, (hash64(*words.T) >> np.uint64(32)).astype(np.uint32))


class Sketch:
    """The lowest hashes of a text's marks. For any mark that is `sampled`, it tells whether the text has it."""

    def __init__(self, *stored: str) -> None:
        self.hashes = np.unique(np.frombuffer(bytes.fromhex("".join(stored)), "<u4"))[:MAX_STORED_MARKS]

    def sampled(self, hashes: np.ndarray) -> np.ndarray:
        return hashes <= (self.hashes[-1] if len(self.hashes) == MAX_STORED_MARKS else 2**32 - 1)

    def share_of(self, hashes: np.ndarray) -> float:
        """Roughly, the share of these marks that the text has."""
        return np.isin(hashes, self.hashes).sum() / max(self.sampled(hashes).sum(), 1)


def as_hex(hashes: np.ndarray) -> str:
    return hashes.astype("<u4").tobytes().hex()


class Candidates(NamedTuple):
    draws: np.ndarray  # (candidates,)
    starts: np.ndarray  # (candidates,) offsets, as in Marks
    ends: np.ndarray

    def only(self, chosen: np.ndarray) -> "Candidates":
        return Candidates(self.draws[chosen], self.starts[chosen], self.ends[chosen])

    def without_overlap(self) -> "Candidates":
        """The same text, in order. A passage that overlaps an earlier one starts where that ends."""
        draws, starts, ends = self.only(np.argsort(self.starts, kind="stable"))
        starts = np.maximum(starts, np.maximum.accumulate(np.insert(ends, 0, 0))[:-1])
        return Candidates(draws, starts, ends).only(starts < ends)

    def size(self, threshold: float = math.inf) -> int:
        _, starts, ends = self.only(self.draws <= threshold).without_overlap()
        return int((ends - starts).sum())

    def threshold_for(self, wanted: float) -> float:
        """The threshold that holds out the size nearest to `wanted`: at least one draw, and if possible not all."""
        draws = np.unique(self.draws).tolist()
        draws = draws[:-1] or draws or [0.0]
        n_below = bisect.bisect(draws, wanted, lo=1, key=self.size)
        return float(min(draws[n_below - 1 : n_below + 1], key=lambda each: abs(self.size(each) - wanted)))


@dataclass(frozen=True)
class Splitter:
    seed: int
    whole_bytes: int  # a document up to this length is held out whole
    stock: list[int]  # the keys of questions that many conversations share
    is_chat: bool
    is_small: bool  # so `trained` samples all of the training text
    threshold: float = -1.0  # candidates with a draw up to this are held out
    trained: str = ""  # a Sketch of the text that is trained on, by this run and by the earlier ones
    may_be_seen: bool = False  # we can't rule out that an earlier run has trained on the validation text
    # A model does not store the rest.
    lowest: float = -1.0  # this draw is always held out, so that even a tiny val_fraction leaves a validation split
    trusted: float = MAX_DRAW  # the earlier runs held out every draw up to this
    avoided: str = ""  # a Sketch of the text that they trained on

    def stored(self) -> dict[str, Any]:
        numbers = {key: value for key, value in vars(self).items() if key not in ("lowest", "trusted", "avoided")}
        return numbers | {"threshold": min(self.threshold, self.trusted)}

    def may_have_trained_on(self, other: "Splitter", hashes: np.ndarray) -> bool:
        """`hashes` are marks of the text that `other` splits. Only for small corpora can they rule it out."""
        can_tell = self.is_small and other.is_small and len(hashes) >= 16
        return self.is_chat == other.is_chat and (not can_tell or Sketch(self.trained).share_of(hashes) > 0.01)

    def candidates(self, documents: list[Document], marks: Marks, max_draw: float) -> Candidates:
        is_long, draws = marks.is_long, draw(documents, self.seed, stock=self.stock)
        whole = Candidates(draws, marks.bounds[:-1], marks.bounds[1:]).only(~is_long & (draws <= max_draw))

        # Each byte lies in length / MARK_SPACING passages. With that factor, a threshold is the share that is held out.
        length = min(self.whole_bytes // 2, PASSAGE_BYTES)
        draws = hash64(self.seed, marks.hashes) / 2.0**64 * length / MARK_SPACING
        rows = np.searchsorted(marks.bounds, marks.offsets, "right") - 1
        chosen = np.flatnonzero(is_long[rows] & (draws <= max_draw))
        chosen = chosen[np.unique(rows[chosen] << 32 | marks.hashes[chosen], return_index=True)[1]]  # no repeats
        starts = marks.offsets[chosen]
        passages = Candidates(draws[chosen], starts, np.minimum(starts + length, marks.bounds[rows[chosen] + 1]))
        if self.avoided:
            whole, passages = self.unseen(whole, marks, may_cut=False), self.unseen(passages, marks, may_cut=True)
        return Candidates(*map(np.concatenate, zip(whole, passages, strict=True)))

    def unseen(self, candidates: Candidates, marks: Marks, may_cut: bool) -> Candidates:
        """Leave out, or cut short, the candidates that an earlier run has trained on.

        One that those runs would have held out only needs to have no trained mark. Any other needs a mark that is
        known to be new, and a passage then shrinks to the stretch between such marks.
        """
        (draws, starts, ends), sketch = candidates, Sketch(self.avoided)
        is_trained = np.isin(marks.hashes, sketch.hashes)
        trained = np.append(marks.offsets[is_trained], marks.bounds[-1])
        new = np.concatenate([[-1], marks.offsets[sketch.sampled(marks.hashes) & ~is_trained], marks.bounds[-1:]])
        stops = np.minimum(ends, trained[np.searchsorted(trained, starts)])  # at the first trained mark
        first_new, last_new = new[np.searchsorted(new, starts)], new[np.searchsorted(new, stops) - 1]
        is_trusted = (stops == ends) & (draws <= self.trusted)
        if not may_cut:
            return candidates.only(is_trusted | ((stops == ends) & (first_new < ends)))
        cut = Candidates(draws, np.where(is_trusted, starts, first_new), np.where(is_trusted, ends, last_new))
        return cut.only(is_trusted | (cut.ends - cut.starts >= MIN_PASSAGE_BYTES))

    def held_out(self, documents: list[Document], marks: Marks) -> Candidates:
        found = self.candidates(documents, marks, max(self.threshold, self.lowest))
        return found.only((found.draws <= self.threshold) | (found.draws == self.lowest)).without_overlap()

    def split(self, documents: list[Document]) -> tuple[list[Document], np.ndarray]:
        """The documents, cut around the passages that are held out, and for each part whether it is held out."""
        is_drawn = draw(documents, self.seed, stock=self.stock) <= max(self.threshold, self.lowest)
        may_be_long = np.array([document.n_bytes > self.whole_bytes for document in documents], dtype=bool)
        rows = np.flatnonzero(is_drawn | may_be_long)  # finding marks is slow, so we look only at these
        some = [documents[row] for row in rows]
        marks = Marks.of(some, self.whole_bytes)
        _, starts, ends = self.held_out(some, marks)
        edges: dict[int, list[int]] = {}  # by row: start, end, start, ..., counted from the document's start
        for index, start, end in zip(np.searchsorted(marks.bounds, starts, "right") - 1, starts, ends, strict=True):
            edges.setdefault(rows[index], []).extend([start - marks.bounds[index], end - marks.bounds[index]])
        lengths = dict(zip(rows, np.diff(marks.bounds), strict=True))
        parts: list[tuple[Document, bool]] = []
        for row, document in enumerate(documents):
            is_whole = row not in edges or edges[row] == [0, lengths[row]]
            parts += [(document, row in edges)] if is_whole else cut_at(document, edges[row])
        return [part for part, _ in parts], np.array([is_held_out for _, is_held_out in parts], dtype=bool)


def cut_at(document: Document, edges: list[int]) -> list[tuple[Document, bool]]:
    """The parts between the edges, of which every second one is held out. Those grow to whole words."""
    content, text = document.content, document.text
    at_letters = np.flatnonzero(np.frombuffer(content + b"$", np.uint8) > 32)  # with one past the end
    cuts, n_bytes, n_chars = [0], 0, 0
    for index, at in enumerate(at_letters[edges].tolist()):
        while at < len(content) and content[at] >> 6 == 2:  # inside a character of several bytes
            at += 1
        n_chars, n_bytes = n_chars + len(content[n_bytes:at].decode()), at
        cuts.append(max(cuts[-1], word_boundary(text, n_chars, step=1 if index % 2 else -1)))
    spans: list[tuple[int, int, bool]] = []
    for index, (start, end) in enumerate(itertools.pairwise([*cuts, len(text)])):
        is_held_out = bool(index % 2)
        if spans and (spans[-1][2] == is_held_out or not text[start:end].strip()):
            start, _, is_held_out = spans.pop()
        if text[start:end].strip():
            spans.append((start if spans else 0, end, is_held_out))
    return [(part_of(document, start, end), is_held_out) for start, end, is_held_out in spans]


def word_boundary(text: str, at: int, step: int) -> int:
    """The nearest place in that direction where a space starts or a line has ended, or `at` if none is near."""
    for place in range(at, at + step * MARK_BYTES, step):
        if place in (0, len(text)) or text[place] == " " or (text[place - 1] == "\n" and text[place] != "\n"):
            return place
    return at


def part_of(document: Document, start: int, end: int) -> Document:
    sentences = tuple(at - start for at in document.sentence_starts if start <= at < end)
    part = make_document(document.text[start:end], "")
    return part._replace(sentence_starts=sentences, n_replaced=document.n_replaced * (start == 0))


def first_bytes(documents: list[Document], n_bytes: int) -> list[Document]:
    sizes = np.cumsum([document.n_bytes for document in documents])
    return documents[: np.searchsorted(sizes, n_bytes) + 1]


def fit_splitter(
    cfg: Config, documents: list[Document], earlier: Sequence[Splitter], given_val: list[Document] | None
) -> Splitter:
    """`documents` are the corpus, or the start of a large one. `earlier` are the splits of init_from, newest first.

    With `given_val` nothing is held out, and the result only records what is trained on.
    """
    n_bytes = sum(document.n_bytes for document in documents)
    is_small, share = n_bytes <= SMALL_CORPUS_BYTES, cfg.val_fraction
    if share == Config.val_fraction:  # by default, a small corpus gives up to twice that share
        share = min(max(share, MIN_VAL_BYTES / n_bytes), 2 * share)
    whole_bytes = int(np.clip(share * n_bytes / 4, 1024, LONG_DOCUMENT_BYTES)) if is_small else LONG_DOCUMENT_BYTES
    chats = [document.chat for document in documents if document.chat]
    new = Splitter(cfg.split_seed, whole_bytes, stock_questions(chats), bool(chats), is_small)
    documents = documents if is_small else first_bytes(documents, SAMPLE_BYTES)
    marks = Marks.of(documents, whole_bytes)

    related = [old for old in earlier if old.may_have_trained_on(new, marks.hashes)]
    related.sort(key=lambda old: Sketch(old.trained).share_of(marks.hashes) <= 0.01)  # those that surely are go first
    trained = Sketch(*(old.trained for old in related)).hashes
    if given_val is not None:
        splitter, val_hashes = new, Marks.of(given_val, whole_bytes).hashes
    else:
        continued = related and continue_split(new, related[0], as_hex(trained), documents, share)
        splitter = continued or new_split(replace(new, may_be_seen=bool(related)), documents, marks, share)
        marks = marks if splitter.whole_bytes == whole_bytes else Marks.of(documents, splitter.whole_bytes)
        _, starts, ends = splitter.held_out(documents, marks)
        is_held_out = np.searchsorted(starts, marks.offsets, "right") > np.searchsorted(ends, marks.offsets, "right")
        val_hashes = marks.hashes[is_held_out]
    # A phrase that is in both splits, such as a licence, is left out. It would only make us avoid held-out text later.
    trained = np.setdiff1d(np.concatenate([trained, marks.hashes]), val_hashes)
    return replace(splitter, trained=as_hex(trained[:MAX_STORED_MARKS]))


def new_split(new: Splitter, documents: list[Document], marks: Marks, share: float) -> Splitter:
    candidates = new.candidates(documents, marks, MAX_DRAW)
    if new.is_small:  # don't leave the size of the split to chance
        return replace(new, threshold=candidates.threshold_for(share * marks.bounds[-1]))
    return replace(new, threshold=share, lowest=float(candidates.draws.min(initial=MAX_DRAW)))


def continue_split(
    new: Splitter, old: Splitter, trained: str, documents: list[Document], share: float
) -> Splitter | None:
    """Hold out what `old` did, and more of the new text if that is too little. None if hardly any text is unseen."""
    new = replace(new, seed=old.seed, whole_bytes=old.whole_bytes, stock=sorted({*old.stock, *new.stock}))
    new = replace(new, trusted=old.threshold, avoided="" if new.is_chat else trained)  # a question decides alone
    marks = Marks.of(documents, new.whole_bytes)
    candidates, wanted = new.candidates(documents, marks, MAX_DRAW), share * marks.bounds[-1]
    is_complete = new.is_small and old.is_small and not new.is_chat
    threshold = min(old.threshold, candidates.threshold_for(2 * wanted) if new.is_small else 2 * share)
    if is_complete:  # the sketch vouches for candidates with higher draws
        threshold = max(threshold, candidates.threshold_for(wanted))
    if new.is_small and candidates.size(threshold) < min(wanted, 2 * MIN_VAL_BYTES) / 8:
        return None
    lowest = -1.0 if new.is_small else float(candidates.draws.min(initial=MAX_DRAW))
    new = replace(new, threshold=threshold, lowest=lowest, is_small=new.is_small and old.is_small)
    return replace(new, may_be_seen=old.may_be_seen or estimated_leak(new, documents, marks) > MAX_LEAK)


def estimated_leak(splitter: Splitter, documents: list[Document], marks: Marks) -> float:
    """The share of the validation text that was trained on, and that the sketch has missed.

    Where the sketch can check a candidate, we see how many of them edits have spoiled. We assume the same of the rest.
    """
    if not splitter.avoided:
        return 0
    sketch = Sketch(splitter.avoided)
    drawn = replace(splitter, avoided="").candidates(documents, marks, min(splitter.threshold, splitter.trusted))

    def n_marks_in(candidates: Candidates, offsets: np.ndarray) -> np.ndarray:
        return np.searchsorted(offsets, candidates.ends) - np.searchsorted(offsets, candidates.starts)

    sampled = marks.offsets[sketch.sampled(marks.hashes)]
    n_trained = n_marks_in(drawn, marks.offsets[np.isin(marks.hashes, sketch.hashes)]).sum()
    spoiled = n_trained / max(n_marks_in(drawn, sampled).sum(), 1)
    held_out = splitter.held_out(documents, marks)
    unchecked = held_out.only(n_marks_in(held_out, sampled) == 0).size() / max(held_out.size(), 1)
    return float(spoiled * (unchecked if splitter.is_small else 1))
