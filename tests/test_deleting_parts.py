"""The parts that docs/code.md says a fork can delete."""

import ast
import json
import re
import shutil

import pytest
from helpers import ROOT, SOURCE, TINY, assert_same_run, flags, fork_with, run, tiny_flags, write_jsonl

import train

TABLE = (ROOT / "docs/code.md").read_text(encoding="utf-8").partition("## Parts that you can delete")[2].split("## ")[0]
PARTS = {name: re.findall("`(.*?)`", files) for name, files in re.findall(r"(?m)^\| ([^|]+) \| (`.*) \|$", TABLE)}


@pytest.fixture(scope="module")
def small_fork(tmp_path_factory):
    fork = fork_with([], tmp_path_factory.mktemp("fork"))
    for name in {name for names in PARTS.values() for name in names}:
        assert (ROOT / name).exists()
        if name.endswith("/"):
            shutil.rmtree(fork / name)
        else:
            (fork / name).unlink(missing_ok=True)
    return fork


def test_without_any_of_them_it_prepares_trains_resumes_samples_and_scores(small_fork, tmp_path, corpus):
    assert len(PARTS) == 6
    keys = [ROOT / "configs/spark_v4.py", *flags(**TINY, corpus=corpus, vocab_size=300, data_dir=tmp_path / "data")]
    run(small_fork / "prepare.py", *keys)
    run(small_fork / "train.py", *keys, f"--out_dir={tmp_path / 'run'}", "--stop_at_step=3")
    assert "resuming from step 3" in run(small_fork / "train.py", *keys, f"--out_dir={tmp_path / 'run'}").stderr
    train.main([*map(str, keys), f"--out_dir={tmp_path / 'whole'}"])
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert run(small_fork / "sample.py", tmp_path / "run", "--prompt=The cat").stdout.startswith("The cat")
    scores = run(small_fork / "score.py", tmp_path / "run", f"--corpus={corpus}").stdout.splitlines()[-1]
    assert json.loads(scores)["loss"] > 0


def test_asking_for_one_gives_one_line(small_fork, tmp_path, data_dir, finished_run):
    chats = write_jsonl(
        tmp_path / "chats.jsonl", [[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]]
    )
    tiny = tiny_flags(data_dir, tmp_path / "run")
    for script, arguments, part in [
        ("train.py", [*tiny, "--objective=bert"], "objectives/denoise"),
        ("train.py", [*tiny, "--eval_tasks=piqa"], "inference/tasks"),
        ("train.py", ["--device=xla"], "devices/xla"),
        ("prepare.py", ["--corpus=owner/set"], "text_readers/hub_data_sets"),
        ("sample.py", [finished_run, "--chat"], "inference/talk"),
        ("score.py", [finished_run, f"--corpus={chats}"], "token_files/chat_template"),
    ]:
        said = run(small_fork / script, *arguments, status=1, cwd=tmp_path).stderr
        assert said == f"error: this needs nanospark/{part}, which was deleted from this copy of nanospark.\n"


@pytest.mark.parametrize("part", PARTS)
def test_each_can_go_alone_since_no_other_file_imports_it_at_the_top(part):
    def is_in_part(path):
        return any(path.is_relative_to(ROOT / name) for name in PARTS[part])

    for file in SOURCE:
        imported = [node.module for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ImportFrom)]
        assert is_in_part(file) or not any(is_in_part(ROOT / f"{name.replace('.', '/')}.py") for name in imported), file
