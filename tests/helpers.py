import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import warm_process
from safetensors.numpy import load_file

import prepare

ROOT = Path(__file__).parent.parent
SOURCE = sorted([*ROOT.glob("*.py"), *ROOT.glob("nanospark/**/*.py")])
TINY = {
    "dim": 32,
    "ffn_dim": 48,
    "n_layers": 2,
    "n_heads": 4,
    "seq_len": 32,
    "batch_size": 4,
    "max_steps": 8,
    "warmup_steps": 2,
    "log_every": 1,
    "compile": False,
    "device": "cpu",
}
SUBJECTS = ["The cat", "A student", "Öğrenci", "학생은", "The river", "My neighbour", "Every planet"]
VERBS = ["follows", "measures", "çalışıyor", "공부한다", "remembers", "carries"]
OBJECTS = ["the moon", "12 apples", "an old map", "İstanbul", "its shadow", "the café's door"]


def make_documents(count, seed=0):
    chance = random.Random(seed)

    def sentence():
        return " ".join(chance.choice(words) for words in (SUBJECTS, VERBS, OBJECTS)) + "."

    return [f"No {n}. " + " ".join(sentence() for _ in range(chance.randint(1, 8))) for n in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), encoding="utf-8")
    return path


def flags(**settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def prepared(corpus, folder, **settings):
    prepare.main(flags(corpus=corpus, data_dir=folder, **settings))
    return folder


def meta_of(folder):
    return json.loads((folder / "meta.json").read_text())


def documents_in(folder, split):
    ids = np.fromfile(folder / f"{split}.bin", meta_of(folder)["dtype"])
    return [part.tolist() for part in np.split(ids, np.fromfile(folder / f"{split}.docs", "<u8").astype(int)[:-1])]


def tiny_flags(data_dir, out_dir, **settings):
    settings = TINY | {"data_dir": data_dir, "out_dir": out_dir} | settings
    return flags(**{key: value for key, value in settings.items() if key != "max_steps" or value})


def train_tiny(data_dir, out_dir, **settings):
    import train

    assert train.main(tiny_flags(data_dir, out_dir, **settings)) == 0
    return out_dir


def meta_model(cfg, vocab_size):
    from nanospark.training import resolve

    return resolve.meta_model(cfg, vocab_size)


def built_model(cfg, vocab_size=None):
    """On the CPU, with its first weights. The vocabulary is by default that of the config's data."""
    import torch

    import train
    from nanospark.objectives.choose import objective_for

    objective = objective_for(cfg)
    config = objective.model_config(cfg, vocab_size or objective.dataset(cfg).tokenizer.vocab_size)
    return train.build_model(replace(cfg, model_config=config), objective, torch.device("cpu"))


def command(script, *arguments, ranks=0, launcher=()):
    torchrun = ["-m", "torch.distributed.run", *(launcher or ["--standalone", "--local-addr=127.0.0.1"])]
    before = [*torchrun, f"--nproc_per_node={ranks}"] if ranks else []
    return [sys.executable, *before, str(ROOT / script), *map(str, arguments)]


def run(script, *arguments, ranks=0, env=None, status=0, cold=False, **options):
    """Run a command to its end. With `cold` or `env`, it gets a new interpreter, which is seconds slower."""
    if cold or env:
        options |= {"env": os.environ | (env or {}), "capture_output": True, "encoding": "utf-8", "timeout": 400}
        done = subprocess.run(command(script, *arguments, ranks=ranks), **options)
    else:
        done = warm_process.run(str(ROOT / script), list(map(str, arguments)), ranks, **options)
    assert done.returncode == status, done.stderr
    return done


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rows(out_dir, key="loss"):
    return [row for row in map(json.loads, (out_dir / "metrics.jsonl").read_text().splitlines()) if key in row]


def column(out_dir, key="loss"):
    return [row[key] for row in rows(out_dir, key)]


def assert_same_run(one, other, tolerance=0):
    """The same logged steps and losses, and the same final weights."""
    for key in ("loss", "val_loss"):
        assert [row["step"] for row in rows(one, key)] == [row["step"] for row in rows(other, key)]
    for key in ("loss", "val_loss", "tokens", "grad_norm"):
        found, expected = (np.array(column(run, key), float) for run in (one, other))  # fp16 may log no grad_norm
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=0)
    ours, theirs = (load_file(folder / "final/model.safetensors") for folder in (one, other))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


def assert_chunked_loss_equals_autograd(model, inputs, targets, label_smoothing=0.0):
    """The oracle is plain autograd through all the logits at once."""
    import torch

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    chunked = model(inputs, targets)["loss"]
    plain = torch.nn.functional.cross_entropy(
        model(inputs).mT, targets, reduction="sum", label_smoothing=label_smoothing
    )
    torch.testing.assert_close(chunked, plain)
    found, expected = (torch.autograd.grad(loss / 3, parameters) for loss in (chunked, plain))
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def fork_with(edits, folder):
    for file in [*SOURCE, ROOT / "nanospark/common/commit.txt"]:
        (folder / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.relative_to(ROOT))
    for name, old, new in edits:
        text = (folder / name).read_text(encoding="utf-8")
        assert old in text, old
        (folder / name).write_text(text.replace(old, new), encoding="utf-8")
    return folder


def worked_fork(title):
    """The edits of the diff under that heading of docs/code.md."""
    diff = re.search(rf"### {title}\n.*?```diff\n(.*?)```", (ROOT / "docs/code.md").read_text(encoding="utf-8"), re.S)[
        1
    ]
    for name, hunk in re.findall(r"@@ (\S+)\n((?:[-+ ].*\n)+)", diff):
        yield name, *("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
