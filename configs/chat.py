"""Teach a model to answer. See docs/chat.md.

python train.py configs/chat.py --init_from=MODEL --corpus=chats.jsonl --data_dir=data/chats --out_dir=out/chat
"""

corpus_format = "chat"
data_dir = "data/chat"
out_dir = "out/chat"

seq_len = 1024
batch_size = 4
epochs = 2

# For a model of width 128, and for LoRA. A wider model that trains in full gets less: at 2,048, a sixteenth.
lr = 1e-3
lr_width = 128
betas = (0.9, 0.95)
weight_decay = 0.0
schedule = "wsd"
warmup_fraction = 0.05
cooldown_fraction = 0.9

eval_every = 100
eval_tokens = 16_384
