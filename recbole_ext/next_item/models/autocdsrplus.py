"""AutoCDSR+ (arXiv 2505.21811): a stream for each domain, with a penalty on reading the tokens that join them."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from recbole_ext.config.kinds import CountOrZero, Mark, Size, one_of
from recbole_ext.next_item.batches import NO_DOMAIN, Batch
from recbole_ext.next_item.models.autocdsr import AutoCDSR, AutoCDSRSettings
from recbole_ext.next_item.models.batch_means import batch_mean
from recbole_ext.next_item.models.layers.bottleneck import Streams, per_position, per_sequence
from recbole_ext.ops.layers import pick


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
