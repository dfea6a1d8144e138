"""An encoder-decoder made of model.py's attention, norm and feed-forward, arranged and named as T5Gemma is.

Against a LLaMA, each sublayer's output is normed too, and embeddings are scaled by the root of their width.
Shapes: B batch, S the encoder's time, T the decoder's, D dim, V vocabulary.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.shape import Shape
from denoise.encoder import padding_mask
from model import Attention, FeedForward, KVCache, Rotation, attention, rotation_at

Caches = tuple[KVCache, KVCache] | tuple[None, None]  # a decoder layer's own keys, and the encoder's


class CrossAttention(Attention):
    def attend(self, x: Tensor, memory: Tensor, mask: Tensor, cache: KVCache | None) -> Tensor:
        """Without RoPE: a distance between two different texts means nothing."""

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
    def __init__(self, shape: Shape, in_decoder: bool) -> None:
        super().__init__()
        norm = partial(nn.RMSNorm, shape.dim, shape.norm_eps)
        self.pre_self_attn_layernorm, self.post_self_attn_layernorm = norm(), norm()
        self.self_attn = Attention(shape)
        if in_decoder:
            self.pre_cross_attn_layernorm, self.post_cross_attn_layernorm = norm(), norm()
            self.cross_attn = CrossAttention(shape)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.mlp = FeedForward(shape.dim, shape.ffn_dim)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor, memory: Tensor | None, caches: Caches) -> Tensor:
        """`mask` hides the encoder's padding. With the encoder's output as `memory`, this is a causal decoder block."""
        own_mask = mask if memory is None else None
        update = self.self_attn(self.pre_self_attn_layernorm(x), rotation, own_mask, caches[0])
        x = x + self.post_self_attn_layernorm(update.type_as(x))
        if memory is not None:
            update = self.cross_attn.attend(self.pre_cross_attn_layernorm(x), memory, mask, caches[1])
            x = x + self.post_cross_attn_layernorm(update.type_as(x))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)).type_as(x))


class Stack(nn.Module):
    def __init__(self, shape: Shape, is_decoder: bool) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleList(Seq2SeqBlock(shape, is_decoder) for _ in range(shape.n_layers))
        self.norm = nn.RMSNorm(shape.dim, shape.norm_eps)


class Seq2Seq(nn.Module):
    frequencies: Tensor

    def __init__(self, shape: Shape, one_embedding: bool = True) -> None:
        """Training shares one embedding. T5Gemma stores two, which fine-tuning there moves apart."""
        super().__init__()
        self.shape = shape
        self.recompute = False
        self.encoder, self.decoder = Stack(shape, is_decoder=False), Stack(shape, is_decoder=True)
        if one_embedding:
            self.decoder.embed_tokens = self.encoder.embed_tokens
        self.lm_head = None if shape.tie_embeddings else nn.Linear(shape.dim, shape.vocab_size, bias=False)
        self.register_buffer("frequencies", torch.tensor(shape.rope_frequencies(), device="cpu"), persistent=False)

    @property
    def head(self) -> nn.Embedding | nn.Linear:
        return self.lm_head or self.decoder.embed_tokens

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.encoder.layers, *self.decoder.layers]

    def through(
        self, stack: Stack, tokens: Tensor, mask: Tensor, memory: Tensor | None, caches: list[Caches] | None = None
    ) -> Tensor:
        start = caches[0][0].length if caches and caches[0][0] else 0
        rotation = rotation_at(torch.arange(start, start + tokens.size(1), device=tokens.device), self.frequencies)
        x = stack.embed_tokens(tokens) * self.shape.dim**0.5
        for index, block in enumerate(stack.layers):
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and self.training else block
            x = run(x, rotation, mask, memory, caches[index] if caches else (None, None))
        return stack.norm(x)

    def encode(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """(B, S) ids to (B, S, D)."""
        return self.through(self.encoder, tokens, padding_mask(lengths, tokens.size(1)), None)

    def decode(self, tokens: Tensor, memory: Tensor, lengths: Tensor, caches: list[Caches] | None = None) -> Tensor:
        """(B, T) ids to (B, T, D), given the encoder's output and its lengths."""
        return self.through(self.decoder, tokens, padding_mask(lengths, memory.size(1)), memory, caches)

    def forward(self, inputs: Tensor, lengths: Tensor, decoder_inputs: Tensor) -> Tensor:
        """(B, T, V) logits."""
        return F.linear(self.decode(decoder_inputs, self.encode(inputs, lengths), lengths), self.head.weight)

    def plain_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.named_parameters(remove_duplicate=False):
            yield name, weight.detach().clone()
