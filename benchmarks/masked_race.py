"""Compare the time to a masked-token loss: an encoder's config against transformers' BERT of the same size.

    python -m benchmarks.masked_race configs/bert_laptop.py --data_dir=data/books_bert

BERT has its usual recipe: 15% masked, dropout, AdamW with a linear decay, and batches of 32. Its final loss is the
target. The config is then trained for each of --steps, until a run reaches the target. Both are scored on the same
validation targets with 15% masked, whatever share the config masks in training. Other flags are passed to train.py.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.common import print_table, python, rows_of
from config import Config, load_config
from model import IGNORE
from nanospark.devices.device import choose_device, keep_freed_memory
from nanospark.objectives.choose import objective_for

BATCH = 32


def train_bert(cfg: Config, n_steps: int, lr: float) -> tuple[int, float, float]:
    """Returns the number of parameters, the seconds of training, and the validation loss."""
    data, device = objective_for(cfg).data, choose_device(cfg.device)
    torch.manual_seed(cfg.seed)
    config = transformers.BertConfig(
        vocab_size=data.tokenizer.vocab_size,
        hidden_size=cfg.dim,
        num_hidden_layers=cfg.n_layers,
        num_attention_heads=cfg.n_heads,
        intermediate_size=cfg.ffn_dim * 3 // 2,  # so that its two matrices have as many weights as SwiGLU's three
        max_position_embeddings=cfg.seq_len,
        pad_token_id=data.vocabulary.ids["pad"],
    )
    model = transformers.BertForMaskedLM(config).to(device)

    def loss_on(rows: Any) -> tuple[torch.Tensor, int]:
        batch = {name: tensor.to(device) for name, tensor in data.make_batch(rows).items()}
        labels = torch.full_like(batch["inputs"], IGNORE).scatter(1, batch["places"], batch["targets"])
        is_real = torch.arange(cfg.seq_len, device=device) < batch["lengths"][:, None]
        return model(batch["inputs"], is_real, labels=labels).loss, int((labels != IGNORE).sum())

    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, n_steps // 10, n_steps)
    started = time.perf_counter()
    for step in range(n_steps):
        loss_on(data.read(step * BATCH + np.arange(BATCH)))[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds, val = time.perf_counter() - started, data.val[0]
    model.eval()
    with torch.no_grad():
        parts = [loss_on(val.read(some)) for some in np.array_split(np.arange(val.count), -(-val.count // BATCH))]
    return model.num_parameters(), seconds, sum(loss.item() * n for loss, n in parts) / sum(n for _, n in parts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--bert_steps", type=int, default=1500)
    parser.add_argument("--bert_lr", type=float, default=1e-3, help="the paper's 1e-4 is too low for a small model")
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 200, 400, 800])
    options, flags = parser.parse_known_args()
    cfg = load_config(flags)
    keep_freed_memory()
    size, bert_seconds, target = train_bert(replace(cfg, noise_rate=None), options.bert_steps, options.bert_lr)
    rows = [["BERT", f"{size:,}", options.bert_steps, f"{target:.3f}", f"{bert_seconds:.0f}", ""]]
    size = sum(weight.numel() for weight in objective_for(cfg).meta_model.parameters())
    for steps in options.steps:
        with tempfile.TemporaryDirectory() as run:
            python("train.py", *flags, f"--max_steps={steps}", "--eval_every=0", f"--out_dir={run}")
            loss = json.loads(python("score.py", run, f"--corpus={cfg.data_dir}").splitlines()[-1])["loss"]
            seconds = rows_of(Path(run), "seconds")[-1]["seconds"]
        sooner = f"{bert_seconds / seconds:.1f}" if loss <= target else "target not reached"
        rows.append(["nanospark", f"{size:,}", steps, f"{loss:.3f}", f"{seconds:.0f}", sooner])
        if loss <= target:
            break
    print_table(["Model", "Parameters", "Steps", "Loss", "Seconds", "Speed-up"], rows)


if __name__ == "__main__":
    main()
