"""Counts of pairs of items in the training events: of one user, in one basket, or one after the other.

Each (items, items) matrix comes as consecutive blocks of rows, so that its memory is bounded.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy import ndarray

from recbole_ext.arrays import groups
from recbole_ext.data.dataset import Dataset, Split

_ENTRIES_AT_ONCE = 2**22


def training_events(data: Dataset) -> ndarray:
    """A mask. It has the events of every type, also where only some types are targets."""
    return data.in_training() & (data.items > 0)


def row_blocks(costs: ndarray) -> Iterator[slice]:
    """Runs of rows that make a bounded number of entries, of which each row makes at most its cost."""
    return groups(np.maximum(costs, 1), _ENTRIES_AT_ONCE)


def _incidence(rows: ndarray, items: ndarray, shape: tuple[int, int]) -> Any:
    return scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, items)), shape).sign()


def user_item_matrix(data: Dataset) -> Any:
    """(users, items) 1 where the user has a training event with the item."""
    events = np.flatnonzero(training_events(data))
    return _incidence(data.sequence_users[data.sequence_of(events)], data.items[events], (data.n_users, data.n_items))


def basket_item_matrix(data: Dataset, counted: ndarray) -> Any:
    """(baskets, items) 1 where the basket has the item among the events in the mask `counted`."""
    events, baskets = np.flatnonzero(counted), int(data.basket_of(data.offsets[-1]))
    return _incidence(data.basket_of(events), data.items[events], (baskets, data.n_items))


def by_root_of_size(used: Any) -> Any:
    """Each row of a 0/1 matrix, divided by the root of its sum."""
    used, sizes = used.astype(np.float64), np.diff(used.indptr)
    used.data /= np.repeat(np.sqrt(sizes), sizes)
    return used


def co_occurrences(used: Any) -> Iterator[tuple[slice, Any]]:
    """`used.T @ used`: how many users or baskets have both items."""
    by_item = used.T.tocsr()
    for rows in row_blocks(np.minimum(by_item.sign() @ np.diff(used.indptr), used.shape[1])):
        yield rows, by_item[rows] @ used


def transitions(data: Dataset, distances: ndarray, weigh: Callable[[ndarray, ndarray], ndarray]) -> Iterator[Any]:
    """How often the column's item is a training target at one of these distances, in baskets, after the row's item.

    `weigh` takes the baskets of the earlier items and the distances. A pair's weight is also divided by the roots of
    its two baskets' sizes.
    """
    sources = by_root_of_size(basket_item_matrix(data, training_events(data))).T.tocsr()
    targets = by_root_of_size(basket_item_matrix(data, (data.parts == Split.TRAIN) & (data.items > 0)))
    bounds, pairs = data.basket_of(data.offsets), np.diff(sources.indptr) * len(distances)
    for rows in row_blocks(np.maximum(pairs, np.minimum(pairs * targets.nnz // targets.shape[0], data.n_items))):
        own = sources[rows].tocoo()
        sequences, reached = np.searchsorted(bounds, own.col, side="right"), own.col[:, None] + distances
        source, step = np.nonzero((reached >= bounds[sequences - 1, None]) & (reached < bounds[sequences, None]))
        weights = own.data[source] * weigh(own.col[source], distances[step])
        yield scipy.sparse.csr_array((weights, (own.row[source], reached[source, step])), own.shape) @ targets
