"""The denoising objectives: the models that turn a batch into summed losses, and how they are built and saved.

`loss` and `accuracy` always refer to predicting tokens. Other terms have a prefix, such as `sop_` (sentence order).
Shapes: B batch, T time, N tokens, D dim, V vocabulary.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from data import Batch
from fused import chunked_loss
from model import IGNORE, ModelConfig
from nanospark.common.errors import UserError
from nanospark.common.model_folder import TRAINED
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.model_files.forks import fingerprint
from nanospark.model_files.hf_config import read_config
from nanospark.model_files.meta_init import constructed_weights
from nanospark.model_files.weights import NamedTensors, fill, loading_buffers, persistent_buffers, write_tensors
from nanospark.objectives.causal import Objective, random_weights
from nanospark.objectives.denoise.batches import MODE_PREFIXES, DenoisingDataset, n_targets
from nanospark.objectives.denoise.folders import load_denoiser, read_denoiser_config, save_denoiser, trainable_weights
from nanospark.objectives.denoise.models import Encoder, Seq2Seq
from optim import trainable

Sums = dict[str, Tensor]
WITHIN_DOCUMENTS = ("bert", "albert", "bart")  # these reorder sentences, so their configs set pack=False
USED_BY = {"mean_span": ("bart", "t5"), "embedding_dim": ("albert",)}  # keys that only some objectives have
USED_BY |= {"generator_fraction": ("electra",), "detection_weight": ("electra",)}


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

    n_targets: int

    def forward(self, **batch: Tensor) -> Sums:  # type: ignore[override]
        hidden = self.encode(batch["inputs"], batch["lengths"])
        predicted = predict(self.loss, *self.head_factors(at_positions(hidden, batch["places"])), batch["targets"])
        sums = {"loss": predicted.total, "accuracy": predicted.hits.sum()}
        if "swapped" in batch:
            order = self.classifier(hidden[:, 0])[:, 0]  # from the first token, [CLS]
            sums |= binary_sums("sop", order, batch["swapped"] == 1, batch["swapped"] != IGNORE)
        return sums

    def dummy_loss(self, tokens: Tensor) -> Tensor:
        """It has the FLOPs of `forward`, and needs no real batch."""
        predictor = getattr(self, "generator", self)
        logits = F.linear(*predictor.head_factors(predictor.encode(tokens, tokens[:, 0])[:, : self.n_targets]))
        return logits.sum() + (0 if predictor is self else self.encode(tokens, tokens[:, 0]).sum())


class Electra(MaskedLM):
    """A small generator fills in the masks, and this model detects which tokens were replaced."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(replace(config, tie_embeddings=True))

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
    n_targets: int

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

    def dummy_loss(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens, tokens[:, 0], tokens.new_zeros(1, self.n_targets)).sum()


class Denoiser(Objective):
    dataset = DenoisingDataset
    allows_bf16_residual = False
    trains_as_saved = False

    def construct(self, cfg: Config, config: ModelConfig) -> Any:
        """`depth` is how many LLaMA blocks' worth of activations the model saves, for the memory estimate."""
        model_class = Seq2SeqLM if cfg.has_decoder else Electra if cfg.objective == "electra" else MaskedLM
        model: Any = model_class(config)
        model.loss = token_losses  # an attribute, so that train.py can compile it
        model.n_targets = n_targets(cfg)
        model.copies_in_checkpoint = 2  # the weights as they are trained, and as they load
        if cfg.has_decoder:  # it has more norms than a LLaMA, and two attention layers in each block of the decoder
            model.depth = config.n_layers * (1.5 + 2 * model.n_targets / cfg.seq_len)
        if cfg.objective == "albert":
            model.share_layers()
            model.factorise(nn.Parameter(torch.empty(config.vocab_size, cfg.embedding_dim or max(1, config.dim // 4))))
        if cfg.objective == "electra":
            model.add_generator(cfg.generator_fraction)
            model.depth = config.n_layers * (1 + cfg.generator_fraction)
        if cfg.objective in ("bert", "albert", "electra"):
            model.classifier, is_electra = nn.Linear(config.dim, 1), cfg.objective == "electra"
            model.loss_weights |= {"detection_loss": cfg.detection_weight} if is_electra else {"sop_loss": 1.0}
        for module in model.modules():
            if isinstance(module, Encoder | Seq2Seq):
                module.activation_checkpointing = cfg.activation_checkpointing
        return model

    def check_model_code(self, cfg: Config, config: ModelConfig) -> None:
        fingerprint(self.saved_class(cfg), config)

    def unused_keys(self, cfg: Config) -> list[str]:
        return [key for key, objectives in USED_BY.items() if cfg.objective not in objectives]

    def init_weights(self, cfg: Config, model: Any) -> None:
        fill(dict(model.named_parameters()), loading_buffers(model, self.starting_weights(cfg, model)))

    def starting_weights(self, cfg: Config, model: Any) -> NamedTensors:
        construct = partial(self.construct, cfg, model.config)
        new = constructed_weights(construct, partial(new_weights, cfg=cfg), cfg.seed)
        return trainable_weights(model, cfg.init_from, new) if cfg.init_from else new

    def read_base_config(self, cfg: Config, folder: Path) -> ModelConfig:
        objective = read_config(folder)[1]
        if objective != cfg.objective:
            raise UserError(f"{folder} has objective={objective}, so it can't continue with {cfg.objective}.")
        return read_denoiser_config(folder)

    def check_base(self, cfg: Config) -> None:
        model = self.model(cfg, self.model_config(cfg, cfg.vocab_size))
        deque(self.starting_weights(cfg, model), maxlen=0)

    def save(
        self, cfg: Config, model: Any, weights: NamedTensors, tokenizer: Tokenizer, folder: Path, is_final: bool
    ) -> None:
        save_denoiser(model, tokenizer, cfg, folder)
        if not is_final:  # the model folder has shared and factorised weights expanded, so a resume needs the originals
            buffers = {name: buffer.clone() for name, buffer in persistent_buffers(model).items()}
            write_tensors(folder / TRAINED, trainable(model) | buffers)

    def saved_class(self, cfg: Config) -> type:
        return Seq2Seq if cfg.has_decoder else Encoder

    def identity(self, cfg: Config) -> dict[str, Any]:
        return cfg.values_of(("embedding_dim", "generator_fraction"))

    def load(self, name: str | Path, device: str | torch.device, dtype: torch.dtype) -> tuple[Any, Tokenizer]:
        return load_denoiser(name, device, dtype)

    def scoring_config(self, model: Any, seq_len: int) -> Config:
        """The text is corrupted as in validation, at the objective's default rates."""
        return Config(objective=model.objective, seq_len=seq_len, pack=model.objective not in WITHIN_DOCUMENTS)

    def losses_of_loaded(self, model: Any, batch: Batch) -> Sums:
        predicted = predict_batch(model, batch)
        return {"loss": predicted.total, "accuracy": predicted.hits.sum()}


def predict_batch(model: Encoder | Seq2Seq, batch: Batch) -> Predictions:
    """For a loaded model. If the batch has `places`, its targets are predicted there, and otherwise everywhere."""
    hidden = model.encode(batch["inputs"], batch["lengths"])
    if isinstance(model, Seq2Seq):
        hidden = model.decode(batch["decoder_inputs"], hidden, batch["lengths"])
    hidden = at_positions(hidden, batch["places"]) if "places" in batch else hidden
    return predict(token_losses, hidden, model.head.weight, batch["targets"])


def new_weights(model: nn.Module, cfg: Config) -> NamedTensors:
    # An encoder-decoder has a norm after each projection, which would undo a zero there. We zero that norm instead.
    zero_norms, generator = cfg.zero_init_outputs and cfg.has_decoder, torch.Generator().manual_seed(cfg.seed + 1)
    for name, value in random_weights(model, replace(cfg, zero_init_outputs=False) if zero_norms else cfg):
        if name.endswith(".widen"):  # so that the factorised embedding has the same scale as its table
            value = torch.randn(value.shape, generator=generator) * len(value) ** -0.5
        yield name, torch.zeros_like(value) if zero_norms and ".post_" in name else value
