"""Spark v4 with 8 experts. Each token goes through two of width 256, which matches the dense model's 512."""

corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
max_docs = 500_000
corpus_tokens = 693_000_000
val_fraction = 0.05
data_dir = "data/spark_v4"
out_dir = "out/spark_moe"

tokenizer_kind = "bpe"
vocab_size = 4096
split_pattern = "gpt2"  # as in spark_v4.py, whose data folder this shares
min_frequency = 2
special_tokens = ["<|endoftext|>"]
tokenizer_docs = 50_000

dim = 256
ffn_dim = 512
n_layers = 6
n_heads = 8
seq_len = 512
tie_embeddings = True
rope_theta = 10_000.0
norm_eps = 1e-6
init_std = 0.02

n_experts = 8
experts_per_token = 2
expert_dim = 256
balance_coef = 0.01
z_coef = 0.001

optimizer = "adamw"
lr = 1e-3
betas = (0.9, 0.999)
weight_decay = 0.1
grad_clip = 1.0

schedule = "cosine"
warmup_steps = 1000
max_steps = 15_000
batch_size = 256

log_every = 100
eval_every = 1500
save_every = 3000
