"""Open a prepared data folder, and check that its files are complete.

train.bin, val.bin    token ids, little-endian, with no header
SPLIT.docs            uint64: where each document ends, in tokens
SPLIT.sentences       uint64: where each sentence starts, if the corpus marks sentences
SPLIT.answers         uint64: where each of the assistant's turns starts and ends, if the documents are conversations
meta.json             written last, so its presence means that the folder is finished
"""

import copy
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nanospark.common.errors import UserError, say
from nanospark.common.storage import FORMAT_VERSIONS, check_version, read_json, record_in
from nanospark.common.tokenizer_files import Tokenizer, load_tokenizer

SPLITS = ("train", "val")
DTYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
OFFSET = np.dtype("<u8")
COUNTS = ("documents", "tokens", "bytes", "sentences")


def dtype_name(tokenizer: Tokenizer) -> str:
    """The narrowest type that holds every token id."""
    return "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"


def file_sizes(split: str, counts: dict[str, int], dtype: str) -> dict[str, int]:
    """The size in bytes that each of a split's files must have."""
    return {
        f"{split}.bin": counts["tokens"] * DTYPES[dtype].itemsize,
        f"{split}.docs": counts["documents"] * OFFSET.itemsize,
        f"{split}.sentences": counts["sentences"] * OFFSET.itemsize,
    } | ({f"{split}.answers": 2 * counts["answers"] * OFFSET.itemsize} if "answers" in counts else {})


def holds_conversations(paths: Iterable[str]) -> bool:
    return any("answers" in record_in(Path(path) / "meta.json").get("train", ()) for path in paths)


def make_meta(
    bins: Path, tokenizer: Tokenizer, counts: dict[str, dict[str, int]], origin: dict[str, Any]
) -> dict[str, Any]:
    """meta.json for the .bin files in the folder `bins`."""
    splits = {}
    for split in SPLITS:
        with (bins / f"{split}.bin").open("rb") as file:
            splits[split] = counts[split] | {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    return {
        "format_version": FORMAT_VERSIONS["data folder"],
        "dtype": dtype_name(tokenizer),
        "vocab_size": tokenizer.vocab_size,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "eos_token": tokenizer.roles["eos_token"],
        **splits,
        **origin,
    }


class DataFolder:
    """A finished folder. Opening it checks the files against meta.json, and reads no tokens."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not (self.path / "meta.json").is_file():
            raise UserError(f"{path} is not a prepared data folder: it has no meta.json. Run prepare.py for it.")
        self.meta = read_json(self.path / "meta.json")
        check_version(self.meta, "data folder", self.path / "meta.json")
        try:
            self.dtype = DTYPES[self.meta["dtype"]]
            sizes = [
                size for split in SPLITS for size in file_sizes(split, self.meta[split], self.meta["dtype"]).items()
            ]
            self.tokenizer = load_tokenizer(self.path, self.meta["eos_token"])
        except KeyError as key:
            raise UserError(
                f"{path}/meta.json is damaged or not from nanospark: it lacks {key}. Prepare the folder again."
            ) from None
        for name, expected in sizes:
            found = (self.path / name).stat().st_size if (self.path / name).exists() else 0
            if found != expected:
                raise UserError(
                    f"{path}/{name} has {found:,} bytes, but meta.json says {expected:,}. Copy or prepare it again."
                )
        self.is_chat = "answers" in self.meta["train"]
        if self.tokenizer.fingerprint != self.meta["tokenizer_fingerprint"]:
            raise UserError(
                f"{path}/tokenizer.json is not the tokenizer that encoded this data: the fingerprints differ."
            )

    def document_ends(self, split: str) -> np.ndarray:
        """(documents,) the offset in SPLIT.bin, in tokens, at which each document ends."""
        return np.fromfile(self.path / f"{split}.docs", OFFSET, self.meta[split]["documents"]).astype(np.int64)

    def with_first_val_documents(self, limit: int | None) -> "DataFolder":
        """The folder as if its validation split ended after this many documents."""
        if not limit or limit >= self.meta["val"]["documents"]:
            return self
        n_tokens = int(self.document_ends("val")[limit - 1])
        n_bytes = int(self.tokenizer.token_bytes[np.fromfile(self.path / "val.bin", self.dtype, n_tokens)].sum())
        part = copy.copy(self)
        part.meta = self.meta | {"val": self.meta["val"] | {"documents": limit, "tokens": n_tokens, "bytes": n_bytes}}
        return part

    def identity(self) -> str:
        """A hash of the tokens, so that a run still resumes after its data folder has moved."""
        return "-".join(self.meta[split]["sha256"][:12] for split in SPLITS)

    def describe(self) -> str:
        train, val = self.meta["train"]["tokens"], self.meta["val"]["tokens"]
        return f"{self.path}: {train:,} training and {val:,} validation tokens, from {self.meta['corpus']}"


def say_warnings(report: dict[str, Any], where: str = "") -> None:
    for warning in report.get("warnings", []):
        say(f"warning: {where}{warning}")
