"""SmolLM2-135M learns Turkish and keeps its English, on a laptop. Extend its vocabulary first:

python extend.py HuggingFaceTB/SmolLM2-135M --corpus=HuggingFaceFW/fineweb-2:tur_Latn --max_docs=2000 \\
    --out_dir=out/smollm2_tr_base
"""

init_from = "out/smollm2_tr_base"
corpus = "HuggingFaceFW/fineweb-2:tur_Latn"
keep_corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
keep_share = 0.2
max_docs = 2000
val_fraction = 0.02
data_dir = "data/smollm2_tr_keep"
out_dir = "out/smollm2_tr_keep"

lora_rank = 16
lora_alpha = 32
# The new tokens' rows train in any case. The old ones stay as they are, so that rare English words keep their meaning.
lora_targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

seq_len = 256
batch_size = 4
max_steps = 400

lr = 1e-3
embedding_lr = 4e-3
betas = (0.9, 0.95)
weight_decay = 0.0
schedule = "wsd"
warmup_fraction = 0.03

eval_every = 100
eval_tokens = 4096
