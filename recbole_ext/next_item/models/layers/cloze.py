"""Training on masked items, as in BERT4Rec."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.next_item.batches import NO_DOMAIN, Batch
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import Layout


def _extended(batch: Batch, items: Tensor, domains: Tensor | None) -> Batch:
    """Each sequence with one more token, and read there. `items` and `domains` are (B)."""
    old = batch.layout
    layout = Layout(old.lengths + 1, old.device)
    order = layout.tensor(
        np.argsort(
            np.concatenate([np.repeat(np.arange(len(items)), old.lengths), np.arange(len(items))]), kind="stable"
        )
    )
    joined = None if batch.domains is None or domains is None else torch.cat([batch.domains, domains])[order]
    return Batch(layout, torch.cat([batch.items, items])[order], layout.last, domains=joined)


class Cloze(nn.Module):
    """The mask token, the choice of what to mask, and the output head with its bias for each item."""

    def __init__(self, config: NextItemSettings, n_items: int) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.mask_ratio, self.last_ratio = config["mask_ratio"], config["ft_ratio"]
        self.mask_embedding = nn.Embedding(1, width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=config["layer_norm_eps"]))
        self.item_bias = nn.Parameter(torch.zeros(n_items, 1))

    def for_prediction(self, batch: Batch) -> Batch:
        """Each history, then a place to fill in."""
        nothing = torch.zeros_like(batch.layout.last)
        return _extended(batch, nothing, nothing + NO_DOMAIN)

    def for_training(self, batch: Batch) -> Batch:
        """Each window with the target that follows it, read at random places: at least one in each."""
        assert batch.targets is not None
        following = torch.searchsorted(batch.at, batch.layout.last)
        domains = None if batch.target_domains is None else batch.target_domains[following]
        whole = _extended(batch, batch.targets[following], domains)
        layout = Layout(whole.layout.lengths)  # On the host, which needs the number of places without waiting.
        draws = torch.rand(len(whole.items))
        least = draws.new_ones(len(layout.lengths)).scatter_reduce(0, layout.rows, draws, "amin")
        hidden = (draws < self.mask_ratio) | (draws == least[layout.rows])
        # Some windows hide their last item alone, which is the task at prediction.
        as_predicted = torch.rand(len(least)) < self.last_ratio
        hidden &= ~as_predicted[layout.rows]
        hidden[layout.last[as_predicted]] = True
        at = whole.layout.tensor(np.flatnonzero(hidden.numpy()))
        return Batch(whole.layout, whole.items, at, whole.items[at], domains=whole.domains)

    def hide(self, embedded: Tensor, at: Tensor) -> Tensor:
        return embedded.index_copy(0, at, self.mask_embedding.weight.expand(len(at), -1))

    def read_out(self, states: Tensor) -> Tensor:
        """(M, D) to (M, D + 1). The last feature is 1, and meets the bias that `with_bias` appends."""
        return F.pad(self.head(states), (0, 1), value=1.0)

    def with_bias(self, vectors: Tensor, items: Tensor | None) -> Tensor:
        return torch.cat([vectors, self.item_bias if items is None else self.item_bias.index_select(0, items)], dim=1)
