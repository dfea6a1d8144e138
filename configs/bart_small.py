"""BART's text infilling and sentence permutation, on a small encoder-decoder of LLaMA parts."""

corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
max_docs = 200_000
corpus_tokens = 240_000_000
val_fraction = 0.005
data_dir = "data/bart_small"
out_dir = "out/bart_small"

tokenizer_kind = "bpe"
vocab_size = 16_384
special_tokens = ["<s>", "<pad>", "</s>", "<mask>"]

objective = "bart"
pack = False  # one document per row, because sentence order means nothing across documents

dim = 256
ffn_dim = 768
n_layers = 4
n_heads = 4
seq_len = 512
zero_init_outputs = True

optimizer = "muon"
muon_lr = 0.01
muon_momentum = 0.9
lr = 0.003
betas = (0.9, 0.95)
weight_decay = 0.01
schedule = "wsd"
warmup_fraction = 0.02
max_steps = 10_000
batch_size = 128

log_every = 50
eval_every = 1000
eval_tokens = 500_000
