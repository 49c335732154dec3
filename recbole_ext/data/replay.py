"""Counts that move: the trend and the recent transitions, as a log is replayed in time order.

A list is made at a *moment*, and reads only the events before it. Evaluation and serving both read them from here.
"""

import bisect
import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse

from recbole_ext import mapped
from recbole_ext.arrays import ranges
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.settings import DAY, duration

if TYPE_CHECKING:
    from recbole_ext.ops.sparse_rows import Rows

HALF_LIVES = 6  # How many a model reads.
_LONGEST_HALF_LIFE = 256 * DAY
_RECENT_REFRESHES = 36  # A transition is recent for this many: six hours at 10m, and five weeks at 1d.
_MOST_RECENT = 2**22  # Events. Of more, only the latest give transitions.
_LEAST_STEPS = 256  # Without `refresh`, moments are whole days, or this share of a short log.
_MOST_STOPS, _MOST_CELLS = 256, 2**23  # Of the counts that are kept along the log, and of the numbers in them.
_MOST_PAIRS = 256  # Two baskets with more pairs of lines than this say little about any one pair.


def half_lives(refresh: float | None) -> tuple[float, ...]:
    """In seconds, evenly spaced on a logarithmic scale from one refresh up."""
    shortest = refresh or DAY
    return tuple(np.geomspace(shortest, max(_LONGEST_HALF_LIFE, 32 * shortest), HALF_LIVES).tolist())


def _after(time: float) -> float:
    return float(np.nextafter(time, np.inf))


class Transitions(NamedTuple):
    """How often an item has recently come in the basket after another's."""

    rows: "Rows"  # (V, V) by the earlier item.
    leaving: np.ndarray  # (V) the sums of the rows.
    shares: np.ndarray  # (V) the sums of the columns, as shares of all.


class _Decayed:
    """Each item's count under some half-lives."""

    def __init__(self, seconds: tuple[float, ...], n_items: int) -> None:
        self._rates = np.log(2) / np.array(seconds)[:, None]
        self.counts, self.moment, self.done = np.zeros((len(seconds), n_items)), -np.inf, 0

    def after(self, moment: float, times: np.ndarray, items: np.ndarray) -> "_Decayed":
        """The counts at a later moment, with these further events. They may be in any order."""
        later = copy.copy(self)
        later.moment, later.done = moment, self.done + len(times)
        later.counts = self.counts * (np.exp(self._rates * (self.moment - moment)) if self.done else 0)
        for own_times, own_items in mapped.blocks(times, items):
            for counts, rate in zip(later.counts, self._rates, strict=True):
                np.add.at(counts, own_items, np.exp(rate * (own_times - moment)))
        return later


class Pairs(NamedTuple):
    """Each event with each line of the basket before it."""

    events: np.ndarray
    times: np.ndarray
    sources: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, data: Dataset, events: np.ndarray, times: np.ndarray) -> "Pairs":
        baskets = data.basket_of(events)
        previous, own, end = (data.basket_start(np.maximum(baskets + step, 0)) for step in (-1, 0, 1))
        sizes = (own - previous) * ((own > data.first_of(events)) & ((own - previous) * (end - own) <= _MOST_PAIRS))
        events, times, weights = (np.repeat(x, sizes) for x in (events, times, 1 / np.maximum(sizes, 1)))
        return cls(events, times, data.items[ranges(previous, sizes)], data.items[events], weights)


class Replay:
    """With `refresh`, every event is counted once its refresh has come. Without it, only training events are.

    In a log without times, all events are at time 0.
    """

    def __init__(self, data: Dataset, settings: Mapping[str, Any], training_only: bool = False) -> None:
        self._data, self.refresh = data, None if data.seconds is None else duration(settings["refresh"])
        self.half_lives, self._training_only = half_lives(self.refresh), training_only or not self.refresh
        self._trends: dict[tuple[float, ...], _Decayed] = {}
        self._stops: dict[tuple[float, ...], list[_Decayed]] = {}
        self._transitions: tuple[float, Any] = np.nan, None

    @cached_property
    def _log(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The counted events in time order, with their times and their items."""
        data, last = self._data, Split.TRAIN if self._training_only else Split.TEST

        def in_order() -> tuple[np.ndarray, ...]:
            events = mapped.where(lambda parts: (parts >= Split.TRAIN.value) & (parts <= int(last)), data.parts)
            times = mapped.full(len(events), 0, float) if data.seconds is None else mapped.take(data.seconds, events)
            times, events, items = mapped.sorted_rows(times, events, mapped.take(data.items, events))
            return events, times, items

        return mapped.remembered((Replay, last), [data.parts, data.seconds, data.items], in_order)

    @cached_property
    def start(self) -> float:
        return float(self._log[1][:1].sum())

    @cached_property
    def now(self) -> float:
        """The moment just after the last counted event."""
        return _after(self._log[1][-1:].sum())

    @cached_property
    def first_times(self) -> np.ndarray:
        """(V) when each item's first counted event is."""
        first = np.full(self._data.n_items, np.inf)
        for items, times in mapped.blocks(self._log[2], self._log[1]):
            np.minimum.at(first, items, times)
        return first

    @cached_property
    def _part_starts(self) -> np.ndarray:
        """(parts) when each part begins, if it follows all earlier ones in time. A model is trained then."""
        data, starts = self._data, np.full(Split.TEST + 1, -np.inf)
        for part in (Split.VALID, Split.TEST) if data.seconds is not None else ():
            end = data.time_span(Split.TRAIN, Split(part - 1))[1]
            starts[part] = _after(end) if end < data.time_span(part, part)[0] else -np.inf
        return starts

    def moments_at(self, times: np.ndarray) -> np.ndarray:
        """What `now` would have been at these times: a served model's clock stops at its latest event."""
        earlier = np.searchsorted(self._log[1], times)
        moments = np.array(times, float)
        moments[earlier > 0] = np.nextafter(self._log[1][earlier[earlier > 0] - 1], np.inf)
        return moments

    def moments_after(self, data: Dataset, ends: np.ndarray) -> np.ndarray:
        """Of the lists that are served after the histories that end before the events `ends` of `data`.

        Where each user's last events were held out and nothing refreshes, the counts are those of about the
        time at which the history ends, because such a model was scored on the event that came next.
        """
        if self.refresh or data.seconds is None or self._data.seconds is None or self._data.split.startswith("time"):
            return np.full(len(ends), self.now)
        step = min(DAY, max((self.now - self.start) / _LEAST_STEPS, 1))
        return np.minimum(data.seconds[ends - 1] // step * step, self.now)

    def moments_of(self, data: Dataset, targets: np.ndarray) -> np.ndarray:
        """Of the lists that these events of `data` are scored against: the latest refresh, or the model's training."""
        if not self.refresh:
            return self.moments_after(data, data.history_end(targets))
        assert data.seconds is not None
        trained = self._part_starts[np.maximum(data.parts[targets], Split.TRAIN)]
        return self.moments_at(np.maximum(data.seconds[targets] // self.refresh * self.refresh, trained))

    def _counted_on(self, counts: _Decayed, moment: float) -> _Decayed:
        _, times, items = self._log
        events = slice(counts.done, np.searchsorted(times, moment))
        return counts if moment == counts.moment else counts.after(moment, times[events], items[events])

    @cached_property
    def _stop_moments(self) -> list[float]:
        """Without `refresh`, moments come in any order, so the counts at some evenly spaced events are kept."""
        times, count = self._log[1], min(_MOST_STOPS, _MOST_CELLS // (HALF_LIVES * self._data.n_items))
        return (
            [] if self.refresh or not len(times) else times[len(times) * np.arange(1, count) // max(count, 1)].tolist()
        )

    def _stop_before(self, moment: float, seconds: tuple[float, ...]) -> _Decayed:
        if seconds not in self._stops:
            self._stops[seconds] = [_Decayed(seconds, self._data.n_items)]
        stops, last = self._stops[seconds], bisect.bisect_right(self._stop_moments, moment)
        while len(stops) <= last:
            stops.append(self._counted_on(stops[-1], self._stop_moments[len(stops) - 1]))
        return stops[last]

    def trend(self, moment: float, seconds: tuple[float, ...] | None = None) -> np.ndarray:
        """(H, V) each item's events before the moment, each halved in weight after every one of H half-lives."""
        latest = self._trends.get(seconds := seconds or self.half_lives)
        if latest is None or latest.moment != moment:
            stop = self._stop_before(moment, seconds)
            start = latest if latest and stop.moment <= latest.moment <= moment else stop
            latest = self._trends[seconds] = self._counted_on(start, moment)
        return latest.counts

    def unreleased(self, moment: float) -> np.ndarray:
        """(V) a mask of the items whose first event has not been counted yet."""
        return self.first_times >= moment

    def _recent_start(self, moment: float) -> float:
        return moment - _RECENT_REFRESHES * (self.refresh or 0)

    def _recent_pairs(self, moment: float) -> Pairs:
        events, times, _ = self._log
        first, end = np.searchsorted(times, [self._recent_start(moment), moment])
        recent = slice(max(first, end - _MOST_RECENT), end)
        return Pairs.of(self._data, events[recent], times[recent])

    def transitions(self, moment: float) -> Transitions:
        """There are none without `refresh`."""
        from recbole_ext.ops.sparse_rows import Rows  # Imports PyTorch and Numba.

        if moment != self._transitions[0]:
            pairs, size = self._recent_pairs(moment), self._data.n_items
            counts = scipy.sparse.csr_array((pairs.weights, (pairs.sources, pairs.items)), (size, size))
            shares = counts.sum(0) / max(counts.sum(), 1)
            self._transitions = moment, Transitions(Rows.of(counts), counts.sum(1), shares)
        return self._transitions[1]


class LiveReplay(Replay):
    """It goes on past the log's end, with the events that a server takes. It is read at `now` alone."""

    def __init__(self, data: Dataset, settings: Mapping[str, Any]) -> None:
        super().__init__(data, settings)
        self._end, self._times, self._items = self.now, list[float](), list[int]()
        pairs = super()._recent_pairs(self.now)
        self._pairs = pairs._replace(events=np.full(len(pairs.events), -1))  # `events` holds each pair's user.

    def add(self, times: list[float], items: list[int], users: np.ndarray, pairs: Pairs) -> None:
        """The `pairs` replace all that these users have had, since a late event may come between two others."""
        self._times += times
        self._items += items
        np.minimum.at(self.first_times, np.array(items, np.int64), times)
        self.now = max(self.now, _after(max(times, default=-np.inf)))
        start, old = self._recent_start(self.now), self._pairs
        kept, recent = (old.times >= start) & ~np.isin(old.events, users), pairs.times >= start
        self._pairs = Pairs._make(np.concatenate([x[kept], y[recent]]) for x, y in zip(old, pairs, strict=True))
        self._transitions = np.nan, None

    def trend(self, moment: float, seconds: tuple[float, ...] | None = None) -> np.ndarray:
        if (seconds := seconds or self.half_lives) not in self._trends:
            super().trend(self._end, seconds)
        if (done := self._trends[seconds].done - len(self._log[1])) < len(self._times):
            more = np.array(self._times[done:]), np.array(self._items[done:])
            self._trends[seconds] = self._trends[seconds].after(self.now, *more)
        return self._trends[seconds].counts

    def _recent_pairs(self, moment: float) -> Pairs:
        return self._pairs


def by_moment(moments: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Each moment in ascending order, with the indices that have it."""
    order = np.argsort(moments, kind="stable")
    distinct, starts = np.unique(moments[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
