"""Mamba4Rec (Liu et al., arXiv 2403.03900), and SIGMA (Liu et al., arXiv 2408.11451), which is built on it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.kinds import CountOrZero, Probability
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.mamba import Mamba, MambaLayer
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import DropNorm, Dropout, PackedGRU
from recbole_ext.ops.layout import Layout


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


class SIGMASettings(NextItemSettings):
    """properties/model/SIGMA.yaml describes each of these."""

    gate_dropout_prob: Probability
    unflipped_items: CountOrZero


def partly_reversed(layout: Layout, kept: int) -> Tensor:
    """(T) token indices that reverse each sequence but for its last `kept` items.

    The authors' code reverses padded slots, so that short histories are read out from padding alone.
    """
    position, lasts = layout.positions, layout.last[layout.rows]
    flipped = position[lasts] + 1 - kept
    return lasts - position[lasts] + torch.where(position < flipped, flipped - 1 - position, position)


class GatedMamba(nn.Module):
    """SIGMA's mixer: a weighted sum of Mamba on both orders of the history, and a GRU."""

    def __init__(self, config: SIGMASettings) -> None:
        super().__init__()
        width, self.kept = config["hidden_size"], config["unflipped_items"]
        self.mamba = Mamba(config)
        self.gate_inputs = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.gate_silu, self.gate_sigmoid, self.output = (nn.Linear(width, width) for _ in range(3))
        self.gate_dropout = Dropout(config["gate_dropout_prob"])
        self.conv = nn.Conv1d(width, width, 3, padding=1)
        self.gru = PackedGRU(width, width)
        self.mix = nn.Parameter(torch.tensor([0.8, 0.1, 0.1]))  # Forward, reversed, GRU.

    def gated(self, x: Tensor, gate_input: nn.Module, batch: Batch) -> Tensor:
        z = x + gate_input(x)
        mixed, gate = self.mamba(x, batch), self.gate_silu(F.silu(z)) + self.gate_sigmoid(z.sigmoid())
        return mixed * (1 + self.gate_dropout(gate))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """(T, D) to (T, D)."""
        layout = batch.layout
        views = x, x.index_select(0, partly_reversed(layout, self.kept))
        forward, reversed_ = (self.gated(view, gate, batch) for view, gate in zip(views, self.gate_inputs, strict=True))
        parts = (part * bucket.real[:, :, None] for part, bucket in zip(layout.spread(x), layout.buckets, strict=True))
        local = self.gru.over(layout.collect([self.conv(part.mT).mT for part in parts]), layout)
        return self.output(self.mix[0] * forward + self.mix[1] * reversed_ + self.mix[2] * local)


class SIGMA(Mamba4Rec):
    """Mamba4Rec with the gated mixer."""

    Settings = SIGMASettings
    causal = False  # Both the reversal and the centred convolution read later items.

    def mixer(self, config: SIGMASettings) -> nn.Module:
        return GatedMamba(config)
