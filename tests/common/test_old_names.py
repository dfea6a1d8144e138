"""Every released module, function, class, method and argument still works under its name."""

import functools
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from helpers import ROOT, assert_same_run, run, tiny_flags, train_tiny

RELEASED = [
    re.fullmatch(r"([\w.]+):([\w.]+)(?:\((.*)\))?", line).groups()
    for line in (ROOT / "tests/fixtures/v1/names.txt").read_text().splitlines()
]


@pytest.mark.parametrize("module", sorted({module for module, _, _ in RELEASED} - {"benchmarks.peer_litgpt"}))
def test_the_released_names_and_signatures(module):
    for _, name, released in (entry for entry in RELEASED if entry[0] == module):
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if released is None:
            continue
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        parameters = inspect.signature(found).parameters.values()
        today = [stars.get(each.kind, "") + each.name + "=" * (each.default is not each.empty) for each in parameters]
        n_released = released.count(",") + bool(released)
        assert ", ".join(today[:n_released]) == released and all("=" in added for added in today[n_released:]), name


def test_a_renamed_argument_and_a_patched_old_module_reach_the_new_code():
    import budget

    from denoise import Dice, choose_tokens
    from denoise.corruptions import SampleRNG
    from denoise.corruptions import choose_tokens as current
    from training import budget as moved

    free, samples = np.ones((2, 20), bool), np.arange(2)
    assert (choose_tokens(free, 0.3, dice=Dice(1, samples)) == current(free, 0.3, rng=SampleRNG(1, samples))).all()
    with patch("budget.USABLE_MEMORY", 0.1):
        assert moved.USABLE_MEMORY == 0.1
    assert moved.USABLE_MEMORY == budget.USABLE_MEMORY == 0.8 and "memory_bytes" in budget.__all__


def test_a_fork_of_the_released_train_py_runs_to_the_same_weights(tmp_path, data_dir):
    script = shutil.copy(ROOT / "tests/fixtures/v1/train.py.txt", tmp_path / "my_train.py")
    settings = {"optimizer": "muon", "micro_batch_size": 1, "fast_paths": False, "eval_every": 3}
    run(script, *tiny_flags(data_dir, tmp_path / "old", **settings), ranks=2, env={"PYTHONPATH": str(ROOT)})
    assert_same_run(tmp_path / "old", train_tiny(data_dir, tmp_path / "new", **settings), 1e-4)


def python_in(folder, code, python=sys.executable, path=ROOT):
    done = subprocess.run(
        [python, "-c", code], cwd=folder, env=os.environ | {"PYTHONPATH": str(path)}, capture_output=True, text=True
    )
    return done.stdout.strip() or done.stderr.splitlines()[-1]


def test_a_users_own_module_wins_and_a_folder_of_data_does_not(tmp_path):
    (tmp_path / "errors.py").write_text("whose = 'mine'")
    for name in ("hub/mine.py", "storage/data.bin"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    code = "import config, errors, hub.mine, storage; print(errors.whose, storage.read_json.__module__)"
    assert python_in(tmp_path, code) == "mine common.storage"


def test_makes_environment_serves_a_first_import_that_has_moved(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, code = tmp_path / "venv/bin/python", "from shape import Shape; print(Shape.__module__)"
    assert "No module named 'shape'" in python_in(tmp_path, code, python)
    subprocess.run(["make", f"VENV={tmp_path}/venv", f"{tmp_path}/venv/.old-names"], cwd=ROOT, check=True)
    assert python_in(tmp_path, code, python) == "common.shape"
    assert "No module named 'shape'" in python_in(tmp_path, code, python, path=tmp_path)
