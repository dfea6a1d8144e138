"""What a run on conversations starts from: its base, or a copy of that with rows for ChatML's tokens."""

from pathlib import Path

from chat.template import default_template, for_chat
from common.errors import UserError, say
from common.model_folder import WEIGHT_FILES, find_model, weights_digest
from common.ownership import not_ours, record_in
from common.storage import draft_of, locked, publish_draft, start_draft, write_json
from config import Config
from pretrained.hf_config import read_shape
from pretrained.models import Inheritance, save_extended_model
from tokenizer import Tokenizer, model_tokenizer
from tokens.data_folder import DataFolder


def check_fits_data(tokenizer: Tokenizer, cfg: Config) -> None:
    for folder in map(DataFolder, cfg.data_dirs):
        if folder.is_chat and default_template(folder.tokenizer) != default_template(tokenizer):
            raise UserError(
                f"{folder.path} was rendered with another chat template than {cfg.init_from}'s. "
                "Prepare it again in a new --data_dir."
            )


def base_for_chat(cfg: Config) -> str:
    """The copy lies in out_dir, where LoRA's checkpoints and adapter can refer to it as to any base."""
    own = model_tokenizer(cfg.init_from, cfg.eos_token)
    check_fits_data(chatting := for_chat(own), cfg)
    source, copy = find_model(cfg.init_from, WEIGHT_FILES), Path(cfg.out_dir) / "base"
    n_needed = 1 + max(
        chatting.vocab[token] for token in chatting.special_tokens if token in str(chatting.chat_template)
    )
    if cfg.show or (chatting.vocab_size == own.vocab_size and n_needed <= read_shape(source).vocab_size):
        return cfg.init_from
    record = {"base": cfg.init_from, "base_digest": weights_digest(source)}
    with locked(Path(cfg.out_dir), wait=False):
        if not copy.exists():
            start_draft(copy)
            save_extended_model(cfg.init_from, own, chatting, draft_of(copy), None)
            Inheritance(cfg.init_from, cfg.eos_token).pass_on(draft_of(copy))
            write_json(draft_of(copy) / "extension.json", record)
            publish_draft(copy)
            say(f"{cfg.init_from} lacks ChatML's tokens, so the run starts from {copy}, which has rows for them")
    if "base_digest" not in (found := record_in(copy / "extension.json")):
        raise not_ours(copy, "out_dir")
    if found["base_digest"] != record["base_digest"]:
        raise UserError(
            f"{cfg.out_dir} holds a run from other weights than {cfg.init_from}'s. Choose another --out_dir."
        )
    return str(copy)
