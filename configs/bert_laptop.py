"""An uncased BERT of 1.4M parameters, for half an hour on two cores.

Compared with bert_small.py, it has the low rope_theta and the higher learning rates of speedrun.py, and masks twice as
many tokens.
"""

corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
max_docs = 12_000
corpus_tokens = 15_000_000
val_fraction = 0.02
data_dir = "data/bert_laptop"
out_dir = "out/bert_laptop"

tokenizer_kind = "wordpiece"
vocab_size = 4096
lowercase = True
special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]

objective = "bert"
pack = False  # one document per row, because sentence order means nothing across documents
noise_rate = 0.3

dim = 128
ffn_dim = 384
n_layers = 4
n_heads = 4
seq_len = 128
rope_theta = 300.0
zero_init_outputs = True

optimizer = "muon"
muon_lr = 0.02
muon_momentum = 0.85
lr = 0.007
embedding_lr = 0.02
betas = (0.8, 0.95)
weight_decay = 0.0
schedule = "wsd"
warmup_fraction = 0.02
max_steps = 3000
batch_size = 32

log_every = 50
eval_every = 500
eval_tokens = 100_000
