"""A LLaMA language model: its config, its layers, its loss and its initial weights.

    model = Llama(ModelConfig(vocab_size=4096, dim=256, n_layers=6, n_heads=8))
    logits = model(inputs)                        # (B, T) token ids to (B, T, V)
    model(inputs, targets)["loss"].backward()     # the cross-entropy, summed over the tokens

This file needs only torch, moe.py and fused.py. Apart from the experts, modules are named as in transformers.
Shapes: B batch size, T sequence length, N = B x T tokens, D dim, H heads, K head_dim, V vocabulary size.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fused
from moe import MoE, RouterStats, Routing

IGNORE = -100  # a target that the loss skips, such as padding
Rope = tuple[Tensor, Tensor]  # cos and sin of each position's angles, both (T, 1, K/2)


@dataclass(frozen=True)
class ModelConfig:
    """A field that you add here becomes a flag of train.py, and is saved with the model."""

    vocab_size: int = 4096  # rows of the embedding; may be padded beyond the tokenizer's size
    dim: int = 256
    n_layers: int = 6
    n_heads: int = 8
    n_kv_heads: int = 0  # 0 means n_heads; fewer gives grouped-query attention
    head_dim: int = 0  # 0 means dim // n_heads
    ffn_dim: int = 512
    seq_len: int = 512
    tie_embeddings: bool = True
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    qk_norm: bool = False  # RMSNorm on each head's queries and keys, as in Qwen3
    # Mixture of experts, see moe.py
    n_experts: int = 0
    experts_per_token: int = 0
    expert_dim: int = 0
    shared_dim: int = 0  # hidden size of all shared experts together
    dense_layers: tuple[int, ...] = ()  # layers that keep a plain feed-forward
    renormalize: bool = True  # scale a token's expert weights to sum to 1
    # Only pretrained models set these
    rope_scaling: dict[str, float] | None = None  # Llama 3.1
    qkv_bias: bool = False  # Qwen2
    no_rope_layers: tuple[int, ...] = ()  # SmolLM3
    window: dict[str, Any] | None = None  # sliding-window settings; unused here, but written back to config.json
    family: str = ""  # the model_type for config.json, such as "mistral"; if empty, the other fields decide
    first_new_token: int | None = None  # id of the first token that extend.py added

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_kv_heads", self.n_kv_heads or self.n_heads)  # a frozen dataclass forbids `=`
        object.__setattr__(self, "head_dim", self.head_dim or self.dim // self.n_heads)

    def has_experts(self, layer: int) -> bool:
        return self.n_experts > 0 and layer not in self.dense_layers

    @property
    def n_new_tokens(self) -> int:
        return self.vocab_size - (self.first_new_token or self.vocab_size)


def rope_frequencies(config: ModelConfig) -> list[float]:
    """For each pair of channels in a head, the angle by which RoPE rotates it per position."""
    frequencies = [config.rope_theta ** (-channel / config.head_dim) for channel in range(0, config.head_dim, 2)]
    scaling = config.rope_scaling
    if not scaling:
        return frequencies
    # Llama 3.1 extends its context: it divides low frequencies by a factor, keeps high ones, and interpolates between.
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    turns = [scaling["original_max_position_embeddings"] * frequency / math.tau for frequency in frequencies]
    unscaled = [min(max((n - low) / (high - low), 0), 1) for n in turns]
    return [f * (share + (1 - share) / scaling["factor"]) for f, share in zip(frequencies, unscaled, strict=True)]


def rope_at(positions: Tensor, frequencies: Tensor) -> Rope:
    angles = positions[..., None, None] * frequencies
    return angles.cos(), angles.sin()


def apply_rope(x: Tensor, rope: Rope) -> Tensor:
    """Rotate channels i and i + K/2 of (B, T, H, K) as a pair, by an angle that grows with the position."""
    cos, sin = rope
    # The halves (a, b) become (a cos - b sin, b cos + a sin). With flip instead of cat, this compiles to one kernel.
    halves = x.unflatten(-1, (2, -1))  # (B, T, H, 2, K/2)
    return (halves * cos[..., None, :] + halves.flip(-2) * torch.stack((-sin, sin), dim=-2)).flatten(-2).type_as(x)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(queries @ keys.T / sqrt(K)) @ values on (B, H, T, K). Causal, unless a `mask` is given."""
    n_queries, n_keys = queries.size(2), keys.size(2)
    if mask is None and 1 < n_queries < n_keys:  # with a KV cache, the queries are the last positions
        mask = torch.ones(n_queries, n_keys, dtype=torch.bool, device=queries.device).tril(n_keys - n_queries)
    return fused.attention(queries, keys, values, mask, is_causal=mask is None and n_queries > 1)


class KVCache:
    """One layer's keys and values so far, for generating text. The buffers are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, n_new, head_dim = keys.shape
        if self.length + n_new > self.capacity:
            raise IndexError(f"a KV cache of {self.capacity} positions can't hold {self.length + n_new}")
        if self.length == 0:
            self.keys, self.values = keys.new_empty(2, batch, heads, self.capacity, head_dim)
        start, self.length = self.length, self.length + n_new
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


# These two are torch's layers with smaller initial weights. In train.py they start from `initial_weights` instead.
class Linear(fused.Linear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.type_as(self.weight))  # torch's kernel needs the input and weight in one dtype


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q_proj = Linear(config.dim, config.n_heads * config.head_dim, bias=config.qkv_bias)
        self.k_proj = Linear(config.dim, config.n_kv_heads * config.head_dim, bias=config.qkv_bias)
        self.v_proj = Linear(config.dim, config.n_kv_heads * config.head_dim, bias=config.qkv_bias)
        self.o_proj = Linear(config.n_heads * config.head_dim, config.dim, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rope: Rope, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        per_head = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, K)
        queries = apply_rope(self.q_norm(self.q_proj(x).view(per_head)), rope)
        keys = apply_rope(self.k_norm(self.k_proj(x).view(per_head)), rope)
        values = self.v_proj(x).view(per_head)
        queries, keys, values = (t.type_as(values).transpose(1, 2) for t in (queries, keys, values))  # (B, H, T, K)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        output = attention(queries, keys, values, mask)
        return self.o_proj(output.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, ffn_dim, bias=False)
        self.up_proj = Linear(dim, ffn_dim, bias=False)
        self.down_proj = Linear(ffn_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, has_experts: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = MoE(config, FeedForward) if has_experts else FeedForward(config.dim, config.ffn_dim)
        self.dropout = fused.Dropout(0.0)  # train.py's --dropout sets this rate, which is not saved with the model

    def forward(
        self, x: Tensor, rope: Rope, mask: Tensor | None, cache: KVCache | None, is_real: Tensor | None
    ) -> tuple[Tensor, RouterStats | None]:
        """A mixture of experts needs `is_real`, which is False at padding, and returns its router's statistics."""
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rope, mask, cache))
        normed = self.post_attention_layernorm(x)
        update, router_stats = self.mlp(normed, is_real) if isinstance(self.mlp, MoE) else (self.mlp(normed), None)
        return x + self.dropout(update), router_stats


def checkpointed(block: nn.Module, x: Tensor, *inputs: Any) -> Any:
    """block(x, *inputs), which saves no activations, and runs again in the backward pass."""
    # A CUDA graph can't save the RNG's state, so devices/graphs.py captures this only if a step has no dropout.
    is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return checkpoint(block, x, *inputs, use_reentrant=False, preserve_rng_state=not is_capturing)


class Llama(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False
        self.residual_dtype = torch.float32  # whatever the matmuls' dtype; on a GPU, train.py may set bf16
        self.loss_weights = {"loss": 1.0}  # train.py multiplies each loss of `forward` by this, and adds them up
        self.embed_tokens = Embedding(config.vocab_size, config.dim)
        self.dropout = fused.Dropout(0.0)
        self.layers = nn.ModuleList(Block(config, config.has_experts(layer)) for layer in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = Linear(config.dim, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        self.register_buffer("frequencies", torch.tensor(rope_frequencies(config)), persistent=False)

    def new_caches(self, capacity: int) -> list[KVCache]:
        """For generating: one for each call of a block in `hidden_states`."""
        return [KVCache(capacity) for _ in self.layers]

    def hidden_states(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        caches: list[KVCache] | None = None,
        routing: Routing | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, T) token ids to (B, T, D). Dense pretraining passes only `tokens`.

        `mask` replaces the causal mask, `caches` are for generating, and `routing` collects the routers' statistics.
        """
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device) + (caches[0].length if caches else 0)
        rope = rope_at(positions, self.frequencies)
        x = self.dropout(self.embed_tokens(tokens).to(self.residual_dtype))  # the residual stream, (B, T, D)
        recompute = self.activation_checkpointing and self.training
        for index, block in enumerate(self.layers):
            run = partial(checkpointed, block) if recompute else block
            skips_rope = index in self.config.no_rope_layers  # at position 0, RoPE rotates nothing
            layer_rope = rope_at(0 * positions, self.frequencies) if skips_rope else rope
            x, router_stats = run(x, layer_rope, mask, caches[index] if caches else None, routing and routing.is_real)
            if routing and router_stats:
                routing.layers.append(router_stats)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., D) to (..., V). Training, sampling and scoring all call this, so cap or scale the logits here."""
        return self.lm_head(hidden)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The training loss of (N, D) hidden states and their (N,) next tokens, summed over the tokens."""
        logits = self.logits(hidden)
        return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")

    def validation_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Always the plain cross-entropy, so that runs stay comparable when you change `loss`."""
        return F.cross_entropy(self.logits(hidden).float(), targets, ignore_index=IGNORE, reduction="sum")

    def summed_losses(self, hidden: Tensor, targets: Tensor, routing: Routing | None = None) -> dict[str, Tensor]:
        """Each loss by name, summed over the tokens. train.py divides by the step's token count over all GPUs."""
        loss_fn = self.loss if self.training else self.validation_loss
        # The same as loss_fn(hidden, targets), without holding all (N, V) logits in memory at once.
        sums = {"loss": fused.chunked_loss(loss_fn, self.parameters(), self.lm_head.out_features, hidden, targets)}
        return sums | routing.sums() if routing else sums

    def batch_losses(self, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        routing = Routing(targets != IGNORE) if self.config.n_experts and self.training else None
        hidden = self.hidden_states(inputs, routing=routing)
        return self.summed_losses(hidden.flatten(0, 1), targets.flatten(), routing)

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Any:
        """The (B, T, V) logits, or with (B, T) targets the summed losses. To change the logits, edit `logits`."""
        return self.logits(self.hidden_states(inputs)) if targets is None else self.batch_losses(inputs, targets)


def initial_weights(
    model: nn.Module,
    generator: torch.Generator | None = None,
    init_std: float = 0.02,
    embedding_std: float | None = None,
    zero_init_outputs: bool = False,
    alternate_signs: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter's name and starting value in train.py. We draw on the CPU, so that every device gets the same.

    A value that you set in a module's __init__, for example with nn.init, overrides this.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, parameter in model.named_parameters():
        value = torch.empty(parameter.shape, device="cpu")
        if name == "norm.weight" and alternate_signs:
            # The final norm starts at -1, 1, -1, ... With all ones, a tied head would predict each input token itself.
            yield name, torch.tensor([-1.0, 1.0]).repeat(len(value) // 2)
        elif parameter.ndim <= 1:
            yield name, value.fill_(0 if name.endswith("bias") else 1)
        elif zero_init_outputs and ("o_proj" in name or "down_proj" in name):
            yield name, value.zero_()  # each block then starts as the identity
        else:
            std = embedding_std if embedding_std and parameter in embeddings else init_std
            yield name, value.normal_(std=std, generator=generator)
