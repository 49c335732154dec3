"""Mamba4Rec (Liu et al., arXiv 2403.03900)."""

from typing import Any

from torch import Tensor, nn

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.layers.mamba import Mamba, MambaLayer
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import DropNorm


class Mamba4Rec(PackedRecommender):
    """A stack of Mamba layers. A subclass may replace the `mixer` of each layer."""

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        self.input_norm = DropNorm(config["hidden_size"], config["dropout_prob"], config["layer_norm_eps"])
        self.layers = nn.ModuleList(MambaLayer(config, self.mixer(config)) for _ in range(config["num_layers"]))
        self.initialise(config["initializer_range"], config["mamba_init"])

    def mixer(self, config: Any) -> nn.Module:
        return Mamba(config)

    def run_layers(self, embedded: Tensor, batch: Batch) -> Tensor:
        """(T, D) to (M, D)."""
        x = self.input_norm(embedded)
        for layer in self.layers:
            x = layer(x, batch, batch.at if layer is self.layers[-1] else None)
        return x

    def encode(self, batch: Batch) -> Tensor:
        return self.run_layers(self.embed_batch(batch), batch)
