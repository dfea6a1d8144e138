"""Turn documents into train.bin and val.bin, training a tokenizer first if none is given.

    python prepare.py configs/spark_v4.py
    python prepare.py --corpus=books/ --data_dir=data/books --vocab_size=8192
    python prepare.py --corpus='web/*.jsonl.zst' --tokenizer=tiktoken:gpt2 --data_dir=data/web

The documents are read as a stream, and split into training and validation text. Each document is encoded,
and gets an EOS. A .bin file is those token ids, one document after another, with no header, as in nanoGPT.

Run the same command again to resume after an interruption. A finished folder is never changed.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from config import TOKENIZER_KEYS, Config, Given, read_given
from nanospark.common.errors import run_script
from nanospark.common.prefetch import prefetch
from nanospark.common.storage import locked
from nanospark.common.tokenizer_files import Tokenizer, named_tokenizer, save_tokenizer, tokenizer_in
from nanospark.text_readers.default_folders import with_folders
from nanospark.text_readers.records import Document
from nanospark.text_readers.sources import conversations_in, corpus_for
from nanospark.text_readers.splits import SplitCorpus
from nanospark.token_files.adopt import adopt_bare_files
from nanospark.token_files.data_check import (
    check_exclude_flags,
    check_folder,
    check_folders,
    is_made_from,
    is_prepared,
)
from nanospark.token_files.data_folder import DTYPES, DataFolder, dtype_name
from nanospark.token_files.draft import Draft, discard_draft_of_other_text
from nanospark.token_files.engines import Engine, choose_engine, find_sentences
from nanospark.token_files.kept_text import for_kept_text
from nanospark.token_files.report import describe_dry_run
from nanospark.token_files.writer import Encoded, move_into_place
from tokenizer import check_recipe, limit_threads, sample_texts, train_tokenizer


def prepare(cfg: Config, corpus: SplitCorpus, folder: Path) -> None:
    """Write the corpus into `folder`, as train.bin and val.bin.

    A document is a text file, a line of JSON or a row of a table. The corpus yields them in batches, and marks those
    for validation as `held_out`: the documents of val_corpus or, without one, val_fraction of the text, chosen by a
    hash of each document. Of a long document, such as one big input.txt, passages are held out.
    """
    draft = Draft(cfg, corpus, folder)  # a hidden folder, so that an interrupted preparation can resume

    # The tokenizer is the one that the config names or the folder has. Otherwise we train one on the training text.
    tokenizer = draft.tokenizer
    if not tokenizer:
        training_texts, _ = sample_texts(corpus)
        tokenizer = train_tokenizer(cfg, training_texts)
    tokenizer, engine_name, encode = make_encoder(cfg, tokenizer, draft.tokenizer_folder, corpus.is_chat)
    dtype = DTYPES[dtype_name(tokenizer)]  # little-endian uint16, or uint32 for more than 65,536 tokens
    writer = draft.start_writing(tokenizer)

    # Reading, encoding and writing each have a thread, and work on consecutive batches.
    batches = prefetch(draft.remaining_batches())
    encoded_batches = prefetch((batch, encode(batch.documents)) for batch in batches)
    n_done = sum(counts["documents"] for counts in writer.counts.values())
    with tqdm(desc="encoding", unit=" docs", initial=n_done, total=cfg.max_docs, leave=False, delay=1) as bar:
        for batch, encoded in encoded_batches:
            fits = draft.within_max_tokens(batch, encoded.lengths)  # (documents,)
            for split, is_in_split in (("train", ~batch.held_out), ("val", batch.held_out)):
                documents = encoded.only(is_in_split & fits)
                writer.files[f"{split}.bin"].write(documents.ids.astype(dtype).data)
                writer.add_to_index(split, documents)  # SPLIT.docs records where each document ends
            draft.record(batch, fits)
            bar.set_postfix_str(f"{writer.counts['train']['tokens']:,} tokens", refresh=False)
            bar.update(len(batch.documents))
            if not fits.all():
                break
    encoded_batches.close()  # after max_tokens, stop reading ahead

    # A passage of 128 bytes or more that is in both splits leaves val.bin, or with a val_corpus, train.bin.
    overlap = draft.remove_overlap()
    draft.finish(overlap, engine_name)  # writes meta.json, and moves the files into `folder`


def encode_text(documents: list[Document], tokenizer: Tokenizer, engine: Engine, max_doc_tokens: int | None) -> Encoded:
    """The token ids of all the documents in one array. Each gets an EOS, and a BOS if the tokenizer has one."""
    conversations_in(documents, expected=False)  # refuses a conversation among plain text
    texts = [document.text for document in documents]
    ids, lengths = engine(texts) if texts else (np.zeros(0, int), np.zeros(0, int))  # (tokens,) and (documents,)
    n_bytes = np.array([document.n_bytes for document in documents], dtype=np.int64)
    sentence_starts = find_sentences(documents, lengths, tokenizer)  # None, unless the corpus marks sentences
    encoded = Encoded(ids, lengths, n_bytes, sentence_starts)

    n_added = 1 if tokenizer.bos_id is None else 2
    if max_doc_tokens:
        encoded = encoded.truncated(max_doc_tokens - n_added, tokenizer)
    positions, bos_and_eos = tokenizer.document_marks(encoded.lengths)  # where to insert them, and their ids
    ids = np.insert(encoded.ids, positions, bos_and_eos)
    if encoded.sentence_starts is not None:
        sentence_starts = np.insert(encoded.sentence_starts, positions, False)
    return Encoded(ids, encoded.lengths + n_added, encoded.n_bytes, sentence_starts)


def make_encoder(
    cfg: Config, tokenizer: Tokenizer, folder: Path, is_chat: bool
) -> tuple[Tokenizer, str, Callable[[list[Document]], Encoded]]:
    """Save the tokenizer in `folder`. Returns it, a label for the report, and a function that encodes a batch."""
    if is_chat:
        from nanospark.token_files.chat_template import Template, encode_conversations, save_chat_tokenizer

        tokenizer = save_chat_tokenizer(tokenizer, folder, cfg)
        return tokenizer, "its chat template", partial(encode_conversations, template=Template(tokenizer))
    tokenizer = save_tokenizer(tokenizer, folder, cfg.eos_token)
    if cfg.objective != "causal":
        from nanospark.objectives.denoise.vocabulary import Vocabulary

        Vocabulary(tokenizer, cfg)  # refuses a tokenizer that lacks the objective's special tokens
    name, engine = choose_engine(tokenizer, cfg.engine, cfg.workers)  # the fastest library that gives the same ids
    return tokenizer, name, partial(encode_text, tokenizer=tokenizer, engine=engine, max_doc_tokens=cfg.max_doc_tokens)


def ensure_prepared(cfg: Config, given: Given) -> None:
    """Write data_dir. If it is finished already, only check that it holds what the command asks for."""
    folder = Path(str(cfg.data_dir))
    if (folder / "meta.json").exists():
        return check_folder(cfg, given, DataFolder(folder))
    if cfg.dry_run:
        return describe_dry_run(cfg, folder)

    # We open the tokenizer and the corpus first, so that a wrong name or path fails before a folder is made.
    tokenizer = named_tokenizer(cfg)
    has_bin_files = any(folder.glob("*.bin"))
    corpus = None if has_bin_files else SplitCorpus(cfg)
    with locked(folder, wait=True):
        move_into_place(folder)  # does nothing, unless a command was killed just as its draft was complete
        if (folder / "meta.json").exists():  # that, or another process, has finished it
            return check_folder(cfg, given, DataFolder(folder))
        # A tokenizer that is already in the folder must agree with flags such as --vocab_size.
        tokenizer_flags = {key: given.flags[key] for key in TOKENIZER_KEYS if key in given.flags}
        check_recipe(tokenizer_in(folder, cfg.eos_token), tokenizer_flags, folder)
        if corpus:
            prepare(cfg, corpus, folder)
        else:  # .bin files without a meta.json, such as nanoGPT's, are used as they are
            adopt_bare_files(cfg, given, folder, tokenizer)


def main(argv: list[str]) -> None:
    given = read_given(argv, __doc__)  # only the keys that the config file and the flags set
    cfg, given = with_folders(given, has_data=is_made_from)  # all keys; by default, data_dir is named after the corpus
    check_exclude_flags(cfg, given)
    limit_threads(cfg.workers)
    if isinstance(cfg.data_dir, dict) or is_prepared(cfg):  # a dict is a mixture of folders that are prepared
        return check_folders(cfg, given)
    folder = Path(cfg.data_dir)
    if cfg.plans:  # with budget_minutes or params, a plan chooses the vocabulary and how much to read
        from nanospark.training.plan import with_data_plan  # imported late, since it needs torch

        if not cfg.dry_run:
            discard_draft_of_other_text(cfg, folder)
        cfg = with_data_plan(cfg, given)

    # For fine-tuning, keep_corpus is a second corpus that the model should not forget. It goes into data_dir/keep.
    if cfg.keep_corpus and not (folder / "keep/meta.json").exists():
        corpus_for(cfg.keep_corpus, cfg)  # a wrong path fails before the long part
    ensure_prepared(cfg, given)
    if cfg.keep_corpus and (folder / "meta.json").exists():
        ensure_prepared(*for_kept_text(cfg, given, DataFolder(folder)))


if __name__ == "__main__":
    run_script(main)
