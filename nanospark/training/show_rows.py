"""--show prints a run's first training rows as the model gets them."""

import itertools
from functools import partial

import numpy as np

from data import Dataset
from model import IGNORE
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.devices.distributed import rank
from nanospark.training.summary import warn_about_data

LEGEND = "⟦...⟧ marks a special token or a note, never text. ↵ is a line break."
NOT_PER_ROW = ("may_draw", "scored_places", "scored_targets")  # tensors of a batch that are not indexed by its rows


def as_text(tokenizer: Tokenizer, ids: np.ndarray, length: int | None = None) -> str:
    special, parts = {tokenizer.vocab[token]: token for token in tokenizer.special_tokens}, []
    for kind, group in itertools.groupby(ids[:length].tolist(), lambda n: IGNORE if n == IGNORE else n in special):
        run = list(group)
        if kind == IGNORE:
            parts.append(f"⟦{len(run)} not scored⟧")
        else:
            parts.append("".join(f"⟦{special[n]}⟧" for n in run) if kind else tokenizer.decode(run))
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in "".join(parts).replace("\n", "↵"))
    n_padding = len(ids) - len(ids[:length])
    return f"{text}⟦{n_padding} padding⟧" if n_padding else text


def show_rows(data: Dataset) -> None:
    warn_about_data(data)
    rows = data.read(np.arange(data.cfg.show))
    batch, lines = data.make_batch(rows), [LEGEND]
    for number, length in enumerate(rows.lengths.tolist()):
        row = {name: tensor[number].numpy() for name, tensor in batch.items() if name not in NOT_PER_ROW}
        lines += [
            "",
            f"row {number + 1}",
            f"  tokens: {len(row['inputs'])} wide, {sum(row['targets'] != IGNORE)} scored",
        ]
        lines += [
            f"  {name}: {text}"
            for name, text in data.describe_row(row, length, partial(as_text, data.tokenizer)).items()
        ]
    if rank() == 0:
        print("\n".join(lines))
