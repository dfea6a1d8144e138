"""Faster equivalents of plain PyTorch lines: the loss in chunks, two kernels for a CPU, top-k and grouped matmul.

Each gives the same result as the plain version, up to rounding. You can skip this file on a first read.
Shapes: B batch, T time, N tokens, D dim, H heads, K head_dim.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value

CHUNK_LOGITS = {"cpu": 2**22, "gpu": 2**27}  # a CPU wants a chunk to fit its cache; a GPU wants few, large kernels
MIN_CHUNK_TOKENS = 256  # every chunk reads the whole head, so a smaller one would be memory-bound
FEW_TOKENS = 64
QUERY_BLOCK = 64
BLOCKWISE_LENGTHS = (256, 384, 512)  # shorter rows gain little, and longer ones would save too many attention weights
MIN_SPLIT_LENGTH = 256  # shorter rows are not worth splitting into their sequences
MOST_PIECES = 8  # in which an expert's weight gradient is summed; 1 turns that off
BUSY_ELEMENTS = 2**22  # an output this large keeps a whole GPU busy


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would use for a matmul with x."""
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def chunk_tokens(vocab_size: int, device_type: str, gpu_bytes: int = 0) -> int:
    """How many tokens get their logits at the same time. `gpu_bytes` defaults to the current GPU's memory."""
    if device_type == "xla":  # the batch is sharded over the chips, and a chunk would sit on only one of them
        return 2**31
    n_logits = CHUNK_LOGITS["cpu" if device_type == "cpu" else "gpu"]
    if device_type == "cuda":  # scale with the GPU's memory, in units of 16 GiB
        n_logits *= min(max((gpu_bytes or torch.cuda.get_device_properties().total_memory) // 2**34, 1), 8)
    return max(MIN_CHUNK_TOKENS, n_logits // vocab_size // 64 * 64)


def chunked_loss(
    loss_fn: Callable[..., Tensor], parameters: Iterable[Tensor], vocab_size: int, hidden: Tensor, *per_token: Tensor
) -> Tensor:
    """loss_fn(hidden, *per_token), for (N, D) hidden states and a loss that is a sum over the N tokens.

    The (N, vocab_size) logits would be the largest tensor of a step. So we run loss_fn on a chunk of tokens, take that
    chunk's gradients with autograd right away, and free its logits. `parameters` are all that loss_fn might use.
    """
    size = chunk_tokens(vocab_size, hidden.device.type)
    chunks = zip(hidden.detach().split(size), *(tensor.split(size) for tensor in per_token), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([loss_fn(*chunk) for chunk in chunks]).sum()
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    losses, hidden_grads = [], []
    grads: dict[Tensor, Tensor] = {}
    for x, *rest in chunks:
        x = x.requires_grad_().view_as(x)  # a view, because torch's FlopCounterMode fails on autograd.grad of a leaf
        loss = loss_fn(x, *rest)
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # as in any backward pass
            x_grad, *chunk_grads = torch.autograd.grad(loss, [x, *trainable], allow_unused=True)
        losses.append(loss.detach())
        hidden_grads.append(x_grad)
        for parameter, grad in zip(trainable, chunk_grads, strict=True):
            if grad is not None:  # summed in fp32, also where FSDP has gathered the weight in bf16
                grads[parameter] = grads[parameter] + grad if parameter in grads else grad.float()
        del chunk_grads, grad
    grads[hidden] = torch.cat(hidden_grads)
    return PrecomputedGradients.apply(torch.stack(losses).sum(), list(grads.values()), *grads)


class PrecomputedGradients(torch.autograd.Function):
    """Connects a loss to the autograd graph when its gradients with respect to `inputs` are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad * scale for grad in ctx.saved_tensors)


class Linear(nn.Linear):
    """nn.Linear. When it decodes one token or a few on a CPU it is 1.1 to 2 times as fast, measured on two cores."""

    blocks = torch.empty(0)  # a view of the weight, which we keep because making it would add a tenth to the time

    def forward(self, x: Tensor) -> Tensor:
        n_in, weight = self.in_features, self.weight
        if torch.is_grad_enabled() or not x.is_cpu or not 0 < x.numel() <= FEW_TOKENS * n_in or self.bias is not None:
            return super().forward(x)
        if x.numel() > n_in:  # the matmul library is faster with the large matrix on the left
            return (weight @ x.reshape(-1, n_in).T).T.contiguous().view(*x.shape[:-1], -1)
        # torch runs a matrix-vector multiply on one thread. As a bmm over blocks of rows, it uses all of them.
        if self.blocks.data_ptr() != weight.data_ptr():
            n_blocks = math.gcd(self.out_features, 2 ** (torch.get_num_threads() - 1).bit_length())
            self.blocks = weight.detach().reshape(n_blocks, -1, n_in)
        column = x.contiguous().as_strided((self.blocks.size(0), n_in, 1), (0, 1, n_in))
        return torch.bmm(self.blocks, column).view(*x.shape[:-1], -1)


class Dropout(nn.Dropout):
    """nn.Dropout. On a CPU, drawing a random number for each element would take a fifth of a small model's step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        # The fractional part of a product of two large random numbers is uniform, so one a token and a channel will do.
        of_tokens, of_channels = 32 + 32 * torch.rand(*x.shape[:-1], 1), 32 + 32 * torch.rand(x.size(-1))
        return torch.where((of_tokens * of_channels).frac() >= self.p, x / (1 - self.p), 0)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """F.scaled_dot_product_attention (SDPA) on (B, H, T, K), where keys and values may have fewer heads."""
    n_keys, group = keys.size(2), queries.size(1) // keys.size(1)
    if queries.is_cpu and is_causal and has_static_value(n_keys):
        trains_bf16 = queries.dtype == torch.bfloat16 and queries.requires_grad
        if blockwise_is_faster(n_keys, torch.compiler.is_compiling() and queries.dtype != torch.float16, trains_bf16):
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
            return BlockwiseAttention.apply(queries, keys, values)
    is_square_mask = mask is not None and mask.shape == (len(queries), 1, n_keys, n_keys)
    if queries.is_cpu and is_square_mask and n_keys >= MIN_SPLIT_LENGTH:
        return attention_per_sequence(queries, keys, values, mask)
    if queries.is_cpu and queries.size(2) == 1 and group > 1 and (mask is None or mask.shape[-3:-2] in ((), (1,))):
        # When decoding, a group's heads can be the queries of one head, so that its keys are read only once.
        grouped_queries = queries.reshape(len(queries), -1, group, queries.size(3))
        return F.scaled_dot_product_attention(grouped_queries, keys, values, mask).flatten(1, 2)[:, :, None]
    if group > 1 and queries.is_cuda and (mask is not None or queries.dtype != torch.bfloat16):
        # On CUDA only flash attention supports grouped queries, and it supports no mask, no fp32 and no T4.
        keys, values, group = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1), 1
    # With dynamic shapes a comparison of sizes is a SymBool, and SDPA needs a real bool.
    causal, grouped = True if is_causal else False, True if group > 1 else False  # noqa: SIM210
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)


def blockwise_is_faster(length: int, compiled: bool, trains_bf16: bool) -> bool:
    """SDPA's bf16 backward pass is so slow on a CPU that blocks win there on short rows too, and without compiling."""
    if trains_bf16:
        return length % QUERY_BLOCK == 0 and length <= max(BLOCKWISE_LENGTHS, default=0)
    return compiled and length in BLOCKWISE_LENGTHS


class BlockwiseAttention(torch.autograd.Function):
    """Causal attention in which each block of queries is multiplied only with the keys up to its own end.

    SDPA's CPU kernel skips masked keys 512 at a time, so up to that length it computes the whole (T, T) square, and
    computes it again in the backward pass. This computes about half of the square, once.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape = queries.shape
        queries, keys, values = (x.flatten(0, 1) for x in (queries * shape[3] ** -0.5, keys, values))  # (B H, T, K)
        positions, weights = torch.arange(shape[2], dtype=torch.int32), []
        for start in range(0, shape[2], QUERY_BLOCK):
            end = start + QUERY_BLOCK
            scores = queries[:, start:end] @ keys[:, :end].mT  # (B H, block, end)
            weights.append(scores.masked_fill(positions[:end] > positions[start:end, None], -torch.inf).softmax(-1))
        output = torch.cat([block @ values[:, : block.size(2)] for block in weights], dim=1)
        ctx.save_for_backward(queries, keys, values, output, *weights)
        return output.view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values, output, *weights = ctx.saved_tensors
        shape, grad = grad.shape, grad.flatten(0, 1)
        row_sums = (grad * output).sum(-1, keepdim=True)  # what softmax's gradient subtracts from each row
        query_grads, key_grad, value_grad = [], torch.zeros_like(keys), torch.zeros_like(values)
        for block in weights:
            end = block.size(2)
            rows, later_keys = slice(end - QUERY_BLOCK, end), (0, 0, 0, shape[2] - end)
            score_grad = block * (grad[:, rows] @ values[:, :end].mT - row_sums[:, rows])
            query_grads.append(score_grad @ keys[:, :end])
            key_grad = key_grad + F.pad(score_grad.mT @ queries[:, rows], later_keys)
            value_grad = value_grad + F.pad(block.mT @ grad[:, rows], later_keys)
        query_grad = torch.cat(query_grads, dim=1) * shape[3] ** -0.5
        return query_grad.view(shape), key_grad.view(shape), value_grad.view(shape)


def packed_mask(is_start: Tensor) -> Tensor:
    """The causal (B, 1, T, T) mask for rows that hold several sequences. `is_start` (B, T) marks where each begins."""
    sequence = is_start.cumsum(dim=1)
    return (sequence[:, None, :, None] == sequence[:, None, None, :]).tril()


@torch.compiler.disable
def attention_per_sequence(queries: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
    """SDPA computes even the scores that a mask hides, so with a packed_mask we call it on each sequence alone."""
    is_start = F.pad(mask[:, 0].diagonal(-1, 1, 2) == 0, (1, 0), value=True)
    if mask.dtype != torch.bool or (mask ^ packed_mask(is_start)).view(torch.uint8).max():
        return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
    lengths = is_start.flatten().nonzero()[:, 0].diff(append=torch.tensor([is_start.numel()])).tolist()
    parts = (x.transpose(1, 2).flatten(0, 1).float().split(lengths) for x in (queries, keys, values))  # (length, H, K)
    with torch.autocast("cpu", enabled=False):  # the kernel is faster in fp32
        rows = ([x.transpose(0, 1)[None] for x in part] for part in zip(*parts, strict=True))
        outputs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in rows]
    output = torch.cat([part[0].transpose(0, 1) for part in outputs])  # (B T, H, K)
    return output.unflatten(0, (len(queries), -1)).transpose(1, 2).type_as(queries)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """x.topk(k). On a GPU that is a slow kernel of its own for short rows, while the compiler fuses argmax."""
    return top_k_by_argmax(x, k) if x.is_cuda and k <= 4 and torch.compiler.is_compiling() else x.topk(k)


def top_k_by_argmax(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    left, columns, found = x.detach(), torch.arange(x.size(-1), device=x.device), []
    for _ in range(k):
        found.append(left.argmax(dim=-1, keepdim=True))
        left = left.masked_fill(columns == found[-1], -torch.inf)
    indices = torch.cat(found, dim=-1)  # (..., k)
    return torch.where(indices[..., None] == columns, x[..., None, :], 0).sum(dim=-1), indices


# Grouped matmul multiplies each group of consecutive rows by its own matrix. `ends` holds where each group ends.
# torch._grouped_mm compiles only in bf16, so we wrap it in custom ops, which the compiler calls without tracing.


def has_grouped_kernel(x: Tensor, n_groups: int, *widths: int) -> bool:
    """Without the kernel, as on a T4, we loop over the groups, which has to copy `ends` to the host."""
    aligned = all(width * x.element_size() % 16 == 0 for width in widths)
    if x.device.type == "cuda":
        is_supported = aligned and x.dtype == torch.bfloat16 and n_groups < 1024  # the CUDA kernel's own limit
        # AMD's GPUs report a capability too, which for the MI250 is also 9.0.
        return is_supported and not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    return aligned and x.device.type == "cpu"


def group_slices(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends.tolist()])]


@torch.library.custom_op("nanospark::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """(rows, in) times (groups, in, out) gives (rows, out)."""
    if has_grouped_kernel(x, *matrices.shape):
        return torch._grouped_mm(x.contiguous(), matrices, offs=ends).contiguous()
    return torch.cat([x[rows] @ matrix for rows, matrix in zip(group_slices(ends), matrices, strict=True)])


@torch.library.custom_op("nanospark::grouped_weight_grad", mutates_args=())
def grouped_weight_grad(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """(rows, out) and (rows, in) give (groups, out, in): grad.T @ x for each group, and zero for an empty group."""
    if has_grouped_kernel(grad, len(ends), grad.size(1), x.size(1)):
        result = torch._grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends).contiguous()
        is_empty = ends == F.pad(ends[:-1], (1, 0))  # some GPUs leave such a group's output uninitialised
        return result if ends.is_cpu and not is_empty.any() else result.masked_fill_(is_empty[:, None, None], 0)
    return torch.stack([grad[rows].T @ x[rows] for rows in group_slices(ends)])


def weight_grad_in_pieces(grad: Tensor, x: Tensor, ends: Tensor, n_pieces: int) -> Tensor:
    """A small expert's gradient is one tile with a long sum, which leaves most of a GPU idle. So we split the sum."""
    if n_pieces <= 1:
        return grouped_weight_grad(grad, x, ends)
    starts, steps = F.pad(ends[:-1], (1, 0)), torch.arange(1, n_pieces + 1, device=ends.device, dtype=ends.dtype)
    piece_ends = starts[:, None] + (ends - starts)[:, None] * steps // n_pieces  # (groups, pieces)
    return grouped_weight_grad(grad, x, piece_ends.flatten()).unflatten(0, (-1, n_pieces)).sum(dim=1)


def grouped_matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, matrices, ends = ctx.saved_tensors
    n_pieces = min(MOST_PIECES, BUSY_ELEMENTS // matrices.numel())
    if not (x.is_cuda and has_grouped_kernel(grad, n_pieces * matrices.size(0), *matrices.shape[1:])):
        n_pieces = 1
    # Callers pass weight.mT, so this order gives the gradient the same memory layout as the weight.
    return grouped_matmul(grad, matrices.mT, ends), weight_grad_in_pieces(grad, x, ends, n_pieces).mT, None


grouped_matmul.register_fake(lambda x, matrices, ends: x.new_empty(x.size(0), matrices.size(2)))
grouped_weight_grad.register_fake(lambda grad, x, ends: grad.new_empty(ends.size(0), grad.size(1), x.size(1)))
grouped_matmul.register_autograd(
    grouped_matmul_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
