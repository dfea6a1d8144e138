"""Every setting of tokenizer.py, prepare.py, train.py and bench.py, with one line of help each."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from os.path import expanduser
from typing import Any, ClassVar, Literal

from nanospark.common.cli import ROOT
from nanospark.common.errors import UserError, run_script
from nanospark.common.settings import OneOrMore, Settings, checked, read_config_file, setting, split_flags
from nanospark.common.storage import differences

CorpusFormat = Literal["auto", "file", "docu_text", "docu_json", "sent_text", "sent_json", "chat"]
Quoting = Literal["auto", "csv", "none"]
ObjectiveName = Literal["causal", "bert", "roberta", "albert", "electra", "bart", "t5", "ul2"]
# The tokens that a denoising objective puts around a window of text, such as [CLS] and [SEP].
FRAMING_TOKENS = {"bert": 3, "roberta": 2, "albert": 3, "electra": 2, "bart": 1, "t5": 1, "ul2": 2}
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head")
# The fields of ModelConfig that a stock model has.
STOCK_FIELDS = {"vocab_size", "dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim", "seq_len", "qk_norm"}
STOCK_FIELDS |= {"tie_embeddings", "rope_theta", "norm_eps", "n_experts", "experts_per_token", "expert_dim", "family"}
STOCK_FIELDS |= {"shared_dim", "dense_layers", "renormalize", "rope_scaling", "qkv_bias", "no_rope_layers", "window"}
STOCK_FIELDS |= {"first_new_token"}
MODEL_OPTIONS: dict[str, Any] = {}  # the fields that a fork has added, with their defaults


def with_model_options(cls: Any) -> Any:
    """Give a key to each field that a fork has added to ModelConfig. Only such a fork waits for torch's import."""
    source = (ROOT / "model.py").read_text(encoding="utf-8")
    definition: Any = next(node for node in ast.parse(source).body if getattr(node, "name", "") == "ModelConfig")
    lines = {ast.unparse(node.target): node.lineno for node in definition.body if isinstance(node, ast.AnnAssign)}
    if lines.keys() <= STOCK_FIELDS:
        return cls
    from model import ModelConfig

    for option in (field for field in fields(ModelConfig) if field.name not in STOCK_FIELDS):
        MODEL_OPTIONS[option.name] = option.default
        if option.name not in cls.__annotations__:
            comment = source.split("\n")[lines[option.name] - 1].partition("  # ")[2]
            section = "Options that this fork has added to model.py" if len(MODEL_OPTIONS) == 1 else ""
            cls.__annotations__[option.name] = option.type
            setattr(cls, option.name, setting(option.default, comment, section=section))
    return cls


@dataclass(frozen=True)
@with_model_options
class Config(Settings):
    MAIN_KEYS: ClassVar[tuple[str, ...]] = ("corpus", "budget_minutes", "data_dir", "out_dir", "init_from")
    MAIN_KEYS += ("max_steps", "batch_size", "lr", "dry_run", "show")

    corpus: OneOrMore = setting(
        "",
        "training text: a file, folder, glob, or hub data set as owner/name[:subset[:split]]; may be repeated",
        section="Data",
    )
    exclude: OneOrMore = setting(
        (),
        "leave out part of a folder or glob: a path or a gitignore pattern; may be repeated; !PATTERN reads one again",
    )
    val_corpus: str = setting(
        "", "validation text; by default the corpus's own validation files, or val_fraction of it"
    )
    keep_corpus: str = setting("", "text that a pretrained model should not forget; it is mixed into the training data")
    keep_share: float = setting(0.25, "share of the training sequences that come from keep_corpus", 0.001, 0.999)
    val_fraction: float = setting(
        0.05, "share of the text held out for validation; the default is up to doubled for a small corpus", 1e-9, 0.9
    )
    corpus_format: CorpusFormat = setting(
        "auto", "docu_*: a document per line; sent_*: a sentence per line or list item; chat: conversations"
    )
    text_field: str = setting("text", "the column or JSON key that holds the text")
    separator: str = setting("", "a string that separates documents, in place of markers such as <|endoftext|>")
    quoting: Quoting = setting(
        "auto", "in a CSV or TSV, csv: quotation marks enclose cells; none: they are ordinary text"
    )
    dedup: bool = setting(False, "drop documents that exactly repeat an earlier one")
    max_docs: int | None = setting(None, "read at most this many documents of the corpus", 1)
    max_tokens: int | None = setting(
        None, "stop reading the corpus before the training split exceeds this many tokens", 2
    )
    max_doc_tokens: int | None = setting(None, "truncate each document to this many tokens, including its EOS", 2)
    split_seed: int = setting(0, "seed of the validation split and of the tokenizer's training sample", 0, 2**63 - 1)
    workers: int | None = setting(None, "number of threads that tokenize; None uses every core", 1, 1024)
    engine: Literal["auto", "tokenizers", "tiktoken", "gigatoken"] = setting("auto", "the library that tokenizes")
    data_dir: str | dict[str, float] = setting(
        "data/default", "folder for the tokenized corpus, by default named after it; {path: weight} mixes several"
    )
    pack: bool = setting(True, "concatenate documents to fill each sequence; False puts one document in each")
    shift_windows: bool = setting(False, "cut packed text into sequences at a new offset in each epoch")
    pad_multiple: int = setting(64, "with pack=False, right-pad sequences to a multiple of this length", 1, 2**24)

    tokenizer: str = setting(
        "", "a tokenizer.json, folder, hub id or tiktoken:NAME; without it, a new one is trained", section="Tokenizer"
    )
    eos_token: str = setting("", "the token that ends a document, if the tokenizer does not name one")
    tokenizer_kind: Literal["bpe", "wordpiece", "unigram"] = setting("bpe", "the kind of tokenizer to train")
    vocab_size: int = setting(4096, "size of the vocabulary to train, including special tokens", 8, 2**24)
    min_frequency: int = setting(2, "BPE and WordPiece merge only pairs that occur at least this often", 1)
    special_tokens: tuple[str, ...] = setting((), "special tokens to reserve; an EOS is added if none is among them")
    lowercase: bool = setting(False, "train a tokenizer that lowercases text; accents are kept")
    nfc: bool = setting(
        False, "train a tokenizer that normalises text to Unicode NFC; llama.cpp does not, so avoid it for a GGUF"
    )
    split_pattern: Literal["marks", "gpt2"] = setting(
        "marks", "how a new BPE splits words: marks keeps combining marks inside them, and gpt2 is GPT-2's pattern"
    )
    tokenizer_docs: int = setting(50_000, "train the tokenizer on at most this many documents", 1)
    tokenizer_mb: float = setting(300.0, "train the tokenizer on at most this many megabytes", 0.001)

    dim: int = setting(256, "hidden size, the width of the residual stream", 2, 2**16, section="Model")
    n_layers: int = setting(6, "number of transformer blocks", 1, 1024)
    n_heads: int = setting(8, "number of attention (query) heads", 1, 1024)
    n_kv_heads: int | None = setting(None, "number of key and value heads; defaults to n_heads", 1, 1024)
    ffn_dim: int = setting(512, "hidden size of the SwiGLU feed-forward", 1, 2**20)
    seq_len: int = setting(512, "context length in tokens", 2, 2**24)
    tie_embeddings: bool = setting(True, "share one weight matrix between the embedding and the output head")
    rope_theta: float = setting(10_000.0, "base of the RoPE frequencies; with init_from, only a flag changes it", 1)
    norm_eps: float = setting(1e-6, "epsilon of RMSNorm", 1e-12)
    qk_norm: bool = setting(False, "apply RMSNorm to each head's queries and keys; the model is then saved as a Qwen3")
    vocab_multiple: int = setting(1, "pad the embedding to a multiple of this many rows; 64 is fast on a GPU", 1, 2**16)
    init_std: float = setting(0.02, "standard deviation of the initial weight matrices", 0)
    embedding_std: float | None = setting(
        None, "standard deviation of the initial embedding; defaults to init_std", 1e-9
    )
    zero_init_outputs: bool = setting(False, "initialise each block's o_proj and down_proj to zero")
    alternate_signs: bool = setting(
        False, "initialise the final norm to -1, 1, -1, ..., so that a tied head does not start by predicting its input"
    )

    n_experts: int = setting(
        0, "number of experts in each block; 0 is a dense model", 0, 4096, section="Mixture of experts"
    )
    experts_per_token: int = setting(2, "number of experts that the router sends each token to (top-k)", 1)
    expert_dim: int | None = setting(None, "hidden size of an expert; defaults to ffn_dim", 1, 2**20)
    n_shared_experts: int = setting(0, "number of extra experts that every token passes through", 0, 1024)
    dense_layers: tuple[int, ...] = setting((), "layers, counted from 0, that keep a dense feed-forward")
    renormalize: bool | None = setting(
        None, "scale a token's expert weights to sum to 1; by default, unless top-k is 1"
    )
    balance_coef: float = setting(0.01, "weight of the load-balancing loss", 0)
    z_coef: float = setting(0.001, "weight of the router's z-loss", 0)
    capacity_factor: float | None = setting(
        None, "an expert takes at most this multiple of its even share of tokens; None drops no token", 0.01, 4096
    )
    adaptive_capacity: bool = setting(False, "adjust capacity_factor to the drop rate every log_every steps")
    max_drop_rate: float = setting(
        0.01, "adaptive_capacity raises the capacity when more than this share is dropped", 0, 1
    )

    lora_rank: int = setting(
        0, "freeze the init_from model and train adapters of this rank; 0 trains every weight", 0, 2**14, section="LoRA"
    )
    lora_alpha: float | None = setting(
        None, "scale LoRA's update by lora_alpha / lora_rank; defaults to 2 x lora_rank", 1e-9
    )
    lora_dropout: float = setting(0.0, "dropout on the inputs of the LoRA adapters", 0, 0.99)
    lora_targets: tuple[str, ...] = setting(LORA_TARGETS, "the modules that get a LoRA adapter")

    objective: ObjectiveName = setting(
        "causal", "causal predicts the next token; the others denoise", section="Objective"
    )
    noise_rate: float | None = setting(None, "share of tokens to corrupt; defaults to 0.15, or 0.3 for bart", 0.001, 1)
    mean_span: float = setting(3.0, "mean length in tokens of a corrupted span, for bart and t5", 1, 2**24)
    embedding_dim: int | None = setting(None, "width of albert's embedding table; defaults to dim / 4", 1, 2**16)
    generator_fraction: float = setting(0.25, "width of electra's generator, as a share of dim", 0.01, 1)
    detection_weight: float = setting(50.0, "weight of electra's replaced-token detection loss", 0)

    optimizer: Literal["adamw", "muon"] = setting(
        "adamw", "with muon, Muon trains the blocks' matrices and AdamW the rest", section="Optimizer and schedule"
    )
    lr: float = setting(1e-3, "peak learning rate of AdamW; with init_from, the default suits that model", 0)
    lr_scale: float = setting(1.0, "multiplies all learning rates: lr, embedding_lr and muon_lr", 0)
    lr_width: int | None = setting(
        None, "if dim exceeds this, multiply all learning rates by lr_width / dim (not with LoRA)", 1
    )
    embedding_lr: float | None = setting(
        None, "peak learning rate of the embedding (with LoRA, also of the head); defaults to lr", 0
    )
    betas: tuple[float, float] = setting((0.9, 0.999), "betas of AdamW")
    weight_decay: float = setting(0.1, "weight decay of AdamW; norms and biases get none", 0)
    muon_lr: float = setting(0.02, "peak learning rate of Muon", 0)
    muon_momentum: float = setting(0.95, "momentum of Muon", 0, 0.999)
    muon_weight_decay: float = setting(0.0, "weight decay of Muon", 0)
    muon_bf16: bool = setting(False, "in a bf16 run, also run Muon's Newton-Schulz iteration in bf16")
    dropout: float = setting(0.0, "dropout on the embeddings and on each attention and feed-forward output", 0, 0.99)
    input_noise: float = setting(0.0, "replace this share of the input tokens with random ones, in training", 0, 0.99)
    sampled_softmax: int = setting(
        0, "train with a softmax over this many sampled tokens, which is faster for a small model; 0 uses all", 0, 2**16
    )
    grad_clip: float = setting(1.0, "clip the gradient norm to this; 0 turns clipping off", 0)
    schedule: Literal["cosine", "wsd"] = setting(
        "cosine", "learning rate schedule; wsd is warm-up, constant, linear decay"
    )
    warmup_steps: int | None = setting(None, "steps of linear warm-up; defaults to warmup_fraction x max_steps", 0)
    warmup_fraction: float = setting(
        0.05, "length of the warm-up as a share of max_steps, unless warmup_steps is given", 0, 1
    )
    cooldown_fraction: float = setting(
        0.6, "with schedule=wsd, length of the linear decay as a share of max_steps", 0, 1
    )

    out_dir: str = setting(
        "out/default",
        "folder for the checkpoints, the log and the final model, by default named after the corpus",
        section="Run",
    )
    init_from: str = setting("", "start from this pretrained model (a folder or hub id), and use its tokenizer")
    branch_from: str = setting("", "start a new run from this checkpoint, with its optimizer state and data position")
    budget_minutes: float | None = setting(
        None,
        "train for this many minutes; chooses the steps and, for a new causal model, its size and recipe",
        0.01,
        10**6,
    )
    params: int | None = setting(
        None, "train a model of about this many parameters; every key that you leave out is chosen to fit", 1000, 10**11
    )
    max_steps: int = setting(1000, "number of optimizer steps", 1)
    epochs: float | None = setting(None, "set max_steps so that the run reads its data this many times", 1e-9)
    batch_size: int = setting(32, "sequences per optimizer step, summed over all GPUs", 1, 2**24)
    seed: int = setting(0, "seed of the initial weights and of the order of the data", 0, 2**32 - 1)
    dry_run: bool = setting(False, "print the files to read and the run's size, time and memory, and write nothing")
    hardware: str = setting(
        "", "with dry_run or prepare.py: plan for these GPUs, such as 8xH100, and not for this machine"
    )
    show: int = setting(0, "print this many training sequences as the model sees them, and exit", 0, 10_000)
    corpus_tokens: int | None = setting(None, "approximate size of the corpus, for a dry run before it is prepared", 1)
    new_tokens: int = setting(0, "with dry_run: how many of vocab_size are tokens that extend.py will add", 0)

    device: Literal["auto", "cuda", "mps", "xla", "cpu"] = setting(
        "auto", "where to train; xla is a TPU", section="Speed and memory"
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting(
        "auto", "autocast dtype of matmuls; auto picks the fastest"
    )
    bf16_residual: bool = setting(True, "on a GPU in bf16, keep the residual stream of a new dense LLaMA in bf16 too")
    micro_batch_size: int | None = setting(
        None, "sequences per forward pass; by default, what fits in memory or a CPU's cache", 1
    )
    compile: bool = setting(True, "use torch.compile; on MPS it is off unless you give this key")
    cuda_graphs: bool | None = setting(
        None, "replay each step as a CUDA graph; by default on one NVIDIA GPU, unless lengths vary"
    )
    activation_checkpointing: bool = setting(
        False, "recompute each block in the backward pass, to save memory; turned on if a row would not fit"
    )
    fsdp: bool = setting(False, "shard weights, gradients and optimizer state over the GPUs")
    timeout_minutes: float = setting(10.0, "how long a process waits for the others before it gives up", 0.01, 10**6)
    peak_tflops: float | None = setting(
        None, "peak TFLOP/s of one device, to report MFU on a device that we don't know", 0
    )

    log_every: int = setting(10, "log the training loss every this many steps", 1, section="Logging and saving")
    eval_every: int = setting(500, "compute the validation loss every this many steps; with 0, only at the end", 0)
    eval_tokens: int | None = setting(None, "evaluate on at most this many tokens, except at the last step", 1)
    eval_tasks: OneOrMore = setting((), "tasks to score at each evaluation, as for score.py's --task; may be repeated")
    eval_task_items: int = setting(
        200, "score at most this many items of each of eval_tasks, or of each subject of mmlu or blimp", 1
    )
    save_every: int = setting(1000, "save a checkpoint every this many steps; 0 turns this off", 0)
    save_every_minutes: float = setting(15.0, "save a checkpoint every this many minutes; 0 turns this off", 0)
    keep_checkpoints: int = setting(3, "number of recent checkpoints to keep, in addition to the best one", 1)
    final: Literal["last", "best"] = setting(
        "best", "which weights go into out_dir/final: the last, or those with the lowest validation loss"
    )
    keep_every: int = setting(0, "every this many steps, save a checkpoint that is never deleted; 0 turns this off", 0)
    stop_at_step: int | None = setting(None, "save and exit at this step; the schedule still runs to max_steps", 1)
    max_minutes: float | None = setting(None, "save and exit after this many minutes; the same command resumes", 0)
    tensorboard: bool = setting(False, "also log to TensorBoard, in out_dir/tensorboard")
    wandb: bool = setting(False, "also log to Weights & Biases")
    wandb_project: str = setting("nanospark", "name of the Weights & Biases project")
    sample_tokens: int = setting(0, "at each evaluation, and when the run ends, print a sample of this many tokens", 0)
    sample_prompt: str = setting("", "prompt of the sample that sample_tokens prints")

    # These are not keys. resolve() works them out, in nanospark/training/resolve.py.
    model_config: Any = None  # the ModelConfig of model.py
    data_size: Any = None  # the vocabulary and the tokens of the data; in a dry run, perhaps an estimate
    size: Any = None  # a dict of its parameters and its FLOPs per token, for run.json
    micro_batch: int = 1  # micro_batch_size if that is given, and otherwise what fits
    asked: dict[str, Any] | None = None  # precision and cuda_graphs before they were settled, for the run's records
    device_memory: int = 0  # in bytes, of the smallest device of any rank
    lacks_bf16: bool = False  # the GPU of some rank is slow at it
    compile_validation: bool = False
    peak_tokens_per_s: float | None = None  # at an MFU of 100%
    new_rope_theta: float | None = None  # in place of the init_from model's
    kept_for: str = ""  # while keep_corpus is prepared, with no init_from: the model that will train on it
    inherited: dict[str, Any] | None = None  # the keys that init_from decides: its run's recipe, or the rates
    plan_keys: frozenset[str] = frozenset()  # the keys that the run's plan.py lists
    timing: Any = None  # how long each part of the run should take, where that is needed
    budget: Any = None  # set if the clock ends the run, and not max_steps

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | (self.asked or {})

    def values_of(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}

    def __post_init__(self) -> None:
        if self.keep_corpus and not isinstance(self.data_dir, str):
            raise UserError("keep_corpus can't be combined with a mixture of folders. Give a single --data_dir.")
        if self.plans and self.branch_from:
            raise UserError("branch_from can't be combined with budget_minutes or params. Give --max_steps instead.")
        if self.params and not self.plans_model:
            raise UserError("params plans a causal model from scratch. Leave it out, or give --budget_minutes.")
        if not self.plans:
            self.check_shape()
        if self.n_experts and self.experts_per_token > self.n_experts:
            raise UserError(f"experts_per_token={self.experts_per_token} is more than n_experts={self.n_experts}.")
        if self.adaptive_capacity and not self.capacity_factor:
            raise UserError("adaptive_capacity needs a capacity_factor to start from, such as --capacity_factor=1.25.")
        if 0 < self.sampled_softmax < 16:
            raise UserError("sampled_softmax is a number of tokens, such as 1024. It must be 0, or at least 16.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"betas must be at least 0 and below 1, not {self.betas}.")
        if not self.data_dirs or min(self.data_dirs.values()) <= 0:
            raise UserError(f"data_dir needs at least one folder, and weights above 0, not {self.data_dir}.")
        if self.cuda_graphs and self.fsdp:
            raise UserError("cuda_graphs does not work with fsdp. Leave one out.")
        if self.lora_rank:
            self.check_lora()
        if self.objective != "causal":
            self.check_denoising()
        if self.device == "xla":
            self.check_xla()

    def check_shape(self) -> None:
        if self.dim % (2 * self.n_heads):
            raise UserError(
                f"dim={self.dim} must be a multiple of 2 x n_heads={self.n_heads}: RoPE rotates pairs of channels."
            )
        if self.n_heads % (self.n_kv_heads or 1):
            raise UserError(f"n_heads={self.n_heads} must be a multiple of n_kv_heads={self.n_kv_heads}.")

    def check_xla(self) -> None:
        unsupported = ["lora_rank", "activation_checkpointing", "adaptive_capacity", "cuda_graphs"]
        unsupported += ["sampled_softmax", "dropout", "input_noise"]
        found = [key for key in (*unsupported, "budget_minutes", "params") if getattr(self, key)]
        if found:
            raise UserError(f"{found[0]} does not work with device=xla. Leave it out.")
        if self.precision == "fp16":
            raise UserError("precision=fp16 does not work with device=xla. Use bf16.")
        if not self.pack and self.objective == "causal" and self.pad_multiple < self.seq_len:
            raise UserError(
                f"device=xla recompiles for every length, so pack=False needs --pad_multiple={self.seq_len}."
            )

    def check_denoising(self) -> None:
        unsupported = ["lora_rank", "n_experts", "qk_norm", "sampled_softmax", "dropout", "input_noise"]
        unsupported += ["shift_windows"] if self.device == "xla" else ["shift_windows", "fsdp"]
        found = [key for key in unsupported if getattr(self, key)]
        if found:
            raise UserError(f"{found[0]} works only with objective=causal, not {self.objective}. Leave it out.")
        if self.objective == "ul2" and (self.noise_rate or self.mean_span != Config.mean_span):
            raise UserError(
                "ul2 has its own noise rates and span lengths: see UL2_MIXTURE in nanospark/objectives/denoise/."
            )
        if self.window < 2:
            raise UserError(
                f"objective={self.objective} needs a seq_len of {FRAMING_TOKENS[self.objective] + 2} or more."
            )

    def check_lora(self) -> None:
        if not self.init_from and not self.dry_run:
            raise UserError("lora_rank adapts a pretrained model. Name one with --init_from.")
        if self.sampled_softmax:
            raise UserError("LoRA does not work with sampled_softmax. Leave it out.")
        if self.fsdp:
            raise UserError("LoRA does not work with fsdp. Leave it out: several ranks then use DDP.")
        if not self.lora_targets or not set(self.lora_targets) <= set(LORA_TARGETS):
            raise UserError(f"lora_targets must be some of {', '.join(LORA_TARGETS)}, not {list(self.lora_targets)}.")

    @property
    def corpora(self) -> tuple[str, ...]:
        return (self.corpus,) if isinstance(self.corpus, str) else self.corpus

    @property
    def corpus_name(self) -> str:
        return ", ".join(self.corpora)

    @property
    def plans(self) -> bool:
        return bool(self.budget_minutes or self.params)

    @property
    def plans_model(self) -> bool:
        """Whether a plan may choose the model and the optimizer too, and not only the number of steps."""
        return not self.init_from and self.objective == "causal"

    @property
    def is_model_planned(self) -> bool:
        return self.plans and self.plans_model

    @property
    def has_decoder(self) -> bool:
        return self.objective in ("causal", "bart", "t5", "ul2")

    @property
    def window(self) -> int:
        """Tokens of text in a row, without the framing tokens of a denoising objective."""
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


# The keys that decide a data folder's bytes: which text goes in, and how a tokenizer is trained on it.
CORPUS_KEYS = ("val_fraction", "corpus_format", "text_field", "max_docs", "max_tokens", "max_doc_tokens", "split_seed")
LATER_CORPUS_KEYS = ("separator", "quoting", "dedup")  # older data folders do not record these
TOKENIZER_KEYS: tuple[str, ...] = ("tokenizer_kind", "vocab_size", "min_frequency", "special_tokens", "lowercase")
TOKENIZER_KEYS += ("nfc", "split_pattern", "tokenizer_docs", "tokenizer_mb")
DATA_KEYS: tuple[str, ...] = ("corpus", "exclude", "val_corpus", "tokenizer", "eos_token")
DATA_KEYS += CORPUS_KEYS + LATER_CORPUS_KEYS + TOKENIZER_KEYS
# In a config file that names a corpus, these describe that corpus, and so they don't apply to another --corpus.
LAYOUT_KEYS = ("corpus_format", "text_field", "separator", "quoting")
OWN_CORPUS_KEYS = ("val_corpus", "val_fraction", "max_docs", "max_tokens", "corpus_tokens", *LAYOUT_KEYS)
PLANNED_DATA_KEYS = ("vocab_size", "val_fraction", "max_tokens")
TEXT_KEYS = CORPUS_KEYS + LATER_CORPUS_KEYS


def changed_settings(recorded: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Compare with a data folder's or a tokenizer's settings. One from elsewhere records none, and matches any."""
    unrecorded = Config().values_of(LATER_CORPUS_KEYS) | {"split_pattern": "gpt2"}  # what older releases did
    return differences(unrecorded | recorded, wanted) if recorded else []


class Given(dict[str, Any]):
    """The keys that a command sets: those of its config file, overridden by its flags."""

    def __init__(self, in_file: dict[str, Any], flags: dict[str, Any], argv: Sequence[str] = ()) -> None:
        super().__init__(in_file | flags)
        self.in_file, self.flags, self.argv = in_file, flags, list(argv)

    def without_file_keys(self, *keys: str) -> "Given":
        return Given({key: value for key, value in self.in_file.items() if key not in keys}, self.flags, self.argv)


def read_given(argv: list[str], usage: str | None = None, schema: Any = Config) -> Given:
    """Read an optional config file and the flags, and check their values. It looks at no other file."""
    files, flags = split_flags(schema, argv, usage)
    if len(files) > 1:
        raise UserError(f"expected one config file, but got also {files[1]!r}. Quote a glob or a path with spaces.")
    in_file = read_config_file(schema, files[0]) if files else {}
    keys = checked(schema, in_file | flags)
    for key in keys.keys() & {"data_dir", "out_dir"}:  # a shell does not expand the ~ in --key=~/x
        path = keys[key]
        keys[key] = expanduser(path) if isinstance(path, str) else {expanduser(each): path[each] for each in path}
    in_file |= {key: keys[key] for key in keys if key not in flags}
    given = Given(in_file, {key: keys[key] for key in flags}, argv)

    # A flag also overrides what the config file says of the same thing in another key.
    if "max_steps" in flags:
        if flags.get("epochs"):
            raise UserError("--epochs and --max_steps both set the length of the run. Leave one out.")
        given = given.without_file_keys("epochs")
    if flags.get("budget_minutes"):
        given = given.without_file_keys("max_steps", "epochs")
    if "corpus" in flags or "max_docs" in flags:
        given = given.without_file_keys("corpus_tokens")

    cfg = schema(**given)  # this checks that the keys go together
    if "dim" in given and "n_heads" in given:  # which no plan can mend
        cfg.check_shape()
    return given


def load_config(argv: list[str], usage: str | None = None, schema: Any = Config) -> Any:
    """The command's keys and the defaults of the others, with nothing resolved."""
    return schema(**read_given(argv, usage, schema))


def read_command_line(usage: str | None, schema: Any = Config) -> Given:
    """`read_given` for a script, which exits with a short message on a mistake."""
    return run_script(lambda argv: read_given(argv, usage, schema), exit_after=False)
