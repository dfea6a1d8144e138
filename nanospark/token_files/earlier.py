"""Keep held-out text held out, when a model goes on training after its corpus has changed.

The split is drawn by the size and the pieces of the corpus, so a changed corpus gets another one. We correct that in
the token files, by comparing them with the data folders that the init_from model was trained on.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from nanospark.common.errors import UserError, say
from nanospark.common.storage import expand, is_run_record, record_in
from nanospark.token_files.data_folder import DTYPES, DataFolder
from nanospark.token_files.leaks import Leaks
from nanospark.token_files.writer import BinWriter


def earlier_folders(model: str, seen: tuple[dict[str, Any], ...] = ()) -> list[DataFolder]:
    """The data of the run that wrote `model`, and of the runs that it started from."""
    path = expand(model).absolute()
    places = [path, *path.parents[:2]]  # it may be RUN/final or RUN/checkpoints/step_N
    records = (record_in(place / "run.json") for place in places if path.exists() or path.name == "best")
    # final/ has a run.json too, with a `progress` and without the paths.
    run = next((each for each in records if is_run_record(each) and "progress" not in each), None)
    if not model or not run or run in seen:
        return []
    folders, data_dir = [], run["config"]["data_dir"]
    for name in [data_dir] if isinstance(data_dir, str) else data_dir:
        with suppress(UserError):
            folder = DataFolder(name)
            if folder.identity() in str(run["identity"]["data"]):
                folders.append(folder)
                continue
        say(f"warning: {name} no longer holds the data of {model}, so the validation text may be text that it has seen")
    return folders + earlier_folders(run["config"].get("init_from", ""), (*seen, run))


def keep_held_out(writer: BinWriter, earlier: list[DataFolder], seq_len: int) -> None:
    """Move what was held out earlier to the validation split, and then what was trained on to the training split."""
    for source, target in (("train", "val"), ("val", "train")):
        for folder in comparable(earlier, DTYPES[writer.dtype], "answers" in writer.counts["val"]):
            writer.sync_files()
            leaks = Leaks(writer.draft, writer.tokenizer, {target: folder.path})
            starts, ends = leaks.copies_in(source, folder.is_chat)
            needed = seq_len if source == "val" else leaks.size("train") / 2  # one row, or most of the text
            if len(starts) and leaks.size(source) - (ends - starts).sum() > needed:
                writer.move(leaks, source, target, starts, ends)


def comparable(earlier: list[DataFolder], dtype: np.dtype, is_chat: bool) -> list[DataFolder]:
    return [folder for folder in earlier if (folder.dtype, folder.is_chat) == (dtype, is_chat)]


def warn_if_trained_on(folder: DataFolder, earlier: list[DataFolder]) -> None:
    """For validation text that we may not move: the user chose it, or there is no other, or its folder is finished."""
    for other in comparable(earlier, folder.dtype, folder.is_chat):
        if other.identity() == folder.identity():
            continue
        leaks = Leaks(folder.path, other.tokenizer, {"train": other.path})
        starts, ends = leaks.copies_in("val", other.is_chat)
        share = (ends - starts).sum() / leaks.size("val")
        if share > 0.02:
            say(
                f"warning: the init_from model has trained on {share:.0%} of the validation text, in {other.path}, "
                "so its loss will look better than it is. Give a --val_corpus that it has not seen."
            )
