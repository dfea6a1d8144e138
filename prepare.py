"""Turn documents into train.bin and val.bin, training a tokenizer first if none is given.

    python prepare.py configs/spark_v4.py
    python prepare.py --corpus=books/ --data_dir=data/books --vocab_size=8192
    python prepare.py --corpus='web/*.jsonl.zst' --tokenizer=tiktoken:gpt2 --data_dir=data/web

Run the same command again to resume after an interruption. A finished folder is never changed.
"""

import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from config import Request, load_config
from nanospark.common.errors import UserError, run_script, say
from nanospark.common.ownership import not_ours, record_in
from nanospark.common.storage import locked, write_json
from nanospark.text_readers.default_folders import with_folders
from nanospark.text_readers.origin import READER_VERSION, origin_of
from nanospark.text_readers.records import Document
from nanospark.text_readers.sources import conversations_in, corpus_for
from nanospark.text_readers.splits import Batch, SeenSet, SplitCorpus
from nanospark.text_readers.tokenizer_training import sample_texts
from nanospark.token_files.chat_template import Template, encode_conversations, tokenizer_for_chat_folder
from nanospark.token_files.corpus_size import describe_preparation, estimate_tokens
from nanospark.token_files.data_check import (
    check_folder,
    check_folders,
    for_kept_text,
    is_made_from,
    is_prepared,
    suggesting_commands,
)
from nanospark.token_files.data_folder import SPLITS, DataFolder
from nanospark.token_files.earlier import earlier_folders, keep_held_out, warn_if_trained_on
from nanospark.token_files.engines import Engine, choose_engine
from nanospark.token_files.report import Tally, make_report, print_listing, report_on_files, say_report
from nanospark.token_files.writer import DRAFT, BinWriter, Encoded, adopt, move_into_place, open_draft
from tokenizer import (
    Tokenizer,
    check_free_for_tokenizer,
    limit_threads,
    load_tokenizer,
    named_tokenizer,
    tokenizer_for_folder,
)


def main(argv: list[str]) -> None:
    cfg = with_folders(load_config(argv, __doc__), is_made_from)
    limit_threads(cfg.workers)
    if isinstance(cfg.data_dir, dict) or is_prepared(cfg):
        return check_folders(cfg, argv)
    folder = Path(cfg.data_dir)
    if cfg.plans:
        from nanospark.training.plan import with_data_plan  # imported late, since it needs torch

        # A plan takes its keys from an unfinished preparation, so first remove one that is of other text.
        unfinished = record_in(folder / DRAFT / "progress.json").get("identity")
        if unfinished and not cfg.dry_run and unfinished.get("corpus") != SplitCorpus(cfg).train.identity():
            with locked(folder, wait=True):
                shutil.rmtree(folder / DRAFT, ignore_errors=True)
        cfg = with_data_plan(cfg)
    if cfg.keep_corpus and not (folder / "keep/meta.json").exists():
        corpus_for(cfg.keep_corpus, cfg)  # a wrong path fails before the long part
    with suggesting_commands(cfg, argv):
        ensure_prepared(cfg, folder)
        if cfg.keep_corpus and (folder / "meta.json").exists():
            ensure_prepared(for_kept_text(cfg, DataFolder(folder)), folder / "keep")


def ensure_prepared(cfg: Request, folder: Path) -> None:
    if cfg.dry_run and not (folder / "meta.json").exists():
        if any(folder.glob("*.bin")):
            return print(f"would adopt the .bin files in {folder}; nothing was written")
        print_listing(cfg)
        with suppress(UserError):  # the listing has named what can't be read
            if n_tokens := estimate_tokens(cfg, cfg.vocab_size):
                print(f"preparing takes {describe_preparation(cfg, n_tokens, cfg.vocab_size)}")
        return print(f"would write {folder}; nothing was written")
    if not (folder / "meta.json").exists():
        named = named_tokenizer(cfg)
        corpus = None if any(folder.glob("*.bin")) else SplitCorpus(cfg)  # a wrong path fails before a folder is made
        with locked(folder, wait=True):
            move_into_place(folder)
            if not (folder / "meta.json").exists():  # another process may have finished it while we waited
                return prepare(cfg, folder, corpus, named) if corpus else adopt_bare_files(cfg, folder, named)
    check_folder(cfg, folder)


def adopt_bare_files(cfg: Request, folder: Path, named: Tokenizer | None) -> None:
    if not named or "corpus" in cfg.flags:
        raise UserError(
            f"{folder} holds .bin files but no meta.json. To adopt them, name their --tokenizer and no --corpus; "
            "to prepare new data, choose another --data_dir."
        )
    adopt(folder, tokenizer_for_folder(cfg, folder, named) if (folder / "tokenizer.json").exists() else named)
    say(f"using {DataFolder(folder).describe()}")
    say_report(DataFolder(folder).meta["report"])


def prepare(cfg: Request, folder: Path, corpus: SplitCorpus, named: Tokenizer | None) -> None:
    started = time.perf_counter()
    if taken := [
        path
        for split in SPLITS
        for kind in ("docs", "sentences", "answers")
        if (path := folder / f"{split}.{kind}").exists()
    ]:
        raise not_ours(taken[0], "data_dir")
    # A tokenizer in the folder is the user's choice. One that we train or copy stays in the draft until the end.
    home = folder if (folder / "tokenizer.json").exists() else folder / DRAFT
    chosen = load_tokenizer(folder, cfg.eos_token) if home == folder else named
    if home != folder:
        check_free_for_tokenizer(folder)
    origin, earlier = origin_of(cfg, corpus), earlier_folders(cfg.init_from)
    identity = origin["sources"] | origin["settings"] | {"reader_version": READER_VERSION, "eos_token": cfg.eos_token}
    progress = open_draft(folder, identity | {"tokenizer": [chosen and chosen.fingerprint, home == folder]})
    # A hub data set may change, so a resumed preparation reads the commit that it started with.
    pinned = progress.get("commits", {})
    progress["commits"] = origin["commits"] = {key: each.pin(pinned.get(key)) for key, each in corpus.sources.items()}
    files = report_on_files(corpus)
    next(corpus.val_batches(), None)  # a broken val_corpus should fail now, not after the long part
    if bookmark := progress.get("bookmark"):
        corpus.is_chat = "answers" in progress["counts"]["train"]  # or finding out would download the first file again
        say(f"resuming the preparation after {progress['counts']['train']['documents']:,} training documents")
    if corpus.is_chat:
        tokenizer = tokenizer_for_chat_folder(cfg, home, named)
        engine_name, encoder = "its chat template", partial(encode_conversations, template=Template(tokenizer))
    else:
        tokenizer = tokenizer_for_folder(cfg, home, named, lambda: sample_texts(corpus)[0])
        check_for_objective(cfg, tokenizer)
        engine_name, engine = choose_engine(tokenizer, cfg.engine, cfg.workers)
        encoder = partial(encode, tokenizer=tokenizer, engine=engine, max_doc_tokens=cfg.max_doc_tokens)
    write_json(folder / DRAFT / "progress.json", progress)  # from here on, a second try reuses the tokenizer
    writer = BinWriter(folder, tokenizer, progress, corpus.is_chat)
    train, tally, seen = writer.counts["train"], Tally(**progress.get("tally", {})), SeenSet()
    if cfg.dedup:
        seen.add(writer.read_hashes()[1])

    def encode_all(batches: Iterable[Batch], max_tokens: int | None) -> None:
        # Reading, encoding and writing each have a thread, and work on consecutive batches.
        for batch, encoded in prefetch((each, encoder(each.documents)) for each in prefetch(batches)):
            totals = train["tokens"] + np.cumsum(encoded.lengths * ~batch.held_out)
            fits = totals <= (max_tokens or np.inf)
            for_val = batch.held_out & fits
            if not writer.counts["val"]["documents"] and batch.held_out.any():
                for_val[batch.held_out.argmax()] = True  # max_tokens must not leave this split empty
            writer.append("train", encoded, fits & ~batch.held_out)
            writer.append("val", encoded, for_val)
            tally.see(written := batch.only(fits | for_val), tokenizer)
            writer.add_hashes(written.documents, cfg.dedup)
            bar.set_postfix_str(f"{train['tokens']:,} tokens", refresh=False)
            bar.update(len(batch.documents))
            if not fits.all():
                if not train["documents"]:
                    raise UserError(
                        f"the first document alone is longer than max_tokens={max_tokens}. Raise it, "
                        "or set max_doc_tokens."
                    )
                corpus.cap = "max_tokens"
                return
            writer.batch_done(batch, tally)

    done = sum(writer.counts[split]["documents"] for split in SPLITS)
    with tqdm(desc="encoding", unit=" docs", initial=done, total=cfg.max_docs, leave=False, delay=1) as bar:
        # Validation goes first, because max_tokens ends the corpus in mid-batch, where no progress can be saved.
        encode_all(() if bookmark else corpus.val_batches(), None)
        encode_all(corpus.training_batches(bookmark, seen), cfg.max_tokens)

    def check_not_empty() -> None:
        for split, other in (SPLITS, SPLITS[::-1]):
            if not writer.counts[split]["documents"]:
                shutil.rmtree(folder / DRAFT)
                raise corpus.empty_split_error(split, writer.counts[other]["documents"])

    check_not_empty()
    if not corpus.val:
        keep_held_out(writer, earlier, cfg.seq_len)
    overlap = writer.remove_leaks(corpus.val is not None, corpus.dropped)
    check_not_empty()
    report = files | make_report(cfg, writer.draft, tokenizer, corpus, tally, writer.read_hashes()[0], overlap)
    writer.finish(origin | {"report": report})

    for split, counts in writer.counts.items():
        sizes = ", ".join(f"{counts[name]:,} {name}" for name in ("documents", "tokens", "bytes"))
        say(f"{split}: {sizes}, {(1 - tally.lost) * counts['bytes'] / counts['tokens']:.2f} bytes per token")
    say_report(report)
    if earlier:
        warn_if_trained_on(DataFolder(folder), earlier)
    seconds = time.perf_counter() - started
    skipped = "records whose answers are empty or marked not to train" if corpus.is_chat else "empty documents"
    say(
        f"wrote {folder} as {writer.dtype} with {engine_name} in {seconds:.1f} s; {writer.n_empty:,} {skipped} left out"
    )


def as_validation_split(batches: Iterable[list[Document]], tokenizer: Tokenizer, folder: Path) -> DataFolder:
    """A data folder with no training split, for score.py."""
    tokenizer.save(folder)
    writer, engine = BinWriter(folder, tokenizer, {}), choose_engine(tokenizer)[1]
    for documents in batches:
        encoded = encode(documents, tokenizer, engine, None)
        writer.append("val", encoded, np.ones(len(documents), dtype=bool))
    writer.finish({"sources": {}, "settings": {}})
    return DataFolder(folder)


def check_for_objective(cfg: Request, tokenizer: Tokenizer) -> None:
    if cfg.objective != "causal":
        from nanospark.objectives.denoise.vocabulary import Vocabulary

        Vocabulary(tokenizer, cfg)


def prefetch(batches: Iterable[Any]) -> Iterator[Any]:
    """Produce the next batch on another thread, while the caller works on this one."""
    iterator, thread = iter(batches), ThreadPoolExecutor(max_workers=1)
    try:
        pending = thread.submit(next, iterator, None)
        while (batch := pending.result()) is not None:
            pending = thread.submit(next, iterator, None)
            yield batch
    finally:
        thread.shutdown(wait=False)  # after Ctrl-C or an error, don't wait for a slow download


def encode(documents: list[Document], tokenizer: Tokenizer, engine: Engine, max_doc_tokens: int | None) -> Encoded:
    """Tokenize a batch, truncate its documents to max_doc_tokens, and add each one's BOS and EOS."""
    conversations_in(documents, expected=False)
    ids, lengths = engine([document.text for document in documents]) if documents else (np.zeros(0, int),) * 2
    n_bytes = np.array([document.n_bytes for document in documents], dtype=np.int64)
    starts = find_sentences(documents, lengths, tokenizer) if any(d.sentence_starts for d in documents) else None
    has_bos = tokenizer.bos_id is not None
    if max_doc_tokens and (lengths > (room := max_doc_tokens - 1 - has_bos)).any():
        firsts = np.cumsum(lengths) - lengths
        for row in np.flatnonzero(lengths > room):
            n_bytes[row] = len(tokenizer.decode(ids[firsts[row] : firsts[row] + room].tolist()).encode())
        kept = np.arange(len(ids)) - np.repeat(firsts, lengths) < room
        ids, lengths, starts = ids[kept], np.minimum(lengths, room), None if starts is None else starts[kept]

    places, marks = tokenizer.document_marks(lengths)
    starts = None if starts is None else np.insert(starts, places, False)
    return Encoded(np.insert(ids, places, marks), lengths + 1 + has_bos, n_bytes, starts)


def find_sentences(documents: list[Document], lengths: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """(tokens,) True at the first token of each sentence. Only the tokenizers library gives offsets."""
    starts = np.zeros(lengths.sum(), dtype=bool)
    encodings = tokenizer.text_pipeline.encode_batch(
        [document.text for document in documents], add_special_tokens=False
    )
    for document, encoding, first in zip(documents, encodings, np.cumsum(lengths) - lengths, strict=True):
        # The joining space belongs to the sentence after it, even if it is a token of its own.
        spaces = np.maximum(np.array(document.sentence_starts) - 1, 0)
        tokens = np.searchsorted([end for _, end in encoding.offsets], spaces, side="right")
        starts[first + tokens[tokens < len(encoding)]] = True
    return starts


if __name__ == "__main__":
    run_script(main)
