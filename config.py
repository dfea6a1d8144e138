"""Every setting of tokenizer.py, prepare.py, train.py and bench.py, with one line of help each."""

from dataclasses import dataclass
from typing import Literal

from common.errors import UserError, say
from common.settings import Settings, parse_with_file, setting
from common.storage import expand

CorpusFormat = Literal["auto", "file", "docu_text", "docu_json", "sent_text", "sent_json", "chat"]
Quoting = Literal["auto", "csv", "none"]
ObjectiveName = Literal["causal", "bert", "roberta", "albert", "electra", "bart", "t5", "ul2"]
# The tokens that a denoising objective puts around a window of text, such as [CLS] and [SEP].
FRAMING_TOKENS = {"bert": 3, "roberta": 2, "albert": 3, "electra": 2, "bart": 1, "t5": 1, "ul2": 2}
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head")


@dataclass
class Config(Settings):
    # Data
    corpus: str = setting("", "a file, folder, glob, or hub data set as owner/name[:subset[:split]][@revision]")
    val_corpus: str = setting("", "validation text; without it, val_fraction of the corpus is held out")
    keep_corpus: str = setting("", "text of what the model should not forget, mixed in from data_dir/keep")
    keep_share: float = setting(0.25, "its share of the rows", 0.001, 0.999)
    val_fraction: float = setting(0.05, "share of documents held out", 1e-9, 0.9)
    corpus_format: CorpusFormat = setting("auto", "how text and JSON files hold their documents")
    text_field: str = setting("text", "the column or JSON key that holds the text")
    separator: str = setting("", "text that divides documents, such as <|endoftext|>; it is left out")
    quoting: Quoting = setting("auto", "whether a table's cells may be quoted")
    dedup: bool = setting(False, "drop repeated documents, and training documents that copy validation text")
    max_docs: int | None = setting(None, "read no more documents of the corpus than this", 1)
    max_tokens: int | None = setting(None, "stop before the document that would take the training split past this", 2)
    max_doc_tokens: int | None = setting(None, "cut each document to this many tokens, its EOS included", 2)
    split_seed: int = setting(0, "seeds the validation split and the tokenizer's sample", 0, 2**63 - 1)
    workers: int | None = setting(None, "threads that tokenize; None uses every core", 1, 1024)
    engine: Literal["auto", "tokenizers", "tiktoken", "gigatoken"] = setting("auto", "the library that encodes")
    data_dir: str | dict[str, float] = setting("data/default", "the prepared folder, or {path: weight} to mix several")
    pack: bool = setting(True, "fill each row from the token stream; False trains on one document a row")
    pad_multiple: int = setting(64, "with pack=False, rows are right-padded to a multiple of this", 1, 2**24)

    # Tokenizer
    tokenizer: str = setting("", "a tokenizer.json, folder, hub id or tiktoken:NAME; without it, one is trained")
    eos_token: str = setting("", "the token that ends a document, where the tokenizer does not say")
    tokenizer_kind: Literal["bpe", "wordpiece", "unigram"] = setting("bpe", "the kind to train")
    vocab_size: int = setting(4096, "tokens to train, special ones included", 8, 2**24)
    min_frequency: int = setting(2, "BPE and WordPiece merge only pairs seen this often", 1)
    special_tokens: tuple[str, ...] = setting((), "control tokens to reserve; an EOS is added if none is among them")
    lowercase: bool = setting(False, "train an uncased tokenizer; accents are kept")
    nfc: bool = setting(False, "train a tokenizer that normalises text to Unicode NFC")
    tokenizer_docs: int = setting(50_000, "the most documents that the tokenizer trains on", 1)
    tokenizer_mb: float = setting(300.0, "the most megabytes that the tokenizer trains on", 0.001)

    # Model
    dim: int = setting(256, "width of the residual stream", 2, 2**16)
    n_layers: int = setting(6, "transformer blocks", 1, 1024)
    n_heads: int = setting(8, "query heads", 1, 1024)
    n_kv_heads: int | None = setting(None, "key and value heads; None gives one for each query head", 1, 1024)
    ffn_dim: int = setting(512, "width of the SwiGLU feed-forward", 1, 2**20)
    seq_len: int = setting(512, "tokens of context", 2, 2**24)
    tie_embeddings: bool = setting(True, "the output head shares the embedding's weights")
    rope_theta: float = setting(10_000.0, "base of the rotary frequencies", 1)
    norm_eps: float = setting(1e-6, "epsilon of RMSNorm", 1e-12)
    qk_norm: bool = setting(False, "normalise each head's queries and keys; the model is then a Qwen3")
    vocab_multiple: int = setting(1, "pad the embedding to a multiple of this; 64 suits a GPU", 1, 2**16)
    init_std: float = setting(0.02, "standard deviation of the initial matrices", 0)
    embedding_std: float | None = setting(None, "the same for the embedding; None follows init_std", 1e-9)
    zero_init_outputs: bool = setting(False, "start each block's two output projections at zero")
    alternate_signs: bool = setting(False, "start the last norm at -1, 1, -1, ..., which helps a tied head")

    # Mixture of experts
    n_experts: int = setting(0, "routed experts in each feed-forward; 0 is a dense model", 0, 4096)
    experts_per_token: int = setting(2, "experts that each token is sent to", 1)
    expert_dim: int | None = setting(None, "an expert's width; None follows ffn_dim", 1, 2**20)
    n_shared_experts: int = setting(0, "experts that every token passes through", 0, 1024)
    dense_layers: tuple[int, ...] = setting((), "layers, counted from 0, that keep a plain feed-forward")
    renormalize: bool | None = setting(None, "scale a token's expert weights to sum to 1; None does so for two or more")
    balance_coef: float = setting(0.01, "weight of the load-balancing loss", 0)
    z_coef: float = setting(0.001, "weight of the router's z-loss", 0)
    capacity_factor: float | None = setting(
        None, "an expert's slots, as a multiple of an even share; None drops nothing", 0.01, 4096
    )
    adaptive_capacity: bool = setting(False, "adjust capacity_factor to the drop rate at each log line")
    max_drop_rate: float = setting(0.01, "the drop rate above which an adaptive capacity grows", 0, 1)

    # LoRA
    lora_rank: int = setting(0, "freeze init_from and train adapters of this rank; 0 trains every weight", 0, 2**14)
    lora_alpha: float | None = setting(None, "an update is scaled by lora_alpha / lora_rank; None scales it by 2", 1e-9)
    lora_dropout: float = setting(0.0, "dropout on the adapters' inputs", 0, 0.99)
    lora_targets: tuple[str, ...] = setting(LORA_TARGETS, "the matrices that get an adapter")

    # Denoising
    noise_rate: float | None = setting(None, "share of tokens to corrupt; None is 0.3 for bart, else 0.15", 0.001, 1)
    mean_span: float = setting(3.0, "mean tokens in a span of bart and t5", 1, 2**24)
    embedding_dim: int | None = setting(None, "width of albert's embedding table; None is a quarter of dim", 1, 2**16)
    generator_fraction: float = setting(0.25, "width of electra's generator, as a share of the model's", 0.01, 1)
    detection_weight: float = setting(50.0, "weight of electra's replaced-token loss", 0)

    # Optimizer
    optimizer: Literal["adamw", "muon"] = setting("adamw", "muon trains the blocks' matrices, and AdamW the rest")
    lr: float = setting(1e-3, "AdamW's peak learning rate", 0)
    lr_scale: float = setting(1.0, "multiplies lr, embedding_lr and muon_lr", 0)
    lr_width: int | None = setting(None, "a wider model has its rates multiplied by lr_width / dim, unless by LoRA", 1)
    embedding_lr: float | None = setting(
        None, "the same for the embedding, and under LoRA the head; None follows lr", 0
    )
    betas: tuple[float, float] = setting((0.9, 0.999), "AdamW's betas")
    weight_decay: float = setting(0.1, "AdamW's weight decay; norms have none", 0)
    muon_lr: float = setting(0.02, "Muon's peak learning rate", 0)
    muon_momentum: float = setting(0.95, "Muon's momentum", 0, 0.999)
    muon_weight_decay: float = setting(0.0, "Muon's weight decay", 0)
    muon_bf16: bool = setting(False, "orthogonalise in bf16 on a device that is faster in it, else in fp32")
    grad_clip: float = setting(1.0, "the largest gradient norm; 0 does not clip", 0)
    schedule: Literal["cosine", "wsd"] = setting("cosine", "after the warm-up: a cosine, or a hold and a cool-down")
    warmup_steps: int | None = setting(None, "steps of linear warm-up; None follows warmup_fraction", 0)
    warmup_fraction: float = setting(0.05, "the warm-up as a share of max_steps", 0, 1)
    cooldown_fraction: float = setting(0.6, "wsd's linear cool-down as a share of max_steps", 0, 1)

    # Run
    out_dir: str = setting("out/default", "where checkpoints, metrics and final/ go")
    init_from: str = setting("", "start from this model, with its shape and its tokenizer")
    branch_from: str = setting("", "start a new run at this checkpoint, with its optimizer and its place in the data")
    objective: ObjectiveName = setting("causal", "what the model learns to predict")
    budget_minutes: float | None = setting(None, "plan every key that is not given, to end in this time", 0.01, 10**6)
    params: int | None = setting(None, "plan every key that is not given, for a model of about this size", 1000, 10**11)
    max_steps: int = setting(1000, "optimizer steps", 1)
    epochs: float | None = setting(None, "set max_steps so that the run reads its data this often", 1e-9)
    batch_size: int = setting(32, "sequences in an optimizer step, over all ranks", 1, 2**24)
    micro_batch_size: int | None = setting(None, "sequences in a forward pass; None chooses one that fits", 1)
    seed: int = setting(0, "seeds the initial weights and the order of the data", 0, 2**32 - 1)
    device: Literal["auto", "cuda", "mps", "xla", "cpu"] = setting("auto", "where to train; xla is a TPU")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto", "of matrix products; auto is the fastest")
    compile: bool = setting(True, "use torch.compile; on MPS only if this key is given")
    fast_paths: bool = setting(True, "fuse 16-bit projections, keep a bf16 residual stream, and share out Muon")
    cuda_graphs: bool | None = setting(None, "replay CUDA graphs; None does so for small steps on one GPU")
    activation_checkpointing: bool = setting(False, "recompute each block in the backward pass, to save memory")
    fsdp: bool = setting(False, "shard weights, gradients and optimizer state over the ranks")
    timeout_minutes: float = setting(10.0, "how long a rank waits for the others before it gives up", 0.01, 10**6)
    dry_run: bool = setting(False, "print what would be done, write nothing, and stop")
    show: int = setting(0, "print the first rows just as the model gets them, and stop", 0, 10_000)
    corpus_tokens: int | None = setting(None, "the corpus's rough size, for a dry run before it is prepared", 1)
    new_tokens: int = setting(0, "of vocab_size, the tokens that extend.py adds, for a dry run before it has", 0)
    peak_tflops: float | None = setting(
        None, "a rank's peak, for MFU on a device that runtime/hardware.py doesn't list", 0
    )

    # Cadence
    log_every: int = setting(10, "steps between training rows of metrics.jsonl", 1)
    eval_every: int = setting(500, "steps between evaluations; 0 evaluates only the last step", 0)
    eval_tokens: int | None = setting(None, "the most tokens of an evaluation before the last", 1)
    save_every: int = setting(1000, "steps between checkpoints; 0 saves by the clock alone", 0)
    save_every_minutes: float = setting(15.0, "minutes between checkpoints; 0 saves by step alone", 0)
    keep_checkpoints: int = setting(3, "recent checkpoints to keep, beside the best one", 1)
    final: Literal["last", "best"] = setting("last", "the evaluated step whose weights go into final/")
    keep_every: int = setting(0, "steps between checkpoints that are never removed; 0 keeps none", 0)
    stop_at_step: int | None = setting(None, "save and exit at this step; the schedule still aims at max_steps", 1)
    max_minutes: float | None = setting(None, "save and exit once this command has run so long", 0)
    tensorboard: bool = setting(False, "also log to out_dir/tensorboard")
    wandb: bool = setting(False, "also log to Weights & Biases")
    wandb_project: str = setting("nanospark", "the project there")
    sample_tokens: int = setting(0, "print a sample of this many tokens when the run ends", 0)
    sample_prompt: str = setting("", "the prompt of that sample")

    def __post_init__(self) -> None:
        def at_home(path: str) -> str:
            return str(expand(path)) if path.startswith("~") else path

        self.out_dir = at_home(self.out_dir)
        if isinstance(self.data_dir, str):
            self.data_dir = at_home(self.data_dir)
        elif self.keep_corpus:
            raise UserError("keep_corpus makes a mixture of its own. Give one --data_dir, or leave it out.")
        else:
            self.data_dir = {at_home(path): weight for path, weight in self.data_dir.items()}
        if "max_steps" in self.flags and self.epochs:
            if "epochs" in self.flags:
                raise UserError("--epochs and --max_steps both set the length of the run. Leave one out.")
            self.epochs = None  # a flag overrules the config file
        if self.plans and self.branch_from:
            raise UserError("a branch goes on with its run's recipe, so it can't be planned. Give --max_steps instead.")
        if self.params and (self.init_from or self.denoises):
            raise UserError("params plans a causal model from scratch. Leave it out, or give --budget_minutes.")
        is_settled = not self.plans or {"dim", "n_heads"} <= self.given
        if is_settled and self.dim % (2 * self.n_heads):
            raise UserError(
                f"dim={self.dim} must be a multiple of 2 x n_heads={self.n_heads}: RoPE turns pairs of channels."
            )
        if is_settled and self.n_heads % (self.n_kv_heads or 1):
            raise UserError(f"n_heads={self.n_heads} must be a multiple of n_kv_heads={self.n_kv_heads}.")
        if self.n_experts and self.experts_per_token > self.n_experts:
            raise UserError(f"experts_per_token={self.experts_per_token} is more than n_experts={self.n_experts}.")
        if self.adaptive_capacity and not self.capacity_factor:
            raise UserError("adaptive_capacity needs a capacity_factor to start from, such as --capacity_factor=1.25.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"betas must be at least 0 and below 1, not {self.betas}.")
        if not self.data_dirs or min(self.data_dirs.values()) <= 0:
            raise UserError(f"data_dir needs at least one folder, and weights above 0, not {self.data_dir}.")
        if self.lora_rank:
            self.check_lora()
        if self.denoises:
            self.check_denoising()
        if self.device == "xla":
            self.check_xla()

    def check_xla(self) -> None:
        unsupported = ["lora_rank", "activation_checkpointing", "adaptive_capacity", "cuda_graphs"]
        if found := [key for key in (*unsupported, "budget_minutes", "params") if getattr(self, key)]:
            raise UserError(f"{found[0]} does not work with device=xla. Leave it out.")
        if self.precision == "fp16":
            raise UserError("precision=fp16 does not work with device=xla. Use bf16.")
        if self.lengths_vary and self.pad_multiple < self.seq_len:
            raise UserError(f"device=xla compiles each length anew, so pack=False needs --pad_multiple={self.seq_len}.")

    def check_denoising(self) -> None:
        unsupported = ["lora_rank", "n_experts", "cuda_graphs", "qk_norm"] + ["fsdp"] * (self.device != "xla")
        if found := [key for key in unsupported if getattr(self, key)]:
            raise UserError(f"{found[0]} works only with objective=causal, not {self.objective}. Leave it out.")
        if self.objective == "ul2" and (self.noise_rate or self.mean_span != Config.mean_span):
            raise UserError(
                "ul2 has a rate and a span for each of its denoisers: see UL2_MIXTURE in tokens/vocabulary.py."
            )
        if self.window < 2:
            raise UserError(
                f"objective={self.objective} needs a seq_len of {FRAMING_TOKENS[self.objective] + 2} or more."
            )

    def check_lora(self) -> None:
        if not self.init_from and not self.dry_run:
            raise UserError("lora_rank adapts a pretrained model. Name one with --init_from.")
        if self.fsdp:
            raise UserError("LoRA does not work with fsdp. Leave it out: several ranks then use DDP.")
        if not self.lora_targets or not set(self.lora_targets) <= set(LORA_TARGETS):
            raise UserError(f"lora_targets must be some of {', '.join(LORA_TARGETS)}, not {list(self.lora_targets)}.")

    @property
    def plans(self) -> bool:
        return bool(self.budget_minutes or self.params)

    @property
    def denoises(self) -> bool:
        return self.objective != "causal"

    @property
    def lengths_vary(self) -> bool:
        return not self.pack and not self.denoises  # a denoiser pads every row to seq_len

    @property
    def has_decoder(self) -> bool:
        return self.objective in ("causal", "bart", "t5", "ul2")

    @property
    def window(self) -> int:
        """The tokens of the corpus that a row takes."""
        return self.seq_len - FRAMING_TOKENS.get(self.objective, 0)

    @property
    def noise(self) -> float:
        return self.noise_rate or (0.3 if self.objective == "bart" else 0.15)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0

    @property
    def data_dirs(self) -> dict[str, float]:
        if self.keep_corpus:
            return {str(self.data_dir): 1 - self.keep_share, f"{self.data_dir}/keep": self.keep_share}
        return {self.data_dir: 1.0} if isinstance(self.data_dir, str) else self.data_dir

    @property
    def warmup(self) -> int:
        return round(self.warmup_fraction * self.max_steps) if self.warmup_steps is None else self.warmup_steps


# The keys that decide a data folder's bytes: which text goes in, and how a tokenizer is trained on it.
CORPUS_KEYS = ("val_fraction", "corpus_format", "text_field", "max_docs", "max_tokens", "max_doc_tokens", "split_seed")
LATER_CORPUS_KEYS = ("separator", "quoting", "dedup")  # which a folder of the first release does not record
TOKENIZER_KEYS = (
    "tokenizer_kind",
    "vocab_size",
    "min_frequency",
    "special_tokens",
    "lowercase",
    "nfc",
    "tokenizer_docs",
    "tokenizer_mb",
)
DATA_KEYS = ("corpus", "val_corpus", "tokenizer", "eos_token", *CORPUS_KEYS, *LATER_CORPUS_KEYS, *TOKENIZER_KEYS)


def warn_of_idle_flags(cfg: Config) -> None:
    """A config file may hold keys that a run has no use for. A flag was meant to do something."""
    for keys, is_idle, reason in (
        (("lora_alpha", "lora_dropout", "lora_targets"), not cfg.lora_rank, "without lora_rank, every weight trains"),
        (("tokenizer", *TOKENIZER_KEYS), cfg.init_from, "init_from brings its own tokenizer"),
        (("keep_share",), not cfg.keep_corpus, "there is no keep_corpus"),
        (("noise_rate",), not cfg.denoises, "objective=causal corrupts nothing"),
        (("mean_span",), cfg.objective not in ("bart", "t5"), "it is for bart and t5"),
        (("embedding_dim",), cfg.objective != "albert", "it is for albert"),
        (("generator_fraction", "detection_weight"), cfg.objective != "electra", "it is for electra"),
    ):
        if is_idle and (idle := [f"--{key}" for key in keys if key in cfg.flags]):
            say(f"warning: ignoring {', '.join(idle)}: {reason}")


def load_config(argv: list[str], usage: str | None = None) -> Config:
    return parse_with_file(Config, argv, usage)
