"""Training by masked items, as BERT4Rec does. With baskets, a whole basket is masked."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.arrays import ranges
from recbole_ext.data.dataset import DOMAINS, SECONDS
from recbole_ext.next_item.batches import NO_DOMAIN, Batch, Lines
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import Layout, on_host

_BLANK = {DOMAINS: NO_DOMAIN}


def _inserted(own: Lines, own_rows: np.ndarray, more: Lines, more_rows: np.ndarray, layout: Layout) -> Lines:
    """The events of both, sorted by their histories. It has the columns of `more`."""
    order = np.argsort(np.concatenate([own_rows, more_rows]), kind="stable")
    on_device = layout.tensor(order)

    def joined(a: Any, b: Any) -> Any:
        return torch.cat([a, b])[on_device] if isinstance(a, Tensor) else np.concatenate([a, b])[order]

    return Lines(joined(own.items, more.items), {key: joined(own.columns[key], x) for key, x in more.columns.items()})


def _selected(lines: Lines, index: np.ndarray, layout: Layout) -> Lines:
    on_device = layout.tensor(index)
    return Lines(lines.items[on_device], {k: x[index if k == SECONDS else on_device] for k, x in lines.columns.items()})


def _extended(batch: Batch, more: Lines, sizes: np.ndarray) -> Batch:
    """Each history with one more token, and read there. `sizes` (B) says how many of the events `more` each has."""
    old, histories = batch.layout, np.arange(len(sizes))
    layout, rows = Layout(old.lengths + 1, old.device), np.repeat(histories, old.lengths)
    firsts = _selected(more, np.cumsum(sizes) - sizes, layout)
    tokens, baskets = _inserted(Lines(batch.items, batch.columns), rows, firsts, histories, layout), None
    if batch.baskets and batch.baskets.layout:
        lengths = batch.baskets.layout.lengths
        baskets = _inserted(batch.baskets, np.repeat(rows, lengths), more, np.repeat(histories, sizes), layout)
        baskets = replace(baskets, layout=Layout(np.insert(lengths, old.offsets[1:], sizes), old.device))
    extended = Batch(layout, tokens.items, layout.last, users=batch.users, columns=tokens.columns, baskets=baskets)
    return replace(extended, origin=batch.origin)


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
        return _extended(batch, Lines(torch.zeros_like(last), columns), np.ones(len(last), np.int64))

    def for_training(self, batch: Batch) -> Batch:
        """Each window with the target that follows it, read at random places: at least one in each."""
        assert batch.targets is not None
        at, lasts = on_host(batch.at), batch.layout.offsets[1:] - 1
        at = at if batch.target_rows is None else at[batch.target_rows]
        starts, ends = np.searchsorted(at, lasts), np.searchsorted(at, lasts, side="right")
        columns = {key: x for key, x in batch.target_columns.items() if key != SECONDS}
        following = _selected(Lines(batch.targets, columns), ranges(starts, ends - starts), batch.layout)
        if batch.seconds is not None:  # As in prediction, the added token has the time of the one before it.
            following.columns[SECONDS] = np.repeat(batch.seconds[lasts], ends - starts)
        whole = _extended(batch, following, ends - starts)
        layout = Layout(whole.layout.lengths)  # On the host, which needs the number of places without waiting.
        draws = torch.rand(len(whole.items))
        least = draws.new_ones(len(layout.lengths)).scatter_reduce(0, layout.rows, draws, "amin")
        hidden = (draws < self.mask_ratio) | (draws == least[layout.rows])
        # Some windows hide their last item alone, which is the task at prediction.
        as_predicted = torch.rand(len(least)) < self.last_ratio
        hidden &= ~as_predicted[layout.rows]
        hidden[layout.last[as_predicted]] = True
        places, rows = np.flatnonzero(hidden.numpy()), None
        lines, masked = places, whole.layout.tensor(places)
        if of_lines := whole.lines.layout:
            sizes = of_lines.lengths[places]
            lines, rows = ranges(of_lines.offsets[places], sizes), np.repeat(np.arange(len(places)), sizes)
        # The columns of a hidden event are hidden with it. Its domain stays, for the penalty of AutoCDSR.
        named = [key for key in whole.columns if key not in (SECONDS, DOMAINS)]
        shown = whole.columns | {key: whole.columns[key].index_fill(0, masked, 0) for key in named}
        answers = _selected(
            Lines(whole.lines.items, {key: whole.lines.columns[key] for key in named}), lines, whole.layout
        )
        whole = replace(whole, at=masked, columns=shown, hidden=True)
        return replace(whole, targets=answers.items, target_columns=answers.columns, target_rows=rows)

    def hide(self, embedded: Tensor, at: Tensor) -> Tensor:
        return embedded.index_copy(0, at, self.mask_embedding.weight.expand(len(at), -1))

    def read_out(self, states: Tensor) -> Tensor:
        """(M, D) to (M, D + 1). The last feature is 1, and meets the bias that `with_bias` appends."""
        return F.pad(self.head(states), (0, 1), value=1.0)

    def with_bias(self, vectors: Tensor, items: Tensor | None) -> Tensor:
        return torch.cat([vectors, self.item_bias if items is None else self.item_bias.index_select(0, items)], dim=1)
