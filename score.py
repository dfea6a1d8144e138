"""Measure a model: its loss on a corpus, or its zero-shot accuracy on tasks.

python score.py out/spark_v4 --corpus=held_out.jsonl
python score.py out/chat --corpus=chats.jsonl                     only the assistant's turns
python score.py out/bert_small --corpus=held_out.jsonl            only the tokens that its objective masks
python score.py out/spark_v4 --task=piqa,hellaswag,lambada --limit=500
python score.py out/spark_v4 --task=my_task.jsonl --task=more_tasks/

The last line of stdout is JSON.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common.errors import UserError, aligned, run_script
from common.model_folder import newest_model
from common.ownership import record_in
from common.settings import OneOrMore, Settings, parse_arguments, repeatable, setting
from common.storage import expand
from config import CorpusFormat, Quoting
from corpus.records import Document, warn_of_markers
from corpus.sources import batched, conversations_in, corpus_for
from prepare import as_validation_split
from scoring.tasks import HUB_TASKS, load_tasks
from tokens.data_folder import DataFolder
from tokens.report import say_warnings

CORPUS_WINDOW = 2048  # a model's full context can be 131,072 tokens, which would be slow


@dataclass(frozen=True)
class ScoreSettings(Settings):
    corpus: str = setting(
        "", "text to score: a file, folder, glob or hub data set, or a data folder's validation split"
    )
    exclude: OneOrMore = setting(
        (), "leave out these files of a folder or glob, as a gitignore pattern; may be repeated"
    )
    task: tuple[str, ...] = repeatable(f"a task file, a folder of them, or {', '.join(HUB_TASKS)}; may be repeated")
    limit: int | None = setting(None, "score only this many items per task, and this many documents", 1)
    seq_len: int | None = setting(
        None, f"context length; defaults to the model's, at most {CORPUS_WINDOW} on a corpus", 1
    )
    corpus_format: CorpusFormat = setting("auto", "how text and JSON files are divided into documents")
    text_field: str = setting("text", "the column or JSON key that holds the text")
    separator: str = setting("", "text that divides documents, such as <|endoftext|>; it is left out")
    quoting: Quoting = setting("auto", "whether a table's cells may be quoted")
    device: Literal["auto", "cuda", "mps", "cpu"] = setting("auto", "the device to run on")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto", "auto is bf16 on a GPU that has it, else fp32")


def table(tasks: dict[str, dict[str, float]], layouts: dict[str, str]) -> str:
    def share(scores: dict[str, float], name: str) -> str:
        return f"{scores[name]:.1%} ± {100 * scores[f'{name}_stderr']:.1f}" if name in scores else ""

    rows = [["task", "layout", "items", "acc", "acc_norm", "chance", "perplexity"]]
    for name, scores in tasks.items():
        last = [f"{scores['chance']:.1%}", f"{scores['perplexity']:,.1f}" if "perplexity" in scores else ""]
        first = [name, layouts.get(name, ""), f"{scores['items']:,}"]
        rows.append([*first, share(scores, "acc"), share(scores, "acc_norm"), *last])
    return aligned(rows)


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(ScoreSettings, argv, __doc__)
    if len(models) != 1 or not (cfg.corpus or cfg.task):
        raise UserError("name one model and what to score: python score.py MODEL --corpus=SRC or --task=FILE.")
    # Read the input first, so that a mistake in it is reported before the slow loading of the model.
    tasks = load_tasks(cfg.task, cfg.limit)
    is_prepared = cfg.corpus and "tokenizer_fingerprint" in record_in(expand(cfg.corpus) / "meta.json")
    folder = DataFolder(expand(cfg.corpus)) if is_prepared else None
    first: list[Document] = []
    if cfg.corpus and not folder:
        documents = corpus_for(cfg.corpus, cfg).documents()
        batches = (batch for batch, _ in batched(documents, cfg.limit) if batch)
        if not (first := next(batches, [])):
            raise UserError(f"the corpus {cfg.corpus} is empty: it has no document with text.")

    def documents_of() -> Iterator[list[Document]]:
        for batch in itertools.chain([first], batches):
            conversations_in(batch, expected=bool(first[0].chat))
            yield batch

    from chat.scoring import encode_corpus, read_val_split, score_answers
    from denoise.inference import score_corrupted, score_masked_tasks
    from generate import load
    from pretrained.hf_config import objective_of
    from runtime.device import DTYPES, choose_device, inference_dtype, keep_freed_memory
    from scoring.likelihood import mean_of, score_corpus, score_data_folder, score_tasks

    keep_freed_memory()
    device = choose_device(cfg.device)
    model, tokenizer = load(
        name := newest_model(models[0]), device, DTYPES.get(cfg.precision) or inference_dtype(device)
    )
    context, objective = model.config.seq_len, objective_of(name)
    if (cfg.seq_len or 0) > context:
        raise UserError(f"seq_len={cfg.seq_len} is more than the {context} tokens of context that this model has.")
    if folder and not tokenizer.as_read_for(folder.tokenizer).has_ids_of(folder.tokenizer):
        raise UserError(f"{cfg.corpus} was encoded with another tokenizer than {models[0]}'s. Score the text itself.")
    window, is_chat = cfg.seq_len or min(context, CORPUS_WINDOW), folder.is_chat if folder else first and first[0].chat
    on_corpus: dict[str, Any] = {}
    if objective == "causal":
        on_tasks = score_tasks(model, tokenizer, tasks, cfg.seq_len or context)
        if is_chat:
            conversations = (
                read_val_split(folder, tokenizer, cfg.limit) if folder else encode_corpus(documents_of(), tokenizer)
            )
            on_corpus = score_answers(model, tokenizer, conversations, window)
        elif folder:
            say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")
            on_corpus = score_data_folder(model, folder, cfg.limit, window)
        elif first:
            warn_of_markers([document.text for document in first], tokenizer.special_tokens)
            on_corpus = score_corpus(model, tokenizer, documents_of(), window)
    elif is_chat:
        raise UserError(f"{cfg.corpus} holds conversations, which only a causal model can be scored on.")
    else:
        on_tasks = score_masked_tasks(model, tokenizer, objective, tasks, cfg.seq_len or context)
        if cfg.corpus:
            with tempfile.TemporaryDirectory() as scratch:
                folder = folder or as_validation_split(documents_of(), tokenizer, Path(scratch))
                on_corpus = score_corrupted(model, objective, folder, cfg.limit, window)

    result: dict[str, Any] = {}
    if tasks:
        overall = mean_of(list(on_tasks.values())) if len(tasks) > 1 else on_tasks[tasks[0].name]
        print(table(on_tasks | ({"(mean)": overall} if len(tasks) > 1 else {}), {t.name: t.layout for t in tasks}))
        result = overall | {"tasks": on_tasks}
    if on_corpus:
        third = "{bits_per_byte:.4f} bits per byte" if "bits_per_byte" in on_corpus else "accuracy {accuracy:.1%}"
        print(
            f"{cfg.corpus}: loss {on_corpus['loss']:.4f}, perplexity {on_corpus['perplexity']:,.2f}, "
            f"{third.format(**on_corpus)}, on {on_corpus['tokens']:,} tokens in windows of {window}"
        )
    print(json.dumps(result | on_corpus))


if __name__ == "__main__":
    run_script(main)
