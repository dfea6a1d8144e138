"""Rows of whole conversations. Each token knows its conversation, and whether it is scored."""

import bisect
import os
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from config import Config
from tokens.data_folder import OFFSET, DataFolder
from tokens.windows import NO_SAMPLE, Windows


class ChatRows(NamedTuple):
    tokens: np.ndarray  # (rows, width), as in Rows
    lengths: np.ndarray
    firsts: np.ndarray  # (rows, width) 1 where a conversation begins
    scored: np.ndarray  # (rows, width) 1 in the assistant's turns


def best_fit(lengths: np.ndarray, width: int) -> list[list[int]]:
    """Longest first, each into the fullest row that has room.

    >>> best_fit(np.array([2, 5, 3, 6]), 8)
    [[3, 0], [1, 2]]
    """
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the keys of with_room, sorted
    for number in np.argsort(-lengths, kind="stable").tolist():
        if (place := bisect.bisect_left(rooms, length := int(lengths[number]))) == len(rooms):
            rows.append([])
            row, room = rows[-1], width
        else:
            row = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del with_room[room], rooms[place]
        row.append(number)
        if room - length not in with_room:
            bisect.insort(rooms, room - length)
        with_room.setdefault(room - length, []).append(row)
    return rows


class ConversationWindows(Windows):
    """A conversation ends with its last answer that fits: half an answer would teach a model not to stop."""

    def __init__(self, folder: DataFolder, split: str, seq_len: int, pack: bool) -> None:
        super().__init__(folder, split, seq_len, keep_tail=True)
        ends = np.fromfile(folder.path / f"{split}.docs", OFFSET).astype(np.int64)
        self.edges = np.fromfile(folder.path / f"{split}.answers", OFFSET).astype(np.int64)  # start, end, start, ...
        starts, stops = np.concatenate([[0], ends[:-1]]), np.concatenate([[0], self.edges[1::2]])
        whole, cut = (stops[np.searchsorted(stops, end, side="right") - 1] for end in (ends, starts + self.width))
        lengths = np.minimum(whole, cut) - starts
        self.starts, self.lengths = starts[lengths > 0], lengths[lengths > 0]
        self.n_cut, self.n_left_out = int(((cut < whole) & (lengths > 0)).sum()), int((lengths <= 0).sum())
        if not len(self.starts):
            raise UserError(f"no conversation of {folder.path}/{split}.bin has an answer within {seq_len=}. Raise it.")
        self.rows = best_fit(self.lengths, self.width) if pack else [[number] for number in range(len(self.starts))]
        self.count = len(self.rows)

    def describe(self) -> str:
        return (
            f"{self.folder.path}/{self.split}.bin: {len(self.starts):,} conversations fill "
            f"{self.lengths.sum() / self.count / self.width:.0%} of {self.count:,} rows; {self.n_cut:,} are cut at a "
            f"turn, and {self.n_left_out:,} more are left out, whose first answer ends past seq_len={self.seq_len}"
        )

    def read(self, windows: np.ndarray) -> ChatRows:
        tokens, firsts, scored = np.zeros((3, len(windows), self.width), dtype=np.int64)
        lengths, dtype = np.zeros(len(windows), dtype=np.int64), self.folder.dtype
        for row, window in enumerate(windows.tolist()):
            for number in self.rows[window] if window != NO_SAMPLE else ():
                start, length, at = int(self.starts[number]), int(self.lengths[number]), lengths[row]
                content = os.pread(self.file.fileno(), length * dtype.itemsize, start * dtype.itemsize)
                tokens[row, at : at + length] = np.frombuffer(content, dtype)
                scored[row, at : at + length] = np.searchsorted(self.edges, start + np.arange(length), "right") % 2
                firsts[row, at], lengths[row] = 1, at + length
        return ChatRows(tokens, lengths, firsts, scored)


class TextAmongConversations(Windows):
    def read(self, windows: np.ndarray) -> ChatRows:
        tokens, lengths = super().read(windows)
        return ChatRows(tokens, lengths, np.zeros_like(tokens), (np.arange(self.width) < lengths[:, None]) * 1)


def chat_windows(folder: DataFolder, split: str, cfg: Config) -> Windows:
    """For each folder of a run that has conversations in any."""
    if folder.is_chat:
        return ConversationWindows(folder, split, cfg.seq_len, cfg.pack)
    return TextAmongConversations(folder, split, cfg.seq_len, keep_tail=split == "val")
