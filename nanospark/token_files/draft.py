"""The bookkeeping around prepare.py: resuming it, its limit on tokens, and the checks and the report at its end.

A preparation writes into a hidden folder, its tokenizer included, and moves the files into place at the end.
"""

import itertools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from config import TEXT_KEYS, Config
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import is_unfinished
from nanospark.common.storage import (
    FORMAT_VERSIONS,
    check_version,
    differences,
    locked,
    not_ours,
    record_in,
    write_json,
)
from nanospark.common.tokenizer_files import (
    Tokenizer,
    check_free_for_tokenizer,
    model_tokenizer,
    named_tokenizer,
    tokenizer_in,
)
from nanospark.text_readers.default_folders import is_same_corpus
from nanospark.text_readers.origin import READER_VERSION, origin_of
from nanospark.text_readers.splits import Batch, SeenSet, SplitCorpus
from nanospark.token_files.data_folder import SPLITS
from nanospark.token_files.held_out import EarlierSplits
from nanospark.token_files.report import Tally, make_report, report_on_files, say_report
from nanospark.token_files.writer import DRAFT, HEADER, BinWriter


class Draft:
    def __init__(self, cfg: Config, corpus: SplitCorpus, folder: Path) -> None:
        self.cfg, self.corpus, self.folder, self.started = cfg, corpus, folder, time.perf_counter()
        for split, kind in itertools.product(SPLITS, ("docs", "sentences", "answers")):
            if (folder / f"{split}.{kind}").exists():
                raise not_ours(folder / f"{split}.{kind}", "data_dir")
        check_free_for_tokenizer(folder)

        # A tokenizer in the folder is the user's choice. One that we train or copy stays in the draft until the end.
        named, in_folder = named_tokenizer(cfg), tokenizer_in(folder, cfg.eos_token)
        self.tokenizer_folder = folder if in_folder else folder / DRAFT
        self.origin = origin_of(cfg, corpus)
        run = resumed_run(cfg)
        if run:  # its data was deleted, and it can go on only with the tokenizer that it started with
            self.origin["replaces"] = run["identity"]["data"]
            named = named or (None if in_folder else model_tokenizer(cfg.out_dir, cfg.eos_token))
        chosen = in_folder or named
        base = cfg.init_from or cfg.kept_for
        self.earlier = EarlierSplits(base) if base else None
        self.origin["follows"] = self.earlier and self.earlier.digest
        identity = self.origin["sources"] | self.origin["settings"]
        identity |= {"reader_version": READER_VERSION, "eos_token": cfg.eos_token, "follows": self.origin["follows"]}
        identity["tokenizer"] = [chosen and chosen.fingerprint, bool(in_folder)]
        self.progress = open_draft(folder, identity)
        self.tokenizer = named or tokenizer_in(self.tokenizer_folder, cfg.eos_token)  # None if one must be trained

        # A hub data set may change, so a resumed preparation reads the commit that it started with.
        pinned = self.progress.get("commits", {})
        commits = {key: source.pin(pinned.get(key)) for key, source in corpus.sources.items()}
        self.progress["commits"] = self.origin["commits"] = commits
        self.files = report_on_files(corpus)
        if self.earlier:
            self.earlier.pass_to(corpus)
        if corpus.val and "val_corpus" not in corpus.sources:
            say(f"the validation text is {corpus.val.source}")
        next(corpus.val_batches(), None)  # a broken val_corpus should fail now, not after the long part
        if self.progress.get("bookmark"):
            counts = self.progress["counts"]["train"]
            corpus.is_chat = "answers" in counts  # or finding out would download the first file again
            say(f"resuming the preparation after {counts['documents']:,} training documents")
        if corpus.is_chat and (cfg.max_doc_tokens or cfg.objective != "causal"):
            raise UserError("conversations need objective=causal, and are cut by seq_len, not by max_doc_tokens.")

    def start_writing(self, tokenizer: Tokenizer) -> BinWriter:
        write_json(self.folder / DRAFT / "progress.json", self.progress)  # from here on, a rerun reuses the tokenizer
        self.writer = BinWriter(self.folder, tokenizer, self.progress, self.corpus.is_chat)
        self.tally = Tally(**self.progress.get("tally", {}))
        return self.writer

    def remaining_batches(self) -> Iterator[Batch]:
        """All of the corpus, or after an interruption, what is not written yet."""
        bookmark, seen = self.progress.get("bookmark"), SeenSet()
        if self.cfg.dedup:
            seen.add(self.writer.read_hashes()[1])
        # Validation goes first, because max_tokens ends the corpus in mid-batch, where no progress can be saved.
        val_batches = () if bookmark else self.corpus.val_batches()
        return itertools.chain(val_batches, self.corpus.training_batches(bookmark, seen))

    def within_max_tokens(self, batch: Batch, lengths: np.ndarray) -> np.ndarray:
        """(documents,) True until the training split is full."""
        counts = self.writer.counts
        totals = counts["train"]["tokens"] + np.cumsum(lengths * ~batch.held_out)
        fits = totals <= (self.cfg.max_tokens or np.inf)
        if not counts["val"]["documents"] and batch.held_out.any():
            fits[batch.held_out.argmax()] = True  # the validation split must not stay empty
        return fits

    def record(self, batch: Batch, written: np.ndarray) -> None:
        """Call this after each batch. `written` is the result of `within_max_tokens`."""
        part = batch.only(written)
        self.tally.see(part, self.writer.tokenizer)
        self.writer.add_hashes(part.documents, self.cfg.dedup)
        if written.all():
            return self.writer.batch_done(batch, self.tally)
        if not self.writer.counts["train"]["documents"]:
            raise UserError(
                f"the first document alone is longer than max_tokens={self.cfg.max_tokens}. Raise it, "
                "or set max_doc_tokens."
            )
        self.corpus.cap = "max_tokens"

    def check_not_empty(self) -> None:
        for split, other in (SPLITS, SPLITS[::-1]):
            if not self.writer.counts[split]["documents"]:
                shutil.rmtree(self.folder / DRAFT)
                raise self.corpus.empty_split_error(split, self.writer.counts[other]["documents"])

    def remove_overlap(self) -> float:
        """Leave no copied passage in both splits. Returns the share of validation that they still have in common."""
        self.check_not_empty()
        overlap = self.writer.remove_leaks(self.corpus.val is not None, self.corpus.dropped)
        self.check_not_empty()
        return overlap

    def finish(self, overlap: float, engine_name: str) -> None:
        """Write meta.json, move the files into place, and print the report."""
        writer, keys = self.writer, self.writer.read_hashes()[0]
        report = make_report(self.cfg, writer.draft, writer.tokenizer, self.corpus, self.tally, keys, overlap)
        assert self.corpus.splitter
        split = self.corpus.splitter.stored()
        split["may_be_seen"] |= bool(self.earlier and self.earlier.stored is None and not self.corpus.val)
        writer.finish(self.origin | {"report": self.files | report, "split": split})

        for split, counts in writer.counts.items():
            sizes = ", ".join(f"{counts[name]:,} {name}" for name in ("documents", "tokens", "bytes"))
            say(f"{split}: {sizes}, {(1 - self.tally.lost) * counts['bytes'] / counts['tokens']:.2f} bytes per token")
        say_report(report)
        seconds = time.perf_counter() - self.started
        kind = "records whose answers are empty or marked not to train" if self.corpus.is_chat else "empty documents"
        say(
            f"wrote {self.folder} as {writer.dtype} with {engine_name} in {seconds:.1f} s; "
            f"{writer.n_empty:,} {kind} left out"
        )


def resumed_run(cfg: Config) -> dict[str, Any]:
    """The run.json of the unfinished run in out_dir, if this command would prepare its data."""
    run = record_in(Path(cfg.out_dir, "run.json")) if is_unfinished(Path(cfg.out_dir)) else {}
    config, keys = run.get("config", {}), cfg.values_of(("data_dir", "exclude", "val_corpus", *TEXT_KEYS))
    return run if is_same_corpus(config.get("corpus"), cfg.corpus) and not differences(config, keys) else {}


def open_draft(folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """The progress of a preparation of the same text with the same settings. Any other draft is deleted."""
    file = folder / DRAFT / "progress.json"
    progress = record_in(file)
    check_version(progress, "data folder", file)
    differing = differences({"reader_version": 1} | progress.get("identity", {}), identity)
    if progress and not differing:  # an older release saved no bookmark, so there only its tokenizer is kept
        return progress if "bookmark" in progress else {key: progress[key] for key in HEADER if key in progress}
    if progress:
        say(f"starting again, since the unfinished preparation differs: {'; '.join(differing)}")
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
    (folder / DRAFT).mkdir()
    return {"format_version": FORMAT_VERSIONS["data folder"], "identity": identity}


def discard_draft_of_other_text(cfg: Config, folder: Path) -> None:
    """Call this before planning, since a plan takes its keys from an unfinished preparation."""
    unfinished = record_in(folder / DRAFT / "progress.json").get("identity")
    if unfinished and unfinished.get("corpus") != SplitCorpus(cfg).train.identity():
        with locked(folder, wait=True):
            shutil.rmtree(folder / DRAFT, ignore_errors=True)
