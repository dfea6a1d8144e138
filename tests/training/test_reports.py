"""What shows a run to people: plots, trackers, the model card and the notebook."""

import json
import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, TINY, column, flags, prepared, rows, train_tiny
from huggingface_hub import ModelCard

import plot
import train
from nanospark.common.errors import UserError
from nanospark.common.model_folder import without_local_paths
from nanospark.training.trackers import TensorBoard


def test_the_panels_hold_the_logged_curves_of_a_finished_and_a_running_run(finished_run, data_dir, tmp_path):
    moe = train_tiny(data_dir, tmp_path / "_moe $x^$", n_experts=4, n_layers=3, dense_layers=[1], stop_at_step=5)
    with (moe / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "tok')
    figure = plot.draw(plot.open_runs([str(finished_run), str(moe)]), "tokens")
    panels = {panel.get_title(): panel for panel in figure.axes}
    training, validation, other, _ = panels["loss"].lines
    np.testing.assert_array_equal(training.get_xydata().T, [column(finished_run, "tokens"), column(finished_run)])
    assert validation.get_xydata().tolist() == [[60 * 4 * 32, column(finished_run, "val_loss")[0]]]
    assert len(other.get_xdata()) == 5
    assert {"learning rate", "gradient norm", "tokens per second"} < panels.keys()
    loads = {re.search(r"layer \d", title)[0]: panel for title, panel in panels.items() if "expert" in title}
    assert list(loads) == ["layer 0", "layer 2"]
    assert sum(line.get_ydata() for line in loads["layer 2"].lines[:4]) == pytest.approx([100] * 5)
    plot.main([str(finished_run), str(moe), "--x=time", f"--out={tmp_path / 'new/a.png'}"])
    assert (tmp_path / "new/a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="no metrics"):
        plot.main([str(data_dir)])


def test_tensorboard_and_offline_wandb_get_each_step_once(data_dir, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    out = train_tiny(data_dir, tmp_path / "run", tensorboard=True, wandb=True, save_every=3, stop_at_step=5)
    shutil.rmtree(out / "checkpoints/step_00000005")  # as if it had been killed there
    train_tiny(data_dir, out, tensorboard=True, wandb=True)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == column(out, "step")[:8]
    assert [event.value for event in events] == pytest.approx(column(out))
    files = list(out.glob("wandb/offline-run-*/*.wandb"))
    logged = b"".join(file.read_bytes() for file in files)
    assert len({file.name for file in files}) == 1
    assert all(repr(loss).encode() in logged for loss in column(out) + column(out, "val_loss"))


def test_a_broken_tracker_costs_a_warning_and_a_missing_one_is_refused_first(data_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TensorBoard, "log", lambda self, row: 1 / 0)
    assert len(rows(train_tiny(data_dir, tmp_path / "run", tensorboard=True))) == 8
    assert capsys.readouterr().err.count("tensorboard failed") == 1
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        train_tiny(data_dir, tmp_path / "other", wandb=True)


def test_the_card_is_valid_loads_the_model_and_keeps_text_as_text(corpus, tmp_path, monkeypatch):
    from markdown_it import MarkdownIt

    text = shutil.copy(corpus, tmp_path / "a|b: ``` <img src=x> [c](d).jsonl")
    out = train_tiny(
        prepared(text, tmp_path / "data", vocab_size=300), tmp_path / "run", sample_prompt="\n---\n````\n# x"
    )
    card = ModelCard.load(out / "final/README.md")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["nanospark"],
    }
    assert f"{column(out, 'val_loss')[-1]:.4f}" in card.text
    assert "1,024 tokens" in card.text
    parts = MarkdownIt().parse(card.text)
    loading, data, recipe = (part.content for part in parts if part.type == "fence")
    assert text.name in data
    assert not any("<img" in part.content for part in parts if part.type != "fence")
    monkeypatch.chdir(out / "final")
    names = {}
    exec(loading + recipe, names)
    assert names["model"].config.hidden_size == names["dim"] == 32
    assert names["sample_prompt"] == "\n---\n````\n# x"
    assert f"{names['model'].num_parameters():,} parameters" in card.text


def test_what_people_upload_names_no_local_folder(corpus, finished_run, tmp_path, capsys):
    (private := tmp_path / "clients, secret" / "inner").mkdir(parents=True)
    text, base = shutil.copy(corpus, private / "acme.jsonl"), shutil.copytree(finished_run / "final", private / "base")
    settings = dict(corpus=text, keep_corpus=text, init_from=base, lora_rank=2, n_kv_heads=2, val_fraction=0.2)
    out = train_tiny(private / "data", private / "run", max_steps=1, **settings)
    for file in out.glob("final/*"):
        assert not re.search(rb"clients|secret|inner/|" + tmp_path.name.encode(), file.read_bytes()), file
    assert "'acme.jsonl'" in (out / "final/README.md").read_text()
    assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    full = json.loads((out / "run.json").read_text())["config"]
    assert full["corpus"] == str(text)
    record = json.loads((out / "final/run.json").read_text())
    (tmp_path / "same.py").write_text("\n".join(f"{key} = {value!r}" for key, value in full.items()))
    for config in (record["config"], full):  # releases wrote the full paths
        (out / "final/run.json").write_text(json.dumps(record | {"config": config}))
        capsys.readouterr()
        train.main([str(tmp_path / "same.py")])
        said = capsys.readouterr().err
        assert ("already finished" in said, "other settings" in said) == (True, False)


def test_hub_names_stay_and_lists_and_mixtures_lose_their_paths():
    given = {"corpus": ("/a/b/", "~/c/*.txt", "owner/set:en@main"), "data_dir": {"/a/d": 1, "/b/d": 2}, "lr": 0.1}
    public = {"corpus": ["b", "*.txt", "owner/set:en@main"], "data_dir": [["d", 1], ["d", 2]], "lr": 0.1}
    assert without_local_paths(given) == public
    assert without_local_paths(public) == public


def test_the_notebook_trains_and_goes_on_after_a_cut_off(corpus, tmp_path, monkeypatch):
    cells = json.loads((ROOT / "docs/spark_v4.ipynb").read_text())["cells"]
    code = {cell["id"]: "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"}
    monkeypatch.chdir(ROOT)
    earlier = tmp_path / "input/notebook"
    for home, last_step in ((earlier, 3), (tmp_path / "working", 8)):
        names = {}
        exec(code["settings"], names)
        names |= dict(HOME=home / "nanospark_run", INPUTS=tmp_path / "input")
        names["FLAGS"] = flags(**TINY, corpus=corpus, vocab_size=300, stop_at_step=last_step)
        exec(code["restore"] + "\n" + code["train"], names)
        assert column(names["OUT"], "tokens")[-1] == last_step * 128
    first, second = (home / "nanospark_run/out" for home in (earlier, tmp_path / "working"))
    assert rows(second)[:3] == rows(first)
    assert (second / "final").is_dir()
