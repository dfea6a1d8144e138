"""The reference pipeline: `datasets.map` to tokenize, `map` again to group into blocks, `save_to_disk`.

python -m benchmarks.peer_datasets CORPUS_FOLDER TOKENIZER_FOLDER OUT_FOLDER
"""

import itertools
import os
import sys
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer

from benchmarks.common import answer_help

BLOCK = 512


def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    ids = list(itertools.chain.from_iterable(batch["input_ids"]))
    return {"input_ids": [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK + 1, BLOCK)]}


def main(corpus: str, tokenizer_folder: str, out: str) -> None:
    tokenizer, workers = AutoTokenizer.from_pretrained(tokenizer_folder), os.cpu_count()
    files = sorted(map(str, Path(corpus).glob("*.parquet")))
    rows = load_dataset("parquet", data_files=files, split="train", cache_dir=f"{out}/cache")
    rows = rows.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False),
        batched=True,
        num_proc=workers,
        remove_columns=rows.column_names,
    )
    rows.map(group, batched=True, num_proc=workers).save_to_disk(f"{out}/blocks")


if __name__ == "__main__":
    answer_help(__doc__)
    main(*sys.argv[1:])
