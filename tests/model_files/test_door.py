"""A stranger's folder is checked before it is used."""

import json
import shutil

import pytest
import torch
from bases import edit_json, save_base
from helpers import flags
from safetensors.torch import load_file, save_file

import export
import extend
import sample
import score
import train
from nanospark.common.errors import UserError
from nanospark.model_files.models import load_model

NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def base(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "base")


def change_tensor(base, change, name=NAME):
    file = base / json.loads((base / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = load_file(file)
    save_file(tensors | {name: change(tensors[name].clone())}, file)


def commands(base, corpus):
    out, task = base.with_name("out"), base.with_name("pairs.jsonl")
    task.write_text('{"sentence_good": "the river", "sentence_bad": "river the"}')
    yield lambda: score.main([str(base), f"--task={task}"])
    yield lambda: score.main([str(base), f"--corpus={corpus}", "--limit=1"])
    yield lambda: sample.main([str(base), "--max_new_tokens=2", "--temperature=0"])
    yield lambda: export.main([str(base), f"--gguf={out}.gguf"])
    yield lambda: extend.main([str(base), *flags(corpus=corpus, out_dir=out, new_tokens=4)])
    yield lambda: train.main(flags(init_from=base, corpus=corpus, data_dir=out / "data", out_dir=out, seq_len=16))


def test_a_nan_is_refused_by_every_command(base, corpus):
    change_tensor(base, lambda weight: weight.index_put_((torch.tensor(3), torch.tensor(5)), torch.tensor(torch.nan)))
    for command in commands(base, corpus):
        with pytest.raises(UserError, match=r"up_proj.weight .* not finite"):
            command()
    assert not [*base.parent.glob("*.gguf"), *base.with_name("out").rglob("*.safetensors")]


def test_finite_weights_that_overflow_give_no_score_no_text_and_no_f16(base, corpus):
    change_tensor(base, lambda weight: torch.full_like(weight, 3e38), "model.norm.weight")
    change_tensor(base, lambda weight: 1e6 * weight, "lm_head.weight")
    for command in list(commands(base, corpus))[:4]:
        with pytest.raises(UserError, match=r"not finite|dtype=f32"):
            command()


def test_quantised_weights_are_refused(base):
    change_tensor(base, lambda weight: weight.to(torch.int8))
    with pytest.raises(UserError, match=r"up_proj.weight as I8"):
        load_model(base)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("num_hidden_layers", 10**6, "num_hidden_layers"),
        ("num_hidden_layers", 500, "lack"),
        ("hidden_size", -64, "hidden_size"),
        ("hidden_size", "32", "hidden_size"),
        ("vocab_size", 2**24, "does not match"),
        ("num_key_value_heads", 3, "multiple"),
        ("max_position_embeddings", "2048", "max_position_embeddings"),
        ("rms_norm_eps", float("nan"), "rms_norm_eps"),
        ("tie_word_embeddings", "false", "true or false"),
        ("rope_parameters", {"rope_theta": "1e4"}, "rope_theta"),
        ("rope_scaling", {"low_freq_factor": 4.0}, "low_freq_factor"),
        ("eos_token_id", "2", "eos_token_id"),
        ("model_type", ["llama"], "describes no model"),
        ("nanospark", 1, "nanospark"),
    ],
)
def test_an_absurd_config_is_refused_before_any_data_is_prepared(base, corpus, key, value, named):
    edit_json(base / "config.json", **{key: value})
    with pytest.raises(UserError, match=named):
        list(commands(base, corpus))[-1]()
    assert not base.with_name("out").exists()


@pytest.mark.parametrize("way", ["index", "absolute index", "shard", "tokenizer.json", "chat_template.jinja"])
def test_no_file_leads_outside(base, way):
    index = base / "model.safetensors.index.json"
    shard = json.loads(index.read_text())["weight_map"][NAME]
    name = way if "." in way else shard
    (base / name).rename(base.parent / name)
    if "index" in way:
        index.write_text(
            index.read_text().replace(shard, f"../{shard}" if way == "index" else str(base.parent / shard))
        )
    else:
        (base / name).symlink_to(base.parent / name)
    with pytest.raises(UserError, match="leads outside"):
        load_model(base)


def test_the_links_of_the_hub_cache_are_followed(base, tmp_path):
    (snapshot := tmp_path / "models--a--b/snapshots/abc").mkdir(parents=True)
    for file in base.rename(tmp_path / "models--a--b/blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    assert load_model(snapshot)[0].config.n_layers == 2
