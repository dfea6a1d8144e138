"""What a run takes from its init_from model: the shape, the tokenizer, and from one of our runs the recipe too."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from config import MODEL_OPTIONS, Config, Given
from data import Dataset
from model import Llama, ModelConfig
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import (
    TRAINED,
    WEIGHT_FILES,
    checkpoints_in,
    find_model,
    weights_digest,
    write_splits,
)
from nanospark.common.settings import checked
from nanospark.common.storage import differences, draft_of, publish_with_checksums, record_in, start_draft
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.model_files.extending import Inheritance
from nanospark.model_files.forks import fingerprint
from nanospark.model_files.lora_folders import Base, describe_merge, save_merged, save_peft_adapter
from nanospark.model_files.models import check_rows
from nanospark.model_files.weights import persistent_buffers, write_tensors
from nanospark.objectives.causal import MODEL_KEYS, MOE_KEYS, Objective, recorded_identity
from nanospark.objectives.choose import objective_for
from nanospark.text_readers.default_folders import run_config_in
from nanospark.text_readers.splits import SplitCorpus
from nanospark.token_files.data_check import is_prepared
from nanospark.token_files.data_folder import holds_conversations
from nanospark.token_files.held_out import EarlierSplits
from optim import trainable

OPTIMIZER_KEYS = {"optimizer", "lr", "lr_scale", "lr_width", "embedding_lr", "betas", "weight_decay", "grad_clip"}
OPTIMIZER_KEYS |= {"muon_lr", "muon_momentum", "muon_weight_decay", "muon_bf16"}
INHERITED_KEYS = OPTIMIZER_KEYS | {"seq_len", "batch_size", "pack", "shift_windows", "dropout", "input_noise"}
INHERITED_KEYS |= {"sampled_softmax"}
INHERITED_KEYS |= {"schedule", "warmup_fraction", "cooldown_fraction", "log_every", "eval_every", "eval_tokens"}
RATE_KEYS = ("lr", "embedding_lr", "muon_lr")


def with_base(cfg: Config, given: Given) -> tuple[Config, Given]:
    """Inherited keys count as given from here on, so that a plan keeps them."""
    folder = find_model(cfg.init_from, [])
    objective = objective_for(cfg)
    base = objective.read_base_config(cfg, folder)
    # A config file that describes a model of another size has learning rates for that one.
    size = {"dim": base.dim, "n_layers": base.n_layers}
    is_for_other_model = "init_from" not in given.in_file and differences(given.in_file, size)
    meant = given.without_file_keys(*RATE_KEYS) if is_for_other_model else given
    if checkpoints_in(Path(cfg.out_dir)):  # a resume keeps what it started with
        inherited = record_in(Path(cfg.out_dir) / "run.json").get("inherited", {})
    else:
        inherited = earlier_recipe(cfg, given, folder) or default_rates(cfg, meant, base.dim)
    if is_for_other_model:
        given = given.without_file_keys(*inherited.keys() & RATE_KEYS)
    recipe = checked(Config, {key: value for key, value in inherited.items() if key not in given})
    cfg = replace(cfg, inherited=inherited, **recipe)
    given = Given(recipe | given.in_file, given.flags, given.argv)

    config = objective.model_config(cfg, cfg.vocab_size)
    shape = vars(config) | {"dense_layers": list(config.dense_layers)}
    flagged = [key for key in MODEL_KEYS + MOE_KEYS if key in given.flags and key != "rope_theta"]
    differing = differences(shape, cfg.values_of(flagged))
    if differing:
        raise UserError(f"init_from decides the shape, but {'; '.join(differing)}. Leave out that flag.")
    if recipe.keys() - RATE_KEYS:
        say(f"keeping the context length and the recipe of {cfg.init_from}, except for the keys that you gave")
    elif "lr" in recipe:
        say(f"lr is {cfg.lr:g}, to suit a pretrained model of width {base.dim}; --lr sets another")

    theta = given.flags.get("rope_theta") or recorded_identity(cfg).get("rope_theta")
    theta = theta or rope_theta_for(cfg.seq_len, base)
    if theta != base.rope_theta:
        context = f"{cfg.init_from} has a context of {base.seq_len:,} tokens, and this run has {cfg.seq_len:,}"
        say(f"rope_theta goes from {base.rope_theta:,.0f} to {theta:,.0f}: {context}")
    options = {key: getattr(base, key) for key in MODEL_OPTIONS if key not in given}  # those of a fork
    return replace(cfg, new_rope_theta=theta, **options), given


def rope_theta_for(seq_len: int, base: ModelConfig) -> float:
    """Past its context a model meets RoPE angles that it has never seen, unless a larger base slows the rotations.

    This exponent did best of five, when we took one small model from 128 tokens to 1,024.
    """
    growth = seq_len / base.seq_len
    return round(base.rope_theta * growth**1.5, 0) if growth > 1 else base.rope_theta


def default_rates(cfg: Config, given: Given, dim: int) -> dict[str, Any]:
    """The learning rates that nobody gave. Those of pretraining would undo what the model has learned.

    A wider matrix adds up more updated weights in each output, so the rates fall with the width. The constants are
    the lower end of what did best on SmolLM2-135M. LoRA's update starts at zero, and needs ten times the rate.
    """
    if cfg.lr_width and not cfg.lora_rank:  # this key already scales them
        return {}
    scale = min(1, (300 if cfg.lora_rank else 30) / dim)
    rates = {"lr": float(f"{Config.lr * scale:.2g}"), "muon_lr": float(f"{Config.muon_lr * scale:.2g}")}
    return {key: rate for key, rate in (rates | {"embedding_lr": None}).items() if key not in given}


def earlier_recipe(cfg: Config, given: Given, folder: Path) -> dict[str, Any]:
    """Training on from one of our runs keeps its context length and recipe, except for the keys that were given."""
    earlier = run_config_in(folder / "../.." if (folder / "state.json").exists() else folder)
    has_own_recipe = cfg.lora_rank or (given.keys() - given.flags.keys()) & OPTIMIZER_KEYS
    if not earlier or has_own_recipe or earlier.get("lora_rank") or trains_on_conversations(cfg):
        return {}
    unsupported = {"dropout", "input_noise", "sampled_softmax"} if cfg.device == "xla" else set()
    return {key: earlier[key] for key in sorted(INHERITED_KEYS & earlier.keys() - given.keys() - unsupported)}


def trains_on_conversations(cfg: Config) -> bool:
    """Before the data is prepared, the corpus's first document tells. A dry run downloads none."""
    if is_prepared(cfg) or not cfg.corpus or holds_conversations(cfg.data_dirs):
        return holds_conversations(cfg.data_dirs)
    if cfg.corpus_format == "chat":
        return True
    corpus = SplitCorpus(cfg)
    return bool(corpus.train.files or not cfg.dry_run) and corpus.is_chat


class BaseModel:
    """What saving needs of the init_from model. We read it at the start, in case the model is gone by the end.

    A run that was resumed with its own out_dir as init_from therefore ends without the base's generation settings.
    """

    def __init__(self, cfg: Config, objective: Objective, data: Dataset) -> None:
        self.cfg, self.data, name, of_data = cfg, data, cfg.init_from, data.tokenizer
        self.folder = find_model(name, WEIGHT_FILES)
        self.weights = weights_digest(self.folder)
        self.inheritance = Inheritance(name, cfg.eos_token)
        self.frozen: Any = Base(name) if cfg.lora_rank else None

        # We save the base's tokenizer, since the data's may lack its templates and stop tokens.
        base = objective.base_tokenizer(cfg, of_data)
        if not base.has_ids_of(of_data):
            raise UserError(
                f"the data was encoded with another tokenizer than {name}'s. Prepare it in a new --data_dir."
            )
        roles = base.roles | {"eos_token": of_data.roles["eos_token"]}
        template = base.chat_template or of_data.chat_template
        self.tokenizer = Tokenizer(base.pipeline, roles, base.recipe, template, base.settings)
        check_rows(self.tokenizer, cfg.model_config, name)

        self.earlier = EarlierSplits(name)
        self.is_unseen = list(map(self.earlier.has_not_seen, data.folders))
        for folder, is_unseen in zip(data.folders, self.is_unseen, strict=True):
            if not is_unseen:
                say(
                    f"warning: {name} may have trained on the validation text of {folder.path}, so this run can't "
                    "measure a gain. To measure one, give a --val_corpus that it has not seen."
                )

    def all_splits(self) -> list[dict[str, Any]]:
        """Those of this run's data, and then those of the base."""
        pairs = zip(self.data.folders, self.is_unseen, strict=True)
        own = [folder.meta["split"] | {"may_be_seen": not is_unseen} for folder, is_unseen in pairs]
        return own + [split for split in self.earlier.stored or () if split not in own]

    def check_is_unchanged(self, weights: str | None) -> None:
        """`weights` is the hash that a finished run recorded. A base inside out_dir stands in for one that is gone."""
        name, out_dir = self.cfg.init_from, Path(self.cfg.out_dir)
        if weights not in (None, self.weights) and not self.folder.resolve().is_relative_to(out_dir.resolve()):
            raise UserError(f"{out_dir} holds a run from other weights than {name}'s. Choose another --out_dir.")

    def identity(self) -> dict[str, Any]:
        """Adapters are useless on any other base."""
        cfg = self.cfg
        if not cfg.lora_rank:
            return {}
        return {"init_from": self.frozen.digest, "lora_scale": cfg.lora_scale, "lora_targets": sorted(cfg.lora_targets)}

    def save_lora(self, model: Any, folder: Path, is_final: bool) -> None:
        """The final model is merged. A checkpoint holds only the adapters, and points to its base."""
        if is_final:
            return save_merged(model, self.tokenizer, self.cfg, self.frozen, folder)
        describe_merge(model, self.tokenizer, self.cfg, self.frozen, folder)
        write_tensors(folder / TRAINED, trainable(model) | persistent_buffers(model))

    def publish_adapter(self, model: Any, folder: Path, splits: Any) -> None:
        if self.cfg.lora_rank and not fingerprint(Llama, model.config):  # peft can't load a fork's adapter correctly
            start_draft(folder)
            save_peft_adapter(model, self.tokenizer, self.cfg, self.frozen, folder)
            write_splits(draft_of(folder), splits)
            publish_with_checksums(folder)
            say(f"the adapter is in {folder}")
