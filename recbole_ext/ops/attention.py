"""Softmax attention within each packed sequence.

The forms take query, key and value (T, H, d), apply no scale of their own, and return (T, H, d).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from recbole_ext.ops.cpu import attention
from recbole_ext.ops.cpu.kernel import workers
from recbole_ext.ops.cpu.matmul import fits_products
from recbole_ext.ops.cpu.simd import LANES
from recbole_ext.ops.dropout import dropout as drop
from recbole_ext.ops.dropout import new_seed, threshold_of
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.precision import in_float32, widened

# Not cuDNN's. With a mask, its gradients in 16 bits can be NaN on Hopper (pytorch/pytorch#196678).
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Cosines(NamedTuple):
    """A term of the logits: scale x (left_i · right_j), or scale x 0.01 where that product is under the threshold."""

    left: Tensor  # (T, 1 or H, D) unit vectors.
    right: Tensor
    threshold: float  # -1 turns it off.
    scales: Tensor  # (H)


def heads_first(x: Tensor, layout: Layout) -> list[Tensor]:
    """(T, H, d) to one (b, H, l, d) per bucket of `layout.for_attention`."""
    return [part.transpose(1, 2) for part in layout.for_attention.spread(x)]


@in_float32  # Rounding would move cosines across the threshold.
def thresholded_cosines(left: Tensor, right: Tensor, threshold: float, layout: Layout) -> list[Tensor]:
    """One (b, H or 1, l, l) per bucket."""
    cosines = [a @ b.mT for a, b in zip(heads_first(left, layout), heads_first(right, layout), strict=True)]
    if threshold <= -1:
        return cosines
    # F.threshold keeps values above its limit, and the paper keeps the threshold itself too.
    limit = torch.nextafter(torch.tensor(threshold, dtype=left.dtype), left.new_tensor(-2, device="cpu"))
    return [F.threshold(cosine, limit.item(), float(attention.BELOW_THRESHOLD)) for cosine in cosines]


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    *,
    causal: bool,
    dropout: float = 0.0,
    bias: Sequence[Tensor] | None = None,
    maps: list[Tensor] | None = None,
    cosines: Cosines | None = None,
) -> Tensor:
    """Use the CPU kernel where it applies, and otherwise buckets. `cosines` take the place of `bias`."""
    if causal and bias is None and maps is None and fits_products(query):
        left, right, threshold, scales = cosines or (query[:0], query[:0], -1, query.new_empty(0))
        tokens = query, key, value, left, right
        sides = (F.pad(x, (0, -x.shape[2] % LANES)) if x.shape[2] % LANES else x for x in tokens)
        out = _FusedAttention.apply(layout, dropout, threshold if threshold > -1 else -np.inf, scales, *sides)
        return out[:, :, : value.shape[2]]
    if cosines:
        parts = thresholded_cosines(cosines.left, cosines.right, cosines.threshold, layout)
        bias = [part * cosines.scales[:, None, None] for part in parts]
    return bucketed_attention(query, key, value, layout, causal=causal, dropout=dropout, bias=bias, maps=maps)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, dropout: float, limit: float, scales: Tensor, *tokens: Tensor) -> Tensor:
        strides, count = -(-layout.lengths // LANES) * LANES, workers()
        sizes = layout.lengths * strides
        squares, work = (np.concatenate([[0], np.cumsum(x)]) for x in (sizes, sizes + 64 * layout.lengths))
        places = layout.offsets, squares, np.searchsorted(work, np.linspace(0, work[-1], count + 1))
        (_, heads, width), (left, right), longest = tokens[0].shape, tokens[3:], int(strides.max())
        shape = np.array([heads, width, left.shape[1] * bool(len(scales)), *right.shape[1:], longest, squares[-1]])
        weights = [torch.empty(heads, size) for size in (squares[-1], squares[-1] if len(scales) else 0)]
        ctx.save_for_backward(*(inputs := [x.contiguous() for x in (*tokens, scales)]))
        ctx.others, ctx.boost = (float(limit), shape, *places, *weights), 1 / (1 - dropout)
        ctx.scratch = count, longest, 2 * longest + max(width, right.shape[2])
        draws, out = np.zeros((len(layout.lengths), 3), np.int64), torch.zeros(tokens[0].shape)
        for members in layout.bucket_members if dropout else ():
            draws[members] = new_seed(), 0, layout.lengths[members].max()
            draws[members, 1] = np.arange(len(members))
        attention.forward(count, *inputs, *ctx.others, torch.empty(ctx.scratch), draws, threshold_of(dropout), out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *tokens, scales = inputs = ctx.saved_tensors
        gradients, dscales = [torch.zeros(x.shape) for x in tokens], torch.zeros(ctx.scratch[0], len(scales))
        outputs = dout.contiguous(), *gradients, dscales
        attention.backward(len(dscales), *inputs, *ctx.others, torch.empty(ctx.scratch), ctx.boost, *outputs)
        return None, None, None, dscales.sum(0), *gradients


def bucketed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    *,
    causal: bool,
    dropout: float = 0.0,
    bias: Sequence[Tensor] | None = None,
    maps: list[Tensor] | None = None,
) -> Tensor:
    """Attention on the buckets of `layout.for_attention`. `bias` adds one (b, H, l, l) per bucket to the logits.

    Each bucket's weights before dropout are appended to `maps`.
    """
    return stacked_attention(
        torch.stack([query.to(value.dtype), key, value], 1), layout, 1.0, causal, dropout, bias, maps
    )


def stacked_attention(
    stacked: Tensor,
    layout: Layout,
    scale: float,
    causal: bool,
    dropout: float,
    bias: Sequence[Tensor] | None,
    maps: list[Tensor] | None,
) -> Tensor:
    """The same for queries, keys and values in one tensor (T, 3, H, d), with a scale of their products."""
    outputs, layout = [], layout.for_attention
    for index, spread in enumerate(layout.spread(stacked)):
        q, k, v = spread.permute(2, 0, 3, 1, 4).contiguous().unbind()
        hidden = layout.hidden_keys(index, causal)
        if maps is None and layout.one_bucket:  # On the CPU, dropout's masks must be those of the kernel.
            mask = (hidden if bias is None else hidden + bias[index]).to(q.dtype)
            with sdpa_kernel(_BACKENDS):
                outputs.append(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale).transpose(1, 2))
            continue
        logits = torch.add(hidden, widened(q @ k.mT), alpha=scale)
        if bias is not None:
            logits.add_(bias[index])
        weights = logits.softmax(-1)
        if maps is not None:
            maps.append(weights)
        outputs.append((drop(weights, dropout) @ v).transpose(1, 2))
    return layout.collect(outputs)


def reference_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, *, causal: bool) -> Tensor:
    """PyTorch's own attention, one sequence at a time."""
    sequences = zip(*(x.transpose(0, 1).split(layout.lengths.tolist(), 1) for x in (query, key, value)), strict=True)
    outputs = [F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1.0) for q, k, v in sequences]
    return torch.cat(outputs, 1).transpose(0, 1)
