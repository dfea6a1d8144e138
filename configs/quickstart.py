"""A first run, with no download: a small LLaMA learns Python from the standard library's own source."""

import sysconfig

corpus = sysconfig.get_path("stdlib") + "/*.py"
data_dir = "data/quickstart"
out_dir = "out/quickstart"
vocab_size = 2048

dim = 128
ffn_dim = 384
n_layers = 4
n_heads = 4
seq_len = 128
zero_init_outputs = True

optimizer = "muon"
muon_lr = 0.02
lr = 0.01
betas = (0.9, 0.95)
schedule = "wsd"
warmup_fraction = 0.02
max_steps = 600
batch_size = 16

eval_every = 200
eval_tokens = 16_384
sample_prompt = "    def __init__(self"
sample_tokens = 120
