"""TRL's SFTTrainer on a JSON Lines file of `messages`, with ChatML and a loss on the assistant's turns.

    python -m benchmarks.peer_trl configs/chat.py --init_from=MODEL --corpus=chats.jsonl --out_dir=DIR --compile=False

It takes train.py's keys, and leaves a metrics.jsonl and a final/. The base must have ChatML's tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.peer_common import PeerLog, peer_precision
from config import Config, load_config

# Renders the same text as our ChatML template, with the generation tags by which TRL finds the answers.
MARKED_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class Recorder(TrainerCallback):
    def __init__(self, cfg: Config) -> None:
        self.log = PeerLog(cfg)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.log.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.log.step_done(state.global_step)


def main(cfg: Config) -> None:
    model = AutoModelForCausalLM.from_pretrained(cfg.init_from, dtype=torch.float32, use_cache=False)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(cfg.init_from, chat_template=MARKED_CHATML)
    micro_batch, precision = cfg.micro_batch_size or 1, peer_precision(cfg)
    arguments = SFTConfig(
        output_dir=cfg.out_dir,
        num_train_epochs=cfg.epochs,
        max_length=cfg.seq_len,
        packing=cfg.pack,
        assistant_only_loss=True,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=cfg.batch_size // micro_batch,
        optim="adamw_torch_fused",
        learning_rate=cfg.lr * min(1, (cfg.lr_width or sys.maxsize) / model.config.hidden_size),
        adam_beta1=cfg.betas[0],
        adam_beta2=cfg.betas[1],
        weight_decay=cfg.weight_decay,
        lr_scheduler_type="linear",
        warmup_steps=cfg.warmup_fraction,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=cfg.activation_checkpointing,
        torch_compile=cfg.compile,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=cfg.seed,
    )
    lines = Path(str(cfg.corpus)).read_bytes().splitlines()
    conversations = datasets.Dataset.from_list(list(map(json.loads, lines)))
    SFTTrainer(model, arguments, None, conversations, processing_class=tokenizer, callbacks=[Recorder(cfg)]).train()
    model.save_pretrained(final := Path(cfg.out_dir) / "final")
    tokenizer.save_pretrained(final)


if __name__ == "__main__":
    main(load_config(sys.argv[1:], __doc__))
