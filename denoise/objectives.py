"""The denoising objectives: the models that turn a batch into summed losses, and how they are built and saved.

`loss` and `accuracy` always refer to predicting tokens. Other terms have a prefix, such as `sop_` (sentence order).
Shapes: B batch, T time, N tokens, D dim, V vocabulary.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.model_folder import TRAINED
from config import Config
from denoise.batches import MODE_PREFIXES, DenoisingDataset, n_targets
from denoise.folders import save_denoiser, trainable_weights
from denoise.models import Encoder, Seq2Seq, Seq2SeqBlock
from fused import chunked_loss
from lora import trainable
from model import IGNORE, Block, ModelConfig
from objective import Objective
from pretrained.forks import check_same_code
from pretrained.hf_config import read_config, read_denoiser_config
from pretrained.weights import NamedTensors, fill, write_tensors

Sums = dict[str, Tensor]


class Predictions(NamedTuple):
    total: Tensor  # the summed loss, and the only field with a gradient
    losses: Tensor  # this and the next two have the shape of the targets
    hits: Tensor
    samples: Tensor


def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For (N, D) hidden states and a (V, D) head: each token's loss, whether it was predicted, and the logits."""
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.float(), targets, reduction="none"), logits.argmax(dim=-1) == targets, logits.detach()


def sample(logits: Tensor, draws: Tensor, allowed: Tensor) -> Tensor:
    """The id at which each row's cumulative probability, over the `allowed` ids, reaches its draw.

    >>> sample(torch.zeros(3, 4), torch.tensor([0.1, 0.5, 1.0]), torch.tensor([False, True, True, True]))
    tensor([1, 2, 3])
    """
    cumulative = logits[:, : len(allowed)].float().masked_fill(~allowed, -torch.inf).softmax(dim=1).cumsum(dim=1)
    return (cumulative < draws[:, None] * cumulative[:, -1:]).sum(dim=1).clamp(max=len(allowed) - 1)


def predict(
    loss_fn: Callable[..., Any],
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    draws: Tensor | None = None,
    allowed: Tensor | None = None,
) -> Predictions:
    """Run `token_losses` in chunks. Given a draw between 0 and 1 for each target, also sample a token there."""
    chunks = []

    def chunk_loss(x: Tensor, some_targets: Tensor, some_draws: Tensor | None = None) -> Tensor:
        losses, hits, logits = loss_fn(x, weight, some_targets)
        samples = some_targets if some_draws is None or allowed is None else sample(logits, some_draws, allowed)
        chunks.append((losses.detach(), hits, samples))
        return losses.sum()

    per_token = [tensor.flatten() for tensor in (targets, draws) if tensor is not None]
    total = chunked_loss(chunk_loss, [weight], len(weight), hidden.flatten(0, -2), *per_token)
    return Predictions(total, *(torch.cat(parts).view_as(targets) for parts in zip(*chunks, strict=True)))


def at_positions(hidden: Tensor, positions: Tensor) -> Tensor:
    """(B, T, D) and (B, N) to (B, N, D)."""
    return hidden.gather(1, positions[..., None].expand(-1, -1, hidden.size(2)))


def binary_sums(name: str, logits: Tensor, labels: Tensor, scored: Tensor) -> Sums:
    losses = F.binary_cross_entropy_with_logits(logits.float(), labels.float(), reduction="none")
    return {f"{name}_loss": (losses * scored).sum(), f"{name}_accuracy": (((logits > 0) == labels) & scored).sum()}


class MaskedLM(Encoder):
    """RoBERTa predicts masked tokens. BERT and ALBERT also predict whether two segments were swapped."""

    def forward(self, **batch: Tensor) -> Sums:  # type: ignore[override]
        hidden = self.encode(batch["inputs"], batch["lengths"])
        predicted = predict(self.loss, *self.head_factors(at_positions(hidden, batch["places"])), batch["targets"])
        sums = {"loss": predicted.total, "accuracy": predicted.hits.sum()}
        if "swapped" in batch:
            order = self.classifier(hidden[:, 0])[:, 0]  # from the first token, [CLS]
            sums |= binary_sums("sop", order, batch["swapped"] == 1, batch["swapped"] != IGNORE)
        return sums


class Electra(Encoder):
    """A small generator fills in the masks, and this model detects which tokens were replaced."""

    def corrupt(self, batch: dict[str, Tensor]) -> tuple[Tensor, Sums]:
        """Replace the masked tokens with the generator's samples. No gradient flows through the samples."""
        places, targets, originals = batch["places"], batch["targets"], batch["originals"]
        hidden = at_positions(self.generator.encode(batch["inputs"], batch["lengths"]), places)
        predicted = predict(self.loss, *self.generator.head_factors(hidden), targets, batch["draws"], batch["may_draw"])
        # An unused entry of `places` points at the first token, and puts the original back there.
        samples = torch.where(targets != IGNORE, predicted.samples, originals.gather(1, places))
        return originals.scatter(1, places, samples), {"loss": predicted.total, "accuracy": predicted.hits.sum()}

    def forward(self, **batch: Tensor) -> Sums:  # type: ignore[override]
        corrupted, sums = self.corrupt(batch)
        replaced = corrupted != batch["originals"]  # a sample that equals the original counts as not replaced
        logits = self.classifier(self.encode(corrupted, batch["lengths"]))[..., 0]
        return sums | binary_sums("detection", logits, replaced, batch["judged"]) | {"replaced_share": replaced.sum()}


class Seq2SeqLM(Seq2Seq):
    """BART, T5 and UL2: the decoder generates the text that was removed from the encoder's input."""

    loss: Callable[..., Any]

    def forward(self, **batch: Tensor) -> Sums:  # type: ignore[override]
        memory = self.encode(batch["inputs"], batch["lengths"])
        hidden = self.decode(batch["decoder_inputs"], memory, batch["lengths"])
        predicted = predict(self.loss, hidden, self.head.weight, batch["targets"])
        sums = {"loss": predicted.total, "accuracy": predicted.hits.sum()}
        for column, prefix in enumerate(MODE_PREFIXES if "modes" in batch else ()):
            mine = batch["modes"][:, column, None]
            sums[f"{prefix}loss"] = (predicted.losses * mine).sum()
            sums[f"{prefix}accuracy"] = (predicted.hits & mine).sum()
        return sums


class Denoiser(Objective):
    """What all denoising objectives have in common. A subclass supplies `build` and `dummy_loss`."""

    dataset_class, supports_cuda_graphs, masked_share = DenoisingDataset, False, 0.0

    def __init__(self, cfg: Config, vocab_size: int | None = None) -> None:
        super().__init__(cfg, vocab_size)
        self.lengths_vary = self.n_targets_vary = False  # every row is padded to seq_len

    def build(self, config: ModelConfig) -> Any:
        raise NotImplementedError

    def read_base_config(self, folder: Path) -> ModelConfig:
        if (objective := read_config(folder)[1]) != self.cfg.objective:
            raise UserError(f"{folder} has objective={objective}, so it can't continue with {self.cfg.objective}.")
        return read_denoiser_config(folder)

    def check_base(self) -> None:
        deque(self.starting_weights(self.meta_model), maxlen=0)

    def new_model(self) -> Any:
        with torch.device("meta"):
            model = self.build(self.model_config)
        model.loss = token_losses  # an attribute, so that train.py can compile it
        for module in model.modules():
            if isinstance(module, Encoder | Seq2Seq):
                module.activation_checkpointing = self.cfg.activation_checkpointing
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, Block | Seq2SeqBlock)]

    def starting_weights(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        random = self.random_weights(model)
        return trainable_weights(model, self.cfg.init_from, random) if self.cfg.init_from else random

    def random_weights(self, model: nn.Module, **overrides: Any) -> Iterator[tuple[str, Tensor]]:
        cfg, generator = self.cfg, torch.Generator().manual_seed(self.cfg.seed + 1)
        # An encoder-decoder has a norm after each projection, which would undo a zero there. We zero that norm instead.
        zero_norms = cfg.zero_init_outputs and cfg.has_decoder
        for name, value in super().random_weights(model, zero_init_outputs=cfg.zero_init_outputs and not zero_norms):
            if name.endswith(".widen"):  # so that the factorised embedding has the same scale as its table
                value = torch.randn(value.shape, generator=generator) * len(value) ** -0.5
            yield name, torch.zeros_like(value) if zero_norms and ".post_" in name else value

    def init_weights(self, model: Any) -> None:
        fill(dict(model.named_parameters()), self.starting_weights(model))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {key: getattr(self.cfg, key) for key in ("embedding_dim", "generator_fraction")}

    def save(self, model: Any, weights: NamedTensors, folder: Path, is_final: bool) -> None:
        save_denoiser(model, self.tokenizer, self.cfg, folder)
        if not is_final:  # the model folder has shared and factorised weights expanded, so a resume needs the originals
            write_tensors(folder / TRAINED, trainable(model))

    def check_checkpoint_code(self, folder: Path) -> None:
        check_same_code(folder, Seq2Seq if self.cfg.has_decoder else Encoder, self.meta_model.config)

    def checkpoint_weights(self) -> int:
        return 2 * super().checkpoint_weights()

    def rough_flops_per_token(self) -> float:
        return self.count_flops()

    def describe_row(self, row: dict[str, np.ndarray], length: int) -> dict[str, str]:
        inputs, targets = row["inputs"], row["targets"]
        lines, n_scored = {"input": self.as_text(inputs, int(row["lengths"]))}, int((targets != IGNORE).sum())
        if "decoder_inputs" in row:
            lines |= {"decoder input": self.as_text(row["decoder_inputs"], n_scored), "scored": self.as_text(targets)}
        else:  # an encoder is scored only at the corrupted positions
            lines["scored"] = "; ".join(
                f"{at}: {self.as_text(inputs[at : at + 1])} → {self.as_text(targets[n : n + 1])}"
                for n, at in enumerate(row["places"][:n_scored])
            )
        if "swapped" in row:
            lines["sentence order"] = {0: "as written", 1: "swapped", IGNORE: "not scored"}[int(row["swapped"])]
        if "judged" in row:
            lines["detection"] = f"the generator fills the masks, and {row['judged'].sum()} tokens are classified"
        return lines


class MaskedTokens(Denoiser):
    def build(self, config: ModelConfig) -> Encoder:
        model = MaskedLM(config)
        if self.cfg.objective == "albert":
            model.share_layers()
            embedding_dim = self.cfg.embedding_dim or max(1, config.dim // 4)
            model.factorise(nn.Parameter(torch.empty(config.vocab_size, embedding_dim)))
        if self.cfg.objective != "roberta":
            model.classifier = nn.Linear(config.dim, 1)
            model.loss_weights["sop_loss"] = 1.0
        return model

    def dummy_loss(self, model: Any, tokens: Tensor) -> Tensor:
        predictor = getattr(model, "generator", model)
        hidden = predictor.encode(tokens, tokens[:, 0])
        logits = F.linear(*predictor.head_factors(hidden[:, : n_targets(self.cfg)]))
        return logits.sum() + (0 if predictor is model else model.encode(tokens, tokens[:, 0]).sum())


class ReplacedTokens(MaskedTokens):
    def build(self, config: ModelConfig) -> Encoder:
        model = Electra(replace(config, tie_embeddings=True))
        model.add_generator(self.cfg.generator_fraction)
        model.classifier = nn.Linear(config.dim, 1)
        model.loss_weights["detection_loss"] = self.cfg.detection_weight
        return model

    def depth(self) -> float:
        return super().depth() * (1 + self.cfg.generator_fraction)


class Reconstruction(Denoiser):
    def build(self, config: ModelConfig) -> Seq2Seq:
        return Seq2SeqLM(config)

    def depth(self) -> float:
        """It has more norms than a LLaMA, and a decoder with two attention layers in each block."""
        return super().depth() * (1.5 + 2 * n_targets(self.cfg) / self.cfg.seq_len)

    def dummy_loss(self, model: Any, tokens: Tensor) -> Tensor:
        return Seq2Seq.forward(model, tokens, tokens[:, 0], tokens.new_zeros(1, n_targets(self.cfg))).sum()


DENOISERS: dict[str, type[Denoiser]] = {
    **dict.fromkeys(("bert", "roberta", "albert"), MaskedTokens),
    "electra": ReplacedTokens,
    **dict.fromkeys(("bart", "t5", "ul2"), Reconstruction),
}
