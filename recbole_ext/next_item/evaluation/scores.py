"""A tile's scores (B, items), in two forms with the same answers. A left-out item has the score -inf."""

import torch
from torch import Tensor

from recbole_ext.errors import NotFinite
from recbole_ext.ops.scores import ItemTable, best_items, count_ahead, is_ahead, leave_out
from recbole_ext.ops.softmax import Offsets


def checked_scores(scores: Tensor) -> Tensor:
    """(M, items) in float32, with -inf for padding."""
    scores = scores.detach().float()
    scores[:, 0] = -torch.inf
    if scores.amax(1).isnan().any():
        raise NotFinite("The model's scores hold NaN, so they cannot be ranked. Try a lower learning_rate.")
    return scores


class HeldScores:
    """Every score is in memory. `left_out` (items) is a mask of the items that may not be ranked."""

    def __init__(self, scores: Tensor, left_out: Tensor | None) -> None:
        self._scores = checked_scores(scores)
        leave_out(self._scores, left_out)

    def leave_out(self, rows: Tensor, items: Tensor) -> None:
        leave_out(self._scores, seen=(rows, items))

    def at(self, rows: Tensor, items: Tensor) -> Tensor:
        """The scores of some cells. The two broadcast."""
        return self._scores[rows, items]

    def count_ahead(self, rows: Tensor, limits: Tensor, lasts: Tensor) -> Tensor:
        return count_ahead(self._scores, rows, limits, lasts)

    def best(self, k: int, among: tuple[Tensor, Tensor] | None) -> Tensor:
        """(B, k) the best of all items, or of the cells `among`."""
        if among is None or not k:
            return best_items(self._scores, k)[1]
        return best_items(torch.full_like(self._scores, -torch.inf).index_put_(among, self.at(*among)), k)[1]


class ProductScores:
    """For one target in each row. Scores are products of states (B, D) with a table, except in a few cells."""

    def __init__(self, table: ItemTable, states: Tensor, offsets: Offsets | None, left_out: Tensor | None) -> None:
        self._table, self._states, self._items = table, states, len(table.vectors)
        self._pool = torch.arange(self._items) > 0 if left_out is None else ~left_out
        self._counted: Tensor | None = None
        # The exceptions, sorted by row x items + item. The last is of no row, and ends every search.
        self._keys, self._values = torch.tensor([len(states) * self._items]), torch.zeros(1)
        if offsets:
            rows, items, kinds = offsets.cells(states.device)
            self._change(rows, items, table.at(states, rows, items) + offsets.amounts[kinds].float())

    def _change(self, rows: Tensor, items: Tensor, values: Tensor) -> None:
        keys, order = torch.cat([rows * self._items + items, self._keys]).sort(stable=True)
        newest = torch.cat([torch.ones(1, dtype=torch.bool), keys[1:] != keys[:-1]])
        self._keys, self._values = keys[newest], torch.cat([values, self._values])[order[newest]]

    def leave_out(self, rows: Tensor, items: Tensor) -> None:
        self._change(rows, items, torch.full(rows.shape, -torch.inf))

    def at(self, rows: Tensor, items: Tensor) -> Tensor:
        rows, items = torch.broadcast_tensors(rows, items)
        scores = self._table.at(self._states, rows.flatten(), items.flatten()).view_as(items)
        if len(self._keys) > 1:
            places = torch.searchsorted(self._keys, keys := rows * self._items + items)
            scores = torch.where(self._keys[places] == keys, self._values[places], scores)
        return scores.masked_fill_(~self._pool[items], -torch.inf)

    def count_ahead(self, rows: Tensor, limits: Tensor, lasts: Tensor) -> Tensor:
        """For each row once. A later call must have the same limits, or -inf for some, whose counts mean nothing."""
        if self._counted is None:
            self._counted = self._table.count_ahead(self._states, limits, lasts, self._pool)
        rows, items = self._keys[:-1] // self._items, self._keys[:-1] % self._items
        changed, products = self._values[:-1], self._table.at(self._states, rows, items)
        now, before = (is_ahead(x, items, limits[rows], lasts[rows]).long() for x in (changed, products))
        return self._counted.index_add(0, rows, (now - before) * self._pool[items])

    def best(self, k: int, among: tuple[Tensor, Tensor] | None) -> Tensor:
        assert not k, "lists need HeldScores"
        return torch.empty(len(self._states), 0, dtype=torch.long)


Scores = HeldScores | ProductScores
