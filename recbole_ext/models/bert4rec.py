"""BERT4Rec (Sun et al., CIKM 2019) at RecBole's sizes.

Unlike RecBole's, it trains on each user's last training item too, and keeps the oldest item when it predicts: the
mask gets a position of its own after the history.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.settings import Settings
from recbole_ext.data.packing import Batch, Layout
from recbole_ext.models.interface import Loss
from recbole_ext.models.sasrec import SASRec


def append(values: Tensor, last: Tensor, layout: Layout) -> Tensor:
    """(T) and (B) to (T + B): each sequence, then its entry of `last`."""
    out = values.new_empty(len(values) + len(last))
    out[torch.arange(len(values), device=values.device) + layout.rows] = values
    out[layout.tensor(layout.offsets[1:] + np.arange(len(last)))] = last
    return out


class BERT4Rec(SASRec):
    causal = False
    masks_items = True

    def __init__(self, config: Settings, dataset: Any) -> None:
        super().__init__(config, dataset)
        width = config["hidden_size"]
        self.mask_ratio, self.last_ratio = config["mask_ratio"], config["ft_ratio"]
        self.position_embedding = nn.Embedding(self.max_seq_length + 1, width)
        self.mask_embedding = nn.Embedding(1, width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=config["layer_norm_eps"]))
        self.item_bias = nn.Parameter(torch.zeros(self.n_items, 1))
        self.initialise(config["initializer_range"])

    def item_vectors(self) -> Tensor:
        """(items, D + 1): the bias is a last feature, which every state has as 1."""
        return torch.cat([super().item_vectors(), self.item_bias], dim=1)

    def fill_in(self, batch: Batch) -> Tensor:
        """(M, D + 1) states at the batch's places, whose items are hidden."""
        x = self.embed(batch.items).index_copy(0, batch.at, self.mask_embedding.weight.expand(len(batch.at), -1))
        return F.pad(self.head(self.run_layers(x, batch)), (0, 1), value=1.0)

    def encode(self, batch: Batch) -> Tensor:
        """Reads each history's end only."""
        layout = Layout(batch.layout.lengths + 1, batch.layout.device)
        return self.fill_in(
            Batch(layout, append(batch.items, torch.zeros_like(batch.layout.last), batch.layout), layout.last)
        )

    def masked(self, batch: Batch) -> Batch:
        """Each window with the target that follows it, read at random places: at least one in each."""
        assert batch.targets is not None
        layout = Layout(batch.layout.lengths + 1, batch.layout.device)
        items = append(batch.items, batch.targets[torch.searchsorted(batch.at, batch.layout.last)], batch.layout)
        draws = torch.rand(len(items), device=layout.device)
        least = draws.new_ones(len(layout.lengths)).scatter_reduce(0, layout.rows, draws, "amin")
        hidden = (draws < self.mask_ratio) | (draws == least[layout.rows])
        # Some windows hide their last item alone, which is the task at prediction.
        as_predicted = torch.rand(len(least), device=layout.device) < self.last_ratio
        hidden &= ~as_predicted[layout.rows]
        hidden[layout.last[as_predicted]] = True
        at = hidden.nonzero().squeeze(1)
        return Batch(layout, items, at, items[at])

    def batch_loss(self, batch: Batch) -> Loss:
        masked = self.masked(batch)
        return Loss(self.prediction_loss(self.fill_in(masked), masked.targets))
