"""The items of each place's whole earlier history, with how recently and how often each occurred."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_ext import mapped
from recbole_ext.arrays import ranges, stable_order
from recbole_ext.machine import uses_kernels
from recbole_ext.ops.cpu.kernel import Bytes, Ints, Longs, kernel
from recbole_ext.ops.layout import to_device

AGES, COUNTS = 12, 6  # Classes of the events since an item's last occurrence, and of its occurrences: powers of two.


class Pairs(NamedTuple):
    """Cells of an (M, V) matrix, row by row. A cell's kind is its age class x COUNTS + its count class."""

    rows: np.ndarray
    columns: np.ndarray
    kinds: np.ndarray

    def tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(to_device(x, device).long() for x in self)


NO_PAIRS = Pairs(*np.empty((3, 0), np.int32))


@kernel
def _pairs(
    worker: int,
    workers: int,
    items: Ints,
    following: Longs,
    count_class: Bytes,
    firsts: Longs,
    ends: Longs,
    count: int,
    column_of: Ints,
    rows: Ints,
    columns: Ints,
    kinds: Ints,
    found: Longs,
) -> None:
    """For one worker. `found` gets the number of cells. Each is written and then kept or not, to save a branch."""
    size = 0
    for row in range(count):
        end = ends[row]
        for age_class in range(AGES):
            oldest = firsts[row] if age_class == AGES - 1 else max(firsts[row], end + 1 - (2 << age_class))
            for event in range(end - (1 << age_class), oldest - 1, -1):
                column = column_of[items[event]]
                rows[size], columns[size], kinds[size] = row, column, age_class * COUNTS + count_class[event]
                size += (following[event] >= end) & (column >= 0)
    found[0] = size


class Repeats:
    """Sequences of items, end to end, with where each event's item occurs again."""

    def __init__(self, items: np.ndarray, offsets: np.ndarray) -> None:
        self._items, self._offsets = items, offsets

    def _of_shard(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        items, events = self._items[offsets[0] : offsets[-1]], np.arange(offsets[-1] - offsets[0])
        keys = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)) * (int(items.max(initial=0)) + 1) + items
        order = stable_order([keys])
        again = np.append(keys[order[1:]] == keys[order[:-1]], False)
        following, occurrence = np.full(len(items), len(self._items)), np.empty(len(items))
        following[order[again]] = order[np.roll(again, 1)] + np.int64(offsets[0])
        occurrence[order] = events - np.maximum.accumulate(np.where(np.roll(again, 1), 0, events)) + 1
        return following, np.minimum(np.log2(occurrence), COUNTS - 1).astype(np.int8)

    @cached_property
    def _log(self) -> tuple[np.ndarray, ...]:
        """The items, each one's next event, and the class of its count so far."""
        parts = (self._of_shard(offsets) for _, offsets in mapped.shards(self._offsets))
        found = mapped.remembered(Repeats, [self._items, self._offsets], lambda: mapped.joined_columns(parts))
        return self._items.astype(np.int32, copy=False), *found

    def pairs(self, firsts: np.ndarray, ends: np.ndarray, column_of: np.ndarray) -> Pairs:
        """Row m has the distinct items among the events from firsts[m] up to but not including ends[m].

        `firsts` are starts of sequences. `column_of` (items) gives each item's column, or -1 to leave it out.
        """
        if not uses_kernels():
            return self.reference_pairs(firsts, ends, column_of)
        cells, found = np.empty((3, (ends - firsts).sum()), np.int32), np.zeros(1, np.int64)
        spans = firsts.astype(np.int64), ends.astype(np.int64), len(ends)
        _pairs(1, *self._log, *spans, column_of.astype(np.int32, copy=False), *cells, found)
        return Pairs(*cells[:, : found[0]])

    def reference_pairs(self, firsts: np.ndarray, ends: np.ndarray, column_of: np.ndarray) -> Pairs:
        items, following, count_class = self._log
        rows, ages = np.repeat(np.arange(len(ends)), ends - firsts), ranges(np.ones_like(ends), ends - firsts)
        events = ends[rows] - ages
        kinds = np.minimum(np.log2(ages).astype(int), AGES - 1) * COUNTS + count_class[events]
        cells = np.array([rows, column_of[items[events]], kinds], np.int32)
        return Pairs(*cells[:, (following[events] >= ends[rows]) & (cells[1] >= 0)])
