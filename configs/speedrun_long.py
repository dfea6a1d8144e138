"""speedrun.py's model and data, with the settings that training/plan_rules.py gives for its 524M tokens.

speedrun.py was tuned on runs of about a million tokens, and a long run wants lower learning rates and more momentum.
We have run it for up to 600 steps, on other text.
"""

corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
max_docs = 500_000
corpus_tokens = 693_000_000
data_dir = "data/spark_v4"
out_dir = "out/speedrun_long"
vocab_size = 4096
split_pattern = "gpt2"  # as in spark_v4.py, whose data folder this shares

dim = 256
ffn_dim = 512
n_layers = 6
n_heads = 4
seq_len = 512
qk_norm = True
rope_theta = 970.0
tie_embeddings = False
embedding_std = 0.1
zero_init_outputs = True

optimizer = "muon"
muon_lr = 0.021
muon_momentum = 0.944
muon_weight_decay = 0.006
muon_bf16 = True
lr = 0.0069
embedding_lr = 0.034
betas = (0.77, 0.95)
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
