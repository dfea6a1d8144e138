"""A LLaMA of GPT-2 small's size (124M parameters) with GPT-2's vocabulary, for one epoch of OpenWebText.

For comparison, nanoGPT reports these validation losses on OpenWebText: 3.12 for OpenAI's GPT-2 124M, and about 2.85 for
its own 124M after four days on eight A100s, which is over 30 times this run's tokens. We have not run this config.
"""

corpus = "Skylion007/openwebtext"
corpus_tokens = 9_000_000_000
val_fraction = 0.0005
data_dir = "data/openwebtext_gpt2"
out_dir = "out/gpt2_small"

tokenizer = "openai-community/gpt2"
vocab_size = 50_257  # the tokenizer's own size, so that --dry_run needs no download
vocab_multiple = 64

dim = 768
ffn_dim = 2048
n_layers = 12
n_heads = 12
seq_len = 1024

lr = 1e-3
betas = (0.9, 0.95)
warmup_steps = 700
max_steps = 17_000
batch_size = 512

eval_every = 1000
eval_tokens = 2_000_000
save_every = 1000
