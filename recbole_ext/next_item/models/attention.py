"""Self-attention and the post-norm transformer layer, as RecBole's SASRec has them, and measures of attention.

`maps` holds one (b, H, l, l) per layer and bucket, before dropout.
"""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.next_item.batches import NO_DOMAIN
from recbole_ext.next_item.models.interface import batch_mean
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.attention import Cosines, packed_attention, stacked_attention
from recbole_ext.ops.layers import DropNorm, FeedForward, pick
from recbole_ext.ops.layout import Layout, is_accelerator
from recbole_ext.ops.linear import Linear

ByBucket = list[Tensor] | None


class SelfAttention(nn.Module):
    """Multi-head softmax attention within each history."""

    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.causal = heads, dropout, causal
        self.scale = 1 / math.sqrt(width // heads)
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))

    def split_heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(T, D) to queries, keys and values, each (T, H, d)."""
        query, key, value = (f(x).unflatten(1, (self.heads, -1)) for f in (self.query, self.key, self.value))
        return query, key, value

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        bias: ByBucket = None,
        maps: ByBucket = None,
        cosines: Cosines | None = None,
    ) -> Tensor:
        """Scaled queries, keys and values (T, H, d) to (T, D)."""
        dropout = self.dropout if self.training else 0.0
        return packed_attention(
            query, key, value, layout, causal=self.causal, dropout=dropout, bias=bias, maps=maps, cosines=cosines
        ).flatten(1)

    def forward(self, x: Tensor, layout: Layout, bias: ByBucket = None, maps: ByBucket = None) -> Tensor:
        """(T, D) to (T, D)."""
        if is_accelerator(x.device) and type(self) is SelfAttention:  # One product in place of three.
            weight, offset = (
                torch.cat([getattr(f, name) for f in (self.query, self.key, self.value)]) for name in ("weight", "bias")
            )
            stacked, dropout = (
                F.linear(x, weight, offset).unflatten(1, (3, self.heads, -1)),
                self.dropout * self.training,
            )
            return self.output(
                stacked_attention(stacked, layout, self.scale, self.causal, dropout, bias, maps).flatten(1)
            )
        query, key, value = self.split_heads(x)
        return self.output(self.attend(query * self.scale, key, value, layout, bias, maps))


class TransformerLayer(nn.Module):
    """Attention, then a feed-forward layer. Each ends with dropout, a residual connection and a layer norm."""

    def __init__(self, config: NextItemSettings, attention: nn.Module) -> None:
        super().__init__()
        width = config["hidden_size"]
        ending = width, config["hidden_dropout_prob"], config["layer_norm_eps"]
        self.attention = attention
        self.attention_norm = DropNorm(*ending)
        self.feed_forward = FeedForward(width, config["inner_size"], config["hidden_act"])
        self.output_norm = DropNorm(*ending)

    def forward(
        self, x: Tensor, layout: Layout, at: Tensor | None, bias: ByBucket = None, maps: ByBucket = None
    ) -> Tensor:
        """(T, D) to (T, D), or to (M, D) at the given tokens."""
        return self.finish(pick(self.attention(x, layout, bias, maps), at), pick(x, at))

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        """The position-wise rest of the layer, given the attention's output and its input."""
        x = self.attention_norm(attended, x)
        return self.output_norm(self.feed_forward(x), x)


def cross_domain_pairs(domains: Tensor, layout: Layout) -> list[Tensor]:
    """(T) to one (b, 1, l, l) per bucket: True where query and key are real, and of two known domains."""
    pairs, layout = [], layout.for_attention
    for labels, bucket in zip(layout.spread(domains), layout.buckets, strict=True):
        known = bucket.real & (labels != NO_DOMAIN)
        differ = ((labels[:, :, None] != labels[:, None, :]) & known[:, :, None] & known[:, None, :])[:, None]
        pairs.append(differ if bucket.together is None else differ & bucket.together)
    return pairs


def random_pairs(like: list[Tensor], layout: Layout) -> list[Tensor]:
    """As many pairs on average as in `like`, drawn with no regard to domains. No token pairs with itself."""
    share = torch.stack([pairs.sum() for pairs in like]).sum() / max(1, (layout.lengths * (layout.lengths - 1)).sum())
    distinct = cross_domain_pairs(layout.positions, layout)
    return [pairs & (torch.rand(pairs.shape, device=pairs.device) < share) for pairs in distinct]


def attention_share(maps: list[Tensor], pairs: list[Tensor], queries: Tensor | int) -> Tensor:
    """The attention that falls on `pairs`, as a mean over layers, heads and queries: between 0 and 1."""
    sums = [(weights.mean(1, keepdim=True) * mask).sum() for weights, mask in zip(maps, itertools.cycle(pairs))]
    return batch_mean(torch.stack(sums).sum() / (queries * (len(maps) // len(pairs))), queries)


def share_by_history(maps: list[Tensor], domains: Tensor, layout: Layout) -> Tensor:
    """(B) the share of attention that crosses domains, as a mean over layers, heads and each history's queries."""
    pairs = cross_domain_pairs(domains, layout)
    by_slot = [(torch.stack(maps[i :: len(pairs)]).mean((0, 2)) * mask[:, 0]).sum(-1) for i, mask in enumerate(pairs)]
    by_token = torch.stack([layout.for_attention.collect(by_slot), (domains != NO_DOMAIN).to(by_slot[0])], 1)
    sums = by_token.new_zeros(len(layout.lengths), 2).index_add_(0, layout.rows, by_token)
    return sums[:, 0] / sums[:, 1]


def attention_entropy(maps: list[Tensor], layout: Layout, most_keys: int) -> Tensor:
    """The mean entropy of real queries, divided by the most it can be."""
    surprises = [-weights * (weights + 1e-9).log() for weights in maps]
    real = [bucket.real[:, None, :, None] for bucket in layout.for_attention.buckets]
    return attention_share(surprises, real, int(layout.lengths.sum())) / math.log(most_keys)
