"""Llama 3.1 8B learns Turkish with LoRA, from 500M tokens, on one card of 24 GB or more. Extend its vocabulary first:

python extend.py meta-llama/Llama-3.1-8B --corpus=HuggingFaceFW/fineweb-2:tur_Latn --out_dir=out/llama3_tr_base
"""

init_from = "out/llama3_tr_base"
corpus = "HuggingFaceFW/fineweb-2:tur_Latn"
max_tokens = 500_000_000
val_fraction = 0.002
data_dir = "data/llama3_tr"
out_dir = "out/llama3_tr_lora"

# The model's shape comes from init_from. It is repeated here so that --dry_run works before that folder exists.
vocab_size = 136_256
new_tokens = 8000
dim = 4096
ffn_dim = 14_336
n_layers = 32
n_heads = 32
n_kv_heads = 8
tie_embeddings = False

lora_rank = 64
lora_alpha = 128
lora_dropout = 0.0
lora_targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]

pack = True
seq_len = 2048
batch_size = 4
max_steps = 500_000_000 // (4 * 2048)
precision = "bf16"

lr = 1e-4
betas = (0.9, 0.95)
weight_decay = 0.0
schedule = "wsd"
warmup_steps = 200

eval_every = 2000
eval_tokens = 200_000
