"""ItemKNN, EASE and PCTM. Their files in properties/model give their formulas."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from recbole_ext.data.dataset import Dataset
from recbole_ext.data.pairs import Followers, co_occurrences, column_counts, user_item_matrix
from recbole_ext.next_item.baselines.counting import CountingModel
from recbole_ext.next_item.baselines.ridge import ease_weights
from recbole_ext.progress import Progress

_HEAD_SHARE = 0.8
_EASE_ENTRIES = 1000  # In each row. The others are near zero.
_BY_DISTANCE = {"sqrt": lambda d: d**-0.5, "inverse": lambda d: 1 / d, "geometric": lambda d: 0.7 ** (d - 1)}


class ItemKNN(CountingModel):
    """The shrunk cosine between two items' sets of users. An item is not its own neighbour."""

    log_scores = False

    def entries_per_row(self) -> int:
        return self.settings["knn_neighbours"]

    def history_weights(self, length: int) -> ndarray:
        return self.settings["knn_decay"] ** np.arange(length)

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        used = user_item_matrix(data)
        norms = np.sqrt(column_counts(used).astype(np.float32))

        def similarities(rows: slice, block: Any) -> Any:
            block = block.tocoo()
            sources = block.row + rows.start
            block.data *= (sources != block.col) / (norms[sources] * norms[block.col] + self.settings["knn_shrink"])
            return block

        return np.zeros(data.n_items), (similarities(*part) for part in co_occurrences(used))


class EASE(CountingModel):
    """Steck's ridge regression of each item on the others (arXiv 1905.03375)."""

    log_scores = False

    def entries_per_row(self) -> int:
        return _EASE_ENTRIES

    def history_weights(self, length: int) -> ndarray:
        return self.settings["ease_decay"] ** np.arange(length)

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        used, most = user_item_matrix(data), self.settings["ease_items"]
        if (known := np.count_nonzero(column_counts(used))) > most:
            progress.warn(f"EASE models the {most:,} most frequent of {known:,} items. See ease_items.")
        return np.zeros(data.n_items), ease_weights(used, most, self.settings["ease_penalty"], _EASE_ENTRIES)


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
        by_distance, scale = _BY_DISTANCE[settings["pctm_distance"]], size / (settings["pctm_prior"] or size)
        blocks = Followers(data).at(
            np.arange(1, settings["pctm_window"] + 1), lambda _, d: by_distance(d.astype(float))
        )
        popularity = np.log((data.train_counts + 1) / (data.train_counts.sum() + size))
        return settings["pctm_popularity"] * popularity, ((counts * scale).log1p() for counts in blocks)
