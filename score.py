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
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from config import CorpusFormat, Quoting
from nanospark.common.errors import UserError, aligned, run_script, say
from nanospark.common.model_folder import newest_model
from nanospark.common.settings import OneOrMore, Settings, parse_arguments, repeatable, setting
from nanospark.common.storage import draft_of, expand, publish_file, record_in
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.text_readers.files import check_exclude
from nanospark.text_readers.records import Document, warn_of_markers
from nanospark.text_readers.sources import batched, corpus_for
from nanospark.token_files.data_folder import DataFolder, say_warnings
from nanospark.token_files.engines import choose_engine
from nanospark.token_files.writer import BinWriter, Encoded
from prepare import encode_text

CORPUS_WINDOW = 2048  # a model's full context can be 131,072 tokens, which would be slow


@dataclass(frozen=True)
class ScoreSettings(Settings):
    corpus: str = setting(
        "", "text to score: a file, folder, glob or hub data set, or a data folder's validation split"
    )
    exclude: OneOrMore = setting(
        (), "leave out these files of a folder or glob, as a gitignore pattern; may be repeated"
    )
    task: tuple[str, ...] = repeatable(
        "a task file or folder, or blimp, lambada, piqa, arc_easy, hellaswag, gsm8k, mmlu, core; may be repeated"
    )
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
    cuda_graphs: bool | None = setting(None, "generate answers with a CUDA graph; by default on an NVIDIA GPU")
    replies: str = setting("", "write each prompt, generated reply and verdict to this JSON Lines file")
    dry_run: bool = setting(False, "only check that the tasks and the corpus can be read; MODEL is not opened")


def table(scores: dict[str, dict[str, float]], layouts: dict[str, str]) -> str:
    from nanospark.inference.tasks.scores import COUNTS

    formats = dict.fromkeys(("items", *COUNTS), ",") | {"perplexity": ",.1f", "centered": ".3f"}

    def cell(found: dict[str, float], name: str) -> str:
        value = format(found[name], formats.get(name, ".1%"))
        return value + (f" ± {100 * found[f'{name}_stderr']:.1f}" if f"{name}_stderr" in found else "")

    names = ("items", "acc", "acc_norm", "acc_strict", "chance", "centered", "perplexity", *COUNTS)
    columns = [name for name in names if any(name in found for found in scores.values())]
    rows = [
        [task, layouts.get(task, ""), *(cell(found, name) if name in found else "" for name in columns)]
        for task, found in scores.items()
    ]
    return aligned([["task", "layout", *columns], *rows])


def read_corpus(cfg: ScoreSettings) -> DataFolder | Iterator[list[Document]]:
    """A prepared folder, or batches of documents. We read the first batch at once, to report a mistake early."""
    if "tokenizer_fingerprint" in record_in(expand(cfg.corpus) / "meta.json"):
        return DataFolder(expand(cfg.corpus))
    corpus = corpus_for(cfg.corpus, cfg)
    check_exclude(cfg.exclude, [cfg.corpus])
    errors = corpus.unreadable({}) if cfg.dry_run else ""
    if errors:
        raise UserError(errors)
    batches = (batch for batch, _ in batched(corpus.documents(), cfg.limit) if batch)
    first = next(batches, None)
    if not first:
        raise UserError(f"the corpus {cfg.corpus} is empty: it has no document with text.")
    return itertools.chain([first], batches)


def as_validation_split(batches: Iterator[list[Document]], name: str, tokenizer: Tokenizer, folder: Path) -> DataFolder:
    """Encode the documents as prepare.py does, into a data folder with no training split."""
    first = next(batches)
    encode: Callable[[list[Document]], Encoded]
    if first[0].chat:
        from nanospark.token_files.chat_template import Template, encode_conversations, for_chat

        # A base model that has ChatML's tokens but no template is scored with ChatML, as it would be trained.
        with_template = for_chat(tokenizer)
        tokenizer = with_template if with_template.vocab_size == tokenizer.vocab_size else tokenizer
        encode = partial(encode_conversations, template=Template(tokenizer))
    else:
        warn_of_markers([document.text for document in first], tokenizer.special_tokens)
        encode = partial(encode_text, tokenizer=tokenizer, engine=choose_engine(tokenizer)[1], max_doc_tokens=None)
    tokenizer.save(folder)
    writer = BinWriter(folder, tokenizer, {}, is_chat=bool(first[0].chat))
    for documents in itertools.chain([first], batches):
        writer.append("val", encode(documents))
    writer.finish({"corpus": name, "sources": {}, "settings": {}})
    return DataFolder(folder)


def check_folder_fits(folder: DataFolder, tokenizer: Tokenizer, model_name: str) -> None:
    ours, theirs = tokenizer.as_read_for(folder.tokenizer), folder.tokenizer
    added = ours.special_tokens - theirs.vocab.keys()  # such as ChatML's; they never occur in text
    shared = {token: token_id for token, token_id in ours.vocab.items() if token not in added}
    if (shared, ours.bos_id) != (theirs.vocab, theirs.bos_id):
        raise UserError(f"{folder.path} was encoded with another tokenizer than {model_name}'s. Score the text itself.")
    if folder.is_chat:
        from nanospark.token_files.chat_template import default_template, for_chat

        if default_template(for_chat(tokenizer)) != default_template(folder.tokenizer):
            raise UserError(f"{folder.path} was prepared with another chat template. Score the original file instead.")
    say_warnings(folder.meta.get("report", {}), f"{folder.path}: ")


def score_folder(model: Any, objective_name: str, folder: DataFolder, seq_len: int) -> dict[str, float]:
    """The loss on the folder's validation split, by the same code as validation during a run."""
    from nanospark.devices.device import fastest_backends, rows_per_batch
    from nanospark.model_files.weights import check_outputs
    from nanospark.objectives.choose import objective_named
    from nanospark.training.validate import mean_losses

    objective, device = objective_named(objective_name, folder.is_chat), model.frequencies.device
    data = objective.dataset(objective.scoring_config(model, seq_len), to_score=folder)
    (windows,) = data.val
    for line in data.describe():
        say(line)

    def losses_of(batch: Any) -> Any:
        bar.update(batch["inputs"].numel())
        return objective.losses_of_loaded(model, batch)

    with tqdm(unit=" tokens", leave=False, delay=2) as bar, fastest_backends(device, model.config.dim):
        batch_size = min(rows_per_batch(seq_len, device), windows.count)
        means, n_targets = mean_losses(losses_of, data, windows, batch_size, device) if windows.count else ({}, 0)
    if not n_targets:
        raise UserError("the corpus has no token that this model knows, so there is nothing to predict.")
    loss, n_bytes = means["loss"], windows.n_scored_bytes()
    check_outputs(model.frequencies.new_tensor(loss))
    scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": n_targets}
    if n_bytes is None:  # a denoiser predicts only some of the text
        return scores | {"accuracy": means["accuracy"]}
    return scores | {"bits_per_byte": loss * n_targets / math.log(2) / max(n_bytes, 1), "bytes": n_bytes}


def print_task_scores(model: Any, tokenizer: Tokenizer, tasks: list[Any], cfg: ScoreSettings) -> dict[str, Any]:
    """Returns their part of the JSON."""
    from nanospark.inference.tasks.scores import GENERATED, mean_of, score_replies, score_task

    seq_len = cfg.seq_len or model.config.seq_len
    scores, replies = {}, []
    for task in tasks:
        if task.layout in GENERATED:
            scores[task.name], records = score_replies(model, tokenizer, task, cfg.cuda_graphs)
            replies += records
        else:
            scores[task.name] = score_task(model, tokenizer, task, seq_len)
    if cfg.replies:
        file = expand(cfg.replies)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft_of(file).write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in replies), "utf-8")
        publish_file(file)
    mean = mean_of(tasks, scores)
    print(table(scores | ({"(mean)": mean} if len(tasks) > 1 else {}), {task.name: task.layout for task in tasks}))
    if "core" in mean:
        print(f"CORE: {mean['core']:.4f}")
    return (scores[tasks[0].name] if len(tasks) == 1 else {}) | mean | {"tasks": scores}


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(ScoreSettings, argv, __doc__)
    if len(models) != 1 or not (cfg.corpus or cfg.task):
        raise UserError("name one model and what to score: python score.py MODEL --corpus=SRC or --task=FILE.")
    # Read the input first, so that a mistake in it is reported before the slow loading of torch and the model.
    tasks = []
    if cfg.task:
        from nanospark.inference.tasks.loading import load_tasks

        tasks = load_tasks(cfg.task, cfg.limit, cfg.shots)
    if cfg.replies and (expand(cfg.replies).is_dir() or not any(task.layout in ("letter", "number") for task in tasks)):
        raise UserError("--replies names a file, and needs a task whose answers are generated, such as gsm8k.")
    corpus = read_corpus(cfg) if cfg.corpus else None
    if cfg.dry_run:
        return print(json.dumps({"tasks": {task.name: {"items": len(task.questions)} for task in tasks}}))

    from generate import load
    from nanospark.devices.device import DTYPES, choose_device, inference_dtype, keep_freed_memory
    from nanospark.model_files.hf_config import objective_of

    keep_freed_memory()
    device, name = choose_device(cfg.device), newest_model(models[0])
    objective_name = objective_of(name)
    model, tokenizer = load(name, device, DTYPES.get(cfg.precision) or inference_dtype(device))
    context = model.config.seq_len
    if (cfg.seq_len or 0) > context:
        raise UserError(f"seq_len={cfg.seq_len} is more than the {context} tokens of context that this model has.")
    if tasks:
        from nanospark.inference.tasks.scores import check_tasks

        check_tasks(tasks, objective_name, tokenizer)

    window = cfg.seq_len or min(context, CORPUS_WINDOW)
    on_corpus: dict[str, Any] = {}
    if isinstance(corpus, DataFolder):
        check_folder_fits(corpus, tokenizer, models[0])
        on_corpus = score_folder(model, objective_name, corpus.with_first_val_documents(cfg.limit), window)
    elif corpus:
        with tempfile.TemporaryDirectory() as scratch:
            folder = as_validation_split(corpus, cfg.corpus, tokenizer, Path(scratch))
            on_corpus = score_folder(model, objective_name, folder, window)

    on_tasks = print_task_scores(model, tokenizer, tasks, cfg) if tasks else {}
    if on_corpus:
        third = "{bits_per_byte:.4f} bits per byte" if "bits_per_byte" in on_corpus else "accuracy {accuracy:.1%}"
        print(
            f"{cfg.corpus}: loss {on_corpus['loss']:.4f}, perplexity {on_corpus['perplexity']:,.2f}, "
            f"{third.format(**on_corpus)}, on {on_corpus['tokens']:,} tokens in windows of {window}"
        )
    print(json.dumps(on_tasks | on_corpus))


if __name__ == "__main__":
    run_script(main)
