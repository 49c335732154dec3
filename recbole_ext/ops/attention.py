"""Softmax attention within each packed sequence.

All forms take query, key and value (T, H, d), apply no scale of their own, and return (T, H, d).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops import attention_cpu
from recbole_ext.ops.dropout import dropout as drop
from recbole_ext.ops.layout import Bucket, Layout
from recbole_ext.ops.precision import in_float32, widened
from recbole_ext.ops.simd import LANES, fits_kernels, workers

_OWN_DROPOUT = ("cpu",)  # Here the masks must be the CPU kernel's. Other devices use PyTorch's fused attention.


class Cosines(NamedTuple):
    """A term of the logits: scale x (left_i · right_j), or scale x 0.01 where that product is under the threshold."""

    left: Tensor  # (T, 1 or H, D) unit vectors.
    right: Tensor
    threshold: float  # -1 turns it off.
    scales: Tensor  # (H)


def heads_first(x: Tensor, layout: Layout) -> list[Tensor]:
    """(T, H, d) to one (b, H, l, d) per bucket."""
    return [part.transpose(1, 2) for part in layout.spread(x)]


def _hidden_keys(bucket: Bucket, causal: bool) -> Tensor:
    """-inf where a query may not look, else 0. Broadcasts to (b, H, l, l)."""
    length, device = bucket.real.shape[1], bucket.real.device
    if causal:  # Padding is on the right, so this hides it from every real query too.
        return torch.full((length, length), -torch.inf, device=device).triu_(1)
    return torch.where(bucket.real[:, None, None, :], 0.0, -torch.inf)


@in_float32  # Rounding would move cosines across the threshold.
def thresholded_cosines(left: Tensor, right: Tensor, threshold: float, layout: Layout) -> list[Tensor]:
    """One (b, H or 1, l, l) per bucket."""
    cosines = [a @ b.mT for a, b in zip(heads_first(left, layout), heads_first(right, layout), strict=True)]
    if threshold <= -1:
        return cosines
    # F.threshold keeps values above its limit, and the paper keeps the threshold itself too.
    limit = torch.nextafter(torch.tensor(threshold, dtype=left.dtype), left.new_tensor(-2, device="cpu"))
    return [F.threshold(cosine, limit.item(), float(attention_cpu.BELOW_THRESHOLD)) for cosine in cosines]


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
    if causal and bias is None and maps is None and fits_kernels(query):
        left, right, threshold, scales = cosines or (query[:0], query[:0], -1, query.new_empty(0))
        tokens = query, key, value, left, right
        sides = (F.pad(x, (0, -x.shape[2] % LANES)) if x.shape[2] % LANES else x for x in tokens)
        out = _Fused.apply(layout, dropout, threshold if threshold > -1 else -np.inf, scales, *sides)
        return out[:, :, : value.shape[2]]
    if cosines:
        parts = thresholded_cosines(cosines.left, cosines.right, cosines.threshold, layout)
        bias = [part * cosines.scales[:, None, None] for part in parts]
    return bucketed_attention(query, key, value, layout, causal=causal, dropout=dropout, bias=bias, maps=maps)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, dropout: float, limit: float, scales: Tensor, *tokens: Tensor) -> Tensor:
        sizes = layout.lengths * (-(-layout.lengths // LANES) * LANES)
        squares, work = (np.concatenate([[0], np.cumsum(x)]) for x in (sizes, sizes + 64 * layout.lengths))
        places = layout.offsets, squares, np.searchsorted(work, np.linspace(0, work[-1], workers() + 1))
        heads, out = tokens[0].shape[1], torch.zeros(tokens[0].shape)
        ctx.squares = [torch.empty(heads, size).numpy() for size in (squares[-1], squares[-1] if len(scales) else 0)]
        arrays = tuple(x.detach().contiguous().numpy() for x in tokens)
        ctx.inputs, ctx.boost = (arrays, scales.detach().contiguous().numpy(), float(limit), places), 1 / (1 - dropout)
        draws = np.zeros((len(layout.lengths), 3), np.int64)
        for members in layout.bucket_members if dropout else ():
            draws[members] = int(torch.randint(2**62, ())), 0, layout.lengths[members].max()
            draws[members, 1] = np.arange(len(members))
        attention_cpu.forward(*ctx.inputs, draws, int(dropout * 2**32), *ctx.squares, out.numpy())
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        tokens, scales, _, places = ctx.inputs
        gradients, dscales = [torch.zeros(x.shape) for x in tokens], torch.zeros(len(places[2]) - 1, len(scales))
        arrays = dout.contiguous().numpy(), tuple(x.numpy() for x in gradients), dscales.numpy()
        workers()
        attention_cpu.backward(*ctx.inputs, ctx.boost, *ctx.squares, *arrays)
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
    """Attention on buckets of similar length. `bias` adds one (b, H, l, l) per bucket to the logits.

    Each bucket's weights before dropout are appended to `maps`.
    """
    outputs = []
    inputs = zip(*(heads_first(x, layout) for x in (query, key, value)), strict=True)
    for index, (q, k, v) in enumerate(inputs):
        hidden = _hidden_keys(layout.buckets[index], causal)
        if maps is None and q.device.type not in _OWN_DROPOUT:
            mask = (hidden if bias is None else hidden + bias[index]).to(q.dtype)
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=1.0).transpose(1, 2))
            continue
        logits = widened(q @ k.mT).add_(hidden)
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
