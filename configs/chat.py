"""Fine-tune a model on conversations. See docs/chat.md.

python train.py configs/chat.py --init_from=MODEL --corpus=chats.jsonl --data_dir=data/chats --out_dir=out/chat
"""

corpus_format = "chat"
data_dir = "data/chat"
out_dir = "out/chat"

seq_len = 1024
batch_size = 4
epochs = 2

# This is the learning rate for LoRA, and for a model of width 128. Full fine-tuning scales it by 128 / width.
lr = 1e-3
lr_width = 128
betas = (0.9, 0.95)
weight_decay = 0.0
schedule = "wsd"
warmup_fraction = 0.05
cooldown_fraction = 0.9

eval_every = 100
eval_tokens = 16_384
