"""The models that denoise, built from model.py's layers.

The encoder is the LLaMA without its causal mask, plus what ALBERT and ELECTRA add. The encoder-decoder is laid out and
named like T5Gemma: unlike a LLaMA it also normalises each sublayer's output, and scales embeddings by sqrt(D).
Shapes: B batch, T time, S the encoder's time, D dim, E the width of a factorised embedding, V vocabulary.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    Attention,
    FeedForward,
    KVCache,
    Llama,
    ModelConfig,
    Rope,
    attention,
    checkpointed,
    rope_at,
    rope_frequencies,
)

Caches = tuple[KVCache, KVCache] | tuple[None, None]  # a decoder layer's self-attention and cross-attention


def padding_mask(lengths: Tensor, width: int) -> Tensor:
    """(B, 1, 1, T): every token attends to every token that is not padding."""
    return torch.arange(width, device=lengths.device) < lengths.view(-1, 1, 1, 1)


class FactorisedEmbedding(nn.Embedding):
    """A (V, E) table times an (E, D) matrix."""

    def __init__(self, table: Tensor, dim: int) -> None:
        super().__init__(len(table), table.size(1), device="meta")
        self.weight = table
        self.widen = nn.Parameter(torch.empty(table.size(1), dim))

    def forward(self, tokens: Tensor) -> Tensor:
        return (F.embedding(tokens, self.weight) @ self.widen).float()  # the residual stream is fp32


class Encoder(Llama):
    generator: "Encoder"
    classifier: nn.Linear  # predicts the sentence order, or which tokens were replaced

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.tie_embeddings:  # `head` then follows the embedding, even after that has been factorised
            del self.lm_head

    @property
    def head(self) -> nn.Embedding | nn.Linear:
        return self.embed_tokens if self.config.tie_embeddings else self.lm_head

    def encode(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return self.hidden_states(tokens, padding_mask(lengths, tokens.size(1)))

    def forward(self, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        """(B, T, V) logits. Without `lengths`, the rows have no padding."""
        lengths = inputs.new_full((len(inputs),), inputs.size(1)) if lengths is None else lengths
        return F.linear(*self.head_factors(self.encode(inputs, lengths)))

    def head_factors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """(x, weight) such that the logits are F.linear(x, weight)."""
        head: nn.Module = self.head
        return F.linear(hidden, head.widen) if isinstance(head, FactorisedEmbedding) else hidden, self.head.weight

    def factorise(self, table: Tensor) -> None:
        self.add_module("embed_tokens", FactorisedEmbedding(table, self.config.dim))

    def share_layers(self) -> None:
        self.layers = nn.ModuleList([self.layers[0]] * self.config.n_layers)

    def add_generator(self, fraction: float) -> None:
        """ELECTRA's generator is as deep as this encoder and a fraction as wide, and shares its embedding."""
        config = self.config
        n_heads, ffn_dim = (max(1, round(fraction * size)) for size in (config.n_heads, config.ffn_dim))
        narrow = replace(config, dim=n_heads * config.head_dim, n_heads=n_heads, n_kv_heads=n_heads, ffn_dim=ffn_dim)
        self.generator = Encoder(narrow)
        self.generator.factorise(self.embed_tokens.weight)


class CrossAttention(Attention):
    def attend(self, x: Tensor, memory: Tensor, mask: Tensor, cache: KVCache | None) -> Tensor:
        """There is no RoPE here, since positions in two different texts can't be compared."""

        def by_head(projected: Tensor) -> Tensor:
            return projected.unflatten(2, (-1, self.head_dim)).transpose(1, 2)

        if cache is not None and cache.length:
            keys, values = cache.keys, cache.values
        else:
            keys, values = by_head(self.k_proj(memory)), by_head(self.v_proj(memory))
            if cache is not None:
                cache.extend(keys, values)
        return self.o_proj(attention(by_head(self.q_proj(x)), keys, values, mask).transpose(1, 2).flatten(2))


class Seq2SeqBlock(nn.Module):
    def __init__(self, config: ModelConfig, in_decoder: bool) -> None:
        super().__init__()
        norm = partial(nn.RMSNorm, config.dim, config.norm_eps)
        self.pre_self_attn_layernorm, self.post_self_attn_layernorm = norm(), norm()
        self.self_attn = Attention(config)
        if in_decoder:
            self.pre_cross_attn_layernorm, self.post_cross_attn_layernorm = norm(), norm()
            self.cross_attn = CrossAttention(config)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.mlp = FeedForward(config.dim, config.ffn_dim)

    def forward(self, x: Tensor, rope: Rope, mask: Tensor, memory: Tensor | None, caches: Caches) -> Tensor:
        """`mask` hides the encoder's padding. With the encoder's output as `memory`, this is a causal decoder block."""
        own_mask = mask if memory is None else None
        update = self.self_attn(self.pre_self_attn_layernorm(x), rope, own_mask, caches[0])
        x = x + self.post_self_attn_layernorm(update.type_as(x))
        if memory is not None:
            update = self.cross_attn.attend(self.pre_cross_attn_layernorm(x), memory, mask, caches[1])
            x = x + self.post_cross_attn_layernorm(update.type_as(x))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)).type_as(x))


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, is_decoder: bool) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Seq2SeqBlock(config, is_decoder) for _ in range(config.n_layers))
        self.norm = nn.RMSNorm(config.dim, config.norm_eps)


class Seq2Seq(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig, one_embedding: bool = True) -> None:
        """Training shares one embedding. T5Gemma stores two, which can differ after fine-tuning in transformers."""
        super().__init__()
        self.config = config
        self.activation_checkpointing, self.loss_weights = False, {"loss": 1.0}
        self.encoder, self.decoder = Stack(config, is_decoder=False), Stack(config, is_decoder=True)
        if one_embedding:
            self.decoder.embed_tokens = self.encoder.embed_tokens
        self.lm_head = None if config.tie_embeddings else nn.Linear(config.dim, config.vocab_size, bias=False)
        self.register_buffer("frequencies", torch.tensor(rope_frequencies(config)), persistent=False)

    @property
    def head(self) -> nn.Embedding | nn.Linear:
        return self.lm_head or self.decoder.embed_tokens

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.encoder.layers, *self.decoder.layers]

    def run_stack(
        self, stack: Stack, tokens: Tensor, mask: Tensor, memory: Tensor | None, caches: list[Caches] | None = None
    ) -> Tensor:
        start = caches[0][0].length if caches and caches[0][0] else 0
        rope = rope_at(torch.arange(start, start + tokens.size(1), device=tokens.device), self.frequencies)
        x = stack.embed_tokens(tokens) * self.config.dim**0.5
        recompute = self.activation_checkpointing and self.training
        for index, block in enumerate(stack.layers):
            run = partial(checkpointed, block) if recompute else block
            x = run(x, rope, mask, memory, caches[index] if caches else (None, None))
        return stack.norm(x)

    def encode(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """(B, S) ids to (B, S, D)."""
        return self.run_stack(self.encoder, tokens, padding_mask(lengths, tokens.size(1)), None)

    def decode(self, tokens: Tensor, memory: Tensor, lengths: Tensor, caches: list[Caches] | None = None) -> Tensor:
        """(B, T) ids to (B, T, D), given the encoder's output and its lengths."""
        return self.run_stack(self.decoder, tokens, padding_mask(lengths, memory.size(1)), memory, caches)

    def forward(self, inputs: Tensor, lengths: Tensor, decoder_inputs: Tensor) -> Tensor:
        """(B, T, V) logits."""
        return F.linear(self.decode(decoder_inputs, self.encode(inputs, lengths), lengths), self.head.weight)
