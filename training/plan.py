"""Plan a run from a budget or a size: fit the formulas of plan_rules.py to this machine, around the keys given."""

import bisect
import gc
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from common.errors import UserError, say
from common.ownership import record_in
from config import Config
from data import Dataset
from model import Objective
from runtime.device import choose_device, choose_precision, total_memory
from runtime.ranks import Runtime
from tokens.data_folder import DataFolder
from tokens.data_plan import bytes_per_token, text_bytes
from tokens.writer import DRAFT
from training import plan_rules as rules
from training.assemble import plan_objective
from training.budget import USABLE_MEMORY, count_parameters, memory_bytes
from training.overfitting import MANY_EPOCHS
from training.pace import Pace, Readier, estimated_pace, product_rate, timed_pace
from training.plan_file import PLANNED_DATA_KEYS, earlier_plan, given_keys
from training.plan_rules import Keys

Recipe = Callable[[float], Keys]  # the keys for a run of so many tokens
TOLERANCE = 0.15  # of a budget


def with_data_plan(cfg: Config) -> Config:
    """The keys that have to be chosen before the data is prepared. A folder that exists keeps its own."""
    if not isinstance(cfg.data_dir, str) or not cfg.corpus:
        return cfg
    folder = Path(cfg.data_dir)
    keys = record_in(folder / "meta.json").get("settings") or record_in(folder / DRAFT / "progress.json").get(
        "identity"
    )
    if keys is None and not any(folder.glob("*.bin")):
        n_bytes, flops = text_bytes(cfg), rules.flops_for(cfg.params or 0)
        if cfg.budget_minutes and not cfg.params:
            device, n_ranks = choose_device(cfg.device), int(os.environ.get("WORLD_SIZE", 1))
            rate = n_ranks * product_rate(cfg, device) * rules.share_of_peak(256, device.type)
            flops = 60 * cfg.budget_minutes * rate
        keys = rules.data_keys(flops, n_bytes and n_bytes / bytes_per_token(4096))
        if cfg.init_from or cfg.denoises:  # only a stream's end is planned
            keys = {"max_tokens": keys["max_tokens"]}
    chosen = {key: value for key, value in (keys or {}).items() if key in PLANNED_DATA_KEYS and key not in cfg.given}
    return replace(cfg, **chosen)


class Planner:
    """For data of `n_tokens` to train on, validation splits of `val_tokens`, and a vocabulary of `vocab_size`."""

    def __init__(
        self, cfg: Config, vocab_size: int, n_tokens: float, val_tokens: list[int], device: torch.device, n_ranks: int
    ) -> None:
        self.vocab_size, self.n_tokens, self.val_tokens = vocab_size, n_tokens, val_tokens
        self.device, self.n_ranks, self.rate = device, n_ranks, n_ranks * product_rate(cfg, device)
        self.given = given_keys(cfg)
        self.cfg = replace(cfg, epochs=self.given.get("epochs"))
        self.seconds = 60 * cfg.budget_minutes if cfg.budget_minutes else math.inf
        self.steps_only = bool(cfg.init_from) or cfg.denoises
        self.length_is_given = bool(self.cfg.epochs) or "max_steps" in self.given

    def config(self, keys: Keys) -> Config:
        return replace(self.cfg, **keys | self.given)

    def objective(self, keys: Keys) -> Objective:
        return plan_objective(self.config(keys), self.vocab_size)

    def pace_of(self, keys: Keys) -> Pace:
        return estimated_pace(self.objective(keys), self.device, self.rate)

    def seconds_of(self, keys: Keys, pace: Pace | None = None) -> float:
        return (pace or self.pace_of(keys)).of_run(self.config(keys), self.val_tokens)

    def draft(self) -> Keys:
        """The plan, at the pace that this machine's products promise."""
        if self.steps_only:
            return self.fitted(lambda tokens: {"final": "best"}, self.pace_of({}), self.seconds)
        shapes = rules.shapes(self.given)
        if self.cfg.params:
            return self.keys_for(self.shape_of_size(shapes, self.cfg.params))
        # The largest that can be trained for long enough. A larger one never can where a smaller one can't.
        n_affordable = bisect.bisect(shapes, False, lo=1, key=lambda shape: not self.is_affordable(shape))
        return self.keys_for(shapes[n_affordable - 1])

    def shape_of_size(self, shapes: list[Keys], params: int) -> Keys:
        def size(shape: Keys) -> int:
            return count_parameters(self.objective(self.recipe_for(shape)(rules.tokens_for(params))))

        def misfit(shape: Keys) -> float:
            return abs(math.log(size(shape) / params))

        place = bisect.bisect(shapes, params, lo=1, key=size)
        shape = min(shapes[place - 1 : place + 1], key=misfit)
        depths = range(max(1, shape["n_layers"] - 2), shape["n_layers"] + 3)
        shape = min((shape | {"n_layers": depth} for depth in depths), key=misfit)
        if misfit(shape) > 0.2:
            say(f"warning: the vocabulary and the given keys allow no size nearer to params than {size(shape):,}")
        return shape

    def is_affordable(self, shape: Keys) -> bool:
        objective = self.objective(keys := self.keys_for(shape))
        cfg, precision = objective.cfg, choose_precision(self.cfg.precision, self.device)
        memory = sum(memory_bytes(objective, 1, self.device, precision, self.n_ranks).values())
        fits = self.seconds_of(keys) <= self.seconds and memory < USABLE_MEMORY * total_memory(self.device)
        tokens, blocks = cfg.max_steps * cfg.batch_size * cfg.window, objective.model.layers.parameters()
        has_time_left = not self.length_is_given and tokens > 0.99 * self.most_tokens()
        return fits and rules.can_feed(sum(weight.numel() for weight in blocks), tokens, has_time_left)

    def keys_for(self, shape: Keys) -> Keys:
        def keys_with(settled: Keys) -> Keys:
            keys = self.fitted(self.recipe_for(settled), self.pace_of(settled), self.seconds)
            return self.fitted(self.recipe_for(settled), self.pace_of(keys), self.seconds)  # at its own context

        eager = keys_with(shape | {"compile": False})
        return eager if self.seconds_of(eager) < rules.WORTH_COMPILING else keys_with(shape)

    def recipe_for(self, settled: Keys) -> Recipe:
        keys, val_tokens = settled | self.given, min(self.val_tokens)
        return lambda tokens: rules.recipe(keys, tokens, self.n_tokens, val_tokens, self.n_ranks) | settled

    def most_tokens(self) -> float:
        if self.cfg.epochs:
            return self.cfg.epochs * self.n_tokens
        most = self.n_tokens * (MANY_EPOCHS if self.steps_only else rules.MOST_EPOCHS)
        return most if self.cfg.budget_minutes else min(most, rules.tokens_for(self.cfg.params or 0))

    def fitted(self, recipe: Recipe, pace: Pace, seconds: float) -> Keys:
        """The recipe, with the most steps that end in time."""

        def steps_with(keys: Keys) -> int:
            cfg = self.config(keys)
            most = self.given.get("max_steps") or max(1, round(self.most_tokens() / (cfg.batch_size * cfg.window)))
            seconds_for = lambda steps: pace.of_run(replace(cfg, max_steps=steps), self.val_tokens)  # noqa: E731
            return most if self.length_is_given else max(1, bisect.bisect(range(1, most + 1), seconds, key=seconds_for))

        keys = recipe(max(1, min(self.most_tokens(), seconds / pace.token)))
        for _ in range(2):  # the batch follows the tokens, and the tokens the time that evaluating leaves
            cfg = self.config(keys)
            keys = recipe(steps_with(keys) * cfg.batch_size * cfg.window)
        return keys | {"max_steps": steps_with(keys)}

    def retimed(self, keys: Keys, pace: Pace, spent: float) -> Config:
        """The same model and batch, for as long as their real pace allows."""
        settled = {key: keys[key] for key in rules.SIZE_KEYS if key in keys}
        recipe: Recipe = (lambda tokens: keys) if self.steps_only else self.recipe_for(settled)
        return self.announced(self.fitted(recipe, pace, self.seconds - spent), pace, spent)

    def untimed(self) -> Config:
        """Where nothing is run, or no budget has to be met."""
        keys = self.draft()
        return self.announced(keys, self.pace_of(keys), 0)

    def announced(self, keys: Keys, pace: Pace, spent: float) -> Config:
        cfg, seconds = self.config(keys), spent + self.seconds_of(keys, pace)
        is_late = seconds > (1 + TOLERANCE) * self.seconds
        if is_late and not self.length_is_given:
            raise UserError(
                f"budget_minutes={cfg.budget_minutes:g} leaves no time to train: starting and evaluating take "
                f"{seconds / 60:.1f}.\nGive more minutes, or a smaller validation split."
            )
        chosen = ", ".join(f"{key}={value!r}" for key, value in keys.items() if key not in self.given)
        say(f"plan, for about {seconds / 60:,.1f} minutes: {chosen}")
        if is_late:
            say("warning: the length that you gave does not fit into budget_minutes, and it stays")
        elif cfg.budget_minutes and seconds < (1 - TOLERANCE) * self.seconds:
            epochs = self.most_tokens() / self.n_tokens
            reason = f"past {epochs:.0f} epochs, a model would learn this text by heart. More text would use the time"
            say(f"this run will finish early: {'you gave its length' if self.length_is_given else reason}.")
        return replace(cfg, given=frozenset(self.given | keys))


def planned(cfg: Config, runtime: Runtime, make_ready: Readier) -> Config:
    """The plan that this run already follows, or a new one. All ranks get the same."""
    started, cfg = time.monotonic(), with_data_plan(cfg)
    if (followed := runtime.on_rank0(lambda: earlier_plan(cfg))) is not None:
        return followed
    metas = [DataFolder(path).meta for path in cfg.data_dirs]
    n_tokens, val_tokens = sum(meta["train"]["tokens"] for meta in metas), [meta["val"]["tokens"] for meta in metas]
    planner = Planner(cfg, metas[0]["vocab_size"], n_tokens, val_tokens, runtime.device, runtime.world_size)
    if not cfg.budget_minutes or cfg.show:
        return runtime.on_rank0(planner.untimed)
    trial = planner.config(keys := runtime.on_rank0(planner.draft))
    seconds = runtime.on_rank0(lambda: min(rules.TIMED_SHARE * planner.seconds_of(keys), 30))
    pace = timed_pace(trial, Dataset(trial), runtime, make_ready, seconds)
    gc.collect()  # a compiled model refers to itself, and would keep its memory
    spent = time.monotonic() - started + rules.IMPORT_SECONDS
    return runtime.on_rank0(lambda: planner.retimed(keys, pace, spent))
