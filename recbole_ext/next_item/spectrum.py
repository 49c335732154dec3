"""Is there a cycle to find? Periodograms of users' histories, by position and by clock time.

Each item is a short vector from an SVD of who used what, centred per user, so a cycle in `items` means that
users come back to similar items at that period. `activity` asks only when events happen. Power is 1 for
unrelated events. Drift and sessions raise it at all long periods, so a cycle is judged by its contrast: the
power divided by the power at nearby periods.
"""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import randomized_svd

from recbole_ext.data.dataset import Dataset
from recbole_ext.ops.layout import ranges

_DAY = 86_400
_EVENT_PERIODS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 25)
_DAY_PERIODS = (0.5, 1, 3.5, 7, 14, 30, 91, 365)
_NEARBY = (0.81, 0.87, 1 / 0.87, 1 / 0.81)
_CYCLE_CONTRAST = 1.25
_MOST_EVENTS, _LONGEST, _FACTORS = 200_000, 500, 16


def _item_factors(data: Dataset) -> np.ndarray:
    matrix = scipy.sparse.csr_array((np.ones(len(data.items), np.float32), data.items, data.offsets))
    factors = randomized_svd(matrix, min(_FACTORS, *matrix.shape), random_state=0)[2].T
    return factors / np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)


def _peaks(signal: np.ndarray, clock: np.ndarray, starts: np.ndarray, period: float) -> dict[str, float] | None:
    """`signal` is (events, factors), `clock` (events), and `starts` each history's first event."""

    def powers(length: float) -> np.ndarray:
        """Each history's power."""
        sums = np.add.reduceat(signal * np.exp(2j * np.pi * (clock / length % 1)).astype(np.complex64)[:, None], starts)
        return (np.abs(sums) ** 2).sum(1, dtype=np.float64)

    at, nearby = powers(period), np.mean([powers(period * factor) for factor in _NEARBY], axis=0)
    if nearby.sum() < 1e-6:
        return None
    contrast = at.sum() / nearby.sum()
    error = np.linalg.norm(at - contrast * nearby) / nearby.sum()  # Of a ratio of sums over independent users.
    return {
        "power": round(float(at.sum() / np.square(signal).sum()), 3),
        "contrast": round(float(contrast), 3),
        "cycle": bool(len(starts) >= 10 and contrast - 3 * error > _CYCLE_CONTRAST),
    }


def spectrum(data: Dataset) -> dict[str, Any]:
    """Uses the latest events of a fixed sample of users. Periods too long or too fine to see are left out."""
    sample = np.random.default_rng(0).permutation(len(data.owners))
    lengths = np.minimum(np.diff(data.offsets), _LONGEST)[sample]
    lengths = lengths[np.cumsum(lengths) <= _MOST_EVENTS]
    events = ranges(data.offsets[1:][sample[: len(lengths)]] - lengths, lengths)
    starts = np.cumsum(lengths) - lengths
    items = _item_factors(data)[data.items[events]]
    items -= np.repeat(np.add.reduceat(items, starts) / lengths[:, None], lengths, axis=0)

    longest = np.quantile(lengths, 0.75) / 2
    by_position = [
        {"period_events": p, "items": _peaks(items, events, starts, p)} for p in _EVENT_PERIODS if p <= longest
    ]
    if data.seconds is None:
        return {"by_position": by_position, "by_clock": None}
    days = data.seconds[events] / _DAY
    gaps = np.delete(np.diff(days), starts[1:] - 1)
    finest = 2 * np.quantile(gaps[gaps > 0], 0.01) if (gaps > 0).any() else np.inf
    longest = np.quantile(days[starts + lengths - 1] - days[starts], 0.75) / 2
    ones = np.ones((len(events), 1), np.float32)
    by_clock = [
        {"period_days": p, "items": _peaks(items, days, starts, p), "activity": _peaks(ones, days, starts, p)}
        for p in _DAY_PERIODS
        if finest < p <= longest
    ]
    return {"by_position": by_position, "by_clock": by_clock}
