"""Spark v4's width, depth, context and data, with our fastest recipe to a given loss. See docs/performance.md.

Its head is untied and its attention has QK-norm, so it has 6,033,408 parameters and is saved as a Qwen3.
It was tuned on runs of about a million tokens, which --max_steps and --batch_size give. For all 4,000 steps, prefer
speedrun_long.py.
"""

corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
max_docs = 500_000
corpus_tokens = 693_000_000
data_dir = "data/spark_v4"
out_dir = "out/speedrun"
vocab_size = 4096
split_pattern = "gpt2"  # as in spark_v4.py, whose data folder this shares

dim = 256
ffn_dim = 512
n_layers = 6
n_heads = 4
seq_len = 512
qk_norm = True
rope_theta = 300.0
tie_embeddings = False
embedding_std = 0.1
zero_init_outputs = True

optimizer = "muon"
muon_lr = 0.03
muon_momentum = 0.85
muon_bf16 = True
lr = 0.007
embedding_lr = 0.1
betas = (0.6, 0.95)
weight_decay = 0.0

schedule = "wsd"
warmup_fraction = 0.02
cooldown_fraction = 0.6
max_steps = 4000
batch_size = 256

log_every = 50
eval_every = 500
eval_tokens = 2_000_000
save_every = 1000
