"""What a user's history says about each item in it: how often, how recently, and after what usual gap."""

from functools import cached_property

import numpy as np

from recbole_ext.arrays import ranges, run_starts, stable_order
from recbole_ext.data.settings import DAY
from recbole_ext.next_item.batches import Past

OWN_FEATURES, HISTORY_FEATURES = 12, 4
LOOKBACK = 4096  # The latest events of a history that features are made from.
_BASKET_HALF_LIVES, _DAY_HALF_LIVES = (1, 4, 16), (14, 90)


def log_time(seconds: np.ndarray) -> np.ndarray:
    """About 0 for minutes, 1 for a day, and 2 for half a year."""
    return np.log1p(np.maximum(seconds, 0) / 600) / 5


class OwnItems:
    """One cell for each of M histories and each item in it, sorted by both. An item counts once in a basket."""

    def __init__(
        self, past: Past, moments: np.ndarray | None, wanted: np.ndarray | None = None, lookback: int = LOOKBACK
    ) -> None:
        """`moments` (M) are when the lists are made. `wanted` (V) is a mask of the items that get cells."""
        data, firsts, ends = past
        self._past, lengths = past, np.minimum(ends - firsts, lookback)
        events, rows = ranges(ends - lengths, lengths), np.repeat(np.arange(len(ends)), lengths)
        if wanted is not None:
            events, rows = (x[wanted[data.items[events]]] for x in (events, rows))
        keys = rows << 32 | data.items[events]
        order = stable_order([rows * (int(data.items[events].max(initial=0)) + 1) + data.items[events]])
        keys, events, rows = keys[order], events[order], rows[order]
        back = (data.basket_of(ends) - 1)[rows] - data.basket_of(events)
        if data.baskets is not None:
            distinct = np.append(True, (keys[1:] != keys[:-1]) | (back[1:] != back[:-1]))[: len(keys)]
            keys, events, rows, back = (x[distinct] for x in (keys, events, rows, back))
        self._back, self._starts = back.astype(np.float32), run_starts(keys)
        self.rows, self.items = rows[self._starts], keys[self._starts] & 2**32 - 1
        self.counts = np.diff(self._starts, append=len(keys))
        self._ages, self._idle = np.zeros(len(keys), np.float32), np.zeros(len(ends))
        if data.seconds is not None:
            latest = data.seconds[ends - 1]
            self._idle = self._idle if moments is None else np.maximum(moments - latest, 0)
            self._ages = ((latest + self._idle)[rows] - data.seconds[events]).astype(np.float32)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts) if len(values) else values

    def decayed(self, half_life: float) -> np.ndarray:
        """(cells) the count, in which a basket weighs half after this many later ones."""
        return self._sums(np.exp2(self._back * np.float32(-1 / half_life)))

    @cached_property
    def _baskets(self) -> np.ndarray:
        data, firsts, ends = self._past
        return np.maximum(data.basket_of(ends) - data.basket_of(firsts), 1)

    def history_features(self) -> np.ndarray:
        """(M, HISTORY_FEATURES) its length, its baskets' size, how long it has been idle, and its last gap."""
        data, firsts, ends = self._past
        gaps = np.zeros(len(ends))
        if data.seconds is not None:
            before = np.maximum(data.history_end(np.maximum(ends - 1, firsts)) - 1, firsts)
            gaps = data.seconds[ends - 1] - data.seconds[before]
        sizes = np.log1p(self._baskets) / 2, np.log1p((ends - firsts) / self._baskets) / 2
        return np.column_stack([*sizes, log_time(self._idle), log_time(gaps)]).astype(np.float32)

    def features(self) -> np.ndarray:
        """(cells, OWN_FEATURES), each of about unit size."""
        first, last, counts = self._starts, self._starts + self.counts - 1, self.counts.astype(np.float32)
        back, ages, gaps = self._back[last], log_time(self._ages[last]), np.maximum(counts - 1, 1)
        usual_gap = log_time((self._ages[first] - self._ages[last]) / gaps)
        columns = [np.log1p(counts), counts / self._baskets[self.rows], np.log1p(back) / 2, ages, usual_gap]
        columns += [(ages - usual_gap) * (counts > 1), np.log1p((self._back[first] - back) / gaps) / 2]
        columns += [np.log1p(self.decayed(half_life)) for half_life in _BASKET_HALF_LIVES]
        columns += [np.log1p(self._sums(np.exp2(self._ages / np.float32(-days * DAY)))) for days in _DAY_HALF_LIVES]
        return np.stack(columns, dtype=np.float32).T
