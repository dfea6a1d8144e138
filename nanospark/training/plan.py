"""Plan a run from a time budget or a model size, by fitting the formulas of plan_rules.py to this machine.

The plan is saved as plan.py in out_dir: an ordinary config file, which a resume follows. With a budget its number of
steps is an estimate, and the clock in clock.py ends the run.
"""

import ast
import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from config import PLANNED_DATA_KEYS, Config, Given
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import checkpoints_in, is_unfinished
from nanospark.common.settings import checked, field_named
from nanospark.common.storage import not_ours, record_in, write_file
from nanospark.devices.device import choose_precision, matmul_flops, total_memory
from nanospark.devices.distributed import planned_devices
from nanospark.objectives.choose import objective_for
from nanospark.text_readers.default_folders import run_config_in, with_recorded_plan
from nanospark.token_files.report import bytes_per_token, text_bytes
from nanospark.token_files.writer import DRAFT
from nanospark.training import plan_rules as rules
from nanospark.training.estimates import (
    MANY_EPOCHS,
    USABLE_MEMORY,
    DataSize,
    Timing,
    count_parameters,
    estimate_timing,
    expected_mfu,
    memory_bytes,
    vocab_size_without_download,
)
from nanospark.training.plan_rules import Keys

Recipe = Callable[[float], Keys]  # given a run's number of tokens, its keys
TOLERANCE = 0.15  # a plan may miss its budget by this share
EXIT_SECONDS = {"cpu": 1, "cuda": 3}  # for Python and torch to shut down
HEADING = "# nanospark's plan for "
COMMAND_ONLY_KEYS = ("budget_minutes", "params", "dry_run", "show", "stop_at_step", "max_minutes", "epochs")


def with_data_plan(cfg: Config, given: Given) -> Config:
    """Choose the vocabulary, the validation split and how much to read. A folder that exists keeps its own."""
    if not isinstance(cfg.data_dir, str) or not cfg.corpus:
        return cfg
    folder = Path(cfg.data_dir)
    unfinished = record_in(folder / DRAFT / "progress.json")
    keys = record_in(folder / "meta.json").get("settings") or unfinished.get("identity")
    if keys is None and is_unfinished(Path(cfg.out_dir)):  # its data was deleted
        keys = run_config_in(Path(cfg.out_dir))
    if keys is None and not any(folder.glob("*.bin")):
        device, n_ranks = planned_devices(cfg)
        flops = rules.flops_for(cfg.params or 0)
        if cfg.budget_minutes and not cfg.params:
            flops = 60 * cfg.budget_minutes * n_ranks * matmul_flops(cfg, device) * expected_mfu(256, device.type)
        n_bytes = text_bytes(cfg)  # None for a hub data set
        corpus_tokens = n_bytes and n_bytes / bytes_per_token(4096)
        keys = rules.data_keys(flops, corpus_tokens, device.type) if cfg.plans_model else {}
        if n_bytes is None:
            keys["max_tokens"] = tokens_to_stream(with_recorded_plan(cfg, given, keys), given, device, n_ranks)
    return with_recorded_plan(cfg, given, keys or {})


def tokens_to_stream(cfg: Config, given: Given, device: torch.device, n_ranks: int) -> int:
    """A little more than a run on endless text would read. A given number of epochs shares those tokens."""
    size = DataSize(vocab_size_without_download(cfg), 1e15, [cfg.eval_tokens or 2**16], is_prepared=False)
    endless = replace(cfg, epochs=None, data_size=size)
    planner = Planner(endless, given, device, n_ranks)
    run = planner.config(planner.draft())
    tokens = run.max_steps * run.batch_size * run.window
    return max(2**20, round(tokens / cfg.epochs if cfg.epochs else tokens * rules.DATA_MARGIN))


def with_plan(cfg: Config, given: Given, device: torch.device, n_ranks: int) -> Config:
    """The plan that this run already follows, or a new one."""
    cfg = with_data_plan(cfg, given)
    cfg = saved_plan(cfg, given) or Planner(cfg, given, device, n_ranks).plan()
    keys = cfg.plan_keys.union(PLANNED_DATA_KEYS if cfg.corpus else ())
    return replace(cfg, plan_keys=keys.difference(COMMAND_ONLY_KEYS))


class Budget(NamedTuple):
    """What the clock needs to end a run on time."""

    seconds: float  # from the command's start
    seconds_preparing: float  # which the budget does not count
    most_steps: int  # the limit on epochs
    why_it_ends_early: str
    estimates: dict[str, float]  # the seconds that each kind of work should take
    ending: dict[str, float]  # how many times each of those follows the last step


def budget_for(cfg: Config, given: Given, device: torch.device, seconds_preparing: float) -> Budget | None:
    """None if the run's length is a number of steps. Preparing the data is not part of the budget."""
    if not cfg.budget_minutes or length_is_given(given):
        return None
    epochs = most_epochs(cfg)
    most_steps = max(cfg.max_steps, objective_for(cfg).dataset(cfg).steps_for(epochs))
    # The last evaluation scores the whole validation split, and the sample that the earlier ones score.
    whole = sum(cfg.data_size.val_tokens)
    sample = sum(min(n_tokens, cfg.eval_tokens or whole) for n_tokens in cfg.data_size.val_tokens)
    n_samples = whole / sample + 1 if sample < whole else 1
    timing = cfg.timing
    estimates = {"start": timing.start, "step": timing.of_step(cfg), "evaluation": sample * timing.evaluated_token}
    estimates |= {"save": timing.save, "exit": EXIT_SECONDS.get(device.type, 1)}
    ending = {"evaluation": n_samples, "save": 2, "tasks": 1, "exit": 1}
    return Budget(60 * cfg.budget_minutes, seconds_preparing, most_steps, finishes_early(epochs), estimates, ending)


class Planner:
    """Chooses the keys that were not given, to suit cfg.data_size and the device."""

    def __init__(self, cfg: Config, given: Iterable[str], device: torch.device, n_ranks: int) -> None:
        self.cfg, self.device, self.n_ranks = cfg, device, n_ranks
        self.given = cfg.values_of(given)
        self.objective = objective_for(cfg)
        self.vocab_size, self.n_tokens, self.val_tokens, _ = cfg.data_size
        if self.objective.dataset.rows_are_padded:
            self.n_tokens = sum(windows.count for windows in self.objective.dataset(cfg).train) * cfg.window
            self.given["seq_len"] = cfg.seq_len  # it decides which conversations fit
        self.peak_flops = n_ranks * matmul_flops(cfg, device)
        self.seconds = 60 * cfg.budget_minutes if cfg.budget_minutes else math.inf
        self.length_is_given = length_is_given(self.given)
        self.models: dict[str, Any] = {}

    def config(self, keys: Keys) -> Config:
        return replace(self.cfg, **keys | self.given)

    def model(self, keys: Keys) -> Any:
        """On the meta device. Each shape is built once, since that is most of the planner's time."""
        cfg = self.config(keys)
        config = self.objective.model_config(cfg, self.vocab_size)
        if repr(config) not in self.models:
            self.models[repr(config)] = self.objective.model(cfg, config)
        return self.models[repr(config)]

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
        keys = self.keys_for(shape)
        model = self.model(keys)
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
        """Compiling speeds up only the steps, and not the start, the evaluations or the saves."""
        eager = keys_with(fixed | {"compile": False})
        cfg = self.config(eager)
        seconds = cfg.max_steps * self.timing_of(eager).of_step(cfg)
        return eager if seconds < rules.worth_compiling(self.device.type) else keys_with(fixed)

    def recipe_for(self, fixed: Keys) -> Recipe:
        keys, val_tokens = fixed | self.given, min(self.val_tokens)
        return lambda tokens: (
            rules.recipe(keys, tokens, self.n_tokens, val_tokens, self.n_ranks, self.device.type) | fixed
        )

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

    def plan(self) -> Config:
        """Draft the plan, and print it."""
        keys = self.draft()
        cfg, seconds = self.config(keys), self.seconds_of(keys)
        is_late = seconds > (1 + TOLERANCE) * self.seconds
        if is_late and not self.length_is_given:
            raise UserError(
                f"budget_minutes={cfg.budget_minutes:g} leaves no time to train: starting and evaluating take "
                f"{seconds / 60:.1f}.\nGive more minutes, or a smaller validation split."
            )
        say(f"plan, for about {seconds / 60:,.1f} minutes:")
        for subject, names in rules.PRINTED_KEYS.items():
            chosen = [f"{name}={getattr(cfg, name)}" for name in names if name in keys]
            if chosen:
                say(f"  {subject:<11}{'  '.join(chosen)}")
        if is_late:
            say("warning: the length that you gave does not fit into budget_minutes, so the run will take longer")
        elif cfg.budget_minutes and seconds < (1 - TOLERANCE) * self.seconds:
            given = "this run will finish early: you gave its length."
            say(given if self.length_is_given else finishes_early(most_epochs(cfg)))
        return replace(cfg, plan_keys=frozenset(self.given | keys))


def length_is_given(given: Keys) -> bool:
    return bool(given.get("max_steps") or given.get("epochs"))


def most_epochs(cfg: Config) -> int:
    """Only a planned model gets the regularisation that many epochs need."""
    return rules.most_epochs(cfg.data_size.train_tokens) if cfg.plans_model else MANY_EPOCHS


def finishes_early(epochs: int) -> str:
    return f"this run will finish early: after {epochs} epochs, more minutes can't help. More text would."


def request_of(cfg: Config) -> str:
    return " ".join(f"--{key}={getattr(cfg, key):g}" for key in ("budget_minutes", "params") if getattr(cfg, key))


def save_plan(cfg: Config) -> None:
    lines = [f"{key} = {value!r}" for key, value in cfg.as_dict().items() if key in cfg.plan_keys]
    usage = "# To repeat the run: python train.py THIS_FILE --out_dir=ANOTHER"
    write_file(Path(cfg.out_dir) / "plan.py", "\n".join([HEADING + request_of(cfg), usage, "", *lines, ""]).encode())


def saved_plan(cfg: Config, given: Given) -> Config | None:
    """None for a run that has saved nothing yet, which we plan again."""
    out_dir = Path(cfg.out_dir)
    has_saved = checkpoints_in(out_dir) or (out_dir / "final").exists()
    file = out_dir / "plan.py"
    if not file.exists():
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
    request = heading.removeprefix(HEADING)
    if request != request_of(cfg):
        raise UserError(f"{out_dir} holds a run that was planned for {request}. Give that again, or another --out_dir.")
    say(f"following {file}")
    keys: Keys = {"epochs": None} | plan | cfg.values_of(given)
    return replace(cfg, **keys, plan_keys=frozenset(keys))
