"""The command line: settings, help, errors, and the installed command."""

import ast
import doctest
import http.server
import importlib
import itertools
import logging
import re
import socket
import subprocess
import sys
import threading
import tomllib

import pytest
from helpers import ROOT, SOURCE, run, tiny_flags
from huggingface_hub import HfApi
from huggingface_hub.utils import are_progress_bars_disabled
from packaging.requirements import Requirement
from packaging.version import Version

from config import Config, load_config
from nanospark.common.cli import SCRIPTS
from nanospark.common.errors import UserError
from nanospark.common.flat_imports import with_prefix
from nanospark.common.hub import local_or_hub_folder


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def assert_short_error(done, named):
    assert named in done.stderr, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert len(done.stderr.splitlines()) <= 2, done.stderr


def test_flags_override_the_file_and_text_stays_text(tmp_path):
    (tmp_path / "c.py").write_bytes(
        b"\xef\xbb\xbfimport math\r\n_half = 4\r\nn_heads = 2 * _half\r\nlr = 1\r\nmax_steps = 5\r\n"
    )
    given = [
        "--max_steps=1e3",
        "--out_dir=2024",
        "--compile=false",
        "--fsdp",
        "--betas",
        "[0.8, 0.9]",
        "--data_dir={'a': 1}",
    ]
    cfg = load_config([str(tmp_path / "c.py"), *given])
    assert (cfg.n_heads, cfg.lr, cfg.max_steps, cfg.out_dir, cfg.compile, cfg.fsdp) == (
        8,
        1.0,
        1000,
        "2024",
        False,
        True,
    )
    assert (cfg.betas, cfg.data_dir) == ((0.8, 0.9), {"a": 1.0})


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_does_not_wait_for_torch(script):
    done = run(f"{script}.py", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Keys, with their defaults" in done.stdout
    assert " torch\n" not in done.stderr
    assert " datasets\n" not in done.stderr
    assert script != "train" or all(f"--{key}=" in done.stdout for key in Config.keys())  # noqa: SIM118


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train.py", "--max_step=3"], "Did you mean 'max_steps'"),
        (["train.py", "--fast_paths=False"], "unknown key 'fast_paths'"),
        (["train.py", "typo.py"], "Did you mean 'n_layers'"),
        (["train.py", "missing.py"], "no config file"),
        (["train.py", "--dim=100"], "multiple of"),
        (["train.py", "--n_kv_heads=3"], "multiple of"),
        (["train.py", "--batch_size=many"], "whole number"),
        (["train.py", "--batch_size=0"], "at least 1"),
        (["train.py", "--optimizer=sgd"], "one of adamw, muon"),
        (["train.py", "--corpus=missing.txt"], "no file matches"),
        (["prepare.py", "--corpus=empty.txt"], "is empty"),
        (["prepare.py"], "--corpus"),
        (["prepare.py", "--corpus=typo.py", "--tokenizer=typo.py"], "not a tokenizer.json"),
        (["sample.py", "./nowhere"], "no model at"),
        (["score.py", "./nowhere", "--task=typo.py"], "typo.py: line 1 is broken JSON"),
        (["extend.py", "./nowhere", "--corpus=typo.py", "--out_dir=."], "exists already"),
    ],
)
def test_a_mistake_gives_a_short_error(tmp_path, arguments, named):
    (tmp_path / "typo.py").write_text("n_layer = 2")
    (tmp_path / "empty.txt").write_text(" \n")
    assert_short_error(run(*arguments, status=1, cwd=tmp_path), named)


def test_a_hub_that_cannot_be_reached(tmp_path):
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path / "hf")}
        assert_short_error(
            run("prepare.py", "configs/spark_v4.py", status=1, cwd=tmp_path, env=env), "can't be reached"
        )


def test_a_cached_model_opens_after_one_short_wait_for_a_stalled_hub(tmp_path, monkeypatch):
    cached, calls = tmp_path / "models--cached--model", []
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("nanospark.common.hub.TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it accepts a connection, and never answers
        ask = HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}").model_info
        monkeypatch.setattr("huggingface_hub.model_info", lambda name, **more: calls.append(name) or ask(name, **more))
        for files in (["config.json"], ["tokenizer.json"], ["config.json"]):
            assert local_or_hub_folder("cached/model", "model", files) == snapshot
        with pytest.raises(UserError, match="can't be reached"):
            local_or_hub_folder("absent/model", "model", ["config.json"])
    assert calls == ["cached/model", "absent/model"]


def test_a_gated_model_says_how_to_log_in(tmp_path, corpus):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        done = run("prepare.py", f"--corpus={corpus}", "--tokenizer=some/model", status=1, cwd=tmp_path, env=env)
        server.shutdown()
    assert_short_error(done, "gated. Accept its terms on huggingface.co, then run `hf auth login`")


def test_version_prints_the_commit(capsys):
    with pytest.raises(SystemExit):
        load_config(["--version"])
    found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert capsys.readouterr().out.startswith(f"nanospark 0.2.0, commit {found}")


def test_a_dense_run_imports_nothing_of_denoising_gguf_or_scoring(data_dir, tmp_path):
    code = f"import sys, train; train.main({tiny_flags(data_dir, tmp_path, sample_tokens=1)}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout
    assert "training.run_folder" in modules
    assert not re.search(r"\b(denoise|scoring|gguf)", modules)


def imports_of(node):
    """The modules that this code imports when it runs, at the top or inside a function."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module or ""
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child)


def test_imports_run_one_way():
    """Each place may import from those before it. docs/code.md has the same order."""
    order = ["fused", "moe", "model", "optim", "common", "config", "devices", "text_readers", "tokenizer"]
    order += ["token_files", "lora", "data", "model_files", "objectives", "inference", "generate", "training"]
    assert {file.parent.name for file in ROOT.glob("nanospark/*/__init__.py")} <= set(order)
    commands = {file.stem for file in ROOT.glob("*.py")} - set(order)

    def place_of(module):
        return module.removeprefix("nanospark.").split(".")[0]

    upward = set()
    for file in SOURCE:
        if (place := place_of(module_of(file))) in order:
            above = {*order[order.index(place) + 1 :], *commands}
            imported = set(map(place_of, imports_of(ast.parse(file.read_bytes()))))
            upward |= {(module_of(file), name) for name in imported & above}
    assert not upward


def test_fetching_from_the_hub_leaves_its_settings_alone(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: ".")
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: None)
    before = are_progress_bars_disabled(), logging.getLogger("huggingface_hub").level
    local_or_hub_folder("some/model", "tokenizer", ["tokenizer.json"])
    assert (are_progress_bars_disabled(), logging.getLogger("huggingface_hub").level) == before


@pytest.mark.parametrize("name", [module_of(path) for path in SOURCE if ">>>" in path.read_text(encoding="utf-8")])
def test_the_worked_examples(name):
    outcome = doctest.testmod(importlib.import_module(name))
    assert outcome.attempted
    assert not outcome.failed


def test_every_import_is_declared_with_a_ceiling_and_tested_at_its_minimum():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]
    declared = {
        line.name: {bound.operator: bound.version for bound in line.specifier} for line in map(Requirement, lines)
    }
    nodes = [node for file in SOURCE if file.name != "wheel.py" for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    ours = {path.stem for path in ROOT.iterdir()}
    assert {
        name.split(".")[0].replace("yaml", "pyyaml") for name in names
    } - ours - sys.stdlib_module_names <= declared.keys()
    pins = "".join(
        (ROOT / name).read_text()
        for name in ("tests/requirements-oldest.txt", "tests/requirements-xla.txt", "Makefile")
    )
    oldest = dict(re.findall(r"(\w+)==([\d.]+)", pins))
    for name, bounds in declared.items():
        assert "<" in bounds, name
        assert Version(oldest[name]) == Version(bounds[">="]), name


def test_imports_of_top_level_files_get_the_prefix_or_are_refused():
    flat = "import fused as F\nimport moe  # why\nif x:\n    from model import Llama\nimport models, os.path\n"
    assert with_prefix(flat, "idea.py") == (
        "from nanospark import fused as F\nfrom nanospark import moe  # why\n"
        "if x:\n    from nanospark.model import Llama\nimport models, os.path\n"
    )
    for line in ("import configs.chat", "import os, model", "if x: from data import Dataset"):
        with pytest.raises(ImportError, match=r"idea\.py has"):
            with_prefix(line, "idea.py")


def test_the_public_names_work_in_the_checkout():
    import generate
    import nanospark
    import train

    assert (nanospark.load, nanospark.complete, nanospark.train) == (generate.load, generate.complete, train)
