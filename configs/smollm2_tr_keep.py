"""SmolLM2-135M learns Turkish and keeps its English, on a laptop. Extend its vocabulary first:

python extend.py HuggingFaceTB/SmolLM2-135M --corpus=HuggingFaceFW/fineweb-2:tur_Latn --max_docs=2000 \\
    --out_dir=out/smollm2_tr_base
"""

init_from = "out/smollm2_tr_base"
corpus = "HuggingFaceFW/fineweb-2:tur_Latn"
keep_corpus = "HuggingFaceFW/fineweb-edu:sample-10BT"
keep_share = 0.25
max_docs = 2000
val_fraction = 0.02
data_dir = "data/smollm2_tr_keep"
out_dir = "out/smollm2_tr_keep"

lora_rank = 16
lora_alpha = 32
lora_targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]

seq_len = 256
batch_size = 4
max_steps = 400

lr = 6e-4  # a higher one learns more Turkish, and forgets more English
embedding_lr = 3e-3
betas = (0.9, 0.95)
weight_decay = 0.0
schedule = "wsd"
warmup_fraction = 0.03

eval_every = 100
eval_tokens = 4096
