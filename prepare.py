"""Turn documents into train.bin and val.bin, training a tokenizer first if none is given.

    python prepare.py configs/spark_v4.py
    python prepare.py --corpus=books/ --data_dir=data/books --vocab_size=8192
    python prepare.py --corpus='web/*.jsonl.zst' --tokenizer=tiktoken:gpt2 --data_dir=data/web

Run the same command again to resume after an interruption. A finished folder is never changed.
"""

import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from chat.template import Template, encode_conversations, for_chat, tokenizer_for_chat_folder
from common.errors import UserError, run_script, say
from common.ownership import not_ours, record_in
from common.storage import differences, expand, locked, quick_digest
from config import CORPUS_KEYS, DATA_KEYS, LATER_CORPUS_KEYS, TOKENIZER_KEYS, Request, load_config
from corpus.files import list_files
from corpus.records import Document
from corpus.sources import Batch, SplitCorpus, conversations_in, corpus_for
from corpus.tokenizer_training import sample_texts
from folders import is_same_corpus, with_folders, with_recorded_plan
from tokenizer import Tokenizer, limit_threads, named_tokenizer, tokenizer_for_folder
from tokens.data_folder import SPLITS, DataFolder
from tokens.engines import Engine, choose_engine
from tokens.report import Tally, make_report, print_listing, report_on_files, say_report
from tokens.writer import DRAFT, BinWriter, Encoded, adopt, move_into_place, with_defaults

MIN_KEPT_TOKENS = 1_000_000


def main(argv: list[str]) -> None:
    cfg = with_folders(load_config(argv, __doc__))
    limit_threads(cfg.workers)
    if isinstance(cfg.data_dir, dict):
        if flags := sorted(cfg.flags & set(DATA_KEYS)):
            raise UserError(f"--{flags[0]} can't apply to a mixture. Prepare each folder first, then mix them.")
        for path in cfg.data_dir:
            say(f"using {DataFolder(path).describe()}")
        return
    folder = Path(cfg.data_dir)
    if cfg.plans and (folder / "meta.json").exists():
        cfg = with_recorded_plan(cfg, DataFolder(folder).meta["settings"])
    elif cfg.plans:
        from training.plan import with_data_plan  # imported late, since it needs torch

        cfg = with_data_plan(cfg)
    if cfg.keep_corpus and not (folder / "keep/meta.json").exists():
        corpus_for(cfg.keep_corpus, cfg)  # a wrong path fails before the long part
    ensure_prepared(cfg, folder)
    if cfg.keep_corpus and (folder / "meta.json").exists():
        ensure_prepared(for_kept_text(cfg, DataFolder(folder)), folder / "keep")


def for_kept_text(cfg: Request, main: DataFolder) -> Request:
    """The config that prepares keep_corpus. It reads as many tokens as the main corpus has, so a stream ends too."""
    return replace(
        cfg,
        corpus=cfg.keep_corpus,
        corpus_format="auto" if cfg.corpus_format == "chat" else cfg.corpus_format,
        val_corpus="",
        keep_corpus="",
        data_dir=str(main.path / "keep"),
        tokenizer=str(main.path),
        init_from="",
        lora_rank=0,
        max_docs=None,
        max_tokens=max(main.meta["train"]["tokens"], MIN_KEPT_TOKENS),
        flags=cfg.flags - set(DATA_KEYS) | ({"corpus"} if "keep_corpus" in cfg.flags else set()),
        given=cfg.given - {"max_tokens"},
    )


def ensure_prepared(cfg: Request, folder: Path) -> None:
    if cfg.dry_run and not (folder / "meta.json").exists():
        if any(folder.glob("*.bin")):
            return print(f"would adopt the .bin files in {folder}; nothing was written")
        print_listing(cfg)
        return print(f"would write {folder}; nothing was written")
    if not (folder / "meta.json").exists():
        named = named_tokenizer(cfg)
        corpus = None if any(folder.glob("*.bin")) else SplitCorpus(cfg)  # a wrong path fails before a folder is made
        with locked(folder, wait=True):
            move_into_place(folder)
            if not (folder / "meta.json").exists():  # another process may have finished it while we waited
                return prepare(cfg, folder, corpus, named) if corpus else adopt_bare_files(cfg, folder, named)
    finished = DataFolder(folder)
    check_matches(cfg, finished)
    say(f"using {finished.describe()}")


def origin_of(cfg: Request, corpus: SplitCorpus) -> dict[str, Any]:
    return {
        "corpus": cfg.corpus_name,
        "sources": {"corpus": corpus.train.identity(), "val_corpus": corpus.val and corpus.val.identity()},
        "settings": {key: getattr(cfg, key) for key in CORPUS_KEYS + LATER_CORPUS_KEYS + TOKENIZER_KEYS},
        "files": {key: source.contents() for key, source in corpus.sources.items()},
    }


def check_matches(cfg: Request, folder: DataFolder) -> None:
    """Refuse a folder made from other text or settings. A --data_dir with no other data flags is used as it is."""
    if "data_dir" in cfg.flags and not cfg.flags & set(DATA_KEYS):
        return
    recorded, recipe = folder.meta["settings"], folder.tokenizer.recipe
    keys = [key for key in CORPUS_KEYS + LATER_CORPUS_KEYS if cfg.corpus or key in cfg.given]
    differing = differences(recorded and with_defaults(recorded), {key: getattr(cfg, key) for key in keys})
    if cfg.corpus and (recorded or "corpus" in cfg.flags):  # an adopted folder records no corpus
        differing += changed_sources(folder, cfg)
    if named := named_tokenizer(cfg):
        named = for_chat(named) if folder.is_chat else named.as_read_for(folder.tokenizer)
        differing += differences({"tokenizer": folder.tokenizer.fingerprint}, {"tokenizer": named.fingerprint})
    else:
        # If the folder already had a tokenizer when it was prepared, the config file's values were ignored then too.
        asked = {key: getattr(cfg, key) for key in TOKENIZER_KEYS if key in cfg.given}
        differing += differences(
            recipe, {k: v for k, v in asked.items() if k in cfg.flags or differences(recorded, {k: v})}
        )
    if differing:
        as_it_is = f", or pass --data_dir={folder.path} and no data flags to use it as it is"
        fits_model = not (cfg.init_from and named and named.vocab != folder.tokenizer.vocab)
        raise UserError(
            f"{folder.path} holds tokens from {folder.meta['corpus']}, and doesn't match this command: "
            f"{'; '.join(differing)}.\n"
            f"Choose another --data_dir{as_it_is if fits_model else ''}."
        )


def changed_sources(folder: DataFolder, cfg: Request) -> list[str]:
    """Describe how corpus and val_corpus differ from what the folder was made from."""
    meta, corpus, phrases = folder.meta, SplitCorpus(cfg), []
    if is_old := "reader_version" not in meta:
        say(
            f"{folder.path} is from an older release, which read fewer files. For a new run, choose another --data_dir."
        )
    for key, identity in meta["sources"].items():
        name, before = cfg.corpus_name if key == "corpus" else cfg.val_corpus, meta.get("files", {}).get(key)
        source = corpus.sources.get(key) if name or not is_old else None  # an older release knew no named splits
        if identity == (source and source.identity()):
            continue
        if not (source and source.files and str(identity).startswith("sha256:")):
            phrases.append(
                f"{key} was {'a different source' if identity else 'not given'}, now {source and source.source!r}"
            )
        elif before is None:  # the first release recorded no files, and today's listing of a folder may be longer
            if expand(name).is_file() or not is_same_corpus(meta["corpus"], cfg.corpus):
                phrases.append(f"{key} has changed")
        elif (now := recorded_files_now(before, name) if is_old else source.contents()) != before or not is_old:
            changes = [f"{name} is new" for name in now if name not in before]
            changes += [
                f"{name} has changed" if name in now else f"{name} is gone"
                for name in before
                if now.get(name) != before[name]
            ]
            more = f" and {len(changes) - 5:,} more" * (len(changes) > 5)
            phrases.append(f"{key} has changed: {', '.join(changes[:5]) or 'a later file differs'}{more}")
    return phrases


def recorded_files_now(recorded: dict[str, str], source: str) -> dict[str, str]:
    """Today's hashes of the files that a folder recorded. Their names are relative to some folder above them."""
    files = list_files(expand(source)).files
    roots = Counter(root for file in files for root in file.parents if str(file.relative_to(root)) in recorded)
    root = max(roots, key=roots.__getitem__, default=expand(source))
    return {name: quick_digest(root / name).hex()[:8] for name in recorded if (root / name).is_file()}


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
    # A hub data set may change, so a resumed preparation reads the commit that it started with.
    pinned = record_in(folder / DRAFT / "progress.json").get("commits") or {}
    commits = {key: source.pin(pinned.get(key)) for key, source in corpus.sources.items()}
    files = report_on_files(corpus)
    next(corpus.val_batches(), None)  # a broken val_corpus should fail now, not after the long part
    if corpus.is_chat:
        tokenizer = tokenizer_for_chat_folder(cfg, folder, named)
        engine_name, encoder = "its chat template", partial(encode_conversations, template=Template(tokenizer))
    else:
        tokenizer = tokenizer_for_folder(
            cfg, folder, named, lambda: sample_texts(corpus)[0], partial(check_for_objective, cfg)
        )
        engine_name, engine = choose_engine(tokenizer, cfg.engine, cfg.workers)
        encoder = partial(encode, tokenizer=tokenizer, engine=engine, max_doc_tokens=cfg.max_doc_tokens)
    writer = BinWriter(folder, tokenizer, origin_of(cfg, corpus) | {"commits": commits}, corpus.is_chat)
    train, tally = writer.counts["train"], Tally(tokenizer)
    if train["documents"]:
        say(f"resuming the preparation after {train['documents']:,} training documents")

    def encode_all(source: str, batches: Iterable[Batch], max_tokens: int | None) -> None:
        # Reading, encoding and writing each have a thread, and work on consecutive batches.
        n_done, numbered = writer.batches_done[source], enumerate(prefetch(batches))
        for batch, encoded in prefetch((each, None if n < n_done else encoder(each.documents)) for n, each in numbered):
            if encoded is None:  # written before an interruption
                tally.see(batch)
                continue
            totals = train["tokens"] + np.cumsum(encoded.lengths * ~batch.held_out)
            fits = totals <= (max_tokens or np.inf)
            for_val = batch.held_out & fits
            if not writer.counts["val"]["documents"] and batch.held_out.any():
                for_val[batch.held_out.argmax()] = True  # max_tokens must not leave this split empty
            writer.append("train", encoded, fits & ~batch.held_out)
            writer.append("val", encoded, for_val)
            tally.see(batch.only(fits | for_val))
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
            writer.batch_done(source, batch.n_empty)

    done = sum(writer.counts[split]["documents"] for split in SPLITS)
    with tqdm(desc="encoding", unit=" docs", initial=done, total=cfg.max_docs, leave=False, delay=1) as bar:
        # Validation goes first, because max_tokens ends the corpus in mid-batch, where no progress can be saved.
        encode_all("val_corpus", corpus.val_batches(), None)
        encode_all("corpus", corpus.training_batches(), cfg.max_tokens)

    def check_not_empty() -> None:
        for split, other in (SPLITS, SPLITS[::-1]):
            if not writer.counts[split]["documents"]:
                shutil.rmtree(folder / DRAFT)
                raise corpus.empty_split_error(split, writer.counts[other]["documents"])

    check_not_empty()
    overlap = writer.remove_leaks(corpus.val is not None, corpus.dropped)
    check_not_empty()
    writer.origin["report"] = report = files | make_report(cfg, writer.draft, tokenizer, corpus, tally, overlap)
    writer.finish()

    for split, counts in writer.counts.items():
        sizes = ", ".join(f"{counts[name]:,} {name}" for name in ("documents", "tokens", "bytes"))
        say(f"{split}: {sizes}, {(1 - tally.lost) * counts['bytes'] / counts['tokens']:.2f} bytes per token")
    say_report(report)
    seconds = time.perf_counter() - started
    skipped = "records whose answers are empty or marked not to train" if corpus.is_chat else "empty documents"
    say(
        f"wrote {folder} as {writer.dtype} with {engine_name} in {seconds:.1f} s; {writer.n_empty:,} {skipped} left out"
    )


def as_validation_split(batches: Iterable[list[Document]], tokenizer: Tokenizer, folder: Path) -> DataFolder:
    """A data folder with no training split, for score.py."""
    tokenizer.save(folder)
    writer, engine = BinWriter(folder, tokenizer, {"sources": {}, "settings": {}}), choose_engine(tokenizer)[1]
    for documents in batches:
        encoded = encode(documents, tokenizer, engine, None)
        writer.append("val", encoded, np.ones(len(documents), dtype=bool))
    writer.finish()
    return DataFolder(folder)


def check_for_objective(cfg: Request, tokenizer: Tokenizer) -> None:
    if cfg.objective != "causal":
        from denoise.vocabulary import Vocabulary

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
