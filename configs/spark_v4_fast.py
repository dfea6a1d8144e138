"""Spark v4's 4,984,064 parameters and its data, trained with Muon. speedrun.py has a faster recipe.

The schedule follows max_steps, so --max_steps alone gives a good shorter run.
"""

corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
max_docs = 500_000
corpus_tokens = 693_000_000
data_dir = "data/spark_v4"
out_dir = "out/spark_v4_fast"
vocab_size = 4096
split_pattern = "gpt2"  # as in spark_v4.py, whose data folder this shares

dim = 256
ffn_dim = 512
n_layers = 6
n_heads = 8
seq_len = 512
zero_init_outputs = True
alternate_signs = True

optimizer = "muon"
muon_lr = 0.03
muon_momentum = 0.8
muon_bf16 = True
lr = 0.01
embedding_lr = 0.025
betas = (0.8, 0.95)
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
