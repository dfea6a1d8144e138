"""litgpt's own pretraining loop, which always compiles, on one of our data folders.

python -m benchmarks.peer_litgpt CONFIG --data_dir=DIR --out_dir=DIR
"""

from benchmarks.common import answer_help

if __name__ == "__main__":  # litgpt may not be installed
    answer_help(__doc__)

import itertools
import json
import sys
from pathlib import Path
from typing import Any

from litgpt import Config as LitConfig
from litgpt import pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from benchmarks.peer_common import Blocks, PeerLog, peer_precision, read_tokens
from config import Config, load_config


class TokenFiles(DataModule):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg

    def loader(self) -> Any:
        blocks = Blocks(read_tokens(self.cfg, "train"), self.cfg.seq_len + 1)
        return DataLoader(blocks, self.cfg.micro_batch_size or self.cfg.batch_size, drop_last=True)

    train_dataloader = val_dataloader = loader


def main(cfg: Config) -> None:
    model = LitConfig(
        block_size=cfg.seq_len,
        vocab_size=json.loads((Path(str(cfg.data_dir)) / "meta.json").read_text())["vocab_size"],
        padding_multiple=cfg.vocab_multiple,
        n_layer=cfg.n_layers,
        n_embd=cfg.dim,
        n_head=cfg.n_heads,
        n_query_groups=cfg.n_kv_heads or cfg.n_heads,
        intermediate_size=cfg.ffn_dim,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
    )
    training = TrainArgs(
        global_batch_size=cfg.batch_size,
        micro_batch_size=cfg.micro_batch_size or cfg.batch_size,
        max_tokens=cfg.max_steps * cfg.batch_size * cfg.seq_len,
        max_norm=cfg.grad_clip,
        lr_warmup_steps=1,
        tie_embeddings=cfg.tie_embeddings,
        log_interval=cfg.log_every,
        save_interval=None,
    )
    log, steps = PeerLog(cfg), itertools.count(1)
    register_optimizer_step_post_hook(lambda *_: log.step_done(next(steps)))
    # Its opening evaluation would compile a second graph, and saving reads litgpt's own command line.
    pretrain.validate = lambda *args, **kwargs: None
    pretrain.save_checkpoint = lambda *args, **kwargs: None
    pretrain.setup(
        "nanospark-peer",
        model_config=model,
        out_dir=Path(cfg.out_dir),
        precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[peer_precision(cfg)],
        data=TokenFiles(cfg),
        train=training,
        eval=EvalArgs(interval=10**9, final_validation=False),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": {"lr": cfg.lr}},
        devices=1,
        logger_name="csv",
    )


if __name__ == "__main__":
    main(load_config(sys.argv[1:], __doc__))
