"""Compare the time to mask a batch with transformers' DataCollatorForLanguageModeling, on the same rows.

    python -m benchmarks.masking configs/bert_small.py --data_dir=data/bert_small

The collator gets its fastest input: arrays that already have [CLS] and [SEP], with their special tokens marked.
Our time also includes adding those tokens and, with whole-word masking, swapping sentences.
"""

import statistics
import sys
import timeit
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

from benchmarks.common import median_and_range, print_table
from config import load_config
from nanospark.devices.device import keep_freed_memory
from nanospark.objectives.denoise.batches import BATCH_MAKERS, DenoisingDataset


def main(argv: list[str]) -> None:
    keep_freed_memory()  # as in training; both sides benefit
    table = []
    for job, objective in (("Tokens", "roberta"), ("Whole words", "bert")):
        cfg = replace(load_config(argv, __doc__), objective=objective, pack=True)  # type: ignore[arg-type]
        data = DenoisingDataset(cfg)
        vocabulary, rows = data.vocabulary, data.train[0].read(np.arange(cfg.batch_size))
        framed = vocabulary.framed_tokenizer()
        peer = PreTrainedTokenizerFast(tokenizer_object=framed.pipeline, **framed.roles)
        texts = [data.tokenizer.decode(row) for row in rows.tokens.tolist()]
        marked = {"return_special_tokens_mask": True, "return_offsets_mapping": objective == "bert"}
        encoded = peer(
            texts, max_length=cfg.seq_len, truncation=True, padding="max_length", return_tensors="np", **marked
        )
        examples = [{key: encoded[key][row] for key in encoded} for row in range(len(texts))]
        options: dict[str, Any] = {"whole_word_mask": objective == "bert"}
        entrants = [
            partial(DataCollatorForLanguageModeling(peer, **options), examples),
            partial(BATCH_MAKERS[objective], rows, vocabulary, cfg),
        ]
        rounds = [[200 * timeit.timeit(entrant, number=5) for entrant in entrants] for _ in range(6)]
        theirs, ours = zip(*rounds[1:], strict=True)
        ratio = statistics.median(theirs) / statistics.median(ours)
        table.append([job, median_and_range(theirs, ".1f"), median_and_range(ours, ".1f"), f"{ratio:.1f}"])
    print_table(["Job", "Collator, ms", "nanospark, ms", "Times faster"], table)


if __name__ == "__main__":
    main(sys.argv[1:])
