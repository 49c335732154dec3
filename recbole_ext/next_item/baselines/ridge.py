"""Ridge regressions between items, which are dense over the most frequent items, and then kept as sparse rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy import ndarray

from recbole_ext import machine
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.pairs import (
    basket_item_matrix,
    by_root_of_size,
    co_occurrences,
    column_counts,
    row_blocks,
    target_matrix,
    with_columns,
)
from recbole_ext.data.settings import DAY
from recbole_ext.errors import BadSetting, OutOfMemory

_WINDOW, _DECAY, _FADING, _LEAST_WEIGHT = 20, 0.8, 4 * DAY, 0.3
_PENALTY, _POPULARITY = 50.0, 0.25
_MOST_TARGETS = 2**20  # Of more, an even sample is fitted.


def _most_frequent(used: Any, most: int) -> ndarray:
    counts = column_counts(used)
    return np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), most)])


def _precision(used: Any, penalty: float, setting: str, if_singular: str) -> ndarray:
    """The inverse of the penalised Gram matrix. `setting` limits its size, and `if_singular` is advice."""
    size = used.shape[1]
    if 8 * size**2 > machine.memory_limit():
        needed = f"{8 * size**2 / 2**30:,.1f} GB"
        raise OutOfMemory(f"A ridge regression over {size:,} items needs {needed}. Lower {setting}.")
    gram = torch.empty(size, size)
    for rows, block in co_occurrences(used):
        gram[rows] = torch.from_numpy(block.toarray())
    gram.diagonal().add_(penalty)
    gram, failure = torch.linalg.cholesky_ex(gram)
    if failure:
        raise BadSetting("The regression's matrix is singular in float32.", if_singular)
    return torch.cholesky_inverse(gram).T.numpy()  # It is symmetric, and LAPACK stores it by columns.


def _largest(weights_of: Callable[[slice], ndarray], items: ndarray, width: int, entries: int) -> Iterator[Any]:
    """Blocks of rows (width, width) with each row's largest entries. `weights_of` gives rows over the `items`."""
    for rows in row_blocks(np.isin(np.arange(width), items) * len(items)):
        first, end = np.searchsorted(items, [rows.start, rows.stop])
        weights, keep = weights_of(slice(first, end)), min(entries, len(items))
        best = np.argpartition(np.abs(weights), -keep, axis=1)[:, -keep:]
        cells = np.repeat(items[first:end] - rows.start, keep), items[best].ravel()
        values = np.take_along_axis(weights, best, 1).ravel()
        yield scipy.sparse.coo_array((values, cells), (rows.stop - rows.start, width))


def ease_weights(used: Any, most_items: int, penalty: float, entries: int) -> Iterator[Any]:
    """The regression of each column of `used` on the others."""
    items = _most_frequent(used, most_items)
    precision = _precision(with_columns(used, items), penalty, "ease_items", "Raise ease_penalty.")
    scale = -1 / precision.diagonal()
    np.fill_diagonal(precision, 0)
    return _largest(lambda rows: precision[rows] * scale, items, used.shape[1], entries)


def _earlier_baskets(data: Dataset, later: ndarray, count: int) -> Any:
    """(len(later), count) the weight of each of the user's baskets before a later one."""
    starts = data.basket_start(later)
    rows, steps = np.nonzero(np.arange(_WINDOW) < (later - data.basket_of(data.first_of(starts)))[:, None])
    earlier, weights = later[rows] - 1 - steps, _DECAY**steps
    if data.seconds is not None:
        gaps = np.abs(data.seconds[starts[rows]] - data.seconds[data.basket_start(earlier)])
        weights *= np.maximum(np.exp(-gaps / _FADING), _LEAST_WEIGHT)
    return scipy.sparse.csr_array((weights.astype(np.float32), (rows, earlier)), (len(later), count))


def next_item_weights(data: Dataset, most_items: int, entries: int) -> Iterator[Any]:
    """The regression of each training target on its history, by the earlier item.

    As in TALE (arXiv 2412.07382), an earlier item counts less with the time to the target, and so does a popular
    target.
    """
    baskets = basket_item_matrix(data)
    items = _most_frequent(baskets, most_items)
    targets = target_matrix(data)
    later = np.flatnonzero(np.diff(targets.indptr))[:: 1 + targets.nnz // _MOST_TARGETS]
    histories = _earlier_baskets(data, later, baskets.shape[0]) @ with_columns(by_root_of_size(baskets), items)
    scale = ((data.train_counts[items] + 1) ** -_POPULARITY).astype(np.float32)
    moments = (with_columns(targets, items)[later].T @ histories).tocsr().astype(np.float32)
    precision = _precision(histories, _PENALTY, "blend_ridge_items", "Set blend_ridge_items to null.")
    return _largest(lambda rows: (moments @ precision[rows].T).T * scale, items, data.n_items, entries)
