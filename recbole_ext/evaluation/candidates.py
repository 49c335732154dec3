"""Each case's seen items and sampled negatives. Neither depends on the model or on the batch."""

from functools import cached_property

import numpy as np
from numba import njit

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.filters import first_of_each_pair
from recbole_ext.data.packing import ranges
from recbole_ext.evaluation.protocols import Protocol


@njit(cache=True)
def _draw(
    cumulative: np.ndarray,
    targets: np.ndarray,
    seen: np.ndarray,
    seen_offsets: np.ndarray,
    seeds: np.ndarray,
    count: int,
    distinct: bool,
) -> np.ndarray:
    """(B, count) items drawn in proportion to their weights, never the target. 0 is an empty slot.

    Distinct draws avoid seen items and each other. Otherwise a repeated draw leaves its slot empty.
    """
    drawn = np.zeros((len(targets), count), np.int64)
    taken = np.full(len(cumulative), -1)  # Holds the row that last took each item.
    for row in range(len(targets)):
        np.random.seed(seeds[row])
        target = targets[row]
        if cumulative[target] - cumulative[target - 1] == cumulative[-1]:
            continue
        taken[target] = row
        if distinct:
            for item in seen[seen_offsets[row] : seen_offsets[row + 1]]:
                taken[item] = row
        filled = tries = 0
        while filled < count and (tries < 20 * count or not distinct):
            item = np.searchsorted(cumulative, np.random.random() * cumulative[-1], side="right")
            tries += 1
            if taken[item] != row:
                taken[item], drawn[row, filled] = row, item
                filled += 1
            elif not distinct and item != target:
                filled += 1
        # Little weight is left. A race of exponential clocks picks from it with the same law, and ends.
        clocks = np.full(len(cumulative) if filled < count else 0, np.inf)
        for item in range(1, len(clocks)):
            if taken[item] != row and cumulative[item] > cumulative[item - 1]:
                clocks[item] = np.random.exponential() / (cumulative[item] - cumulative[item - 1])
        for slot in range(filled, count):
            item = clocks.argmin()
            if clocks[item] == np.inf:
                break
            drawn[row, slot], clocks[item] = item, np.inf
    return drawn


class Candidates:
    """For cases that are ranked against the items of one domain or, with None, against all."""

    def __init__(self, data: Dataset, seed: int, domain: int | None = None) -> None:
        self._data, self._seed, self._domain = data, seed, domain
        self.pool = np.arange(data.n_items) > 0 if domain is None else data.domain_items[domain]  # (items)
        self._cumulative: dict[tuple[str, str | None], np.ndarray] = {}

    @cached_property
    def _first_sightings(self) -> np.ndarray:
        """The events whose item is new to their sequence."""
        events = np.arange(len(self._data.items))
        return np.flatnonzero(first_of_each_pair(self._data.sequence_of(events), self._data.items, events, "first"))

    def seen(self, cases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows and items: each case's whole history, without repeats, its target, or items outside the pool."""
        data, sightings = self._data, self._first_sightings
        start, end = np.searchsorted(sightings, data.first_of(cases)), np.searchsorted(sightings, cases)
        rows = np.repeat(np.arange(len(cases)), end - start)
        items = data.items[sightings[ranges(start, end - start)]].astype(np.int64)
        others = (items != data.items[cases][rows]) & self.pool[items]
        return rows[others], items[others]

    def _weights(self, protocol: Protocol) -> np.ndarray:
        data = self._data
        if protocol.mode.startswith("uni"):
            return self.pool
        if protocol.sampler == "distinct":
            events = np.flatnonzero(data.parts == Part.TRAIN)
        else:  # RecBole counts the targets of all three parts, and so no user's first event.
            events = np.concatenate([data.targets(part) for part in (Part.TRAIN, Part.VALID, Part.TEST)])
        if self._domain is not None and data.domains is not None:
            events = events[data.domains[events] == self._domain]
        return np.bincount(data.items[events], minlength=data.n_items)

    def negatives(self, cases: np.ndarray, protocol: Protocol) -> np.ndarray:
        """(B, N) negatives, with 0 where a slot is empty."""
        kind = protocol.mode[:3], protocol.sampler
        if kind not in self._cumulative:
            self._cumulative[kind] = np.cumsum(self._weights(protocol), dtype=np.float64)
        rows, items = self.seen(cases)
        offsets = np.searchsorted(rows, np.arange(len(cases) + 1))
        origins = cases if self._data.origins is None else self._data.origins[cases]
        seeds = (origins + np.random.SeedSequence(self._seed).generate_state(1)[0]).astype(np.uint32)
        targets, distinct = self._data.items[cases].astype(np.int64), protocol.sampler == "distinct"
        return _draw(self._cumulative[kind], targets, items, offsets, seeds, protocol.negatives, distinct)
