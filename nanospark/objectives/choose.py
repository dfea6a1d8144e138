"""Pick a run's objective."""

from pathlib import Path

from config import Config
from nanospark.common.storage import expand
from nanospark.objectives.causal import Objective
from nanospark.objectives.chat import ChatObjective
from nanospark.token_files.data_folder import holds_conversations
from tokenizer import load_tokenizer


def objective_for(cfg: Config, vocab_size: int | None = None) -> Objective:
    """The only place in training that asks which objective this is."""
    if cfg.objective != "causal":
        from nanospark.objectives.denoise.objectives import Denoiser

        return Denoiser(cfg, vocab_size)
    return (ChatObjective if holds_conversations(cfg.data_dirs) else Objective)(cfg, vocab_size)


def vocab_size_without_download(cfg: Config) -> int:
    """The size of the tokenizer if it is on this disk, and otherwise the vocab_size key."""
    for name in (cfg.tokenizer, str(Path(next(iter(cfg.data_dirs))) / "tokenizer.json")):
        if name and expand(name).exists():
            return load_tokenizer(name, cfg.eos_token).vocab_size
    return cfg.vocab_size
