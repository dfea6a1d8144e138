"""The reference: `LlamaForCausalLM` in the real Hugging Face Trainer, on one of our data folders.

    python -m benchmarks.peer_trainer CONFIG --data_dir=DIR --out_dir=DIR --compile=False

It takes train.py's keys and writes a metrics.jsonl like train.py's, so the same code reads both.
With n_experts it trains a Mixtral, with the kernel that the environment variable EXPERTS_IMPLEMENTATION names.
With lora_rank it adapts init_from with peft.
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from benchmarks.peer_common import Blocks, PeerLog, peer_precision, read_tokens
from config import Config, load_config
from nanospark.devices.device import DTYPES


@torch.no_grad()
def validation_loss(model: Any, tokens: np.ndarray, seq_len: int, max_tokens: int | None) -> float:
    """The mean loss on the windows that validate.py scores, computed with none of our code."""
    n_windows = math.ceil((len(tokens) - 1) / seq_len)
    n_chosen = min(n_windows, math.ceil((max_tokens or len(tokens)) / seq_len))
    total, count = 0.0, 0
    for start in np.arange(n_chosen) * n_windows // n_chosen * seq_len:
        window = torch.from_numpy(tokens[start : start + seq_len + 1].astype(np.int64)).to(model.device)
        total += F.cross_entropy(model(window[None, :-1]).logits[0].float(), window[1:], reduction="sum").item()
        count += len(window) - 1
    return total / count


class Recorder(TrainerCallback):
    def __init__(self, cfg: Config, model: Any) -> None:
        self.cfg, self.model, self.log = cfg, model, PeerLog(cfg)
        self.val_tokens = read_tokens(cfg, "val")

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.log.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        cfg, step = self.cfg, state.global_step
        self.log.step_done(step, args.train_batch_size * args.gradient_accumulation_steps)
        last = step == cfg.max_steps
        if last or (cfg.eval_every and step % cfg.eval_every == 0):
            paused = time.perf_counter()
            with torch.compiler.set_stance("force_eager"):
                loss = validation_loss(self.model, self.val_tokens, cfg.seq_len, None if last else cfg.eval_tokens)
            self.log.write({"step": step, "val_loss": loss})
            self.log.leave_out(time.perf_counter() - paused)


def adapted_model(cfg: Config) -> Any:
    import peft

    base = LlamaForCausalLM.from_pretrained(cfg.init_from, dtype=DTYPES[peer_precision(cfg)], use_cache=False)
    sizes = {"r": cfg.lora_rank, "lora_alpha": cfg.lora_scale * cfg.lora_rank, "lora_dropout": cfg.lora_dropout}
    return peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(cfg.lora_targets), **sizes)
    )


def fresh_model(cfg: Config) -> Any:
    meta = json.loads((Path(str(cfg.data_dir)) / "meta.json").read_text())
    shape: dict[str, Any] = dict(
        vocab_size=math.ceil(meta["vocab_size"] / cfg.vocab_multiple) * cfg.vocab_multiple,
        hidden_size=cfg.dim,
        intermediate_size=cfg.ffn_dim,
        num_hidden_layers=cfg.n_layers,
        num_attention_heads=cfg.n_heads,
        num_key_value_heads=cfg.n_kv_heads or cfg.n_heads,
        max_position_embeddings=cfg.seq_len,
        tie_word_embeddings=cfg.tie_embeddings,
        rms_norm_eps=cfg.norm_eps,
        initializer_range=cfg.init_std,
        use_cache=False,
        attn_implementation="sdpa",
    )
    if cfg.n_experts:
        shape |= dict(
            intermediate_size=cfg.expert_dim or cfg.ffn_dim,
            num_local_experts=cfg.n_experts,
            num_experts_per_tok=cfg.experts_per_token,
            output_router_logits=True,  # switches its balance loss on
            router_aux_loss_coef=cfg.balance_coef,
            experts_implementation=os.environ.get("EXPERTS_IMPLEMENTATION"),
        )
    return MixtralForCausalLM(MixtralConfig(**shape)) if cfg.n_experts else LlamaForCausalLM(LlamaConfig(**shape))


def main(cfg: Config) -> None:
    # train.py uses one GPU. By default the Trainer would use all of them, and multiply the batch size.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    set_seed(cfg.seed)
    model = adapted_model(cfg) if cfg.lora_rank else fresh_model(cfg)
    micro_batch = cfg.micro_batch_size or cfg.batch_size
    on_gpu, precision = torch.cuda.is_available(), peer_precision(cfg)
    arguments = TrainingArguments(
        output_dir=cfg.out_dir,
        max_steps=cfg.max_steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=cfg.batch_size // micro_batch,
        optim="adamw_torch_fused",
        learning_rate=cfg.lr,
        adam_beta1=cfg.betas[0],
        adam_beta2=cfg.betas[1],
        weight_decay=cfg.weight_decay,
        max_grad_norm=cfg.grad_clip,
        lr_scheduler_type="cosine",
        warmup_steps=round(cfg.warmup_fraction * cfg.max_steps) if cfg.warmup_steps is None else cfg.warmup_steps,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=not on_gpu,
        gradient_checkpointing=cfg.activation_checkpointing,
        torch_compile=cfg.compile,
        dataloader_num_workers=2 if on_gpu else 0,
        dataloader_pin_memory=on_gpu,
        dataloader_drop_last=True,
        logging_steps=cfg.log_every,
        logging_nan_inf_filter=False,  # it would cost the Trainer a host sync every step
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=cfg.seed,
    )
    blocks = Blocks(read_tokens(cfg, "train"), cfg.seq_len)
    Trainer(
        model=model,
        args=arguments,
        train_dataset=blocks,
        data_collator=lambda rows: dict.fromkeys(("input_ids", "labels"), torch.stack(rows)),
        callbacks=[Recorder(cfg, model)],
    ).train()


if __name__ == "__main__":
    main(load_config(sys.argv[1:], __doc__))
