"""Copy the rows of metrics.jsonl to TensorBoard and Weights & Biases."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config import Config
from nanospark.common.errors import first_line, say
from nanospark.common.storage import scalars, write_file


class TensorBoard:
    def __init__(self, cfg: Config, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(Path(cfg.out_dir) / "tensorboard"), purge_step=first_step + 1, flush_secs=10)
        self.close = self.writer.close

    def log(self, row: dict[str, float]) -> None:
        for name in row.keys() - {"step"}:
            self.writer.add_scalar(name, row[name], row["step"])


class WeightsAndBiases:
    def __init__(self, cfg: Config, first_step: int) -> None:
        import wandb

        out_dir = Path(cfg.out_dir).resolve()
        id_file = out_dir / "wandb_id"
        if not id_file.exists():  # so that a resumed run continues the same W&B run
            write_file(id_file, uuid.uuid4().hex[:12].encode())
        run = wandb.init(
            project=cfg.wandb_project,
            name=out_dir.name,
            id=id_file.read_text(),
            resume="allow",
            dir=out_dir,
            config=cfg.as_dict(),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        run.define_metric("*", step_metric="step")  # W&B's own step counter can't go back to a checkpoint
        self.log, self.close = run.log, run.finish


class Trackers:
    """A tracker that fails never stops the run."""

    def __init__(self, cfg: Config, first_step: int) -> None:
        self.active: dict[str, Any] = {}
        for name, tracker_class in (("tensorboard", TensorBoard), ("wandb", WeightsAndBiases)):
            if getattr(cfg, name):
                with self.drop_on_error(name):
                    self.active[name] = tracker_class(cfg, first_step)

    @contextmanager
    def drop_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"warning: {name} failed, and the run goes on without it ({first_line(error)})")
            self.active.pop(name, None)

    def log(self, row: dict[str, Any]) -> None:
        for name, tracker in list(self.active.items()):
            with self.drop_on_error(name):
                tracker.log(scalars(row))

    def close(self) -> None:
        for name, tracker in list(self.active.items()):
            with self.drop_on_error(name):
                tracker.close()
