"""Make a data folder out of existing train.bin and val.bin files, such as nanoGPT's."""

from pathlib import Path

import numpy as np

from config import Config, Given
from nanospark.common.errors import UserError, say
from nanospark.common.storage import not_ours, write_file, write_json
from nanospark.common.tokenizer_files import Tokenizer, check_free_for_tokenizer, save_tokenizer
from nanospark.token_files.data_folder import COUNTS, DTYPES, OFFSET, SPLITS, DataFolder, dtype_name, make_meta
from nanospark.token_files.leaks import Leaks
from nanospark.token_files.report import report_on_tokens, say_report, unknown_tokens


def adopt_bare_files(cfg: Config, given: Given, folder: Path, named: Tokenizer | None) -> None:
    if not named or "corpus" in given.flags:
        raise UserError(
            f"{folder} holds .bin files but no meta.json. To adopt them, name their --tokenizer and no --corpus; "
            "to prepare new data, choose another --data_dir."
        )
    has_tokenizer = (folder / "tokenizer.json").exists()
    adopt(folder, save_tokenizer(named, folder, cfg.eos_token) if has_tokenizer else named)
    adopted = DataFolder(folder)
    say(f"using {adopted.describe()}")
    say_report(adopted.meta["report"])


def adopt(folder: Path, tokenizer: Tokenizer) -> None:
    """Add the indexes, the tokenizer and meta.json to a folder's train.bin and val.bin, which are not changed."""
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
    counts, name = {split: scanned[split][0] for split in SPLITS}, "adopted .bin files"
    report = report_on_tokens(folder, tokenizer, Leaks(folder, tokenizer).n_shared_tokens() / counts["val"]["tokens"])
    report["warnings"] += unknown_tokens(folder, tokenizer)
    origin = {"corpus": name, "sources": {"corpus": name}, "settings": {}, "report": report}
    write_json(folder / "meta.json", make_meta(folder, tokenizer, counts, origin))


def scan(path: Path, tokenizer: Tokenizer) -> tuple[dict[str, int], np.ndarray]:
    """Count the documents, tokens and bytes of a .bin file, and find where each document ends."""
    dtype = DTYPES[dtype_name(tokenizer)]
    size = path.stat().st_size if path.exists() else 0
    if size == 0 or size % dtype.itemsize:
        raise UserError(f"{path} is missing, empty or not made of whole {dtype.name} ids, so it can't be adopted.")
    ends, n_tokens, n_bytes = [], 0, 0
    with path.open("rb") as file:
        while len(ids := np.fromfile(file, dtype, count=2**22)):
            if ids.max() >= tokenizer.vocab_size:
                raise UserError(
                    f"{path} holds id {ids.max()}, but this tokenizer has only {tokenizer.vocab_size:,} tokens. "
                    "Name the tokenizer that encoded it."
                )
            ends.append(n_tokens + np.flatnonzero(ids == tokenizer.eos_id) + 1)
            n_tokens, n_bytes = n_tokens + len(ids), n_bytes + int(tokenizer.token_bytes[ids].sum())
    all_ends = np.union1d(np.concatenate(ends), [n_tokens])  # the last document may have no EOS
    return dict(zip(COUNTS, (len(all_ends), n_tokens, n_bytes, 0), strict=True)), all_ends
