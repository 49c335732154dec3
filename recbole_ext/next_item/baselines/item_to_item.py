"""ItemKNN, EASE and PCTM. docs/baselines.md gives their formulas."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy import ndarray

from recbole_ext import machine
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.errors import BadSetting, OutOfMemory
from recbole_ext.next_item.baselines.counting import CountingModel, row_blocks, training_events
from recbole_ext.progress import Progress

_HEAD_SHARE = 0.8
_EASE_ENTRIES = 1000  # In each row. The others are near zero.
_BY_DISTANCE = {"sqrt": lambda d: d**-0.5, "inverse": lambda d: 1 / d, "geometric": lambda d: 0.7 ** (d - 1)}


def user_item_matrix(data: Dataset) -> Any:
    """(users, items) 1 where the user has a training event with the item."""
    events = np.flatnonzero(training_events(data))
    cells = data.sequence_users[data.sequence_of(events)], data.items[events]
    counts = scipy.sparse.csr_array((np.ones(len(events), np.float32), cells), (data.n_users, data.n_items))
    return counts.sign()


def _co_occurrences(used: Any) -> Iterator[tuple[slice, Any]]:
    """Blocks of rows of (items, items): how many users have both."""
    by_item = used.T.tocsr()
    for rows in row_blocks(np.minimum(by_item @ used.sum(1), used.shape[1])):
        yield rows, by_item[rows] @ used


class ItemKNN(CountingModel):
    """The shrunk cosine between two items' sets of users. An item is not its own neighbour."""

    def entries_per_row(self) -> int:
        return self.settings["knn_neighbours"]

    def history_weights(self, length: int) -> ndarray:
        return self.settings["knn_decay"] ** np.arange(length)

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        used = user_item_matrix(data)
        norms = np.sqrt(used.sum(0))

        def similarities(rows: slice, block: Any) -> Any:
            block = block.tocoo()
            sources = block.row + rows.start
            block.data *= (sources != block.col) / (norms[sources] * norms[block.col] + self.settings["knn_shrink"])
            return block

        return np.zeros(data.n_items), (similarities(*part) for part in _co_occurrences(used))


class EASE(CountingModel):
    """Steck's ridge regression of each item on the others (arXiv 1905.03375)."""

    def entries_per_row(self) -> int:
        return _EASE_ENTRIES

    def history_weights(self, length: int) -> ndarray:
        return self.settings["ease_decay"] ** np.arange(length)

    def _precision(self, used: Any) -> ndarray:
        """The inverse of the penalised Gram matrix."""
        size = used.shape[1]
        if 8 * size**2 > machine.memory_limit():
            raise OutOfMemory(f"EASE needs {8 * size**2 / 2**30:,.1f} GB for {size:,} items. Lower ease_items.")
        gram = torch.empty(size, size)
        for rows, block in _co_occurrences(used):
            gram[rows] = torch.from_numpy(block.toarray())
        gram.diagonal().add_(self.settings["ease_penalty"])
        gram, failure = torch.linalg.cholesky_ex(gram)
        if failure:
            raise BadSetting("EASE's matrix is singular in float32. Raise ease_penalty.")
        return torch.cholesky_inverse(gram).T.numpy()  # It is symmetric, and LAPACK stores it by columns.

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        used, most = user_item_matrix(data), self.settings["ease_items"]
        users = used.sum(0)
        if (known := np.count_nonzero(users)) > most:
            progress.warn(f"EASE models the {most:,} most frequent of {known:,} items. See ease_items.")
        items = np.sort(np.argsort(-users, kind="stable")[: min(known, most)])
        precision = self._precision(used[:, items])
        scale = -1 / precision.diagonal()
        np.fill_diagonal(precision, 0)

        def block(rows: slice) -> Any:
            first, end = np.searchsorted(items, [rows.start, rows.stop])
            weights, keep = precision[first:end] * scale, min(_EASE_ENTRIES, len(items))
            best = np.argpartition(np.abs(weights), -keep, axis=1)[:, -keep:]
            cells = np.repeat(items[first:end] - rows.start, keep), items[best].ravel()
            values = np.take_along_axis(weights, best, 1).ravel()
            return scipy.sparse.coo_array((values, cells), (rows.stop - rows.start, data.n_items))

        return np.zeros(data.n_items), map(block, row_blocks(np.isin(np.arange(data.n_items), items) * len(items)))


class PCTM(CountingModel):
    """Log counts of how often an item follows another within a window, pooled over the history's latest items."""

    def history_weights(self, length: int) -> ndarray:
        head = min(length, self.settings["pctm_head"] or length)
        weights = self.settings["pctm_decay"] ** np.arange(head)
        if head == length:
            return weights / weights.sum()
        rest = np.full(length - head, (1 - _HEAD_SHARE) / (length - head))
        return np.concatenate([_HEAD_SHARE * weights / weights.sum(), rest])

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        settings, size = self.settings, data.n_items - 1
        distances = np.arange(1, settings["pctm_window"] + 1)
        weights = _BY_DISTANCE[settings["pctm_distance"]](distances.astype(float))
        sources = np.flatnonzero(training_events(data))
        sources = sources[np.argsort(data.items[sources], kind="stable")]
        bounds = np.searchsorted(data.items[sources], np.arange(data.n_items + 1))

        def block(rows: slice) -> Any:
            own = sources[bounds[rows.start] : bounds[rows.stop]]
            ends = data.offsets[data.sequence_of(own) + 1]
            source, step = np.nonzero(own[:, None] + distances < ends[:, None])
            counted = data.parts[own[source] + distances[step]] == Split.TRAIN
            first, step = own[source[counted]], step[counted]
            cells = data.items[first] - rows.start, data.items[first + distances[step]]
            counts = scipy.sparse.csr_array((weights[step], cells), (rows.stop - rows.start, data.n_items))
            return (counts * (size / (settings["pctm_prior"] or size))).log1p()

        popularity = np.log((data.train_counts + 1) / (data.train_counts.sum() + size))
        return settings["pctm_popularity"] * popularity, map(block, row_blocks(np.diff(bounds) * len(distances)))
