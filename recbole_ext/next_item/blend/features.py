"""The candidates of each list, and what several scorers say about each of them.

No feature of an item depends on the other candidates, so rules change which items are listed, and not their scores.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recbole_ext import mapped
from recbole_ext.arrays import ranges, run_starts
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.pairs import (
    Followers,
    basket_item_matrix,
    by_root_of_size,
    co_occurrences,
    user_item_matrix,
)
from recbole_ext.data.replay import HALF_LIVES, Replay, by_moment
from recbole_ext.data.settings import DAY
from recbole_ext.next_item.baselines.ridge import ease_weights, next_item_weights
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.terms import log_trend
from recbole_ext.next_item.own_items import HISTORY_FEATURES, OWN_FEATURES, OwnItems, log_time
from recbole_ext.ops.scores import best_items, leave_out
from recbole_ext.ops.sparse_rows import Mixes, StoredRows, add_sums, sums_at

# How many candidates each scorer names.
_BY_NETWORK, _OWN, _BY_TREND, _BY_TRANSITIONS, _BY_CART, _FAVOURED = 100, 150, 20, 30, 60, 30
_TABLES = ("next", "soon_after", "soon_before", "together")
_CART_TABLES = ("same_basket", "cart_ease")
_ENTRIES, _WINDOW, _SOON, _DECAY = 256, 10, 3 * DAY, 0.7
_RIDGE_ENTRIES = 1000
_CART_ITEMS, _CART_PENALTY = 4096, 50.0
_LOWEST = -30.0  # A network's score counts as at most this far below its best.
_WEIGHTINGS = 3
_KEPT_TRENDS = 2**20  # Moments times items.
_Trends = Callable[[float], ndarray]
FEATURES = 4 + (1 + OWN_FEATURES) + (HISTORY_FEATURES + 2) + (HALF_LIVES + 5) + 1 + _WEIGHTINGS * (len(_TABLES) + 3) + 2


class Candidates(NamedTuple):
    """N cells of a batch's scores (M, V), sorted by row and then by item."""

    rows: ndarray
    items: ndarray
    features: ndarray  # (N, FEATURES) The first is the network's score, less that of its best unseen item.


def _history_mixes(batch: Batch) -> tuple[Mixes, Mixes, Mixes]:
    """The window's items under three weightings, and under the first and the second alone.

    They are: the last basket; by distance; and by time before the last basket or, without times, nearly even.
    """
    past, count = batch.past, len(batch.at)
    data, last = past.data, past.data.basket_of(past.ends) - 1
    starts = data.basket_start(np.maximum(data.basket_of(past.firsts), last + 1 - 2 * _WINDOW))
    events, rows = ranges(starts, past.ends - starts), np.repeat(np.arange(count), past.ends - starts)
    baskets = data.basket_of(events)
    back, sizes = last[rows] - baskets, data.basket_start(baskets + 1) - data.basket_start(baskets)
    ages = (
        back / _WINDOW if data.seconds is None else (data.seconds[past.ends - 1][rows] - data.seconds[events]) / _SOON
    )
    weights = np.stack([back == 0, _DECAY**back, np.exp(-np.maximum(ages, 0))], 1) / np.sqrt(sizes)[:, None]
    everything, latest, near = (Mixes.of(rows, data.items[events], x, count) for x in (weights, *weights.T[:2]))
    return everything.merged(), latest, near.merged()


def _top(scores: Tensor, count: int, left_out: Tensor | None, least: float = -np.inf) -> ndarray:
    """The keys, row << 32 | item, of each row's best items above `least`. It changes the scores (M, V)."""
    leave_out(scores, left_out)
    values, items = (x.cpu().numpy() for x in best_items(scores, count))
    return (np.arange(len(items))[:, None] << 32 | items)[(values > least) & (items > 0)]


def _trending(trends: ndarray, rows: ndarray, left_out: Tensor | None) -> Iterator[ndarray]:
    """Keys of the best items of some trends (H, V), for the `rows` of one moment."""

    def best(mask: Tensor | None) -> ndarray:
        return _top(torch.from_numpy(trends.astype(np.float32)), _BY_TREND, mask, 0) & 2**32 - 1

    if left_out is None or left_out.ndim == 1:
        yield (rows[:, None] << 32 | best(left_out)).ravel()
        return
    usual, masks = best(None), left_out.numpy()
    yield from (row << 32 | (best(left_out[row]) if masks[row, usual].any() else usual) for row in rows)


def _cosines(text: Tensor | None, rows: ndarray, items: ndarray, mixes: Mixes) -> ndarray:
    """(N, weightings) between each candidate's vector and the history's mean vector."""
    if text is None:
        return np.zeros((len(rows), _WEIGHTINGS), np.float32)
    count, terms, offsets = len(mixes.offsets) - 1, torch.from_numpy(mixes.rows), torch.from_numpy(mixes.offsets[:-1])
    weightings = torch.from_numpy(mixes.weights).T.contiguous()
    means = [nn.functional.embedding_bag(terms, text, offsets, mode="sum", per_sample_weights=x) for x in weightings]
    starts = np.searchsorted(rows, np.arange(count))
    places, padded = np.arange(len(rows)) - starts[rows], np.zeros((count, np.bincount(rows).max(initial=1)), int)
    padded[rows, places] = items
    return (text[padded] @ nn.functional.normalize(torch.stack(means, 2), dim=1)).numpy()[rows, places]


class Scorers(nn.Module):
    """What is counted or solved from the training events. None of its numbers is learned by gradients."""

    repeat_odds: Tensor
    log_counts: Tensor

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self._n_items, self._text, self._timed = data.n_items, data.text, data.seconds is not None
        self.tables = nn.ModuleDict({name: StoredRows() for name in (*_TABLES, "ridge", *_CART_TABLES)})
        for name in ("repeat_odds", "log_counts"):
            self.register_buffer(name, torch.zeros(data.n_items))

    def count(self, data: Dataset, with_carts: bool, ridge_items: int | None) -> None:
        times = None if data.seconds is None else mapped.take(data.seconds, data.basket_bounds[:-1])

        def soon(baskets: ndarray, distances: ndarray) -> ndarray:
            if times is None:
                return _DECAY ** np.abs(distances)
            return np.exp(-np.abs(times[baskets + distances] - times[baskets]) / _SOON)

        steps, followers = np.arange(1, _WINDOW + 1), Followers(data)
        blocks = {
            "next": followers.at(steps[:1], lambda _, distances: distances),
            "soon_after": followers.at(steps, soon),
            "soon_before": followers.at(-steps, soon),
            "together": (block for _, block in co_occurrences(user_item_matrix(data))),
        }
        if with_carts:
            baskets = basket_item_matrix(data)
            blocks["same_basket"] = (block for _, block in co_occurrences(by_root_of_size(baskets)))
            blocks["cart_ease"] = ease_weights(baskets, _CART_ITEMS, _CART_PENALTY, _ENTRIES)
        for name, own in blocks.items():
            self._table(name).fill(own, data.n_items, _ENTRIES)
        if ridge_items:
            self._table("ridge").fill(
                next_item_weights(data, ridge_items, _RIDGE_ENTRIES), data.n_items, _RIDGE_ENTRIES
            )
        repeats = mapped.tally(
            data.items, data.n_items, mapped.each(np.logical_and, data.in_part(Split.TRAIN), data.repeated)
        )
        usual = (repeats.sum() + 1) / (data.train_counts.sum() + 1)
        self.repeat_odds.copy_(torch.from_numpy(np.log((repeats + 5 * usual) / (data.train_counts + 5) / usual)))
        self.log_counts.copy_(torch.from_numpy(np.log1p(data.train_counts)))

    def _table(self, name: str) -> StoredRows:
        table = self.tables[name]
        assert isinstance(table, StoredRows)
        return table

    def _by_network(self, batch: Batch, scores: Tensor, own: OwnItems) -> tuple[ndarray, ndarray]:
        """The keys of the best unseen items, and the best such scores (M, K) before any rule."""
        replay, device = batch.replay, scores.device
        seen = torch.as_tensor(own.rows, device=device), torch.as_tensor(own.items, device=device)
        unreleased = None
        if replay and replay.refresh and batch.moments is not None:
            unreleased = torch.as_tensor(replay.unreleased(batch.moments[0]), device=device)
        leave_out(scores, unreleased)
        kept = scores[seen]
        leave_out(scores, seen=seen)
        values, items = (x.cpu().numpy() for x in best_items(scores, _BY_NETWORK))
        keys = (np.arange(len(items))[:, None] << 32 | items)[items > 0]
        ruled_out = batch.left_out if unreleased is None or batch.left_out is None else batch.left_out & ~unreleased
        if ruled_out is not None and ruled_out[..., 1:].any():
            keys = _top(scores, _BY_NETWORK, ruled_out)
            kept = kept.masked_fill(ruled_out.expand_as(scores)[seen], -torch.inf)
        for mask in batch.favoured:
            of_own = (own.rows << 32 | own.items)[mask.cpu().numpy()[own.items]]
            keys = np.concatenate([keys, _top(scores.clone(), _FAVOURED, ~mask), of_own])
        scores[seen] = kept
        return keys, np.where(items > 0, values, np.where(items > 0, values, np.inf).min(1, keepdims=True))

    def _by_counts(self, batch: Batch, own: OwnItems, mixes: tuple[Mixes, ...], trend_at: _Trends) -> Iterator[ndarray]:
        """Keys of candidates."""
        (_, latest, near), left_out = mixes, None if batch.left_out is None else batch.left_out.cpu()
        order = np.lexsort((-own.decayed(16), own.rows))
        if left_out is not None:
            order = order[~left_out.expand(len(batch.at), -1).numpy()[own.rows[order], own.items[order]]]
        starts = run_starts(own.rows[order])
        order = order[np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order))) < _OWN]
        yield own.rows[order] << 32 | own.items[order]
        sums = add_sums(np.zeros((len(batch.at), self._n_items), np.float32), self._table("soon_after").rows(), near)
        if batch.replay and batch.moments is not None and self._timed:
            if batch.replay.refresh:  # Recent transitions come before any others.
                add_sums(
                    sums, batch.replay.transitions(batch.moments[0]).rows, latest._replace(weights=100 * latest.weights)
                )
            for moment, rows in by_moment(batch.moments):
                yield from _trending(trend_at(moment)[0:3:2], rows, left_out)
        yield _top(torch.from_numpy(sums), _BY_TRANSITIONS, left_out, 0)
        if batch.is_cart:
            sums = add_sums(np.zeros_like(sums), self._table("cart_ease").rows(), latest)
            yield _top(torch.from_numpy(sums), _BY_CART, left_out, 0)

    def _moving(
        self, replay: Replay, trend_at: _Trends, moments: ndarray, rows: ndarray, items: ndarray, latest: Mixes
    ) -> ndarray:
        """(N, HALF_LIVES + 5) the trends, how busy the log is, the item's age, and its recent transitions."""
        out = np.zeros((len(rows), HALF_LIVES + 5), np.float32)
        for moment, cells in by_moment(moments[rows]) if self._timed else ():
            trend, own = trend_at(moment), items[cells]
            out[cells, :HALF_LIVES] = log_trend(trend[:, own]).T / 2
            out[cells, HALF_LIVES] = np.log1p(trend[0].sum()) / 2
            out[cells, HALF_LIVES + 1] = log_time(moment - replay.first_times[own])
        if replay.refresh:  # All have one moment.
            recent = replay.transitions(moments[0])
            counts = sums_at(recent.rows, latest, rows, items, self._n_items)[:, 0]
            of_mixes = np.repeat(np.arange(len(moments)), np.diff(latest.offsets))
            leaving = np.bincount(of_mixes, latest.weights[:, 0] * recent.leaving[latest.rows], len(moments))
            out[:, -3], out[:, -2] = np.log1p(counts), np.log((counts + 2) / (leaving[rows] * recent.shares[items] + 2))
            out[:, -1] = self.log_counts.cpu().numpy()[items] == 0
        return out

    @cached_property
    def _texts(self) -> tuple[Tensor | None, Tensor | None]:
        """Unit vectors (V, D): each item's text, and the mean text of the items taken soon before or after it."""
        if self._text is None:
            return None, None
        around = np.zeros_like(self._text)
        for name in ("soon_after", "soon_before"):
            near = self._table(name).rows().matrix(self._n_items)
            around[: near.shape[0]] += near @ self._text
        return torch.from_numpy(self._text), nn.functional.normalize(torch.from_numpy(around), dim=1)

    def candidates(self, batch: Batch, scores: Tensor) -> Candidates:
        """`scores` (M, V) are the network's. They become relative to its best unseen item, and -inf if left out."""
        assert batch.replay and batch.moments is not None
        own, mixes = OwnItems(batch.past, batch.moments), _history_mixes(batch)
        trend_at = lru_cache(max(1, _KEPT_TRENDS // self._n_items))(batch.replay.trend)
        keys, anchors = self._by_network(batch, scores, own)
        anchors = np.nan_to_num(anchors, posinf=0)
        scores -= batch.layout.tensor(anchors[:, :1])
        anchors = anchors - anchors[:, :1]
        keys = np.sort(np.concatenate([keys, *self._by_counts(batch, own, mixes, trend_at)]))
        keys = keys[run_starts(keys)]
        network = scores[batch.layout.tensor(keys >> 32), batch.layout.tensor(keys & 2**32 - 1)].cpu().numpy()
        keys, network = keys[network > -np.inf], network[network > -np.inf].clip(_LOWEST, -_LOWEST)
        rows, items, anchors = keys >> 32, keys & 2**32 - 1, anchors.clip(_LOWEST)

        spaced = (np.arange(len(anchors))[:, None] * 100.0 - anchors).ravel()  # They ascend through all rows.
        ranks = np.searchsorted(spaced, rows * 100.0 - network) - rows * anchors.shape[1]
        of_network = np.stack([network, np.log1p(ranks), anchors[rows, 9], anchors[rows, -1]], 1)
        of_own = np.zeros((len(keys), 1 + OWN_FEATURES), np.float32)
        _, cells, owned = np.intersect1d(keys, own.rows << 32 | own.items, assume_unique=True, return_indices=True)
        of_own[cells, 0], of_own[cells, 1:] = 1, own.features()[owned]
        everything, latest, _ = mixes
        last_rows, sizes = np.repeat(np.arange(len(anchors)), np.diff(latest.offsets)), np.diff(latest.offsets)
        last_counts = np.bincount(last_rows, self.log_counts.cpu().numpy()[latest.rows], len(anchors)) / sizes
        of_history = np.column_stack([own.history_features(), last_counts / 2, np.log(sizes)])
        tables = [sums_at(self._table(name).rows(), everything, rows, items, self._n_items) for name in _TABLES]
        of_cart = np.zeros((len(keys), 2), np.float32)
        if batch.is_cart:
            same, ease = (sums_at(self._table(x).rows(), latest, rows, items, self._n_items) for x in _CART_TABLES)
            of_cart = np.hstack([np.log1p(10 * same), np.arcsinh(100 * ease)])
        parts = [
            of_network,
            of_own,
            of_history[rows],
            self._moving(batch.replay, trend_at, batch.moments, rows, items, latest),
        ]
        parts += [self.repeat_odds.cpu().numpy()[items, None], np.log1p(4 * np.hstack(tables))]
        ridge = np.arcsinh(200 * sums_at(self._table("ridge").rows(), everything, rows, items, self._n_items))
        parts += [ridge, *(_cosines(text, rows, items, everything) for text in self._texts), of_cart]
        return Candidates(rows, items, np.concatenate(parts, axis=1, dtype=np.float32))
