"""Which targets each step of an epoch trains on.

A log that fits in memory is shuffled whole, and the ranks divide each batch. A large one is dealt into shards, in short
runs of sequences. An epoch then has stages, and in each of them every rank loads and shuffles a shard of its own.
"""

import itertools
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recbole_ext import distributed, mapped
from recbole_ext.arrays import groups, ranges
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.batches import Windows, one_pass_windows, prefixes
from recbole_ext.next_item.settings import NextItemSettings

_RUNS_PER_SHARD = 256
_NEW = ":new"


class Share(NamedTuple):
    """This rank's part of one step."""

    data: Dataset
    windows: Windows
    counted: int  # The targets that they count for. A rank without any repeats some, to join the exchanges.
    total: int  # Of all ranks.


def share_of(data: Dataset, windows: Windows, least: int) -> Share:
    """Of a batch that every rank has. Each gets at least `least` windows, if there are so many."""
    busy, rank = max(1, min(distributed.size(), len(windows) // least)), distributed.rank()
    total = int(windows.n_targets.sum())
    if busy > 1:  # Partitioned by size, so that the shares take about as long.
        windows = windows[np.argsort(windows.start - windows.end, kind="stable")[rank if rank < busy else 0 :: busy]]
    return Share(data, windows, int(windows.n_targets.sum()) if rank < busy else 0, total)


class Epochs:
    """Its steps depend on the seed, the epoch and the number of ranks alone."""

    def __init__(self, data: Dataset, settings: NextItemSettings, one_pass: bool, pooled: bool) -> None:
        self._data, self._settings, self._one_pass, self._pooled = data, settings, one_pass, pooled
        self._least = 1 if one_pass else 2  # Batch normalisation, in some of RecBole's models, cannot train on one row.
        self._shard_size = max(1, mapped.LARGE // 2)
        self.stages = math.ceil(len(data.items) / self._shard_size / distributed.size()) if data.is_large else 1

    def prefer(self, new: np.ndarray) -> None:
        """From now on, an epoch has the windows with one of these events (a mask), and a random share of the others."""
        if new[self._data.targets(Split.TRAIN)].any():
            self._data = replace(self._data, columns=self._data.columns | {_NEW: new & self._data.in_part(Split.TRAIN)})

    def _cut(self, data: Dataset, generator: np.random.Generator | None = None) -> Windows:
        length = self._settings["MAX_ITEM_LIST_LENGTH"]
        if self._one_pass:
            return one_pass_windows(data, length, generator, self._pooled)
        return prefixes(data, data.targets(Split.TRAIN), length, self._pooled)

    @cached_property
    def windows(self) -> Windows:
        """Of a log that is not large."""
        return self._cut(self._data)

    def _shuffled(self, data: Dataset, generator: np.random.Generator) -> Windows:
        if self._one_pass and self._settings["random_windows"]:
            windows = self._cut(data, generator)
        else:
            windows = self.windows if data is self._data else self._cut(data)
        if _NEW in data.columns:
            count, last = np.cumsum(data.columns[_NEW]), data.basket_start(data.basket_of(windows.end) + 1) - 1
            new = count[last] > count[windows.start if self._one_pass else windows.end - 1]
            windows = windows[new | (generator.random(len(new)) < self._settings["warm_start_replay"])]
        return windows[generator.permutation(len(windows))] if self._settings["shuffle"] else windows

    def _shard(self, epoch: int, number: int) -> Dataset:
        data, size = self._data, max(1, self._shard_size // _RUNS_PER_SHARD)
        cuts = np.unique(np.searchsorted(data.offsets, np.append(np.arange(0, len(data.items), size), len(data.items))))
        runs = np.arange(len(cuts) - 1)
        if self._settings["shuffle"]:
            runs = np.random.default_rng([self._settings["seed"], epoch]).permutation(runs)
        own = np.sort(np.array_split(runs, self.stages * distributed.size())[number])
        return data.of_sequences(ranges(cuts[own], np.diff(cuts)[own]))

    @cached_property
    def _filler(self) -> tuple[Dataset, Windows]:
        data = self._data.of_sequences(np.unique(self._data.sequence_of(self._data.targets(Split.TRAIN)[:1])))
        return data, self._cut(data)[np.zeros(self._least, int)]

    def steps(self, epoch: int, stage: int, generator: np.random.Generator) -> list[Share]:
        """`generator` is the epoch's, and is the same on all ranks."""
        size = self._settings["train_batch_size"]
        if not self._data.is_large:
            windows = self._shuffled(self._data, generator)
            batches = groups(windows.n_targets, size * distributed.size())
            return [share_of(self._data, windows[batch], self._least) for batch in batches]
        data = self._shard(epoch, number := stage * distributed.size() + distributed.rank())
        windows = self._shuffled(data, np.random.default_rng([self._settings["seed"], epoch, 1 + number]))
        mine = [windows[batch] for batch in groups(windows.n_targets, size)]
        counts = [int(own.n_targets.sum()) for own in mine]
        mine = [own if len(own) >= self._least else own[np.zeros(self._least, int)] for own in mine]
        totals = map(sum, itertools.zip_longest(*distributed.gather(counts), fillvalue=0))
        return [
            Share(data, mine[step], counts[step], total) if step < len(mine) else Share(*self._filler, 0, total)
            for step, total in enumerate(totals)
        ]
