"""Training on masked items, as in BERT4Rec."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.data.dataset import DOMAINS, SECONDS
from recbole_ext.next_item.batches import NO_DOMAIN, Batch
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import Layout

_BLANK = {DOMAINS: NO_DOMAIN}


def _extended(batch: Batch, items: Tensor, columns: dict[str, Any]) -> Batch:
    """Each sequence with one more token, and read there. `items` and the `columns` are (B)."""
    old, rows = batch.layout, np.arange(len(items))
    layout = Layout(old.lengths + 1, old.device)
    order = np.argsort(np.concatenate([np.repeat(rows, old.lengths), rows]), kind="stable")
    on_device = layout.tensor(order)

    def joined(own: Any, more: Any) -> Any:
        return torch.cat([own, more])[on_device] if isinstance(own, Tensor) else np.concatenate([own, more])[order]

    columns = {key: joined(batch.columns[key], more) for key, more in columns.items()}
    return Batch(
        layout, joined(batch.items, items), layout.last, users=batch.users, columns=columns, origin=batch.origin
    )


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
        last = batch.layout.last
        columns = {
            key: x[batch.layout.offsets[1:] - 1] if key == SECONDS else x.new_full(last.shape, _BLANK.get(key, 0))
            for key, x in batch.columns.items()
        }
        return _extended(batch, torch.zeros_like(last), columns)

    def for_training(self, batch: Batch) -> Batch:
        """Each window with the target that follows it, read at random places: at least one in each."""
        assert batch.targets is not None
        following = torch.searchsorted(batch.at, batch.layout.last)
        columns = {key: x[following] for key, x in batch.target_columns.items() if key != SECONDS}
        if batch.seconds is not None:  # As in prediction, the added token has the time of the one before it.
            columns[SECONDS] = batch.seconds[batch.layout.offsets[1:] - 1]
        whole = _extended(batch, batch.targets[following], columns)
        layout = Layout(whole.layout.lengths)  # On the host, which needs the number of places without waiting.
        draws = torch.rand(len(whole.items))
        least = draws.new_ones(len(layout.lengths)).scatter_reduce(0, layout.rows, draws, "amin")
        hidden = (draws < self.mask_ratio) | (draws == least[layout.rows])
        # Some windows hide their last item alone, which is the task at prediction.
        as_predicted = torch.rand(len(least)) < self.last_ratio
        hidden &= ~as_predicted[layout.rows]
        hidden[layout.last[as_predicted]] = True
        at = whole.layout.tensor(np.flatnonzero(hidden.numpy()))
        # The columns of a hidden event are hidden with it. Its domain stays, for the penalty of AutoCDSR.
        named = {key: x for key, x in whole.columns.items() if key not in (SECONDS, DOMAINS)}
        shown = whole.columns | {key: x.index_fill(0, at, 0) for key, x in named.items()}
        answers = {key: x[at] for key, x in named.items()}
        return replace(whole, at=at, targets=whole.items[at], columns=shown, target_columns=answers, hidden=True)

    def hide(self, embedded: Tensor, at: Tensor) -> Tensor:
        return embedded.index_copy(0, at, self.mask_embedding.weight.expand(len(at), -1))

    def read_out(self, states: Tensor) -> Tensor:
        """(M, D) to (M, D + 1). The last feature is 1, and meets the bias that `with_bias` appends."""
        return F.pad(self.head(states), (0, 1), value=1.0)

    def with_bias(self, vectors: Tensor, items: Tensor | None) -> Tensor:
        return torch.cat([vectors, self.item_bias if items is None else self.item_bias.index_select(0, items)], dim=1)
