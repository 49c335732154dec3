"""The items of each place's whole earlier history, with how recently and how often each occurred."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

AGES, COUNTS = 12, 6  # Classes of the events since an item's last occurrence, and of its occurrences: powers of two.


class Pairs(NamedTuple):
    """Cells of an (M, V) matrix, row by row. A cell's kind is its age class x COUNTS + its count class."""

    rows: np.ndarray
    columns: np.ndarray
    kinds: np.ndarray

    def tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(torch.as_tensor(x, device=device).long() for x in self)


NO_PAIRS = Pairs(*np.empty((3, 0), np.int32))


@njit(cache=True)
def _pairs(
    log: tuple[np.ndarray, np.ndarray, np.ndarray], firsts: np.ndarray, ends: np.ndarray, column_of: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices are unsigned, which spares Numba's test for negative ones. A cell is written, and then kept or not."""
    items, following, count_class = log
    found, size = np.empty((3, (ends - firsts).sum()), np.int32), np.uintp(0)
    rows, columns, kinds = found[0], found[1], found[2]
    for row, end in enumerate(ends):
        start = size
        for age_class in range(AGES):
            oldest = firsts[row] if age_class == AGES - 1 else max(firsts[row], end + 1 - (2 << age_class))
            for event in range(end - (1 << age_class), oldest - 1, -1):
                at = np.uintp(event)
                column = column_of[np.uintp(items[at])]
                columns[size], kinds[size] = column, age_class * COUNTS + count_class[at]
                size += np.uintp((following[at] >= end) & (column >= 0))
        rows[start:size] = row
    return rows[:size], columns[:size], kinds[:size]


class Repeats:
    """Sequences of items, end to end, with where each event's item occurs again."""

    def __init__(self, items: np.ndarray, offsets: np.ndarray) -> None:
        self._items, self._offsets = items, offsets

    @cached_property
    def _log(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        items, events = self._items.astype(np.int32), np.arange(len(self._items))
        keys = np.repeat(self._offsets[:-1], np.diff(self._offsets)).astype(np.int64) << 32 | items
        order = np.argsort(keys, kind="stable")
        again = np.append(keys[order[1:]] == keys[order[:-1]], False)
        following, occurrence = np.full(len(items), len(items)), np.empty(len(items))
        following[order[again]] = order[np.roll(again, 1)]
        occurrence[order] = events - np.maximum.accumulate(np.where(np.roll(again, 1), 0, events)) + 1
        return items, following, np.minimum(np.log2(occurrence), COUNTS - 1).astype(np.int8)

    def pairs(self, firsts: np.ndarray, ends: np.ndarray, column_of: np.ndarray) -> Pairs:
        """Row m has the distinct items among the events from firsts[m] up to but not including ends[m].

        `firsts` are starts of sequences. `column_of` (items) gives each item's column, or -1 to leave it out.
        """
        return Pairs(*_pairs(self._log, firsts.astype(np.int64), ends.astype(np.int64), column_of.astype(np.int32)))
