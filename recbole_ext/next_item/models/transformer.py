"""SASRec, BERT4Rec and LinRec, and the transformer under them and under the models that are built on them."""

from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.kinds import Mark
from recbole_ext.errors import BadSetting
from recbole_ext.next_item.batches import NO_DOMAIN, Batch
from recbole_ext.next_item.models.attention import (
    ByBucket,
    SelfAttention,
    TransformerLayer,
    attention_share,
    cross_domain_pairs,
    share_by_history,
)
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.cloze import Cloze
from recbole_ext.next_item.models.inputs import Domains
from recbole_ext.next_item.models.interface import Loss, batch_mean
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import Dropout
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import selective_scan


class TransformerSettings(NextItemSettings):
    """A transformer's sizes have RecBole's usual names."""

    block_cross_domain: Annotated[bool, Mark.CONTROL, Mark.EVALUATION]


class TransformerRecommender(PackedRecommender):
    """Post-norm layers over item and position embeddings. With `masked`, it is bidirectional and fills in masks."""

    Settings: ClassVar[type] = TransformerSettings

    def __init__(self, config: TransformerSettings, dataset: Any, *, masked: bool, causal: bool | None = None) -> None:
        super().__init__(config, dataset)
        width = config["hidden_size"]
        self.masks_items, self.causal = masked, not masked if causal is None else causal
        self.blocks_cross_domain = "block_cross_domain" in config and config["block_cross_domain"]
        if self.blocks_cross_domain:
            Domains(config, dataset)  # Refuses data that has none, before any training.
        self.position_embedding = nn.Embedding(self.max_seq_length + masked, width)
        self.input_norm = nn.LayerNorm(width, eps=config["layer_norm_eps"])
        self.dropout = Dropout(config["hidden_dropout_prob"])
        self.layers = self.stack(config, config["n_layers"])
        self.cloze = Cloze(config, self.n_items) if masked else None
        self.initialise(config["initializer_range"])

    def attention(self, config: NextItemSettings) -> nn.Module:
        return SelfAttention(config["hidden_size"], config["n_heads"], config["attn_dropout_prob"], self.causal)

    def stack(self, config: TransformerSettings, count: int) -> nn.ModuleList:
        return nn.ModuleList(TransformerLayer(config, self.attention(config)) for _ in range(count))

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        vectors = super().item_vectors(items)
        return self.cloze.with_bias(vectors, items) if self.cloze else vectors

    def with_positions(self, embedded: Tensor, batch: Batch) -> Tensor:
        return self.dropout(self.input_norm(embedded + self.position_embedding(batch.layout.positions)))

    def run_layers(self, embedded: Tensor, batch: Batch, maps: list[Tensor] | None) -> Tensor:
        """(T, D) to (M, D). Attention weights are appended to `maps`."""
        x, bias = self.with_positions(embedded, batch), None
        if self.blocks_cross_domain and not self.training:
            if batch.domains is None:
                raise BadSetting("block_cross_domain needs data with domains.")
            bias = [torch.where(pairs, -torch.inf, 0.0) for pairs in cross_domain_pairs(batch.domains, batch.layout)]
        for layer in self.layers:
            x = layer(x, batch.layout, batch.at if layer is self.layers[-1] else None, bias, maps)
        return x

    def states(self, batch: Batch, maps: list[Tensor] | None = None) -> Tensor:
        """One state for each of the batch's places. A masked model does not see the items there."""
        if not self.cloze:
            return self.run_layers(self.embed_batch(batch), batch, maps)
        return self.cloze.read_out(self.run_layers(self.cloze.hide(self.embed_batch(batch), batch.at), batch, maps))

    def encode(self, batch: Batch) -> Tensor:
        """A masked model reads each history's end only."""
        return self.states(self.cloze.for_prediction(batch) if self.cloze else batch)

    def recommendation_loss(self, batch: Batch, maps: list[Tensor] | None = None) -> Tensor:
        """A masked model has drawn its own targets, so the trainer does not know how many each rank has."""
        states = self.states(batch, maps) if self.cloze or maps is not None else self.encode(batch)
        loss = self.prediction_loss(states, batch.targets, batch)
        return batch_mean(loss, len(batch.at)) if self.cloze else loss

    def batch_loss(self, batch: Batch) -> Loss:
        batch = self.cloze.for_training(batch) if self.cloze else batch
        return Loss(self.recommendation_loss(batch))

    def cross_domain_share(self, batch: Batch, maps: list[Tensor]) -> Tensor:
        """The AutoCDSR paper's Eq. 5, as a mean over layers, heads and queries."""
        assert batch.domains is not None
        pairs = cross_domain_pairs(batch.domains, batch.layout)
        return attention_share(maps, pairs, (batch.domains != NO_DOMAIN).sum())

    def cross_domain_attention(self, batch: Batch) -> Tensor | None:
        maps: list[Tensor] = []
        batch = self.cloze.for_prediction(batch) if self.cloze else batch
        self.states(batch, maps)
        assert batch.domains is not None
        if maps and maps[0].ndim:
            return share_by_history(maps, batch.domains, batch.layout)
        return self.cross_domain_share(batch, maps) if maps else None


class SASRec(TransformerRecommender):
    """The causal transformer."""

    def __init__(self, config: TransformerSettings, dataset: Any) -> None:
        super().__init__(config, dataset, masked=False)


class BERT4Rec(TransformerRecommender):
    """The bidirectional transformer, trained to fill in masked items."""

    def __init__(self, config: TransformerSettings, dataset: Any) -> None:
        super().__init__(config, dataset, masked=True)


class LinearAttention(SelfAttention):
    """out_t = Σ_{s<=t} (q_t · k_s) v_s / √d. The authors' code sums over padding and later items too."""

    scan_kernel = "auto"

    def forward(self, x: Tensor, layout: Layout, bias: ByBucket = None, maps: ByBucket = None) -> Tensor:
        """(T, D) to (T, D). There are no attention maps to bias or to record."""
        query, key, value = self.split_heads(x)
        query, key = (F.normalize(F.elu(side), dim=-1, eps=1e-8) for side in (query, key))
        width = self.output.in_features // self.heads
        # A running sum of k vᵀ, read by q, is a scan that never decays.
        steps, no_decay = torch.ones_like(x[:, :width]), x.new_zeros(width, width)
        heads = zip(query.unbind(1), key.unbind(1), value.unbind(1), strict=True)
        sums = [selective_scan(v, steps, no_decay, k, q, layout, self.scan_kernel) for q, k, v in heads]
        return self.output(torch.cat(sums, 1) * self.scale)


class LinRec(SASRec):
    """SASRec with linear attention in place of softmax attention."""

    def attention(self, config: NextItemSettings) -> nn.Module:
        attention = LinearAttention(config["hidden_size"], config["n_heads"], dropout=0.0, causal=True)
        attention.scan_kernel = config["scan_kernel"]
        return attention
