"""Each case's seen items and sampled negatives, whatever the model and the batch. Its first target names a case."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.arrays import ranges
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.machine import uses_kernels
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.ops.cpu.kernel import Doubles, Ints, Longs, kernel, workers


@kernel
def _draw(
    worker: int,
    workers: int,
    cumulative: Doubles,
    guide: Ints,
    items: int,
    slices: int,
    targets: Longs,
    seen: Longs,
    seen_offsets: Longs,
    seeds: Longs,
    distinct: int,
    marks: Longs,
    all_clocks: Doubles,
    out: Longs,
    rows: int,
    count: int,
) -> None:
    """Fill out (rows, count) with items drawn in proportion to their weights, never the target. 0 is an empty slot.

    Distinct draws avoid seen items and each other. Otherwise a repeated draw leaves its slot empty. `marks` (W, items)
    holds the row, from 1, that last took each item. `all_clocks` (W, items) is scratch space.
    """
    taken, clocks, whole = marks + worker * items, all_clocks + worker * items, cumulative[items - 1]
    for row in range(worker, rows, workers):
        np.random.seed(seeds[row] % 2**32)  # Each thread has a generator of its own.
        target, mark, drawn = targets[row], row + 1, out + row * count
        if cumulative[target] - cumulative[target - 1 if target else items - 1] >= whole:
            continue
        taken[target] = mark
        for place in range(seen_offsets[row], seen_offsets[row + 1] if distinct else 0):
            taken[seen[place]] = mark
        filled = tries = 0
        while filled < count and (tries < 20 * count or not distinct):
            share = np.random.random()
            item = int(guide[int(share * slices)])
            while cumulative[item] <= share * whole:
                item += 1
            tries += 1
            if taken[item] != mark:
                taken[item], drawn[filled] = mark, item
                filled += 1
            elif not distinct and item != target:
                filled += 1
        # Little weight is left. A race of exponential clocks picks from it with the same distribution, and ends.
        for item in range(1, items if filled < count else 0):
            weight = cumulative[item] - cumulative[item - 1]
            clocks[item] = np.random.exponential() / weight if taken[item] != mark and weight > 0 else np.inf
        for slot in range(filled, count):
            first = 1
            for item in range(2, items):
                first = item if clocks[item] < clocks[first] else first
            if clocks[first] == np.inf:
                break
            drawn[slot], clocks[first] = first, np.inf


def _draw_in_python(*arguments: Any) -> None:
    """NumPy's global generator gives the numbers that Numba's gives."""
    state = np.random.get_state()
    _draw.in_python(*arguments)
    np.random.set_state(state)


def _guided(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their running sums, and for each of some equal slices of the total, the first item in it."""
    cumulative, slices = np.cumsum(weights, dtype=np.float64), 2 ** (len(weights).bit_length() + 1)
    firsts = np.searchsorted(cumulative, np.arange(slices) / slices * cumulative[-1], "right")
    return cumulative, firsts.astype(np.int32)


class Candidates:
    """For cases that are ranked against the items of one domain or, with None, against all."""

    def __init__(self, data: Dataset, seed: int, domain: int | None = None) -> None:
        self._data, self._seed, self._domain = data, seed, domain
        self.pool = np.arange(data.n_items) > 0 if domain is None else data.domain_items[domain]  # (items)
        self.pool = self.pool if data.allowed is None else self.pool & data.allowed
        self._cumulative: dict[tuple[str, str | None], tuple[np.ndarray, np.ndarray]] = {}
        self._last_seen: tuple[np.ndarray, tuple[np.ndarray, np.ndarray]] | None = None  # Every protocol asks for it.

    @cached_property
    def _pool_size(self) -> int:
        return int(self.pool.sum())

    def seen(self, cases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows and items: each case's whole history, without repeats or items outside the pool."""
        if self._last_seen and np.array_equal(self._last_seen[0], cases):
            return self._last_seen[1]
        data, sightings = self._data, self._data.first_sightings
        start, end = (
            np.searchsorted(sightings, data.first_of(cases)),
            np.searchsorted(sightings, data.history_end(cases)),
        )
        rows = np.repeat(np.arange(len(cases)), end - start)
        items = data.items[sightings[ranges(start, end - start)]].astype(np.int64)
        inside = self.pool[items]
        self._last_seen = cases.copy(), (rows[inside], items[inside])
        return self._last_seen[1]

    def sizes(self, cases: np.ndarray, targets: np.ndarray, rows: np.ndarray, masks: bool) -> np.ndarray:
        """For each target, whose case is in `rows`: how many items full ranking orders.

        A target counts as one even where it may not be listed.
        """
        sizes, absent = np.full(len(cases), self._pool_size), ~self.pool[self._data.items[targets]]
        if masks:
            sizes -= np.bincount(self.seen(cases)[0], minlength=len(cases))
            absent |= self._data.repeated[targets]
        return (sizes + np.bincount(rows[absent], minlength=len(cases)))[rows]

    def _weights(self, protocol: Protocol) -> np.ndarray:
        data = self._data
        if protocol.mode.startswith("uni"):
            return self.pool
        if protocol.sampler == "distinct":
            parts = [mapped.where(np.asarray, data.in_part(Split.TRAIN))]
        else:  # RecBole counts the targets of all three parts, and so no user's first event.
            whole = data.with_columns(skipped=None)  # Also those that are not scored.
            parts = [whole.targets(part) for part in (Split.TRAIN, Split.VALID, Split.TEST)]

        def items(events: np.ndarray) -> np.ndarray:
            return data.items[
                events if self._domain is None else events[np.asarray(data.domains)[events] == self._domain]
            ]

        return self.pool * sum(mapped.tally(mapped.each(items, events), data.n_items) for events in parts)

    def negatives(self, cases: np.ndarray, protocol: Protocol) -> np.ndarray:
        """(B, N) negatives, with 0 where a slot is empty."""
        kind = protocol.mode[:3], protocol.sampler
        if kind not in self._cumulative:
            self._cumulative[kind] = _guided(self._weights(protocol))
        rows, items = self.seen(cases)
        offsets = np.searchsorted(rows, np.arange(len(cases) + 1))
        origins = cases if self._data.origins is None else self._data.origins[cases]
        seeds = (origins + np.random.SeedSequence(self._seed).generate_state(1)[0]).astype(np.int64)
        targets, distinct = self._data.items[cases].astype(np.int64), protocol.sampler == "distinct"
        (cumulative, guide), drawn = self._cumulative[kind], np.zeros((len(cases), protocol.negatives), np.int64)
        weights, shape = (cumulative, guide, len(cumulative), len(guide)), (workers(), len(cumulative))
        scratch = np.zeros(shape, np.int64), np.empty(shape)
        draw = partial(_draw, shape[0]) if uses_kernels() else _draw_in_python
        draw(*weights, targets, items, offsets, seeds, distinct, *scratch, drawn, *drawn.shape)
        return drawn
