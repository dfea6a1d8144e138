"""The denoising objectives: each one's model, and its batch to summed losses and accuracies.

`loss` and `accuracy` are always those of predicting tokens. Any other part has a name of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.shape import Shape
from config import Config
from denoise.batches import BATCH_MAKERS, n_targets
from denoise.folders import as_trained
from denoise.models import Encoder, Seq2Seq, Seq2SeqBlock, albert
from denoise.token_losses import ChunkScores, TokenLosses
from denoise.vocabulary import MODES, Vocabulary
from model import Batch, Block, Counts, Objective, Sums, initial_weights
from runtime.loss import IGNORE
from tokenizer import Tokenizer


def at_places(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.gather(1, places[..., None].expand(-1, -1, hidden.size(2)))


def binary_sums(name: str, logits: Tensor, labels: Tensor, scored: Tensor) -> Sums:
    losses = F.binary_cross_entropy_with_logits(logits.float(), labels.float(), reduction="none")
    return {f"{name}_loss": (losses * scored).sum(), f"{name}_accuracy": (((logits > 0) == labels) & scored).sum()}


def part_counts(name: str, scored: Tensor) -> Counts:
    return dict.fromkeys((f"{name}loss", f"{name}accuracy"), int(scored.numpy().sum()))


def block_flops(block: nn.Module, shape: Shape, n_queries: int, n_keys: float) -> float:
    """Forward and backward, for one row."""
    weights = sum(parameter.numel() for parameter in block.parameters())
    return 6 * n_queries * (weights + 2 * n_keys * shape.n_heads * shape.head_dim)


class Denoiser(Objective):
    model: Any
    vocabulary: Vocabulary  # set once there is data, which a dry run may lack
    compiled_modules = (Block, Seq2SeqBlock, ChunkScores)

    def __init__(self, model: Any, cfg: Config) -> None:
        super().__init__(model, cfg)
        self.token_losses = TokenLosses()
        for module in model.modules():
            if isinstance(module, Encoder | Seq2Seq):
                module.recompute = cfg.activation_checkpointing

    def make_batch(self, rows: Any) -> Batch:
        arrays = BATCH_MAKERS[self.cfg.objective](rows, self.vocabulary, self.cfg) | {"n_read": rows.lengths}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def count(self, batch: Batch) -> Counts:
        return {"tokens": int(batch["n_read"].numpy().sum())} | part_counts("", batch["targets"] != IGNORE)

    def start(self, tokenizer: Tokenizer) -> Iterator[tuple[str, Tensor]]:
        """Take the data's tokenizer, and give the first weights."""
        self.vocabulary = Vocabulary(tokenizer, self.cfg)
        fresh = self.first_weights()
        return as_trained(self.model, self.cfg.init_from, fresh) if self.cfg.init_from else fresh

    def first_weights(self) -> Iterator[tuple[str, Tensor]]:
        cfg, generator = self.cfg, torch.Generator().manual_seed(self.cfg.seed + 1)
        # A norm after a zero projection would blow it up again, so an encoder-decoder zeroes that norm instead.
        zero_norms = cfg.zero_init_outputs and cfg.has_decoder
        for name, value in initial_weights(self.model, replace(cfg, zero_init_outputs=False) if zero_norms else cfg):
            if name.endswith(".widen"):  # the product of both factors then has the table's scale
                value = torch.randn(value.shape, generator=generator) * len(value) ** -0.5
            elif zero_norms and ".post_" in name:
                value = torch.zeros_like(value)
            yield name, value

    def flops_per_row(self) -> float:
        raise NotImplementedError


class MaskedTokens(Denoiser):
    """RoBERTa; and with the order of two segments to tell, BERT and ALBERT."""

    def __init__(self, shape: Shape, cfg: Config) -> None:
        is_albert = cfg.objective == "albert"
        super().__init__(
            albert(shape, cfg.embedding_dim or max(1, shape.dim // 4)) if is_albert else Encoder(shape), cfg
        )
        if cfg.objective != "roberta":
            self.model.classifier = nn.Linear(shape.dim, 1)
            self.weights["sop_loss"] = 1.0

    def count(self, batch: Batch) -> Counts:
        return super().count(batch) | (part_counts("sop_", batch["swapped"] != IGNORE) if "swapped" in batch else {})

    def forward(self, batch: Batch) -> Sums:
        hidden = self.model.encode(batch["inputs"], batch["lengths"])
        scores = self.token_losses(*self.model.head_factors(at_places(hidden, batch["places"])), batch["targets"])
        sums = {"loss": scores.total, "accuracy": scores.hits.sum()}
        if "swapped" in batch:
            order = self.model.classifier(hidden[:, 0])[:, 0]  # read off the opening token
            sums |= binary_sums("sop", order, batch["swapped"] == 1, batch["swapped"] != IGNORE)
        return sums

    def flops_per_row(self) -> float:
        return encoder_flops(self.model, self.cfg) + 6 * n_targets(self.cfg) * self.model.head.weight.numel()


def encoder_flops(model: Encoder, cfg: Config) -> float:
    return sum(block_flops(block, model.shape, cfg.seq_len, cfg.seq_len) for block in model.layers)


class ReplacedTokens(Denoiser):
    """ELECTRA: a small generator fills the masks, and the model tells which tokens are no longer the text's own."""

    def __init__(self, shape: Shape, cfg: Config) -> None:
        model = Encoder(replace(shape, tie_embeddings=True))
        model.add_generator(cfg.generator_fraction)
        model.classifier = nn.Linear(shape.dim, 1)
        super().__init__(model, cfg)
        self.weights["detection_loss"] = cfg.detection_weight
        self.depth *= 1 + cfg.generator_fraction

    def make_batch(self, rows: Any) -> Batch:
        return super().make_batch(rows) | {"may_draw": torch.from_numpy(self.vocabulary.is_ordinary)}

    def count(self, batch: Batch) -> Counts:
        counts = super().count(batch) | part_counts("detection_", batch["judged"])
        return counts | {"replaced_share": counts["detection_loss"]}

    def corrupt(self, batch: Batch) -> tuple[Tensor, Sums]:
        """The text with the generator's samples in it, through which no gradient flows."""
        generator, places = self.model.generator, batch["places"]
        hidden = at_places(generator.encode(batch["inputs"], batch["lengths"]), places)
        scores = self.token_losses(*generator.head_factors(hidden), batch["targets"], batch["draws"], batch["may_draw"])
        originals = batch["originals"]  # an unused slot points at the opening token, and puts that back
        samples = torch.where(batch["targets"] != IGNORE, scores.samples, originals.gather(1, places))
        return originals.scatter(1, places, samples), {"loss": scores.total, "accuracy": scores.hits.sum()}

    def forward(self, batch: Batch) -> Sums:
        corrupted, sums = self.corrupt(batch)
        replaced = corrupted != batch["originals"]  # a lucky guess counts as the original
        logits = self.model.classifier(self.model.encode(corrupted, batch["lengths"]))[..., 0]
        return sums | binary_sums("detection", logits, replaced, batch["judged"]) | {"replaced_share": replaced.sum()}

    def flops_per_row(self) -> float:
        both = encoder_flops(self.model, self.cfg) + encoder_flops(self.model.generator, self.cfg)
        return both + 6 * n_targets(self.cfg) * self.model.head.weight.numel()


class Reconstruction(Denoiser):
    """BART, T5 and UL2: a decoder writes what the encoder's text lacks."""

    def __init__(self, shape: Shape, cfg: Config) -> None:
        super().__init__(Seq2Seq(shape), cfg)
        self.depth *= 1.5 + 2 * n_targets(cfg) / cfg.seq_len  # more norms, and a decoder with two attentions
        self.parts = [f"{mode[1].lower()}_" for mode in MODES] if cfg.objective == "ul2" else []

    def count(self, batch: Batch) -> Counts:
        counts = super().count(batch)
        for column, part in enumerate(self.parts):
            counts |= part_counts(part, (batch["targets"] != IGNORE) & batch["modes"][:, column, None])
        return counts

    def forward(self, batch: Batch) -> Sums:
        memory = self.model.encode(batch["inputs"], batch["lengths"])
        hidden = self.model.decode(batch["decoder_inputs"], memory, batch["lengths"])
        scores = self.token_losses(hidden, self.model.head.weight, batch["targets"])
        sums = {"loss": scores.total, "accuracy": scores.hits.sum()}
        for column, part in enumerate(self.parts):
            mine = batch["modes"][:, column, None]
            sums |= {f"{part}loss": (scores.losses * mine).sum(), f"{part}accuracy": (scores.hits & mine).sum()}
        return sums

    def flops_per_row(self) -> float:
        shape, source, target = self.model.shape, self.cfg.seq_len, n_targets(self.cfg)
        memory = 6 * (source - target) * 2 * shape.dim * shape.n_kv_heads * shape.head_dim  # its keys and values
        encoder, decoder = self.model.layers[0], self.model.layers[-1]
        pair = block_flops(encoder, shape, source, source) + block_flops(decoder, shape, target, source + target / 2)
        return shape.n_layers * (pair + memory) + 6 * target * shape.vocab_size * shape.dim


DENOISERS = {
    **dict.fromkeys(("bert", "roberta", "albert"), MaskedTokens),
    "electra": ReplacedTokens,
    **dict.fromkeys(("bart", "t5", "ul2"), Reconstruction),
}


def plan_denoiser(shape: Shape, cfg: Config) -> Denoiser:
    with torch.device("meta"):
        return DENOISERS[cfg.objective](shape, cfg)
