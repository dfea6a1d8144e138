"""Next-token prediction on conversations: the loss covers only the assistant's turns, and a row holds several."""

import bisect
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import Config
from data import IGNORE, N_SHAPES, NO_SAMPLE, Batch, Counts, Dataset, Windows
from fused import packed_mask
from lora import train_token_row
from model import Llama, ModelConfig
from moe import Routing
from nanospark.common.errors import UserError, say
from nanospark.common.model_folder import (
    WEIGHT_FILES,
    find_model,
    is_unfinished,
    splits_of,
    weights_digest,
    write_splits,
)
from nanospark.common.storage import draft_of, locked, not_ours, publish_draft, record_in, start_draft, write_json
from nanospark.common.tokenizer_files import Tokenizer, model_tokenizer
from nanospark.model_files.extending import Inheritance, save_extended_model
from nanospark.model_files.hf_config import read_model_config
from nanospark.objectives.causal import Objective, recorded_identity
from nanospark.token_files.chat_template import Template, default_template, for_chat
from nanospark.token_files.data_folder import OFFSET, DataFolder

SCORED_MULTIPLE = 64  # the number of scored tokens is padded to this, so that fewer shapes occur


class ChatRows(NamedTuple):
    tokens: np.ndarray  # (rows, width), as in Rows
    lengths: np.ndarray
    is_start: np.ndarray  # (rows, width) 1 where a conversation begins
    scored: np.ndarray  # (rows, width) 1 in the assistant's turns


def best_fit(lengths: np.ndarray, width: int) -> list[list[int]]:
    """Pack items into rows of `width`: the longest first, each into the fullest row that has room.

    >>> best_fit(np.array([2, 5, 3, 6]), 8)
    [[3, 0], [1, 2]]
    """
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the keys of with_room, sorted
    for number in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[number])
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            rows.append([])
            row, room = rows[-1], width
        else:
            room = rooms[place]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[place]
        row.append(number)
        if room - length not in with_room:
            bisect.insort(rooms, room - length)
        with_room.setdefault(room - length, []).append(row)
    return rows


@functools.lru_cache(maxsize=8)  # planning a run and training it both open the data
def packed_rows(lengths: bytes, width: int) -> list[list[int]]:
    return best_fit(np.frombuffer(lengths, np.int64), width)


class ConversationWindows(Windows):
    """A conversation ends with its last answer that fits: half an answer would teach a model not to stop."""

    scores_all_text = False

    def __init__(self, folder: DataFolder, split: str, seq_len: int, pack: bool) -> None:
        super().__init__(folder, split, seq_len, keep_tail=True)
        ends = folder.document_ends(split)
        self.edges = np.fromfile(folder.path / f"{split}.answers", OFFSET).astype(np.int64)  # start, end, start, ...
        starts, stops = np.concatenate([[0], ends[:-1]]), np.concatenate([[0], self.edges[1::2]])
        whole, cut = (stops[np.searchsorted(stops, end, side="right") - 1] for end in (ends, starts + self.width))
        lengths = np.minimum(whole, cut) - starts
        self.starts, self.lengths = starts[lengths > 0], lengths[lengths > 0]
        self.n_cut, self.n_left_out = int(((cut < whole) & (lengths > 0)).sum()), int((lengths <= 0).sum())
        if not len(self.starts):
            source = f"the {split} split of {folder.meta['corpus']}"
            raise UserError(f"no conversation of {source} has an answer within {seq_len=}. Raise it.")
        if pack:
            self.rows = packed_rows(self.lengths.tobytes(), self.width)
        else:
            self.rows = [[number] for number in range(len(self.starts))]
        self.count = len(self.rows)

    def describe(self) -> str:
        return (
            f"{self.folder.path}/{self.split}.bin: {len(self.starts):,} conversations fill "
            f"{self.lengths.sum() / self.count / self.width:.0%} of {self.count:,} rows; {self.n_cut:,} are cut at a "
            f"turn, and {self.n_left_out:,} more are left out, whose first answer ends past seq_len={self.seq_len}"
        )

    def read(self, windows: np.ndarray) -> ChatRows:
        tokens, is_start, scored = np.zeros((3, len(windows), self.width), dtype=np.int64)
        lengths, dtype = np.zeros(len(windows), dtype=np.int64), self.folder.dtype
        for row, window in enumerate(windows.tolist()):
            for number in self.rows[window] if window != NO_SAMPLE else ():
                start, length, at = int(self.starts[number]), int(self.lengths[number]), lengths[row]
                content = os.pread(self.file.fileno(), length * dtype.itemsize, start * dtype.itemsize)
                tokens[row, at : at + length] = np.frombuffer(content, dtype)
                scored[row, at : at + length] = np.searchsorted(self.edges, start + np.arange(length), "right") % 2
                is_start[row, at], lengths[row] = 1, at + length
        return ChatRows(tokens, lengths, is_start, scored)

    def n_scored_bytes(self) -> int:
        rows = (self.read(np.array([window])) for window in range(self.count))
        return sum(int(self.folder.tokenizer.token_bytes[row.tokens[row.scored > 0]].sum()) for row in rows)


class TextAmongConversations(Windows):
    """A folder of plain text that is mixed with conversations."""

    def read(self, windows: np.ndarray) -> ChatRows:
        tokens, lengths = super().read(windows)
        return ChatRows(tokens, lengths, np.zeros_like(tokens), (np.arange(self.width) < lengths[:, None]) * 1)


class ChatDataset(Dataset):
    scores_every_token = False
    rows_are_padded = True
    n_targets_vary = True

    def windows(self, folder: DataFolder, split: str) -> Windows:
        if self.cfg.device == "xla":
            raise UserError("conversations do not work with device=xla, because their batches vary in shape.")
        if not folder.is_chat:
            return TextAmongConversations(folder, split, self.cfg.seq_len, keep_tail=split == "val")
        if folder.tokenizer.chat_template != self.tokenizer.chat_template:
            raise UserError(f"{folder.path} and another folder have different chat templates, so they can't be mixed.")
        return ConversationWindows(folder, split, self.cfg.seq_len, self.cfg.pack)

    def make_batch(self, rows: ChatRows, like: Sequence[ChatRows] = ()) -> Batch:
        """We list the scored positions here, on the host, so that the loop never waits for the GPU to count them."""
        batch = super().make_batch(rows, like)
        width, is_real = batch["inputs"].size(1), batch["targets"] != IGNORE
        targets = batch["targets"].masked_fill(torch.from_numpy(rows.scored[:, 1 : width + 1] == 0), IGNORE)
        places = torch.from_numpy(np.flatnonzero(targets.numpy() != IGNORE))
        multiple = math.ceil(targets.numel() / N_SHAPES) if like else SCORED_MULTIPLE
        most = max(1, *(int(part.scored[:, 1:].sum()) for part in like or [rows]))
        padding = (0, math.ceil(most / multiple) * multiple - len(places))
        batch |= {"targets": targets, "is_real": is_real, "scored_places": F.pad(places, padding)}
        batch["scored_targets"] = F.pad(targets.flatten()[places], padding, value=IGNORE)
        return batch | ({"is_start": torch.from_numpy(rows.is_start[:, :width] > 0)} if self.cfg.pack else {})

    def count(self, batch: Batch) -> Counts:
        return {"tokens": int(np.count_nonzero(batch["is_real"].numpy())), "loss": super().count(batch)["tokens"]}

    def describe(self) -> list[str]:
        chats = [windows for windows in self.train + self.val if isinstance(windows, ConversationWindows)]
        if self.train:
            return [windows.describe() for windows in chats]
        n_cut = chats[0].n_cut + chats[0].n_left_out  # for score.py
        warning = f"warning: {n_cut:,} conversations are cut at a turn, or left out, to fit {self.cfg.seq_len:,} tokens"
        return [warning] if n_cut else []


class ChatLlama(Llama):
    def forward(self, **batch: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        routing = Routing(batch["is_real"]) if self.training and self.config.n_experts else None
        # Positions keep counting across the conversations of a row, which is harmless: RoPE sees only distances.
        mask = packed_mask(batch["is_start"]) if "is_start" in batch else None
        hidden = self.hidden_states(batch["inputs"], mask, routing=routing)
        scored = hidden.flatten(0, 1).index_select(0, batch["scored_places"])  # (N, D): only these get logits
        return self.summed_losses(scored, batch["scored_targets"], routing)


class ChatObjective(Objective):
    dataset = ChatDataset
    model_class = ChatLlama
    tuning_note = "It was tuned to chat"

    def construct(self, cfg: Config, config: ModelConfig) -> Any:
        model, token = super().construct(cfg, config), end_row(cfg, config)
        if token is not None:
            train_token_row(model, token)
        return model

    def identity(self, cfg: Config) -> dict[str, Any]:
        token = end_row(cfg, cfg.model_config)
        return {} if token is None else {"end_row": token}

    def base_tokenizer(self, cfg: Config, of_data: Tokenizer) -> Tokenizer:
        return for_chat(super().base_tokenizer(cfg, of_data))

    def losses_of_loaded(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return ChatLlama.forward(model, **batch)  # it loads as a plain Llama

    def prepare_base(self, cfg: Config) -> str:
        """A base that lacks ChatML's tokens is copied to out_dir/base with rows for them, and we train the copy."""
        name = cfg.init_from
        base = model_tokenizer(name, cfg.eos_token)
        chat = for_chat(base)
        for folder in map(DataFolder, cfg.data_dirs):
            if folder.is_chat and default_template(folder.tokenizer) != default_template(chat):
                raise UserError(
                    f"{folder.path} was rendered with another chat template than {name}'s. Use a new --data_dir."
                )
        source, copy = find_model(name, WEIGHT_FILES), Path(cfg.out_dir) / "base"
        n_needed = 1 + max(chat.vocab[token] for token in chat.special_tokens if token in str(chat.chat_template))
        if cfg.show or (chat.vocab_size == base.vocab_size and n_needed <= read_model_config(source).vocab_size):
            return name
        record = {"base": name, "base_digest": weights_digest(source)}
        with locked(Path(cfg.out_dir), wait=False):
            if not copy.exists():
                start_draft(copy)
                save_extended_model(name, base, chat, draft_of(copy), None)
                Inheritance(name, cfg.eos_token).pass_on(draft_of(copy))
                write_splits(draft_of(copy), splits_of(name))
                write_json(draft_of(copy) / "extension.json", record)
                publish_draft(copy)
                say(f"{name} lacks ChatML's tokens, so the run starts from {copy}, which has rows for them")
        found = record_in(copy / "extension.json")
        if "base_digest" not in found:
            raise not_ours(copy, "out_dir")
        is_resumed = found["base"] == name and is_unfinished(Path(cfg.out_dir))  # then the base may have changed since
        if found["base_digest"] != record["base_digest"] and not is_resumed:
            raise UserError(f"{cfg.out_dir} holds a run from other weights than {name}'s. Choose another --out_dir.")
        return str(copy)


def end_row(cfg: Config, config: ModelConfig) -> int | None:
    """The end-of-turn token, if LoRA leaves its row frozen. A base that never trained it couldn't learn to stop."""
    if not cfg.lora_rank or "lm_head" in cfg.lora_targets:
        return None
    earlier = recorded_identity(cfg)
    if earlier and "end_row" not in earlier:
        return None  # a run that started without this row resumes without it
    tokenizer = next(folder.tokenizer for folder in map(DataFolder, cfg.data_dirs) if folder.is_chat)
    token = tokenizer.vocab[Template(tokenizer).end_of_turn]
    return token if token < config.vocab_size - config.n_new_tokens else None
