"""Copy the rows of metrics.jsonl to TensorBoard and Weights & Biases. A tracker that fails never stops a run."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import first_line, require_extra, say
from common.storage import write_file
from config import Config


def check_trackers(cfg: Config) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(cfg, name):
            require_extra(name, name)


def scalars(value: Any, name: str = "") -> dict[str, float]:
    """A row with its lists and dicts spelled out.

    >>> scalars({"loss": 2.0, "grad_norm": None, "drop_rate": [0.1, 0.2]})
    {'loss': 2.0, 'drop_rate/0': 0.1, 'drop_rate/1': 0.2}
    """
    if not isinstance(value, dict | list):
        return {} if value is None else {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in scalars(part, f"{name}/{key}" if name else str(key)).items()}


class TensorBoard:
    def __init__(self, cfg: Config, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(Path(cfg.out_dir) / "tensorboard"), purge_step=first_step + 1, flush_secs=10)

    def log(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, row["step"])

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, cfg: Config, first_step: int) -> None:
        import wandb

        out_dir = Path(cfg.out_dir).resolve()
        if not (id_file := out_dir / "wandb_id").exists():  # so that a resumed run is the same run there
            write_file(id_file, uuid.uuid4().hex[:12].encode())
        self.run = wandb.init(
            project=cfg.wandb_project,
            name=out_dir.name,
            id=id_file.read_text(),
            resume="allow",
            dir=out_dir,
            config=cfg.as_dict(),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self.run.define_metric("*", step_metric="step")  # its own counter could not go back to a checkpoint

    def log(self, row: dict[str, float]) -> None:
        self.run.log(row)

    def close(self) -> None:
        self.run.finish()


class Trackers:
    def __init__(self, cfg: Config, first_step: int, is_rank0: bool) -> None:
        self.active: dict[str, Any] = {}
        for name, kind in (("tensorboard", TensorBoard), ("wandb", WeightsAndBiases)):
            if is_rank0 and getattr(cfg, name):
                self.active[name] = kind
        self.for_each(lambda kind: kind(cfg, first_step))

    def for_each(self, action: Callable[[Any], Any]) -> None:
        """What `action` returns, if anything, takes the tracker's place."""
        for name, tracker in list(self.active.items()):
            try:
                self.active[name] = action(tracker) or tracker
            except Exception as error:
                say(f"warning: {name} failed, and the run goes on without it ({first_line(error)})")
                del self.active[name]

    def log(self, row: dict[str, Any]) -> None:
        self.for_each(lambda tracker: tracker.log(scalars(row)))

    def close(self) -> None:
        self.for_each(lambda tracker: tracker.close())
