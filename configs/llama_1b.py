"""A LLaMA of 1.2B parameters with Llama 3.1's tokenizer, for two epochs of OpenWebText.

The tokenizer is gated: accept its terms on the hub, then run `hf auth login`.
"""

corpus = "Skylion007/openwebtext"
corpus_tokens = 8_500_000_000
val_fraction = 0.0005
data_dir = "data/openwebtext_llama3"
out_dir = "out/llama_1b"

tokenizer = "meta-llama/Llama-3.1-8B"
vocab_size = 128_256  # the tokenizer's own size, so that --dry_run needs no download

dim = 2048
ffn_dim = 8192
n_layers = 16
n_heads = 32
n_kv_heads = 8
seq_len = 2048
rope_theta = 500_000.0
norm_eps = 1e-5

lr = 4e-4
betas = (0.9, 0.95)
warmup_steps = 1000
max_steps = 16_000
batch_size = 512

eval_every = 500
eval_tokens = 2_000_000
save_every = 500
