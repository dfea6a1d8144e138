"""For fine-tuning, keep_corpus is a second corpus that the model should not forget. It goes into data_dir/keep."""

from dataclasses import replace

from config import DATA_KEYS, Config, Given
from nanospark.token_files.data_folder import DataFolder

MIN_KEPT_TOKENS = 1_000_000


def for_kept_text(cfg: Config, given: Given, main: DataFolder) -> tuple[Config, Given]:
    """The command that prepares keep_corpus. It reads as many tokens as the main corpus has, so a stream ends too."""
    flags = {key: value for key, value in given.flags.items() if key not in DATA_KEYS}
    if "keep_corpus" in flags:
        flags["corpus"] = cfg.keep_corpus
    cfg = replace(
        cfg,
        corpus=cfg.keep_corpus,
        corpus_format="auto" if cfg.corpus_format == "chat" else cfg.corpus_format,
        val_corpus="",
        keep_corpus="",
        data_dir=str(main.path / "keep"),
        tokenizer=str(main.path),
        init_from="",
        kept_for=cfg.init_from,
        lora_rank=0,
        max_docs=None,
        max_tokens=max(main.meta["train"]["tokens"], MIN_KEPT_TOKENS),
    )
    return cfg, Given(dict(given), flags, given.argv).without_file_keys("max_tokens")
