"""Measure a model: its loss on a corpus, or its zero-shot accuracy on tasks.

python score.py out/spark_v4 --corpus=held_out.jsonl
python score.py out/chat --corpus=chats.jsonl                     the assistant's turns alone
python score.py out/bert_small --corpus=held_out.jsonl            the tokens that its objective hides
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
from common.ownership import record_in
from common.settings import Settings, parse_arguments, repeatable, setting
from common.storage import expand
from config import CorpusFormat, Quoting
from corpus.records import Document, warn_of_markers
from corpus.sources import batched, conversations_in, corpus_for
from prepare import as_validation_split
from scoring.tasks import HUB_TASKS, load_tasks
from tokens.data_folder import DataFolder
from tokens.report import say_warnings

CORPUS_WINDOW = 2048  # a model's whole context, which may be 131,072 tokens, would be slow


@dataclass
class ScoreSettings(Settings):
    corpus: str = setting(
        "", "text to measure: a file, folder, glob, hub data set, or a data folder's validation split"
    )
    task: tuple[str, ...] = repeatable(f"a task file, a folder of them, or {', '.join(HUB_TASKS)}; may be repeated")
    limit: int | None = setting(None, "take only the first items of each task, and the first documents", 1)
    seq_len: int | None = setting(
        None, f"tokens of context; None is the model's, on a corpus {CORPUS_WINDOW} at most", 1
    )
    corpus_format: CorpusFormat = setting("auto", "how text and JSON files hold their documents")
    text_field: str = setting("text", "the column or JSON key that holds the text")
    separator: str = setting("", "text that divides documents, such as <|endoftext|>; it is left out")
    quoting: Quoting = setting("auto", "whether a table's cells may be quoted")
    device: Literal["auto", "cuda", "mps", "cpu"] = setting("auto", "where to run")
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
    # Bad input is found before the model is loaded.
    tasks = load_tasks(cfg.task, cfg.limit)
    is_prepared = cfg.corpus and "tokenizer_fingerprint" in record_in(expand(cfg.corpus) / "meta.json")
    folder = DataFolder(expand(cfg.corpus)) if is_prepared else None
    if cfg.corpus and not folder:
        documents = corpus_for(cfg.corpus, cfg).documents()
        batches = (batch for batch, _ in batched(documents, cfg.limit) if batch)
        if not (first := next(batches, None)):
            raise UserError(f"the corpus {cfg.corpus} is empty: it has no document with text.")

    def documents_of() -> Iterator[list[Document]]:
        for batch in itertools.chain([first or []], batches):
            conversations_in(batch, expected=bool(first and first[0].chat))
            yield batch

    from denoise.inference import score_corrupted, score_tasks_by_gaps
    from generate import load
    from pretrained.hf_config import objective_of
    from runtime.device import DTYPES, choose_device, inference_dtype, keep_freed_memory
    from scoring.likelihood import mean_of, score_corpus, score_data_folder, score_tasks

    keep_freed_memory()
    device = choose_device(cfg.device)
    model, tokenizer = load(models[0], device, DTYPES.get(cfg.precision) or inference_dtype(device))
    context, objective = model.config.seq_len, objective_of(models[0])
    if (cfg.seq_len or 0) > context:
        raise UserError(f"seq_len={cfg.seq_len} is more than the {context} tokens of context that this model has.")
    if folder and not tokenizer.as_read_for(folder.tokenizer).has_ids_of(folder.tokenizer):
        raise UserError(f"{cfg.corpus} was encoded with another tokenizer than {models[0]}'s. Score the text itself.")
    result: dict[str, Any] = {}
    if tasks:
        if objective == "causal":
            scores = score_tasks(model, tokenizer, tasks, cfg.seq_len or context)
        else:
            scores = score_tasks_by_gaps(model, tokenizer, objective, tasks, cfg.seq_len or context)
        overall = mean_of(list(scores.values())) if len(tasks) > 1 else scores[tasks[0].name]
        layouts = {task.name: task.layout for task in tasks}
        print(table(scores | ({"(mean)": overall} if len(tasks) > 1 else {}), layouts))
        result = overall | {"tasks": scores}
    if cfg.corpus:
        window = cfg.seq_len or min(context, CORPUS_WINDOW)
        is_chat = folder.is_chat if folder else first and first[0].chat
        if objective != "causal":
            if is_chat:
                raise UserError(f"{cfg.corpus} holds conversations, and only a causal model answers them.")
            with tempfile.TemporaryDirectory() as scratch:
                folder = folder or as_validation_split(documents_of(), tokenizer, Path(scratch))
                result |= score_corrupted(model, objective, folder, cfg.limit, window)
        elif is_chat:
            from chat.scoring import encode_corpus, read_val_split, score_answers

            sequences = (
                read_val_split(folder, tokenizer, cfg.limit) if folder else encode_corpus(documents_of(), tokenizer)
            )
            result |= score_answers(model, tokenizer, sequences, window)
        elif folder:
            say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")
            result |= score_data_folder(model, folder, cfg.limit, window)
        elif first:
            warn_of_markers([document.text for document in first], tokenizer.special_tokens)
            result |= score_corpus(model, tokenizer, documents_of(), window)
        third = "{bits_per_byte:.4f} bits per byte" if objective == "causal" else "accuracy {accuracy:.1%}"
        print(
            f"{cfg.corpus}: loss {result['loss']:.4f}, perplexity {result['perplexity']:,.2f}, "
            f"{third.format(**result)}, on {result['tokens']:,} tokens in windows of {window}"
        )
    print(json.dumps(result))


if __name__ == "__main__":
    run_script(main)
