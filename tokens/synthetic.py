"""A data folder of random tokens, for timing a run without a corpus."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from common.storage import read_json, write_json
from tokenizer import Tokenizer
from tokens.data_folder import DTYPES, dtype_name
from tokens.writer import adopt


def write_synthetic_data(
    folder: Path, tokenizer: Tokenizer | int, train_tokens: int, val_tokens: int, special_tokens: Sequence[str] = ()
) -> None:
    """`tokenizer` is a real one, or the size of a made-up one that has the `special_tokens`."""
    if isinstance(tokenizer, int):
        names = list(dict.fromkeys([*special_tokens, "<|endoftext|>"]))
        names += [f"w{token}" for token in range(len(names), tokenizer)]
        pipeline = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, names[-1])
        )
        pipeline.add_special_tokens(list(special_tokens))
        tokenizer = Tokenizer(pipeline, {"eos_token": "<|endoftext|>"})
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for split, n_tokens in (("train", train_tokens), ("val", val_tokens)):
        ids = generator.integers(tokenizer.vocab_size, size=n_tokens)
        ids.astype(DTYPES[dtype_name(tokenizer)]).tofile(folder / f"{split}.bin")
    adopt(folder, tokenizer)
    meta = read_json(folder / "meta.json")
    write_json(folder / "meta.json", {key: meta[key] for key in meta if key != "report"})  # nothing here can mislead
