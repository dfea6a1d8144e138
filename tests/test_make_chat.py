"""chat.sh, which `make chat` runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, make_documents, snapshot, wait_until, write_jsonl


def start(**variables):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "MINUTES": "1"}
    env |= {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(["bash", "chat.sh"], cwd=ROOT, env=env, start_new_session=True, **pipes)


def finish(job, status=0):
    out, err = job.communicate(timeout=400)
    assert job.returncode == status, err
    return out + err


def test_it_checks_its_inputs_survives_a_kill_and_ends_with_a_report(tmp_path):
    text, chats, out = (
        write_jsonl(tmp_path / "my text.jsonl", make_documents(40)),
        tmp_path / "chats.jsonl",
        tmp_path / "my out",
    )
    lines = [json.dumps({"question": f"{n} + 1?", "answer": f"It is {n + 1}."}) for n in range(40)]
    inputs = {"CORPUS": text, "CHATS": chats, "OUT": out}
    chats.write_text("\n".join([*lines, "{broken"]))
    assert "line 41 is broken JSON" in finish(start(**inputs), 1)
    assert "whole numbers" in finish(start(**inputs, MINUTES="1; ls"), 1)
    assert "holds other files" in finish(start(**inputs | {"OUT": tmp_path}), 1)
    assert not out.exists()

    chats.write_text("\n".join(lines))
    job = start(**inputs)
    wait_until((out / ".stages/prepare the chats.txt").exists, job)
    os.killpg(job.pid, signal.SIGKILL)
    finish(job, -signal.SIGKILL)
    prepared, said = snapshot(out / "data"), finish(start(**inputs))
    assert ("== prepare" in said, "== pretrain" in said, "llama-completion -m" in said) == (False, True, True)
    assert snapshot(out / "data") == prepared
    assert "was started with MINUTES=1" in finish(start(**inputs, MINUTES=2), 1)

    report = (out / "report.md").read_text()
    for part in (
        "CPU cores",
        "| prepare the text |",
        "| tune for chat |",
        "bits per byte",
        "Chat model: ",
        "](chat.png)",
    ):
        assert part in report
    assert (out / "chat.png").read_bytes().startswith(b"\x89PNG")
    if shutil.which("llama-completion"):
        command = [
            "llama-completion",
            "-m",
            out / "chat.gguf",
            "--jinja",
            "-cnv",
            "-st",
            "-p",
            "3 + 1?",
            "-n",
            "4",
            "-t",
            "1",
        ]
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
