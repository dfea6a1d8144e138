"""Compare generated answers with lm-eval's gsm8k: their texts, their verdicts and their times.

    python -m benchmarks.answers HuggingFaceTB/SmolLM2-135M-Instruct maths.jsonl --limit=128

The file has GSM8K's questions, in its columns or in Alpaca's. Both run in fp32, without examples.
Times cover only generating.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from lm_eval.models.huggingface import HFLM

from benchmarks.common import print_table
from benchmarks.peer_lm_eval import lm_eval_answers
from nanospark.common.model_folder import find_model
from nanospark.devices.device import choose_device, keep_freed_memory
from nanospark.inference.tasks.answers import judge, write_answers
from nanospark.inference.tasks.loading import gsm8k_row, load_tasks
from nanospark.inference.tasks.questions import make_task
from nanospark.model_files.models import load_model


class TimedModel(HFLM):
    seconds = 0.0

    def generate_until(self, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        answers = super().generate_until(*arguments, **options)
        self.seconds = time.perf_counter() - started
        return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--limit", type=int, default=128)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[16, 32, 64, 128], help="to try for lm-eval")
    args, device = parser.parse_args(), choose_device("auto")
    model, tokenizer = load_model(args.model, device)
    questions = load_tasks([args.file], args.limit)[0].questions
    rows = [{"question": each.contexts[0], "answer": each.choices[0]} for each in questions]
    task = make_task("gsm8k", (("", gsm8k_row(row)) for row in rows))

    keep_freed_memory()  # as score.py does; lm-eval gains from it too
    started = time.perf_counter()
    answers = write_answers(model, tokenizer, task)
    seconds, verdicts = time.perf_counter() - started, list(map(judge, task.questions, answers))
    table = [["nanospark", f"{seconds:.1f}", sum(each["acc"] for each in verdicts), "", ""]]
    peer = TimedModel(str(find_model(args.model, [])), dtype="float32", device=str(device))
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "items.json")).write_text(json.dumps(rows))
        for size in args.batch_sizes:
            peer.batch_size_per_gpu = size
            theirs = lm_eval_answers(peer, file, "number", None, chat=bool(tokenizer.chat_template))
            n_texts = sum(ours == each["answer"] for ours, each in zip(answers, theirs, strict=True))
            judged = [{"acc": each["flexible-extract"], "acc_strict": each["strict-match"]} for each in theirs]
            n_verdicts = sum(ours == each for ours, each in zip(verdicts, judged, strict=True))
            n_right = sum(each["acc"] for each in judged)
            table.append([f"lm-eval, batch size {size}", f"{peer.seconds:.1f}", n_right, n_texts, n_verdicts])
    print_table(["", "Seconds", "Right", "Same text as ours", "Same verdicts"], table)


if __name__ == "__main__":
    main()
