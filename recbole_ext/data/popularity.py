"""How popular items are: for the baselines, and for the fallback list."""

import numpy as np

from recbole_ext import mapped
from recbole_ext.data.dataset import Dataset, Split

_DAY = 86_400


def recent_counts(data: Dataset, counted: np.ndarray, days: float, end: float | None = None) -> np.ndarray:
    """(V) how often each item is among the events in the mask `counted`, in the days up to `end` or their last."""
    if data.seconds is not None:
        start = (data.seconds.max(where=counted, initial=-np.inf) if end is None else end) - days * _DAY
        counted = mapped.each(lambda own, seconds: own & (seconds > start), counted, data.seconds)
    return mapped.tally(data.items, data.n_items, counted)


def recent_popularity(data: Dataset, days: float) -> np.ndarray:
    """(V) the logarithm of each item's targets, or clicks, in the log's last days. Earlier ones only break ties."""
    counted = mapped.each(np.logical_not, data.in_part(Split.CONTEXT)) if data.clicks is None else data.clicks > 0
    end = None if data.seconds is None else data.seconds.max()
    lately, ever = (recent_counts(data, counted, span, end) for span in (days, np.inf))
    return np.log1p(lately + ever / (ever.max() + 1)).astype(np.float32)
