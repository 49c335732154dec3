"""AutoCDSR and AutoCDSR+ (arXiv 2505.21811): transformers with a penalty on attention between domains.

In AutoCDSR, domains enter the penalty only, so prediction is the backbone's own. ../training/step.py chooses the
penalty's weight.

AutoCDSR+ has a stream for each of S domains, joined only by J bottleneck tokens, and a penalty on reading those.
Both forms of the streams take inputs (T, D), each token's domain (T) and the
learned tokens (J, D), and return states (T, D). They append to `shares` each layer's mean attention from items to
bottleneck tokens. Streams share the layers' weights. A stream exists even where a history has none of its items, so
that nothing depends on later items or batch mates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from recbole_ext.config.kinds import Count, CountOrZero, Mark, Needs, NonNegative, Size, one_of, word_or
from recbole_ext.data.dataset import DOMAINS
from recbole_ext.next_item.batches import NO_DOMAIN, Batch
from recbole_ext.next_item.models import attention
from recbole_ext.next_item.models.attention import SelfAttention, TransformerLayer, attention_share
from recbole_ext.next_item.models.inputs import Domains
from recbole_ext.next_item.models.interface import Loss, batch_mean
from recbole_ext.next_item.models.transformer import TransformerRecommender, TransformerSettings
from recbole_ext.ops.dropout import dropout
from recbole_ext.ops.layers import pick
from recbole_ext.ops.layout import Layout, on_host


class AutoCDSRSettings(TransformerSettings):
    """properties/model/AutoCDSR.yaml describes each of these."""

    backbone: Annotated[str, one_of("SASRec", "BERT4Rec")]
    penalty: Annotated[str, one_of("domains", "random_pairs", "entropy")]
    penalty_weight: Annotated[Any, word_or(NonNegative, "a number of at least 0", "pareto", "mgda")]
    penalty_warmup: CountOrZero
    preference_count: Annotated[Count, Field(le=100), Needs("penalty_weight", "pareto")]
    preference_index: Annotated[CountOrZero | None, Needs("penalty_weight", "pareto")]
    pareto_item_table: Annotated[bool, Needs("penalty_weight", "pareto", "mgda")]
    pareto_rescale: Annotated[bool, Needs("penalty_weight", "pareto", "mgda")]


class AutoCDSR(TransformerRecommender):
    """SASRec or BERT4Rec, with a second loss whose weight is fixed or chosen at each step."""

    Settings: ClassVar[type] = AutoCDSRSettings

    @staticmethod
    def check_settings(settings: AutoCDSRSettings) -> Iterator[str]:
        if (settings["preference_index"] or 0) > settings["preference_count"]:
            yield "preference_index cannot be more than preference_count"

    def __init__(self, config: AutoCDSRSettings, dataset: Any, *, causal: bool | None = None) -> None:
        super().__init__(config, dataset, masked=config["backbone"] == "BERT4Rec", causal=causal)
        self.domains = Domains(config, dataset)
        self.fixed_weight = None if isinstance(config["penalty_weight"], str) else config["penalty_weight"]
        self.warmup_epochs, self.warming_up = config["penalty_warmup"], False
        self.penalty_kind = config["penalty"] if "penalty" in config else "domains"  # noqa: SIM401

    def start_epoch(self, epoch: int) -> None:
        self.warming_up = epoch <= self.warmup_epochs

    def pack(self, interaction: Any) -> Batch:
        batch = super().pack(interaction)
        domains, of_targets = self.domains.of_interaction(interaction, batch)
        batch.columns[DOMAINS] = domains
        batch.target_columns.update({} if of_targets is None else {DOMAINS: of_targets})
        return batch

    def penalty(self, batch: Batch, maps: list[Tensor], share: Tensor) -> Tensor:
        """The other two kinds are controls: if they do as well, the gain is mere regularisation."""
        assert batch.domains is not None
        if self.penalty_kind == "entropy":
            return attention.attention_entropy(maps, batch.layout, self.max_seq_length + 1)
        if self.penalty_kind == "random_pairs":
            real = attention.cross_domain_pairs(batch.domains, batch.layout)
            pairs = attention.random_pairs(real, batch.layout)
            return attention.attention_share(maps, pairs, len(batch.items))
        return share

    def batch_loss(self, batch: Batch) -> Loss:
        maps: list[Tensor] = []
        batch = self.cloze.for_training(batch) if self.cloze else batch
        main = self.recommendation_loss(batch, maps)
        share = self.cross_domain_share(batch, maps)
        penalty = self.penalty(batch, maps, share)
        logs = {"recommendation_loss": main, "penalty_loss": penalty, "cross_domain_attention": share}
        weight = 0.0 if self.warming_up else self.fixed_weight
        if weight is None:
            return Loss(main, logs, penalty)
        return Loss(main + weight * penalty if weight else main, logs | {"penalty_weight": main.new_full((), weight)})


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


class AutoCDSRPlusSettings(AutoCDSRSettings):
    """properties/model/AutoCDSRPlus.yaml describes each of these."""

    bottleneck_tokens: Size
    bottleneck: Annotated[str, one_of("per_position", "per_sequence")]
    bottleneck_mean: bool
    shared_layers: Annotated[CountOrZero, Mark.SIZE, Mark.DEPTH]


class AutoCDSRPlus(AutoCDSR):
    """AutoCDSR in which domains exchange information only through bottleneck tokens."""

    Settings = AutoCDSRPlusSettings

    def __init__(self, config: AutoCDSRPlusSettings, dataset: Any) -> None:
        # Tokens that read a whole sequence show every position its future, so that form is never causal.
        causal = config["backbone"] == "SASRec" and config["bottleneck"] == "per_position"
        super().__init__(config, dataset, causal=causal)
        self.averaged = config["bottleneck_mean"]
        self.tokens = nn.Embedding(config["bottleneck_tokens"], config["hidden_size"])
        self.output_norm = nn.LayerNorm(config["hidden_size"], eps=config["layer_norm_eps"])
        self.shared_layers = self.stack(config, config["shared_layers"])
        self.initialise(config["initializer_range"])

    def run_layers(self, embedded: Tensor, batch: Batch, maps: list[Tensor] | None) -> Tensor:
        """`maps` gets each layer's share of attention from items to tokens."""
        assert batch.domains is not None
        domains = batch.domains.index_fill(0, batch.at, NO_DOMAIN) if self.cloze else batch.domains
        streams = Streams(self.domains.count, self.averaged, self.blocks_cross_domain and not self.training)
        inputs = self.with_positions(embedded, batch), domains, self.input_norm(self.tokens.weight), batch.layout
        shares = [] if maps is None else maps
        if self.causal:
            x = per_position(self.layers, *inputs, streams, shares)
        else:
            x = per_sequence(self.layers, *inputs, streams, shares, items_look_back=not self.cloze)
        x = self.output_norm(embedded + x)
        for layer in self.shared_layers:
            x = layer(x, batch.layout, None)
        return pick(x, batch.at)

    def cross_domain_share(self, batch: Batch, maps: list[Tensor]) -> Tensor:
        """The paper's Eq. 13, as a mean over layers, heads and the streams' items."""
        share = torch.stack(maps).mean()
        return batch_mean(share, len(batch.items)) if self.causal else share  # `per_sequence` has joined the ranks'.
