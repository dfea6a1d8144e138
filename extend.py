"""Give a pretrained model new tokens for a new language or domain, and write the larger model as a folder.

python extend.py HuggingFaceTB/SmolLM2-135M --corpus=turkish/ --new_tokens=8000 --out_dir=out/smollm2_tr_base
python extend.py MODEL --corpus=turkish/ --second_corpus=english/ --out_dir=DIR     also reports on English

The last line of stdout is the report as JSON.
"""

import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from config import Config, CorpusFormat, Quoting
from nanospark.common.errors import UserError, run_script, say
from nanospark.common.model_folder import find_model, newest_model, splits_of, without_local_paths, write_splits
from nanospark.common.settings import OneOrMore, Settings, parse_arguments, setting
from nanospark.common.storage import (
    differences,
    draft_of,
    expand,
    locked,
    move_in,
    record_in,
    start_draft,
    sync,
    write_json,
)
from nanospark.common.tokenizer_files import Tokenizer, model_tokenizer
from nanospark.text_readers.files import check_exclude
from nanospark.text_readers.records import warn_of_markers
from nanospark.text_readers.sources import batched, corpus_for
from nanospark.text_readers.splits import SplitCorpus
from nanospark.token_files.extension import check_extendable, extend_pieces, extend_tokenizer, has_merges
from tokenizer import cuts_at_marks, encode_sample, sample_texts

COMPLETE = ".model.complete"  # this file exists while the files of a complete draft are being moved into place


@dataclass(frozen=True)
class ExtendSettings(Settings):
    corpus: str = setting("", "text of the new language: a file, folder, glob or hub data set")
    out_dir: str = setting("", "the model folder to write")
    new_tokens: int = setting(8000, "number of tokens to add", 1, 2**20)
    min_frequency: int = setting(2, "merge only pairs seen this often", 1)
    new_rows: Literal["mean", "random"] = setting(
        "mean", "initialise a new token as the mean of its old pieces, or randomly"
    )
    exclude: OneOrMore = setting(
        (), "leave out these files of a folder or glob, as a gitignore pattern; may be repeated"
    )
    val_corpus: str = setting("", "text for the report; without it, val_fraction of the corpus is held out")
    val_fraction: float = setting(0.05, "share of documents held out", 1e-9, 0.9)
    second_corpus: str = setting("", "more text for the report, such as the model's own language")
    corpus_format: CorpusFormat = setting("auto", "how text and JSON files are divided into documents")
    text_field: str = setting("text", "the column or JSON key that holds the text")
    separator: str = setting("", "text that divides documents, such as <|endoftext|>; it is left out")
    quoting: Quoting = setting("auto", "whether a table's cells may be quoted")
    max_docs: int | None = setting(None, "read at most this many documents of the corpus", 1)
    tokenizer_docs: int = setting(200_000, "learn merges from at most this many documents", 1)
    tokenizer_mb: float = setting(100.0, "learn merges from at most this many megabytes", 0.001)
    split_seed: int = setting(0, "seed of the held-out split, of the sample and of random rows", 0, 2**63 - 1)


def compare(base: Tokenizer, extended: Tokenizer, texts: list[str]) -> dict[str, float]:
    (_, before), (ids, after) = encode_sample(base, texts), encode_sample(extended, texts)
    n_used = len({token for token in ids if token >= base.vocab_size})
    return {"tokens_per_word_before": before, "tokens_per_word_after": after, "new_tokens_used": n_used}


def first_texts(source: str, cfg: ExtendSettings) -> list[str]:
    documents, _ = next(batched(corpus_for(source, cfg).documents()), ([], 0))
    if not documents:
        raise UserError(f"the corpus {source} is empty: it has no document with text.")
    return [document.text for document in documents]


def check_is_free(out_dir: Path) -> None:
    harmless = {draft_of(out_dir / "model").name, ".lock", "lost+found"}
    if out_dir.is_file() or {path.name for path in out_dir.glob("*")} - harmless:
        raise UserError(f"{out_dir} exists already, and nothing is overwritten. Choose another --out_dir.")
    nearest = next(filter(Path.exists, (out_dir, *out_dir.absolute().parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not a writable folder. Choose another --out_dir.")


def move_into_place(out_dir: Path) -> None:
    if (out_dir / COMPLETE).exists():
        draft = draft_of(out_dir / "model")
        if draft.exists():
            move_in(draft, out_dir, last="config.json")
        (out_dir / COMPLETE).unlink()


def main(argv: list[str]) -> None:
    started = time.perf_counter()
    models, cfg = parse_arguments(ExtendSettings, argv, __doc__)
    if len(models) != 1 or not cfg.corpus or not cfg.out_dir:
        raise UserError("name a model, some text and a new folder: python extend.py MODEL --corpus=SRC --out_dir=DIR.")
    out_dir, settings = expand(cfg.out_dir), without_local_paths(cfg.as_dict())
    if (out_dir / COMPLETE).exists():  # an earlier command was killed while it moved its files into place
        with locked(out_dir, wait=True):
            move_into_place(out_dir)
        report = record_in(out_dir / "extension.json")
        if not differences(report.pop("settings", {}) | report, settings | without_local_paths({"base": models[0]})):
            say(f"finished writing {out_dir}")
            return print(json.dumps(report))
    check_is_free(out_dir)
    check_exclude(cfg.exclude, [cfg.corpus, cfg.val_corpus, cfg.second_corpus])
    corpus = SplitCorpus(Config(**{key: value for key, value in cfg.as_dict().items() if key in Config.keys()}))  # noqa: SIM118
    # Imported late, so that --help and a mistyped flag don't wait for torch.
    from nanospark.model_files.extending import Inheritance, save_extended_model
    from nanospark.model_files.hf_config import objective_of, read_model_config

    name = str(newest_model(models[0]))
    read_config, save = read_model_config, save_extended_model
    if objective_of(name) != "causal":
        from nanospark.objectives.denoise.folders import read_denoiser_config, save_extended_denoiser

        read_config, save = read_denoiser_config, save_extended_denoiser
        if cfg.new_rows == "random":
            raise UserError("new_rows=random needs a causal model, since other embeddings may be factorised. Omit it.")
    read_config(find_model(name, []))  # refuse an unsupported model before learning merges, which is slow
    base = model_tokenizer(name)
    check_extendable(base)
    reported = {"second_corpus": first_texts(cfg.second_corpus, cfg)} if cfg.second_corpus else {}
    texts, held_out = sample_texts(corpus)
    if not held_out:
        raise corpus.empty_split_error("val", len(texts))

    warn_of_markers(texts, base.special_tokens)
    say(f"learning merges from {len(texts):,} documents")
    extended = (extend_tokenizer if has_merges(base) else extend_pieces)(base, texts, cfg.new_tokens, cfg.min_frequency)
    n_added = extended.vocab_size - base.vocab_size
    remedy = f"no other pair occurs {cfg.min_frequency} times. Give more text, or lower --min_frequency."
    if cuts_at_marks(base, texts):
        say("warning: the base tokenizer cuts this script's words at each combining mark, which no new token can undo")
        remedy = "the base's split pattern is the limit."
    if not n_added:
        raise UserError(f"the corpus supplies no new token: {remedy}")
    if n_added < cfg.new_tokens:
        say(f"warning: the corpus supplies only {n_added:,} of the {cfg.new_tokens:,} tokens asked for: {remedy}")
    scores = {key: compare(base, extended, some) for key, some in ({"held_out": held_out} | reported).items()}
    report = {"base": models[0], "new_tokens": n_added, "vocab_size": extended.vocab_size, **scores}

    with locked(out_dir, wait=True):
        move_into_place(out_dir)
        if (out_dir / "extension.json").exists():  # another process has written its model meanwhile
            check_is_free(out_dir)
        start_draft(out_dir / "model")
        draft = draft_of(out_dir / "model")  # inside out_dir, which may be a mount point
        try:
            save(name, base, extended, draft, cfg.split_seed if cfg.new_rows == "random" else None)
            Inheritance(name).pass_on(draft)
            write_splits(draft, splits_of(name))
            write_json(draft / "extension.json", without_local_paths(report) | {"settings": settings})
        except BaseException:
            shutil.rmtree(draft)
            raise
        for path in draft.rglob("*"):
            sync(path)
        (out_dir / COMPLETE).touch()
        move_into_place(out_dir)
    say(f"wrote {cfg.out_dir}, with {n_added:,} new tokens, in {time.perf_counter() - started:.0f} s")
    for text, score in scores.items():
        print(
            f"{text.replace('_', ' ')}: {score['tokens_per_word_before']:.3f} tokens per word before, "
            f"{score['tokens_per_word_after']:.3f} after; {score['new_tokens_used']:,} of the new tokens used"
        )
    print(json.dumps(report))


if __name__ == "__main__":
    run_script(main)
