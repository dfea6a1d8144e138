"""chat.py, which `make chat` runs. All but one test run its commands in this process, for a few steps each."""

import importlib
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, make_documents, snapshot, wait_until, write_jsonl

import chat
from nanospark.common.errors import UserError
from nanospark.common.storage import locked

CHATS = [json.dumps({"question": f"{n} + 1?", "answer": f"It is {n + 1}."}) for n in range(40)]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Returns the commands that ran. One that contains `fail_at` fails."""
    monkeypatch.chdir(tmp_path)
    Path("my text").mkdir()
    write_jsonl(Path("my text/a.jsonl"), make_documents(400))
    Path("chats.jsonl").write_text("\n".join(CHATS))

    def run(fail_at="nothing", **variables):
        commands = []

        def popen(command, **options):
            script, arguments = ".".join(Path(command[1]).relative_to(ROOT).with_suffix("").parts), command[2:]
            commands.append(" ".join([script, *arguments]))
            if script == "train" and "--dry_run" not in arguments:
                arguments = [each for each in arguments if "seq_len" not in each] + ["--max_steps=2", "--seq_len=48"]
            with redirect_stdout(io.StringIO()) as stdout:
                status = fail_at in commands[-1] or importlib.import_module(script).main(arguments)
            return SimpleNamespace(returncode=status, communicate=lambda: (stdout.getvalue(), ""))

        with monkeypatch.context() as patch:
            patch.setattr(chat, "subprocess", SimpleNamespace(Popen=popen, PIPE=None, DEVNULL=None))
            patch.setattr(chat, "STARTED", chat.time.monotonic())
            patch.setattr(chat, "QUESTIONS", chat.QUESTIONS[:1])
            patch.setattr("nanospark.training.chat_report.QUESTIONS", chat.QUESTIONS)
            for name in ("BASE", "CORPUS", "CHATS", "TASKS", "LIMIT"):
                patch.delenv(name, raising=False)
            for name, value in ({"MINUTES": 1, "OUT": "my out"} | variables).items():
                patch.setenv(name, str(value))
            chat.main([])
        return commands

    return run


def answer_well(argv):
    Path(argv[1]).write_text("\n".join(CHATS))
    print(len(CHATS))


def scripts(commands):
    return [command.split()[0] for command in commands]


def test_from_nothing_to_a_report_and_on_to_a_second_result(make):
    inputs = {"CORPUS": "my text", "CHATS": "chats.jsonl"}
    with pytest.raises(UserError):
        make(fail_at="configs/chat.py", **inputs)
    with pytest.raises(UserError, match=r"was started with .*MINUTES=1"):
        make(**inputs, MINUTES=2)
    Path("corrected.jsonl").write_text("\n".join(CHATS[:30]))
    inputs |= {"CHATS": "corrected.jsonl", "CORPUS": "my text/"}
    assert scripts(make(**inputs))[:2] == ["prepare", "train"]  # of the conversations alone

    report = Path("my out/report.md").read_text()
    places = [report.index(part) for part in ("**Hello!**", "| CORPUS |", "how surprised", "parameters", "](chat.png)")]
    assert places == sorted(places)
    pasted = shlex.split(next(line for line in report.splitlines() if "make chat" in line))
    assert {"CORPUS=my text", "CHATS=corrected.jsonl", "OUT=my out", "MINUTES=1"} <= set(pasted)

    assert make(**inputs) == []
    Path("my out/chat.gguf").unlink()
    assert scripts(make(**inputs)) == ["export"]
    shutil.rmtree("my out/chat")
    assert scripts(make(**inputs)) == ["train", "sample", "score", "score", "export", "plot"]

    first = snapshot(Path("my out/base")) | snapshot(Path("my out/chat"))
    assert any("--init_from=my out/base" in command for command in make(**inputs, MINUTES=2))
    assert Path("my out/round_2/report.md").exists() and make(**inputs, MINUTES=2) == []
    assert snapshot(Path("my out/base")) | snapshot(Path("my out/chat")) == first


def test_from_a_pretrained_model_with_either_input(make, finished_run, monkeypatch):
    monkeypatch.setattr("nanospark.common.hub.ask_hub", None)  # no data set is downloaded
    with pytest.raises(UserError, match="has not learned to chat"):
        make(BASE=finished_run, CORPUS="my text")
    commands = make(BASE=finished_run, CHATS="chats.jsonl", CORPUS="my text", OUT="both")
    assert "configs/chat.py" in str(commands) and "lora" not in str(commands)
    assert "(it could not chat)" in Path("both/report.md").read_text()

    assert "configs/chat.py" not in str(make(BASE="both/chat", CHATS="chats.jsonl"))
    Path("chats.jsonl").write_text("\n".join(CHATS[5:]))
    assert "--init_from=my out/chat" in str(make(BASE="both/chat", CHATS="chats.jsonl"))

    monkeypatch.setattr("nanospark.training.dry_run.total_memory", lambda *_: 10**8)
    monkeypatch.setattr("sample.main", lambda _: print("Hello! How are you?"))  # it starts like the question
    monkeypatch.setattr("nanospark.inference.own_answers.main", answer_well)
    training = next(each for each in make(BASE="both/chat", CORPUS="my text", OUT="text") if "--lora_rank=16" in each)
    assert "--keep_corpus=text/own_answers.jsonl" in training
    assert Path("text/report.md").read_text().count("Hello! How are you?") == 2
    assert "LoRA" in Path("text/report.md").read_text() and Path("text/chat.Modelfile").exists()


def test_bad_input_is_refused_before_anything_is_written(make, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError()

    monkeypatch.setattr("nanospark.text_readers.hub_data_sets.ask_hub", unreachable)
    Path("broken.jsonl").write_text("\n".join([*CHATS, "{broken"]))
    for variables, message in [
        ({"CHATS": "broken.jsonl"}, "line 41 is broken JSON"),
        ({"MINUTES": "1; ls"}, "whole numbers"),
        ({"OUT": "."}, "holds other files"),
        ({"CHATS": ""}, "CHATS is not set, and its default does not load"),
        ({"CORPUS": "chats.jsonl"}, "Give it as CHATS"),
        ({"BASE": "a", "CORPUS": "", "CHATS": ""}, "needs something to learn"),
    ]:
        with pytest.raises(UserError, match=message):
            make(**{"CORPUS": "my text", "CHATS": "chats.jsonl"} | variables)
    assert not Path("my out").exists()
    with locked(Path("my out"), wait=False), pytest.raises(UserError, match="another run is writing"):
        make(CORPUS="my text", CHATS="chats.jsonl")


def test_what_an_older_release_started_goes_on(make):
    inputs = {"CORPUS": "my text/", "CHATS": "chats.jsonl"}
    with pytest.raises(UserError):
        make(fail_at="configs/chat.py", **inputs)
    Path("my out", chat.RECORD).unlink()
    Path("my out/.stages/inputs").write_text("MINUTES=1 CORPUS=my text/ CHATS=chats.jsonl TASKS= LIMIT=500\n")
    commands = make(**inputs)
    assert scripts(commands).count("train") == 1 and "prepare" not in scripts(commands)


def test_stopping_it_stops_its_training_run_which_saves(make):
    env = os.environ | {"MINUTES": "2", "CORPUS": "my text", "CHATS": "chats.jsonl", "OUT": "out"}
    job = subprocess.Popen([sys.executable, ROOT / "chat.py"], env=env, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(file.stat().st_size for file in Path("out/base").glob("metrics.jsonl")), job)
    job.terminate()
    said = job.communicate(timeout=100)[1]  # a child that lived on would keep this pipe open
    assert job.returncode == 143 and "stopped by SIGTERM and saved" in said
