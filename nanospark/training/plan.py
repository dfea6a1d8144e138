"""Plan a run from a time budget or a model size, by fitting the formulas of common/plan_rules.py to this machine.

The plan is saved as plan.py in out_dir: an ordinary config file, which a resume follows. With a budget its number of
steps is an estimate, and the clock in training/progress.py ends the run.
"""

import ast
import bisect
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from config import PLANNED_DATA_KEYS, Config, Request
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import checkpoints_in
from nanospark.common.ownership import not_ours, record_in
from nanospark.common.settings import checked, field_named
from nanospark.common.storage import write_file
from nanospark.devices.device import choose_precision, matmul_flops, total_memory
from nanospark.devices.distributed import planned_devices, world_size
from nanospark.objectives.choose import objective_for, vocab_size_without_download
from nanospark.text_readers.default_folders import with_recorded_plan
from nanospark.token_files.corpus_size import bytes_per_token, text_bytes
from nanospark.token_files.data_folder import DataFolder
from nanospark.token_files.writer import DRAFT
from nanospark.training import plan_rules as rules
from nanospark.training.estimates import USABLE_MEMORY, Timing, count_parameters, estimate_timing, memory_bytes
from nanospark.training.plan_rules import Keys

Recipe = Callable[[float], Keys]  # given a run's number of tokens, its keys
TOLERANCE = 0.15  # a plan may miss its budget by this share
HEADING = "# nanospark's plan for "
COMMAND_ONLY_KEYS = ("budget_minutes", "params", "dry_run", "show", "stop_at_step", "max_minutes", "epochs")


def with_data_plan(cfg: Request) -> Request:
    """Choose the vocabulary, the validation split and how much to read. A folder that exists keeps its own."""
    if not isinstance(cfg.data_dir, str) or not cfg.corpus:
        return cfg
    folder = Path(cfg.data_dir)
    unfinished = record_in(folder / DRAFT / "progress.json")
    keys = record_in(folder / "meta.json").get("settings") or unfinished.get("identity")
    if keys is None and not any(folder.glob("*.bin")):
        (device, n_ranks), n_bytes, flops = planned_devices(cfg), text_bytes(cfg), rules.flops_for(cfg.params or 0)
        if cfg.budget_minutes and not cfg.params:
            flops = 60 * cfg.budget_minutes * n_ranks * matmul_flops(cfg, device) * rules.expected_mfu(256, device.type)
        corpus_tokens = n_bytes and n_bytes / bytes_per_token(4096)
        keys = rules.data_keys(flops, corpus_tokens, device.type) if cfg.plans_model else {}
        if n_bytes is None:
            keys["max_tokens"] = tokens_to_stream(replace(cfg, **keys | given_keys(cfg)), device, n_ranks)
    return with_recorded_plan(cfg, keys or {})


def tokens_to_stream(cfg: Request, device: torch.device, n_ranks: int) -> int:
    """A little more than a run on endless text would read. A given number of epochs shares those tokens."""
    endless = replace(cfg, epochs=None, given=cfg.given - {"epochs"})
    planner = Planner(endless, vocab_size_without_download(cfg), 1e15, [cfg.eval_tokens or 2**16], device, n_ranks)
    run, epochs = planner.config(planner.draft()), given_keys(cfg).get("epochs")
    tokens = run.max_steps * run.batch_size * run.window
    return max(2**20, round(tokens / epochs if epochs else tokens * rules.DATA_MARGIN))


def with_plan(cfg: Request, device: torch.device, seconds_preparing: float) -> Request:
    """The plan that this run already follows, or a new one. Preparing the data is not part of the budget."""
    if (planned := saved_plan(cfg := with_data_plan(cfg))) is None:
        metas = [DataFolder(path).meta for path in cfg.data_dirs]
        n_tokens, val_tokens = ([meta[split]["tokens"] for meta in metas] for split in ("train", "val"))
        planned = Planner(cfg, metas[0]["vocab_size"], sum(n_tokens), val_tokens, device, world_size()).plan()
    time_limit = (
        60 * cfg.budget_minutes + seconds_preparing if cfg.budget_minutes and not length_is_given(cfg) else None
    )
    keys = (planned.given | set(PLANNED_DATA_KEYS if cfg.corpus else ())) - set(COMMAND_ONLY_KEYS)
    return replace(planned, time_limit=time_limit, plan_keys=keys)


class Planner:
    """For `n_tokens` of training data, validation splits of `val_tokens`, and a vocabulary of `vocab_size`."""

    def __init__(
        self, cfg: Request, vocab_size: int, n_tokens: float, val_tokens: list[int], device: torch.device, n_ranks: int
    ) -> None:
        self.vocab_size, self.n_tokens, self.val_tokens = vocab_size, n_tokens, val_tokens
        self.device, self.n_ranks, self.peak_flops = device, n_ranks, n_ranks * matmul_flops(cfg, device)
        self.given = given_keys(cfg)
        if (objective := objective_for(cfg, vocab_size)).dataset_class.rows_are_padded:
            self.n_tokens = sum(windows.count for windows in objective.data.train) * cfg.window
            self.given |= {"seq_len": cfg.seq_len}  # it decides which conversations fit
        self.cfg = replace(cfg, epochs=self.given.get("epochs"))
        self.seconds = 60 * cfg.budget_minutes if cfg.budget_minutes else math.inf
        self.length_is_given = length_is_given(cfg)
        self.models: dict[str, Any] = {}

    def config(self, keys: Keys) -> Request:
        return replace(self.cfg, **keys | self.given)

    def model(self, keys: Keys) -> Any:
        """On the meta device. Each shape is built once, since that is most of the planner's time."""
        objective = objective_for(self.config(keys), self.vocab_size)
        if (shape := repr(objective.model_config)) not in self.models:
            self.models[shape] = objective.meta_model
        return self.models[shape]

    def timing_of(self, keys: Keys) -> Timing:
        return estimate_timing(self.config(keys), self.model(keys), self.device, self.peak_flops)

    def seconds_of(self, keys: Keys) -> float:
        cfg = self.config(keys)
        return self.timing_of(keys).of_run(cfg, cfg.max_steps, self.val_tokens)

    def draft(self) -> Keys:
        """A plan based on the speed of this machine's matmuls."""
        if not self.cfg.plans_model:
            return self.compiled_or_not(lambda fixed: self.fit_steps(lambda tokens: fixed, self.timing_of(fixed)), {})
        shapes = rules.shapes(self.given)
        if self.cfg.params:
            return self.keys_for(self.shape_of_size(shapes, self.cfg.params))
        # Take the largest shape that we can train for long enough. The shapes are sorted, so we can bisect.
        n_affordable = bisect.bisect(shapes, False, lo=1, key=lambda shape: not self.is_affordable(shape))
        return self.keys_for(shapes[n_affordable - 1])

    def shape_of_size(self, shapes: list[Keys], params: int) -> Keys:
        def size(shape: Keys) -> int:
            return count_parameters(self.model(self.recipe_for(shape)(rules.tokens_for(params))))[0]

        def error(shape: Keys) -> float:
            return abs(math.log(size(shape) / params))

        index = bisect.bisect(shapes, params, lo=1, key=size)
        shape = min(shapes[index - 1 : index + 1], key=error)
        depths = range(max(1, shape["n_layers"] - 2), shape["n_layers"] + 3)
        shape = min((shape | {"n_layers": depth} for depth in depths), key=error)
        if error(shape) > 0.2:
            say(f"warning: with this vocabulary and these keys, the size nearest to params is {size(shape):,}")
        return shape

    def is_affordable(self, shape: Keys) -> bool:
        model = self.model(keys := self.keys_for(shape))
        cfg, precision = self.config(keys), choose_precision(self.cfg, self.device, dim=0)  # 0 skips timing a CPU
        memory = sum(memory_bytes(cfg, model, 1, self.device, precision, self.n_ranks).values())
        fits = self.seconds_of(keys) <= self.seconds and memory < USABLE_MEMORY * total_memory(cfg, self.device)
        tokens, blocks = cfg.max_steps * cfg.batch_size * cfg.window, set(model.layers.parameters())
        blocks -= {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}  # a fork's lookup tables
        has_time_left = not self.length_is_given and tokens > 0.99 * self.max_tokens()
        return fits and rules.has_enough_tokens(sum(weight.numel() for weight in blocks), tokens, has_time_left)

    def keys_for(self, shape: Keys) -> Keys:
        def keys_with(fixed: Keys) -> Keys:
            keys = self.fit_steps(self.recipe_for(fixed), self.timing_of(fixed))
            fixed = fixed | {"seq_len": keys["seq_len"]}  # the speed depends on it, so fit the steps again
            return self.fit_steps(self.recipe_for(fixed), self.timing_of(keys))

        shape = shape | {"sampled_softmax": rules.n_candidates(shape | self.given, self.vocab_size, self.device.type)}
        return self.compiled_or_not(keys_with, shape)

    def compiled_or_not(self, keys_with: Callable[[Keys], Keys], fixed: Keys) -> Keys:
        eager = keys_with(fixed | {"compile": False})
        return eager if self.seconds_of(eager) < rules.worth_compiling(self.device.type) else keys_with(fixed)

    def recipe_for(self, fixed: Keys) -> Recipe:
        keys, val_tokens = fixed | self.given, min(self.val_tokens)
        return lambda tokens: rules.recipe(keys, tokens, self.n_tokens, val_tokens, self.n_ranks) | fixed

    def max_tokens(self) -> float:
        if self.cfg.epochs:
            return self.cfg.epochs * self.n_tokens
        most = self.n_tokens * most_epochs(self.cfg)
        return most if self.cfg.budget_minutes else min(most, rules.tokens_for(self.cfg.params or 0))

    def fit_steps(self, recipe: Recipe, timing: Timing) -> Keys:
        """The recipe's keys, with as many steps as finish in time."""

        def steps_with(keys: Keys) -> int:
            cfg = self.config(keys)
            most = self.given.get("max_steps") or max(1, round(self.max_tokens() / (cfg.batch_size * cfg.window)))
            return most if self.length_is_given else timing.steps_within(self.seconds, cfg, most, self.val_tokens)

        keys = recipe(max(1, min(self.max_tokens(), self.seconds / timing.token)))
        for _ in range(2):  # the batch and the evaluations depend on the number of tokens, and the other way round
            cfg = self.config(keys)
            keys = recipe(steps_with(keys) * cfg.batch_size * cfg.window)
        return keys | {"max_steps": steps_with(keys)}

    def plan(self) -> Request:
        """Draft the plan, and print it."""
        cfg, seconds = self.config(keys := self.draft()), self.seconds_of(keys)
        is_late = seconds > (1 + TOLERANCE) * self.seconds
        if is_late and not self.length_is_given:
            raise UserError(
                f"budget_minutes={cfg.budget_minutes:g} leaves no time to train: starting and evaluating take "
                f"{seconds / 60:.1f}.\nGive more minutes, or a smaller validation split."
            )
        say(f"plan, for about {seconds / 60:,.1f} minutes:")
        for subject, names in rules.PRINTED_KEYS.items():
            if chosen := [f"{name}={getattr(cfg, name)}" for name in names if name in keys]:
                say(f"  {subject:<11}{'  '.join(chosen)}")
        if is_late:
            say("warning: the length that you gave does not fit into budget_minutes, so the run will take longer")
        elif cfg.budget_minutes and seconds < (1 - TOLERANCE) * self.seconds:
            given = "this run will finish early: you gave its length."
            say(given if self.length_is_given else finishes_early(most_epochs(cfg)))
        return replace(cfg, given=frozenset(self.given | keys))


def given_keys(cfg: Request) -> Keys:
    """The keys that a plan must keep. A --budget_minutes flag overrides the run's length in a config file."""
    overridden = {"max_steps", "epochs"} - cfg.flags if "budget_minutes" in cfg.flags else set()
    return {key: value for key, value in cfg.as_dict().items() if key in cfg.given - overridden}


def length_is_given(cfg: Request) -> bool:
    return any(given_keys(cfg).get(key) for key in ("max_steps", "epochs"))


def most_epochs(cfg: Config) -> int:
    """Only a planned model gets the regularisation that many epochs need."""
    return rules.MOST_EPOCHS if cfg.plans_model else rules.MANY_EPOCHS


def finishes_early(epochs: int) -> str:
    return f"this run will finish early: after {epochs} epochs, more minutes can't help. More text would."


def request_of(cfg: Config) -> str:
    return " ".join(f"--{key}={getattr(cfg, key):g}" for key in ("budget_minutes", "params") if getattr(cfg, key))


def save_plan(cfg: Config) -> None:
    lines = [f"{key} = {value!r}" for key, value in cfg.as_dict().items() if key in cfg.plan_keys]
    usage = "# To repeat the run: python train.py THIS_FILE --out_dir=ANOTHER"
    write_file(Path(cfg.out_dir) / "plan.py", "\n".join([HEADING + request_of(cfg), usage, "", *lines, ""]).encode())


def saved_plan(cfg: Request) -> Request | None:
    """None for a run that has saved nothing yet, which we plan again."""
    out_dir = Path(cfg.out_dir)
    has_saved = checkpoints_in(out_dir) or (out_dir / "final").exists()
    if not (file := out_dir / "plan.py").exists():
        if has_saved:
            raise UserError(f"{out_dir} holds a run that has no plan.py. Choose another --out_dir.")
        return None
    heading, _, text = file.read_text(encoding="utf-8-sig", errors="replace").partition("\n")
    if not heading.startswith(HEADING):
        raise not_ours(file, "out_dir")
    lines = [line.partition(" = ") for line in text.split("\n") if line.strip() and not line.startswith("#")]
    try:  # we parse the file instead of running it, because the folder may come from someone else
        values = {key: ast.literal_eval(value) for key, _, value in lines}
    except (ValueError, SyntaxError):
        raise UserError(f"{file} no longer holds plain assignments. Give that file as the config instead.") from None
    values.pop("fast_paths", None)  # older plans list this key, which no longer exists
    plan = checked(Config, {field_named(Config, key, str(file)).name: value for key, value in values.items()})
    if not has_saved:
        return None
    if (request := heading.removeprefix(HEADING)) != request_of(cfg):
        raise UserError(f"{out_dir} holds a run that was planned for {request}. Give that again, or another --out_dir.")
    say(f"following {file}")
    keys: Keys = {"epochs": None} | plan | given_keys(cfg)
    return replace(cfg, **keys, given=frozenset(keys))
