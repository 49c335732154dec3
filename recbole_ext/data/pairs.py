"""Counts of pairs of items in the training events: of one user, in one basket, or one after the other.

Each (items, items) matrix comes as consecutive blocks of rows, and a large log's own matrices are mapped, so memory
is bounded.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy import ndarray

from recbole_ext import mapped
from recbole_ext.arrays import groups
from recbole_ext.data.dataset import Dataset, Split

_ENTRIES_AT_ONCE = 2**22


def training_events(data: Dataset) -> ndarray:
    """A mask. It has the events of every type, also where only some types are targets."""
    return mapped.each(lambda training, items: training & (items > 0), data.in_training(), data.items)


def row_blocks(costs: ndarray) -> Iterator[slice]:
    """Runs of rows that make a bounded number of entries, of which each row makes at most its cost."""
    return groups(np.maximum(costs, 1), _ENTRIES_AT_ONCE)


def _matrix(values: ndarray, columns: ndarray, sizes: ndarray, width: int) -> Any:
    """In CSR form, on these very arrays. `sizes` has each row's number of entries."""
    starts = mapped.prepended(0, mapped.running_sums(sizes))
    return scipy.sparse.csr_array((values, columns, starts), (len(sizes), width))


def _stacked(parts: Iterable[Any], width: int) -> Any:
    """Indices have 64 bits, since SciPy would copy shorter ones to multiply them with such."""
    arrays = ((part.data, part.indices.astype(np.int64, copy=False), np.diff(part.indptr)) for part in parts)
    values, columns, sizes = mapped.joined_columns(arrays)
    return _matrix(values, columns, sizes, width)


def _shards(matrix: Any) -> Iterator[Any]:
    for rows, at in mapped.shards(matrix.indptr):
        entries, shape = slice(at[0], at[-1]), (rows.stop - rows.start, matrix.shape[1])
        yield scipy.sparse.csr_array((matrix.data[entries], matrix.indices[entries], at - at[0]), shape)


def _transposed(matrix: Any) -> Any:
    if not mapped.is_large(matrix.nnz):
        return matrix.T.tocsr()
    rows = (np.repeat(np.arange(own.start, own.stop), np.diff(at)) for own, at in mapped.shards(matrix.indptr))
    _, values, columns = mapped.sorted_rows(matrix.indices, matrix.data, mapped.joined(rows))
    return _matrix(values, columns, column_counts(matrix), matrix.shape[0])


def column_counts(matrix: Any) -> ndarray:
    """(width) its entries in each column."""
    return mapped.tally(matrix.indices, matrix.shape[1])


def with_columns(matrix: Any, columns: ndarray) -> Any:
    return _stacked((shard[:, columns] for shard in _shards(matrix)), len(columns))


def _incidence(rows: ndarray, items: ndarray, shape: tuple[int, int]) -> Any:
    return scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, items)), shape).sign()


def user_item_matrix(data: Dataset) -> Any:
    """(users, items) 1 where the user has a training event with the item. The users are numbered anew."""

    def of_shard(shard: Dataset) -> Any:
        counted, users = training_events(shard), shard.event_users() - shard.sequence_users[0]
        return _incidence(users[counted], shard.items[counted], (users[-1] + 1, data.n_items))

    return _stacked(map(of_shard, data.shards()), data.n_items)


def basket_item_matrix(data: Dataset, counted: Callable[[Dataset], ndarray] = training_events) -> Any:
    """(baskets, items) 1 where the basket has the item among the events in the mask that `counted` gives."""

    def of_shard(shard: Dataset) -> Any:
        events, baskets = np.flatnonzero(counted(shard)), int(shard.basket_of(shard.offsets[-1]))
        return _incidence(shard.basket_of(events), shard.items[events], (baskets, data.n_items))

    return _stacked(map(of_shard, data.shards()), data.n_items)


def by_root_of_size(used: Any) -> Any:
    """Each row of a 0/1 matrix, divided by the root of its sum."""
    sizes = (np.diff(at) for _, at in mapped.shards(used.indptr))
    values = mapped.joined(1 / np.repeat(np.sqrt(own), own) for own in sizes)
    return scipy.sparse.csr_array((values, used.indices, used.indptr), used.shape)


def target_matrix(data: Dataset) -> Any:
    """(baskets, items) the training targets. Those of one basket together weigh the root of their number."""
    return by_root_of_size(basket_item_matrix(data, lambda x: (x.parts == Split.TRAIN) & (x.items > 0)))


def _products(left: Any, costs: ndarray, entries: int, product: Callable[[Any], Any]) -> Iterator[tuple[slice, Any]]:
    """A linear `product` of each block of rows. It gets at most so many `entries` at once, even of one row."""
    for rows in row_blocks(costs):
        starts = left.indptr[rows.start : rows.stop + 1]
        cuts = [*range(starts[0], max(starts[-1], starts[0] + 1), entries), starts[-1]]
        pieces = ((left.data[a:b], left.indices[a:b], starts.clip(a, b) - a) for a, b in itertools.pairwise(cuts))
        shape = len(starts) - 1, left.shape[1]
        yield rows, functools.reduce(operator.add, (product(scipy.sparse.csr_array(x, shape)) for x in pieces))


def co_occurrences(used: Any) -> Iterator[tuple[slice, Any]]:
    """`used.T @ used`: how many users or baskets have both items."""
    partners = sum(
        np.bincount(x.indices, np.diff(x.indptr).repeat(np.diff(x.indptr)), x.shape[1]) for x in _shards(used)
    )
    return _products(_transposed(used), np.minimum(partners, used.shape[1]), _ENTRIES_AT_ONCE, lambda own: own @ used)


class Followers:
    """How often an item is a training target at some distance, in baskets, after another."""

    def __init__(self, data: Dataset) -> None:
        self._sources = _transposed(by_root_of_size(basket_item_matrix(data)))
        self._targets = target_matrix(data)
        self._bounds = mapped.each(data.basket_of, data.offsets)

    def at(self, distances: ndarray, weigh: Callable[[ndarray, ndarray], ndarray]) -> Iterator[Any]:
        """By the earlier item. `weigh` takes the baskets of the earlier items and the distances.

        A pair's weight is also divided by the roots of its two baskets' sizes.
        """
        targets, bounds, pairs = self._targets, self._bounds, np.diff(self._sources.indptr) * len(distances)

        def product(sources: Any) -> Any:
            own = sources.tocoo()
            sequences, reached = np.searchsorted(bounds, own.col, side="right"), own.col[:, None] + distances
            source, step = np.nonzero((reached >= bounds[sequences - 1, None]) & (reached < bounds[sequences, None]))
            weights = own.data[source] * weigh(own.col[source], distances[step])
            return scipy.sparse.csr_array((weights, (own.row[source], reached[source, step])), own.shape) @ targets

        costs = np.maximum(pairs, np.minimum(pairs * targets.nnz // targets.shape[0], targets.shape[1]))
        return (block for _, block in _products(self._sources, costs, _ENTRIES_AT_ONCE // len(distances), product))
