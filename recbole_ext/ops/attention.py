"""Softmax attention within each packed sequence.

Both forms take query, key and value (T, H, d), apply no scale of their own, and return (T, H, d).
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.data.packing import Bucket, Layout
from recbole_ext.ops.dropout import dropout as drop
from recbole_ext.ops.precision import widened


def heads_first(x: Tensor, layout: Layout) -> list[Tensor]:
    """(T, H, d) to one (b, H, l, d) per bucket."""
    return [part.transpose(1, 2) for part in layout.spread(x)]


def _hidden_keys(bucket: Bucket, causal: bool) -> Tensor:
    """-inf where a query may not look, else 0. Broadcasts to (b, H, l, l)."""
    length, device = bucket.real.shape[1], bucket.real.device
    if causal:  # Padding is on the right, so this hides it from every real query too.
        return torch.full((length, length), -torch.inf, device=device).triu_(1)
    return torch.where(bucket.real[:, None, None, :], 0.0, -torch.inf)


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
) -> Tensor:
    """Attention on buckets of similar length. `bias` adds one (b, H, l, l) per bucket to the logits.

    Each bucket's weights before dropout are appended to `maps`.
    """
    outputs = []
    inputs = zip(*(heads_first(x, layout) for x in (query, key, value)), strict=True)
    for index, (q, k, v) in enumerate(inputs):
        logits = widened(q @ k.mT).add_(_hidden_keys(layout.buckets[index], causal))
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
