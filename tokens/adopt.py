"""Make a data folder of bare train.bin and val.bin files, such as nanoGPT's, without changing them."""

from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError
from common.ownership import not_ours
from common.storage import write_file, write_json
from tokenizer import Tokenizer, check_free_for_tokenizer
from tokens.data_folder import COUNTS, DTYPES, OFFSET, SPLITS, dtype_name, make_meta
from tokens.report import report_on_tokens


def adopt(folder: Path, tokenizer: Tokenizer) -> None:
    scanned = {split: scan(folder / f"{split}.bin", tokenizer) for split in SPLITS}
    indexes = {folder / f"{split}.docs": ends.astype(OFFSET).tobytes() for split, (_, ends) in scanned.items()}
    for path, content in indexes.items():
        if path.exists() and path.read_bytes() != content:
            raise not_ours(path, "data_dir")
    if not (folder / "tokenizer.json").exists():
        check_free_for_tokenizer(folder)
        tokenizer.save(folder)
    for path, content in indexes.items():
        write_file(path, content)
    origin: dict[str, Any] = {
        "corpus": "adopted .bin files",
        "sources": {"corpus": "adopted .bin files"},
        "settings": {},
    }
    origin["report"] = report_on_tokens(folder, DTYPES[dtype_name(tokenizer)], tokenizer)
    write_json(
        folder / "meta.json", make_meta(folder, tokenizer, {split: scanned[split][0] for split in SPLITS}, origin)
    )


def scan(path: Path, tokenizer: Tokenizer) -> tuple[dict[str, int], np.ndarray]:
    """A file's counts, and where its documents end."""
    dtype = DTYPES[dtype_name(tokenizer)]
    size = path.stat().st_size if path.exists() else 0
    if size == 0 or size % dtype.itemsize:
        raise UserError(f"{path} is missing, empty or not made of whole {dtype.name} ids, so it can't be adopted.")
    ends, n_tokens, n_bytes = [], 0, 0
    with path.open("rb") as file:
        while len(ids := np.fromfile(file, dtype, count=2**22)):
            if ids.max() >= tokenizer.vocab_size:
                raise UserError(
                    f"{path} holds id {ids.max()}, past this tokenizer's {tokenizer.vocab_size:,} tokens. "
                    "Name the right one."
                )
            ends.append(n_tokens + np.flatnonzero(ids == tokenizer.eos_id) + 1)
            n_tokens, n_bytes = n_tokens + len(ids), n_bytes + int(tokenizer.token_bytes[ids].sum())
    all_ends = np.union1d(np.concatenate(ends), [n_tokens])  # the last document may have no EOS
    return dict(zip(COUNTS, (len(all_ends), n_tokens, n_bytes, 0), strict=True)), all_ends
