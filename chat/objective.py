"""The next-token loss on the assistant's turns alone, in rows that hold several conversations."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from config import Config
from model import Batch, Counts, Llama, Objective, Sums
from moe import Routing
from runtime.attention import own_part_mask
from runtime.loss import IGNORE

PLACES_MULTIPLE = 64


class ChatObjective(Objective):
    def __init__(self, model: Llama, cfg: Config) -> None:
        super().__init__(model, cfg)
        self.head_loss.chunk_loss.register_forward_pre_hook(compile_for_any_length)

    def make_batch(self, rows: Any) -> Batch:
        """The scored places are found here, on the host, so that the device never has to say how many they are."""
        batch = super().make_batch(rows)
        width, is_real = batch["inputs"].size(1), batch["targets"] != IGNORE
        targets = batch["targets"].masked_fill(torch.from_numpy(rows.scored[:, 1 : width + 1] == 0), IGNORE)
        places = torch.from_numpy(np.flatnonzero(targets.numpy() != IGNORE))
        padding = (0, -len(places) % PLACES_MULTIPLE if len(places) else PLACES_MULTIPLE)
        return batch | {
            "targets": targets,
            "is_real": is_real,
            "firsts": torch.from_numpy(rows.firsts[:, :width] > 0),
            "scored_places": F.pad(places, padding),
            "scored_targets": F.pad(targets.flatten()[places], padding, value=IGNORE),
        }

    def count(self, batch: Batch) -> Counts:
        counts = super().count(batch)
        return dict.fromkeys(counts, int(np.count_nonzero(batch["is_real"].numpy()))) | {"loss": counts["loss"]}

    def forward(self, batch: Batch) -> Sums:
        routing = Routing(batch["is_real"]) if self.training and self.model.shape.n_experts else None
        # Positions run on through a row, which changes nothing: RoPE sees only distances.
        mask = own_part_mask(batch["firsts"]) if self.cfg.pack else None
        hidden = self.model.hidden_states(batch["inputs"], mask, routing=routing)
        scored = hidden.flatten(0, 1).index_select(0, batch["scored_places"])  # (N, D): no other token gets logits
        sums = {"loss": self.summed_loss(scored, batch["scored_targets"])}
        return sums | routing.sums() if routing else sums


def compile_for_any_length(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
    for tensor in arguments[:2]:  # the logits and the targets of a chunk
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
