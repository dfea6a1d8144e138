"""The wheel and the editable install. Building them is slow, so `.ci/run` runs this file, and `make test` does not."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, SOURCE, TINY, flags, tiny_flags

PIP = [sys.executable, "-m", "pip", "--quiet"]
USE_FROM_PYTHON = """
import importlib, pkgutil, sys
from nanospark import complete, load, train
from nanospark.model import Llama, ModelConfig

assert train.main(sys.argv[1:]) == 0
print(complete(*load("run"), "The", 3))
for module in pkgutil.walk_packages(sys.modules["nanospark"].__path__[:1], "nanospark."):
    importlib.import_module(module.name)
assert not {"config", "data", "fused", "model", "tokenizer", "train"} & sys.modules.keys()
"""


def copy_of_checkout(folder):
    source = shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "data", "out", "build", "*.egg-info"))
    (source / "nanospark/common/commit.txt").write_text("0123abc")
    return source


def output_of(*command, cwd, env):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_of_checkout(folder / "source")
    (source / "my_book.txt").write_text("A user's text, which must stay out of the wheel.")
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", folder, source], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "editable"])
def site(request, tmp_path_factory, wheel):
    """A folder for PYTHONPATH, with nanospark installed in it."""
    folder = tmp_path_factory.mktemp(request.param)
    what = [wheel] if request.param == "wheel" else ["--editable", copy_of_checkout(folder / "source")]
    subprocess.run([*PIP, "install", "--no-deps", "--target", folder / "site", *what], check=True)
    (folder / "site/sitecustomize.py").write_text(f"import site; site.addsitedir({str(folder / 'site')!r})")
    return folder / "site"


def test_the_wheel_holds_the_source_under_one_name(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    files = [*SOURCE, *ROOT.glob("configs/*.py"), ROOT / "nanospark/common/commit.txt"]
    assert packed == {"nanospark/" + file.relative_to(ROOT).as_posix().removeprefix("nanospark/") for file in files}


def test_a_flat_import_that_survives_fails_the_build(tmp_path):
    source = copy_of_checkout(tmp_path / "source")
    (source / "idea.py").write_text("import os, model\n")
    done = subprocess.run([*PIP, "wheel", "--no-deps", "-w", tmp_path, source], capture_output=True, text=True)
    assert done.returncode
    assert "idea.py has `import os, model`" in done.stderr


def test_it_trains_beside_a_users_own_model_py(site, tmp_path, data_dir):
    for name in ("model", "config", "train"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    here = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    arguments = ["train", "configs/quickstart.py", "--max_docs=6", *flags(**TINY)]
    assert output_of(site / "bin/nanospark", *arguments, **here).startswith("    def __init__(self")
    assert json.loads((tmp_path / "out/quickstart/run.json").read_text())["commit"] == "0123abc"
    output_of(sys.executable, "-c", USE_FROM_PYTHON, *tiny_flags(data_dir, "run"), **here)


def test_a_sweep_runs_its_frozen_copy(site, tmp_path, data_dir):
    (tmp_path / "where.py").write_text(
        "import sys\nprint('running', sys.modules['nanospark.common.settings'].__file__)"
    )
    arguments = ["sweep", "where.py", *tiny_flags(data_dir, "sweep"), "--seeds=1", "--vary", "lr=0.01"]
    output_of(site / "bin/nanospark", *arguments, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert f"running {tmp_path}/sweep/.code/" in next(tmp_path.glob("sweep/*/seed0.log")).read_text()
