"""An encoder is model.py's LLaMA with no causal mask. This adds what ALBERT and ELECTRA train beside it.

Shapes: B batch, T time, D dim, E the width of a factorised embedding, V vocabulary.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.shape import Shape
from model import Llama


def padding_mask(lengths: Tensor, width: int) -> Tensor:
    """(B, 1, 1, T): every token sees every real one."""
    return torch.arange(width, device=lengths.device) < lengths.view(-1, 1, 1, 1)


class FactorisedEmbedding(nn.Module):
    """A (V, E) table times an (E, D) matrix."""

    def __init__(self, table: Tensor, dim: int) -> None:
        super().__init__()
        self.weight = table
        self.widen = nn.Parameter(torch.empty(table.size(1), dim))

    def forward(self, tokens: Tensor) -> Tensor:
        return (F.embedding(tokens, self.weight) @ self.widen).float()  # as a plain embedding is


class Encoder(Llama):
    generator: "Encoder"
    classifier: nn.Linear  # of the sentence order, or of replaced tokens

    def encode(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return self.hidden_states(tokens, padding_mask(lengths, tokens.size(1)))

    def head_factors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and the matrix whose product is the logits."""
        head: nn.Module = self.head
        return F.linear(hidden, head.widen) if isinstance(head, FactorisedEmbedding) else hidden, self.head.weight

    def factorise(self, table: Tensor) -> None:
        self.add_module("embed_tokens", FactorisedEmbedding(table, self.shape.dim))

    def share_layers(self) -> None:
        self.layers = nn.ModuleList([self.layers[0]] * self.shape.n_layers)

    def add_generator(self, fraction: float) -> None:
        """As deep as this encoder and a fraction as wide, with the same embedding table."""
        shape = self.shape
        n_heads, ffn_dim = (max(1, round(fraction * size)) for size in (shape.n_heads, shape.ffn_dim))
        narrow = replace(shape, dim=n_heads * shape.head_dim, n_heads=n_heads, n_kv_heads=n_heads, ffn_dim=ffn_dim)
        self.generator = Encoder(narrow)
        self.generator.factorise(self.embed_tokens.weight)

    def plain_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights of a stock LLaMA that computes the same: layers written out, the embedding multiplied through."""
        embedding: nn.Module = self.embed_tokens
        for name, weight in self.named_parameters(remove_duplicate=False):
            if name == "embed_tokens.weight" and isinstance(embedding, FactorisedEmbedding):
                yield name, weight.detach() @ embedding.widen.detach()
            elif not name.startswith(("generator.", "classifier.", "embed_tokens.widen")):
                yield name, weight.detach().clone()  # safetensors refuses tensors that share memory


def albert(shape: Shape, embedding_dim: int) -> Encoder:
    model = Encoder(shape)
    model.share_layers()
    model.factorise(nn.Parameter(torch.empty(shape.vocab_size, embedding_dim)))
    return model
