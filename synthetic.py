"""A data folder of random tokens, for timing a run without a corpus."""

from pathlib import Path

import numpy as np
import tokenizers

from adopt import adopt
from data_folder import DTYPES, dtype_name
from tokenizer import Tokenizer


def write_synthetic_data(folder: Path, tokenizer: Tokenizer | int, train_tokens: int, val_tokens: int) -> None:
    """`tokenizer` is a real one, or the size of a made-up one."""
    if isinstance(tokenizer, int):
        vocab = {"<|endoftext|>": 0} | {f"w{token}": token for token in range(1, tokenizer)}
        tokenizer = Tokenizer(
            tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w1")), {"eos_token": "<|endoftext|>"}
        )
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for split, n_tokens in (("train", train_tokens), ("val", val_tokens)):
        ids = generator.integers(tokenizer.vocab_size, size=n_tokens)
        ids.astype(DTYPES[dtype_name(tokenizer)]).tofile(folder / f"{split}.bin")
    adopt(folder, tokenizer)
