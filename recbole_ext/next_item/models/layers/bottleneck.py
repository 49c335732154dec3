"""AutoCDSR+'s streams: one for each of S domains, joined only by J bottleneck tokens.

Both forms take inputs (T, D), each token's domain (T) and the learned tokens (J, D), and return states (T, D). They
append to `shares` each layer's mean attention from items to bottleneck tokens. Streams share the layers' weights.
A stream exists even where a history has none of its items, so that nothing depends on later items or batch mates.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.next_item.batches import NO_DOMAIN
from recbole_ext.next_item.models.layers.attention import SelfAttention, TransformerLayer
from recbole_ext.next_item.models.layers.cross_domain import attention_share
from recbole_ext.ops.dropout import dropout
from recbole_ext.ops.layout import Layout, on_host


@dataclass(frozen=True)
class Streams:
    """How many streams there are, and how they share the bottleneck tokens."""

    count: int
    averaged: bool  # Whether each layer ends by replacing the tokens with their mean over streams.
    blocked: bool  # Whether items are kept from reading the tokens.


def _attend(
    attention: SelfAttention,
    query: Tensor,
    streams: Tensor,
    items: tuple[Tensor, Tensor, Tensor],
    own: tuple[Tensor, Tensor],
    layout: Layout,
    hide_own: bool = False,
) -> tuple[Tensor, Tensor]:
    """Queries at t read their stream's items up to t, and position t's own tokens.

    query (T, G, I, H, d) is G groups of I queries, in `streams` (T, G). `items` are keys and values (T, H, d) and
    domains (T); `own` are keys and values (T, G, J, H, d). A G of 1 broadcasts. Returns the output (T, G, I, D) and
    the weights on the own tokens (T, G, I, H, J).
    """
    query = query * attention.scale
    on_own = (query[:, :, :, None] * own[0][:, :, None]).sum(-1).mT.expand(-1, streams.shape[1], -1, -1, -1)
    if hide_own:
        on_own = torch.full_like(on_own, -torch.inf)
    from_items, weights, dropped, layout = [], [], [], layout.for_attention
    buckets = zip(*map(layout.spread, (query, streams, on_own, *items)), strict=True)
    for index, (q, stream, extra, k, v, domain) in enumerate(buckets):
        length = q.shape[1]
        earlier = (layout.hidden_keys(index, causal=True) == 0).view(-1, length, 1, length)
        visible = (stream[..., None] == domain[:, None, None, :]) & earlier  # (b, l, G, l)
        logits = torch.einsum("blgihd,bmhd->blgihm", q, k) + torch.where(visible, 0.0, -torch.inf)[:, :, :, None, None]
        both = torch.cat([logits, extra], dim=-1).softmax(-1)
        kept = dropout(both, attention.dropout if attention.training else 0.0)
        from_items.append(torch.einsum("blgihm,bmhd->blgihd", kept[..., :length], v))
        weights.append(both[..., length:])
        dropped.append(kept[..., length:])
    from_own = (layout.collect(dropped).mT[..., None] * own[1][:, :, None]).sum(3)
    return attention.output((layout.collect(from_items) + from_own).flatten(-2)), layout.collect(weights)


def per_position(
    layers: nn.ModuleList,
    x: Tensor,
    domains: Tensor,
    tokens: Tensor,
    layout: Layout,
    streams: Streams,
    shares: list[Tensor],
) -> Tensor:
    """Every position has its own tokens, which read only the past. So one pass can train every position."""
    state = tokens.expand(len(x), 1, -1, -1)  # (T, 1 or S, J, D)
    every_stream = torch.arange(streams.count, device=x.device).expand(len(x), -1)
    for layer in layers:
        assert isinstance(layer, TransformerLayer) and isinstance(layer.attention, SelfAttention)
        attention = layer.attention
        query, key, value = attention.split_heads(x)
        token_query, *own = (part.unflatten(0, state.shape[:3]) for part in attention.split_heads(state.flatten(0, 2)))
        items = key, value, domains
        mine = own if state.shape[1] == 1 else [part.take_along_dim(domains.view(-1, 1, 1, 1, 1), 1) for part in own]
        read, weights = _attend(
            attention, query[:, None, None], domains[:, None], items, (mine[0], mine[1]), layout, streams.blocked
        )
        shares.append(weights.sum(-1).mean())
        x = layer.finish(read.flatten(1), x)
        if layer is not layers[-1]:  # Nothing reads the last layer's tokens.
            read = _attend(attention, token_query, every_stream, items, (own[0], own[1]), layout)[0]
            state = layer.finish(read, state)
            state = state.mean(1, keepdim=True) if streams.averaged else state
    return x


def per_sequence(
    layers: nn.ModuleList,
    x: Tensor,
    domains: Tensor,
    tokens: Tensor,
    layout: Layout,
    streams: Streams,
    shares: list[Tensor],
    items_look_back: bool,
) -> Tensor:
    """The paper's form: each stream starts with the tokens, which read all of it.

    A token of NO_DOMAIN, which is a mask, joins every stream, and its states are summed.
    """
    size, labels = len(tokens), on_host(domains)[:, None]
    members, stream = np.nonzero((labels == np.arange(streams.count)) | (labels == NO_DOMAIN))
    groups = len(layout.lengths) * streams.count
    rows = np.repeat(np.arange(len(layout.lengths)), layout.lengths)
    group = np.concatenate([np.repeat(np.arange(groups), size), rows[members] * streams.count + stream])
    order = np.argsort(group, kind="stable")
    packed = Layout(np.bincount(group), layout.device)
    source = packed.tensor(np.concatenate([np.tile(len(x) + np.arange(size), groups), members])[order])
    token_slots = packed.tensor(np.flatnonzero(order < groups * size))

    bias, to_tokens, rows_of = [], [], packed.for_attention
    for bucket, positions in zip(rows_of.buckets, rows_of.spread(packed.positions), strict=True):
        query, key = positions[:, None, :, None], positions[:, None, None, :]
        crossing = (query >= size) & (key < size)  # From an item to a token.
        hidden = (crossing & streams.blocked) | ((query >= size) & (key > query) & items_look_back)
        bias.append(torch.where(hidden, -torch.inf, 0.0))
        to_tokens.append(crossing & bucket.real[:, None, :, None])

    state = torch.cat([x, tokens]).index_select(0, source)
    for layer in layers:
        maps: list[Tensor] = []
        state = layer(state, packed, None, bias, maps)
        shares.append(attention_share(maps, to_tokens, len(members)))
        if streams.averaged:
            by_stream = state.index_select(0, token_slots).unflatten(0, (-1, streams.count, size))
            state = state.index_copy(0, token_slots, by_stream.mean(1, keepdim=True).expand_as(by_stream).flatten(0, 2))
    return state.new_zeros(len(x) + size, x.shape[1]).index_add(0, source, state)[: len(x)]
