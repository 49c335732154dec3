"""Learned terms that a network adds to its scores: for the items in a user's history, and for the trend."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.data.replay import HALF_LIVES, Replay, by_moment
from recbole_ext.data.settings import DAY
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.own_items import HISTORY_FEATURES, OWN_FEATURES, OwnItems
from recbole_ext.ops.seen import AGES, COUNTS, Pairs
from recbole_ext.ops.softmax import GroupBias

_GAIN = 10  # The offset must reach several units within a few epochs, at a learning rate that suits embeddings.
_TREND_GAIN, _HIDDEN = 3, 32
_MOST_PERIODS, _MOST_CELLS = 1024, 2**23  # Of the table of trends that training reads: periods, and periods x items.


def log_trend(counts: np.ndarray) -> np.ndarray:
    """A count far below one event is as good as none."""
    return np.log1p(10 * counts.astype(np.float32))


def _moments(batch: Batch, replay: Replay) -> np.ndarray:
    """A batch that is not for lists is read as of the refresh before each target."""
    if batch.moments is not None:
        return batch.moments
    data, _, ends = batch.past
    return replay.moments_of(data, ends) if batch.origin else replay.moments_after(data, ends)


class SeenOffset(nn.Module):
    """A constant, plus one term for how many events ago the item last occurred and one for how often it did."""

    no_weight_decay = ("constant", "by_age", "by_count")

    def __init__(self) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.zeros(()))
        self.by_age, self.by_count = nn.Parameter(torch.zeros(AGES, 1)), nn.Parameter(torch.zeros(COUNTS))

    def forward(self) -> Tensor:
        """(AGES x COUNTS) the offset for each kind of cell."""
        return _GAIN * (self.constant + self.by_age + self.by_count).flatten()


class RepeatTerm(nn.Module):
    """A small network that gives each item of the history an offset, from the user's counts, recency and gaps."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self._replay, inputs = replay, OWN_FEATURES + HISTORY_FEATURES
        # As parameters and not as layers, because `initialise` draws those too small for such inputs.
        self.inner = nn.Parameter(torch.randn(inputs, _HIDDEN) / math.sqrt(inputs))
        self.inner_bias, self.constant = nn.Parameter(torch.zeros(_HIDDEN)), nn.Parameter(torch.zeros(()))
        self.outer = nn.Parameter(0.01 * torch.randn(_HIDDEN))
        self.no_weight_decay = tuple(self._parameters)

    def forward(self, batch: Batch, column_of: np.ndarray) -> tuple[Pairs, Tensor]:
        """The cells, each of a kind of its own, and their offsets. `column_of` is as for `Batch.seen`."""
        own = OwnItems(batch.past, _moments(batch, self._replay), column_of >= 0)
        features = batch.layout.tensor(np.vstack([own.features().T, own.history_features().T[:, own.rows]]))
        hidden = torch.addmm(self.inner_bias[:, None], self.inner.T, features.to(self.inner.dtype)).relu_()
        pairs = Pairs(*np.array([own.rows, column_of[own.items], np.arange(len(own.rows))], np.int32))
        return pairs, (_GAIN * self.constant + 3 * (self.outer[None] @ hidden)[0]).to(self.inner.dtype)


class TrendTerm(nn.Module):
    """A weighted sum of the logarithms of each item's recent counts, under several half-lives."""

    no_weight_decay = ("weights",)

    def __init__(self, replay: Replay, n_items: int, train_days: float | None) -> None:
        super().__init__()
        self._replay, self._n_items, self._span = replay, n_items, (train_days or np.inf) * DAY
        self.weights = nn.Parameter(torch.full((HALF_LIVES,), 1 / HALF_LIVES / _TREND_GAIN))

    @cached_property
    def _table(self) -> tuple[np.ndarray, Tensor]:
        """The starts of P periods, each of whole refreshes, and the trends (P, V, H) as of those."""
        replay, periods = self._replay, min(_MOST_PERIODS, max(8, _MOST_CELLS // self._n_items))
        unit, first = replay.refresh or 1, max(replay.start, replay.now - self._span)
        step = unit * math.ceil((replay.now - first) / unit / periods)
        starts = replay.moments_at(np.arange(first // step * step, replay.now, step))
        table = torch.empty(len(starts), self._n_items, HALF_LIVES, dtype=torch.float16)
        for row, start in zip(table, starts.tolist(), strict=True):
            row.copy_(torch.from_numpy(log_trend(replay.trend(start)).T))
        return starts, table.to(self.weights.device)

    def for_loss(self, batch: Batch, classes: Tensor) -> GroupBias:
        """For the items `classes`, as of the start of each target's period."""
        starts, table = self._table
        periods = np.searchsorted(starts, _moments(batch, self._replay), side="right").clip(1) - 1
        distinct, rows = map(batch.layout.tensor, np.unique(periods, return_inverse=True))
        cells = (distinct[:, None] * self._n_items + classes).flatten()
        terms = table.flatten(0, 1).index_select(0, cells).to(self.weights.dtype) @ (_TREND_GAIN * self.weights)
        return GroupBias(terms.view(len(distinct), -1), rows)

    def add_to(self, scores: Tensor, batch: Batch) -> Tensor:
        """In place, to scores (M, V)."""
        replay = batch.replay or self._replay
        for moment, rows in by_moment(_moments(batch, self._replay)):
            trends = batch.layout.tensor(log_trend(replay.trend(moment))).to(self.weights.dtype)
            term = _TREND_GAIN * self.weights.detach() @ trends
            if len(rows) == len(scores):
                return scores.add_(term)
            scores[batch.layout.tensor(rows)] += term
        return scores
