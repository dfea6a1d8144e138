"""Measure a model: its loss on a corpus, or its accuracy on tasks.

python score.py out/spark_v4 --corpus=held_out.jsonl
python score.py out/chat --corpus=chats.jsonl                     only the assistant's turns
python score.py out/bert_small --corpus=held_out.jsonl            only the tokens that its objective masks
python score.py out/spark_v4 --task=piqa,hellaswag,lambada --limit=500
python score.py out/spark_v4 --task=my_task.jsonl --task=more_tasks/ --shots=5
python score.py out/gpt2_small --task=core                        the CORE score of DCLM and nanochat
python score.py out/chat --task=gsm8k,mmlu                        the model writes its answers

The last line of stdout is JSON.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from config import CorpusFormat, Quoting
from nanospark.common.errors import UserError, aligned, run_script
from nanospark.common.model_folder import newest_model
from nanospark.common.ownership import record_in
from nanospark.common.settings import OneOrMore, Settings, parse_arguments, repeatable, setting
from nanospark.common.storage import expand
from nanospark.inference.tasks.loading import TASK_NAMES, load_tasks
from nanospark.text_readers.records import Document, warn_of_markers
from nanospark.text_readers.sources import batched, conversations_in, corpus_for
from nanospark.token_files.data_folder import DataFolder
from nanospark.token_files.report import say_warnings
from prepare import as_validation_split

CORPUS_WINDOW = 2048  # a model's full context can be 131,072 tokens, which would be slow


@dataclass(frozen=True)
class ScoreSettings(Settings):
    corpus: str = setting(
        "", "text to score: a file, folder, glob or hub data set, or a data folder's validation split"
    )
    exclude: OneOrMore = setting(
        (), "leave out these files of a folder or glob, as a gitignore pattern; may be repeated"
    )
    task: tuple[str, ...] = repeatable(f"a task file, a folder of them, or {TASK_NAMES}; may be repeated")
    shots: int = setting(0, "number of solved examples before each question; CORE has its own", 0, 1000)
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
    cuda_graphs: bool = setting(True, "on a GPU, replay each decoding step of a generated answer as a CUDA graph")
    dry_run: bool = setting(False, "only check that the tasks and the corpus can be read; MODEL is not opened")


def table(scores: dict[str, dict[str, float]], layouts: dict[str, str]) -> str:
    def cell(found: dict[str, float], name: str) -> str:
        value = format(found[name], {"items": ",", "perplexity": ",.1f", "centered": ".3f"}.get(name, ".1%"))
        return value + (f" ± {100 * found[f'{name}_stderr']:.1f}" if f"{name}_stderr" in found else "")

    names = ("items", "acc", "acc_norm", "acc_strict", "chance", "centered", "perplexity")
    columns = [name for name in names if any(name in found for found in scores.values())]
    rows = [
        [task, layouts.get(task, ""), *(cell(found, name) if name in found else "" for name in columns)]
        for task, found in scores.items()
    ]
    return aligned([["task", "layout", *columns], *rows])


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(ScoreSettings, argv, __doc__)
    if len(models) != 1 or not (cfg.corpus or cfg.task):
        raise UserError("name one model and what to score: python score.py MODEL --corpus=SRC or --task=FILE.")
    # Read the input first, so that a mistake in it is reported before the slow loading of the model.
    tasks = load_tasks(cfg.task, cfg.limit, cfg.shots)
    is_prepared = cfg.corpus and "tokenizer_fingerprint" in record_in(expand(cfg.corpus) / "meta.json")
    folder = DataFolder(expand(cfg.corpus)) if is_prepared else None
    first: list[Document] = []
    if cfg.corpus and not folder:
        corpus = corpus_for(cfg.corpus, cfg)
        if cfg.dry_run and (errors := corpus.unreadable({})):
            raise UserError(errors)
        batches = (batch for batch, _ in batched(corpus.documents(), cfg.limit) if batch)
        if not (first := next(batches, [])):
            raise UserError(f"the corpus {cfg.corpus} is empty: it has no document with text.")

    if cfg.dry_run:
        return print(json.dumps({"tasks": {task.name: {"items": len(task.questions)} for task in tasks}}))

    def documents_of() -> Iterator[list[Document]]:
        for batch in itertools.chain([first], batches):
            conversations_in(batch, expected=bool(first[0].chat))
            yield batch

    from generate import load
    from nanospark.devices.device import DTYPES, choose_device, inference_dtype, keep_freed_memory
    from nanospark.inference.chat_scoring import encode_corpus, read_val_split, score_answers
    from nanospark.inference.denoisers import score_corrupted
    from nanospark.inference.tasks.likelihood import score_corpus, score_data_folder
    from nanospark.inference.tasks.scores import check_tasks, mean_of, score_task
    from nanospark.model_files.hf_config import objective_of

    keep_freed_memory()
    device = choose_device(cfg.device)
    objective = objective_of(name := newest_model(models[0]))
    model, tokenizer = load(name, device, DTYPES.get(cfg.precision) or inference_dtype(device))
    context = model.config.seq_len
    check_tasks(tasks, objective, tokenizer)
    if (cfg.seq_len or 0) > context:
        raise UserError(f"seq_len={cfg.seq_len} is more than the {context} tokens of context that this model has.")
    if folder and not tokenizer.as_read_for(folder.tokenizer).has_ids_of(folder.tokenizer):
        raise UserError(f"{cfg.corpus} was encoded with another tokenizer than {models[0]}'s. Score the text itself.")
    window, is_chat = cfg.seq_len or min(context, CORPUS_WINDOW), folder.is_chat if folder else first and first[0].chat
    on_corpus: dict[str, Any] = {}
    if is_chat and objective != "causal":
        raise UserError(f"{cfg.corpus} holds conversations, which only a causal model can be scored on.")
    if is_chat:
        chats = read_val_split(folder, tokenizer, cfg.limit) if folder else encode_corpus(documents_of(), tokenizer)
        on_corpus = score_answers(model, tokenizer, chats, window)
    elif cfg.corpus and objective != "causal":
        with tempfile.TemporaryDirectory() as scratch:
            folder = folder or as_validation_split(documents_of(), tokenizer, Path(scratch))
            on_corpus = score_corrupted(model, objective, folder, cfg.limit, window)
    elif folder:
        say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")
        on_corpus = score_data_folder(model, folder, cfg.limit, window)
    elif first:
        warn_of_markers([document.text for document in first], tokenizer.special_tokens)
        on_corpus = score_corpus(model, tokenizer, documents_of(), window)

    result: dict[str, Any] = {}
    if tasks:
        score = partial(score_task, model, tokenizer, objective, seq_len=cfg.seq_len or context)
        scores = {task.name: score(task, cuda_graphs=cfg.cuda_graphs) for task in tasks}
        mean = mean_of(tasks, scores)
        print(table(scores | ({"(mean)": mean} if len(tasks) > 1 else {}), {task.name: task.layout for task in tasks}))
        if "core" in mean:
            print(f"CORE: {mean['core']:.4f}")
        result = (scores[tasks[0].name] if len(tasks) == 1 else {}) | mean | {"tasks": scores}
    if on_corpus:
        third = "{bits_per_byte:.4f} bits per byte" if "bits_per_byte" in on_corpus else "accuracy {accuracy:.1%}"
        print(
            f"{cfg.corpus}: loss {on_corpus['loss']:.4f}, perplexity {on_corpus['perplexity']:,.2f}, "
            f"{third.format(**on_corpus)}, on {on_corpus['tokens']:,} tokens in windows of {window}"
        )
    print(json.dumps(result | on_corpus))


if __name__ == "__main__":
    run_script(main)
