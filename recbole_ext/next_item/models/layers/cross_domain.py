"""Measures of attention maps. `maps` holds one (b, H, l, l) per layer and bucket, before dropout."""

import itertools
import math

import torch
from torch import Tensor

from recbole_ext.next_item.batches import NO_DOMAIN
from recbole_ext.next_item.models.batch_means import batch_mean
from recbole_ext.ops.layout import Layout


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
