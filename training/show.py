"""--show: the first rows of a run, just as its model gets them."""

import itertools
import os
from typing import Any

import numpy as np

from config import Config
from data import Dataset
from runtime.loss import IGNORE
from tokenizer import Tokenizer
from training.assemble import plan_objective
from training.summary import warn_of_data

NOT_BY_ROW = ("may_draw", "scored_places", "scored_targets")
LEGEND = "⟦...⟧ is a control token or a remark, and never text. ↵ is a line break."


def spelled(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    controls = {tokenizer.vocab[token]: token for token in tokenizer.special_tokens}
    parts = []
    for kind, run in itertools.groupby(ids.tolist(), lambda id_: "unscored" if id_ == IGNORE else id_ in controls):
        some = list(run)
        if kind == "unscored":
            parts.append(f"⟦{len(some)} not scored⟧")
        else:
            parts.append("".join(f"⟦{controls[id_]}⟧" for id_ in some) if kind else tokenizer.decode(some))
    text = "".join(parts).replace("\n", "↵")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def padded(ids: np.ndarray, length: int, tokenizer: Tokenizer) -> str:
    return spelled(ids[:length], tokenizer) + f"⟦{len(ids) - length} padding⟧" * (length < len(ids))


def describe_row(row: dict[str, np.ndarray], length: int, tokenizer: Tokenizer) -> dict[str, str]:
    inputs, targets = row["inputs"], row["targets"]
    lines, n_scored = (
        {"input": padded(inputs, int(row.get("lengths", length)), tokenizer)},
        int((targets != IGNORE).sum()),
    )
    if "decoder_inputs" in row:
        lines["decoder input"] = padded(row["decoder_inputs"], n_scored, tokenizer)
    if "places" in row:  # an encoder is scored at the corrupted places alone
        pairs = (
            (place, np.array([inputs[place], target]))
            for place, target in zip(row["places"], targets[:n_scored], strict=False)
        )
        lines["scored"] = "; ".join(
            f"{place}: {spelled(ids[:1], tokenizer)} → {spelled(ids[1:], tokenizer)}" for place, ids in pairs
        )
    else:
        lines["scored"] = spelled(targets, tokenizer)
    if "swapped" in row:
        lines["sentence order"] = {0: "as written", 1: "swapped", IGNORE: "not scored"}[int(row["swapped"])]
    if "judged" in row:
        lines["detection"] = f"the generator fills the masks, and {row['judged'].sum()} tokens are judged"
    return {"tokens": f"{len(inputs)} wide, {n_scored} scored"} | lines


def show_rows(cfg: Config, data: Dataset) -> None:
    warn_of_data(data)
    objective: Any = plan_objective(cfg, data.tokenizer.vocab_size)
    if cfg.denoises:
        objective.start(data.tokenizer)
    rows = data.read(np.arange(cfg.show))
    batch = objective.make_batch(rows)
    lines = [LEGEND]
    for number, length in enumerate(rows.lengths.tolist()):
        row = {name: tensor[number].numpy() for name, tensor in batch.items() if name not in NOT_BY_ROW}
        lines += ["", f"row {number + 1}"]
        lines += [f"  {name}: {text}" for name, text in describe_row(row, length, data.tokenizer).items()]
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(lines))
