"""`make chat`: from your text and conversations to a chat model, a GGUF and a report, in about MINUTES.

    make chat BASE=HuggingFaceTB/SmolLM2-135M-Instruct MINUTES=10 CORPUS=writing/ CHATS=chats.jsonl
    make chat MINUTES=60                                  from nothing, on a GPU: FineWeb-Edu, then smol-smoltalk

Each stage is one of the other commands. The same command resumes. With more MINUTES or changed files, it trains the
last model on, in a new folder. docs/chat.md lists the variables, which make passes in the environment.
"""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from config import Config
from nanospark.common.cli import ROOT, env_importing_from
from nanospark.common.errors import (
    STARTED,
    AlreadyReported,
    UserError,
    catching_stop_signals,
    require_extra,
    run_script,
    say,
)
from nanospark.common.model_folder import checkpoints_in
from nanospark.common.storage import expand, locked, record_in, set_aside, write_json
from nanospark.common.tokenizer_files import model_tokenizer
from nanospark.text_readers.files import size_of
from nanospark.text_readers.sources import Corpus, corpus_for
from nanospark.training.chat_report import QUESTIONS, write_report

DEFAULTS = {"CORPUS": "HuggingFaceFW/fineweb-edu:sample-100BT", "CHATS": "HuggingFaceTB/smol-smoltalk"}
# For each input: its data folder, and the run that trains on it.
FOLDERS = {"CORPUS": ("data/text", "base"), "CHATS": ("data/chats", "chat")}
RECORD = ".stages/record.json"
OWN_ANSWERS = "nanospark/inference/own_answers.py"
Variables = dict[str, str]


def read_variables() -> Variables:
    """Those that are set, with the defaults of the others. Paths are normalised, so books/ is books."""
    given = {name: os.environ.get(name, "") for name in ("BASE", "MINUTES", "CHAT_MINUTES", *FOLDERS, "TASKS", "LIMIT")}
    given = {"MINUTES": "60", "LIMIT": "500"} | {name: value for name, value in given.items() if value}
    for name in given.keys() & {"MINUTES", "CHAT_MINUTES", "LIMIT"}:
        if not re.fullmatch(r"[1-9][0-9]{0,5}", given[name]):
            raise UserError(f"MINUTES, CHAT_MINUTES and LIMIT must be whole numbers above 0, not {given[name]!r}.")
    if "BASE" not in given:
        tasks = {} if "CORPUS" in given or "TASKS" in os.environ else {"TASKS": "core,gsm8k,mmlu"}
        given = DEFAULTS | tasks | given
    elif not given.keys() & FOLDERS:
        raise UserError(
            "BASE needs something to learn. Give CORPUS for your writing, CHATS for conversations, or both."
        )
    return given | {name: os.path.normpath(given[name]) for name in given.keys() & {"BASE", *FOLDERS}}


def open_input(name: str, variables: Variables) -> Corpus:
    return corpus_for(variables[name], Config(corpus_format="chat" if name == "CHATS" else "auto"))


def check_inputs(variables: Variables) -> None:
    """Read all of them now, so that no mistake shows only after an hour."""
    for package, extra in (("gguf", "gguf"), ("matplotlib", "plot")):
        require_extra(package, extra)
    for name in variables.keys() & FOLDERS:
        try:
            corpus = open_input(name, variables)
            errors = corpus.unreadable({})
            if errors:
                raise UserError(errors.partition("\nTo leave out")[0])  # make chat has no --exclude
            first = next((document for document in corpus.documents() if document.text), None)
        except UserError as error:
            is_default = not os.environ.get(name)
            raise UserError(f"{name} is not set, and its default does not load: " * is_default + str(error)) from None
        if not first or bool(first.chat) != (name == "CHATS"):
            raise UserError(
                f"{name}={variables[name]} holds {'conversations. Give it as CHATS' if first else 'no text'}."
            )
    if "BASE" in variables and not model_tokenizer(variables["BASE"]).chat_template and "CHATS" not in variables:
        raise UserError(f"{variables['BASE']} has not learned to chat. Give CHATS too, or an Instruct model as BASE.")
    if "TASKS" in variables:
        from nanospark.inference.tasks.loading import load_tasks

        load_tasks([variables["TASKS"]], int(variables["LIMIT"]))


def read_record(folder: Path) -> dict[str, Any]:
    record, stages = record_in(folder / RECORD), folder / ".stages"
    if record or not (stages / "inputs").is_file():
        return record
    # Older releases kept a line of NAME=value, and the minutes for pretraining.
    parts = re.split(r"(?:^| )(MINUTES|CORPUS|CHATS|TASKS|LIMIT)=", (stages / "inputs").read_text().rstrip("\n"))
    variables = {name: os.path.normpath(value) for name, value in zip(parts[1::2], parts[2::2], strict=True) if value}
    return {"variables": variables, "is_finished": (folder / "report.md").exists()}


def has_trained(run: Path) -> bool:
    return bool(checkpoints_in(run)) or (run / "final").exists()


def choose_folder(out: Path, variables: Variables) -> tuple[Path, dict[str, Any]]:
    """The folder for this result and its record: OUT for the first, then OUT/round_2 and so on."""
    rounds = itertools.chain([out], (out / f"round_{number}" for number in itertools.count(2)))
    earlier = list(itertools.takewhile(read_record, rounds))
    texts = {name: open_input(name, variables).identity() for name in variables.keys() & FOLDERS}
    new = {"variables": variables, "texts": texts}
    if not earlier:
        return out, new
    folder, record = earlier[-1], read_record(earlier[-1])
    before, old_texts = record["variables"], record.get("texts", texts)
    changed = [name for name in FOLDERS if old_texts.get(name) != texts.get(name)]
    has_same_base = before.get("BASE") == variables.get("BASE")
    if record.get("is_finished"):
        if has_same_base and not changed and int(variables["MINUTES"]) <= int(before["MINUTES"]):
            return folder, record | {"variables": variables | {"MINUTES": before["MINUTES"]}}
        last = folder / ("base" if "BASE" not in variables or "CHATS" not in before else "chat")
        return out / f"round_{len(earlier) + 1}", new | ({"start": str(last.relative_to(out))} if has_same_base else {})

    # In an unfinished result, whatever has not been trained on may still change.
    started = [name for name in FOLDERS if has_trained(folder / FOLDERS[name][1])]
    if any(before.get(name) != variables.get(name) for name in (*started, *["BASE", "MINUTES"] * bool(started))):
        was = shlex.join(f"{name}={value}" for name, value in before.items())
        raise UserError(f"{folder} was started with {was}. Finish that first, or give another OUT.")
    for name in FOLDERS.keys() - started:
        data = folder / FOLDERS[name][0]
        if (name in changed or not has_same_base) and data.exists():
            set_aside(data)
    return folder, record | new | {"texts": texts | {name: old_texts[name] for name in started}}


class Stages:
    """Runs commands in order, and keeps their stdout and their time. A signal stops the current one, which saves."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self.record, self.signal = folder, record, 0
        self.done: dict[str, dict[str, Any]] = record.setdefault("done", {})
        self.seconds: dict[str, float] = record.setdefault("seconds", {})
        self.process: subprocess.Popen[str] | None = None
        self.counted_until = STARTED
        (folder / RECORD).parent.mkdir(parents=True, exist_ok=True)
        self.count_time("check the inputs")

    def count_time(self, name: str) -> None:
        now = time.monotonic()
        self.seconds[name], self.counted_until = self.seconds.get(name, 0) + now - self.counted_until, now
        write_json(self.folder / RECORD, self.record)

    def stop(self, number: int, frame: Any) -> None:
        self.signal = number
        if self.process:
            self.process.terminate()

    def run(self, name: str, script: str, *arguments: Any, writes: Path | None = None, reads: Any = None) -> str:
        """Its stdout. It runs again if the command or the model that it `reads` has changed, or its output is gone."""
        command, weights = [script, *map(str, arguments)], Path(f"{reads}/final/run.json")
        stamp = [command, weights.stat().st_mtime_ns if weights.exists() else None]
        if self.done.get(name, {}).get("stamp") == stamp and (not writes or writes.exists()):
            return str(self.done[name]["stdout"])
        say(f"== {name}")
        command = [sys.executable, str(ROOT / script), *command[1:]]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stdin": subprocess.DEVNULL, "encoding": "utf-8"}
        self.process = subprocess.Popen(command, env=env_importing_from(ROOT), **pipes)  # for a script in the package
        if self.signal:  # it arrived between two stages
            self.process.terminate()
        stdout = self.process.communicate()[0]
        if not self.process.returncode:
            self.done[name] = {"stamp": stamp, "stdout": stdout}
        self.count_time(name.partition(":")[0])
        if self.signal:
            raise SystemExit(128 + self.signal)
        if self.process.returncode:
            raise AlreadyReported()
        return stdout

    def train(self, name: str, flags: Sequence[str], out_dir: Path, seconds: float) -> None:
        """A run that has started keeps its budget, which its plan.py names."""
        if (out_dir / "final").exists():
            return
        plan = (out_dir / "plan.py").read_text(encoding="utf-8") if has_trained(out_dir) else ""
        budget = next(iter(re.findall(r"--budget_minutes=\S+", plan)), f"--budget_minutes={seconds / 60:.2f}")
        self.run(name, "train.py", *flags, f"--out_dir={out_dir}", budget, writes=out_dir / "final")


def data_flags(name: str, variables: Variables, folder: Path) -> list[str]:
    flags = [f"--corpus={variables[name]}", f"--data_dir={folder / FOLDERS[name][0]}"]
    if name == "CHATS":
        flags.append("--corpus_format=chat")
    if variables[name] == DEFAULTS["CHATS"]:  # 460,000 conversations
        flags.append(f"--max_docs={int(variables['MINUTES']) * 500}")
    if "BASE" in variables:  # a pretrained model is slow to evaluate, so hold out no more than we have time for
        n_bytes = size_of(open_input(name, variables).files)
        flags.append(f"--val_fraction={min(0.1, (10_000 + 1000 * int(variables['MINUTES'])) / max(n_bytes, 1)):.2g}")
    return flags


def make_models(stages: Stages, variables: Variables, start: str) -> dict[str, Any]:
    """Train on CORPUS and then on CHATS. `start` is BASE, the last result's model, or "". Returns what to report."""
    folder, total, is_tuning = stages.folder, 60 * int(variables["MINUTES"]), "BASE" in variables
    inputs = [name for name in FOLDERS if name in variables]
    data, runs = ({name: folder / FOLDERS[name][index] for name in inputs} for index in (0, 1))
    flags, model = {name: data_flags(name, variables, folder) for name in inputs}, runs[inputs[-1]]
    can_chat = bool(start and model_tokenizer(start).chat_template)
    origin = [f"--init_from={start}"] if start else ['--special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"]']
    tasks = [f"--task={variables['TASKS']}"] if "TASKS" in variables else []

    if can_chat and "CORPUS" in inputs:  # its own answers are mixed with the documents, so that it goes on chatting
        answers = folder / "own_answers.jsonl"
        n_answers = stages.run("answer some questions", OWN_ANSWERS, start, answers, writes=answers)
        flags["CORPUS"] += [f"--keep_corpus={answers}"] * (int(n_answers) >= 10)  # a weak model may end too few

    for name in inputs:  # with ChatML's tokens in the vocabulary from the start, all models read the same data
        own = origin if name == "CORPUS" or start else [f"--tokenizer={data['CORPUS']}"]
        own = [*own, f"--budget_minutes={variables['MINUTES']}"] if name == "CORPUS" else own
        if not (data[name] / "meta.json").exists():
            command = [*flags[name], *own, f"--out_dir={runs[name]}"]
            stages.run(f"prepare {name}", "prepare.py", *command, writes=data[name] / "meta.json")

    def measure(when: str, name: Any, chats: bool) -> dict[str, Any]:
        """The model's replies to QUESTIONS, and its scores. One that can't chat only continues the questions."""
        options = ["--temperature=0", "--max_new_tokens=60", *["--chat"] * chats]
        found: dict[str, Any] = {"model": str(name), "replies": {}, "scores": {}}
        for question in QUESTIONS:
            asked = [name, f"--prompt={question}", *options]
            reply = stages.run(f"ask, {when}: {question}", "sample.py", *asked, reads=name)
            found["replies"][question] = reply if chats else reply.removeprefix(question)
        for each in (each for each in inputs if chats or each == "CORPUS"):
            scored = [name, f"--corpus={data[each]}", f"--limit={variables['LIMIT']}", *tasks * (each == inputs[0])]
            found["scores"][each] = stages.run(f"score, {when}: {each}", "score.py", *scored, reads=name)
        return found

    before = measure("before", start, can_chat) if is_tuning else None
    recipe = tuning_flags(stages, start, data[inputs[0]]) if is_tuning else []
    # Measuring afterwards takes as long as it did before. Without BASE we have to guess, and it comes twice.
    measuring = sum(seconds for name, seconds in stages.seconds.items() if name.endswith("before"))
    reserve = 1.3 * measuring + 5 if is_tuning else 45 + total / 120 + total / 12 * bool(tasks)
    chat_seconds: float = 60 * int(variables.get("CHAT_MINUTES", 0))

    def seconds_left() -> float:
        return total - sum(stages.seconds.values()) - reserve

    if "CORPUS" in inputs:
        chat_seconds = chat_seconds or (seconds_left() / 2 if is_tuning else max(total / 10, 30))
        seconds = max(seconds_left() - chat_seconds * ("CHATS" in inputs), total / (4 if is_tuning else 2))
        command = [*flags["CORPUS"], *origin, *recipe, *["--seq_len=512"] * can_chat]
        stages.train("train on CORPUS", command, runs["CORPUS"], seconds)
        start, before = str(runs["CORPUS"]), before or measure("before", runs["CORPUS"], chats=False)
    if "CHATS" in inputs:
        # A model that already chats gets the low default rate. Any other needs the config's, to learn the format.
        command = [*(["--seq_len=1024"] if can_chat else ["configs/chat.py"]), *flags["CHATS"], f"--init_from={start}"]
        is_large = variables["CHATS"] == DEFAULTS["CHATS"]
        command += recipe or ["--batch_size=32", "--eval_every=1000"] * is_large
        seconds = max(seconds_left(), total / 4) if is_tuning and "CHAT_MINUTES" not in variables else chat_seconds
        stages.train("train on CHATS", command, runs["CHATS"], seconds)

    after, gguf = measure("after", model, chats=True), folder / "chat.gguf"
    stages.run("export", "export.py", model, f"--gguf={gguf}", writes=gguf, reads=model)
    for run in runs.values():
        image = run.with_suffix(".png")
        stages.run(f"plot: {run.name}", "plot.py", run, f"--out={image}", writes=image, reads=run)
    return {"before": before, "after": after, "data": data, "runs": runs}


def tuning_flags(stages: Stages, base: str, data: Path) -> list[str]:
    """All weights are trained if that fits in memory, and otherwise LoRA. train.py suits the rate to either."""
    batch_size = 8 if shutil.which("nvidia-smi") else 1  # in a laptop's few minutes, small steps get further
    flags = [f"--batch_size={batch_size}", "--schedule=wsd", "--weight_decay=0", "--eval_every=0", "--eval_tokens=1024"]
    dry_run = [f"--init_from={base}", f"--data_dir={data}", "--seq_len=1024", "--micro_batch_size=1"]
    dry_run += ["--max_steps=1", "--dry_run"]
    estimate = stages.run("estimate the memory", "train.py", *dry_run, f"--out_dir={stages.folder / 'estimate'}")
    lines = dict(line.split(maxsplit=1) for line in estimate.splitlines())
    total, needed = (int(re.findall(r"([\d,]+) MB", lines[key])[0].replace(",", "")) for key in ("device", "memory"))
    return flags + ["--lora_rank=16"] * (needed > total / 2)  # a laptop runs other programs too


def main(argv: list[str]) -> None:
    if argv:
        return print(__doc__)
    variables, out = read_variables(), expand(os.environ.get("OUT") or "out/text_to_chat")
    if not (out / ".lock").exists() and not read_record(out) and (out.is_file() or any(out.glob("*"))):
        raise UserError(f"{out} holds other files. Give another OUT.")
    check_inputs(variables)
    with locked(out, wait=False, remedy="give another OUT"):
        folder, record = choose_folder(out, variables)
        stages, start = Stages(folder, record), str(out / record["start"]) if "start" in record else None
        with catching_stop_signals(stages.stop):
            results = make_models(stages, record["variables"], start or variables.get("BASE", ""))
        write_report(folder / "report.md", record["variables"] | {"OUT": str(out)}, stages.seconds, **results)
        write_json(folder / RECORD, record | {"is_finished": True})
    print(f"The report is {folder / 'report.md'}. To talk to the model:")
    print(" ", shlex.join([sys.executable, "sample.py", results["after"]["model"], "--chat"]))
    print(" ", shlex.join(["llama-completion", "-m", str(folder / "chat.gguf"), "--jinja", "-cnv"]))


if __name__ == "__main__":
    run_script(main)
