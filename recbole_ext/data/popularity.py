"""How popular items are: for the baselines, and for the fallback list."""

import numpy as np

from recbole_ext.data.dataset import Dataset, Split

_DAY = 86_400


def recent_counts(data: Dataset, counted: np.ndarray, days: float, end: float | None = None) -> np.ndarray:
    """(V) how often each item is among the events in the mask `counted`, in the days up to `end` or their last."""
    if data.seconds is not None:
        counted = counted & (data.seconds > (data.seconds[counted].max() if end is None else end) - days * _DAY)
    return np.bincount(data.items[counted], minlength=data.n_items)


def recent_popularity(data: Dataset, days: float) -> np.ndarray:
    """(V) the logarithm of each item's targets, or clicks, in the log's last days. Earlier ones only break ties."""
    counted = data.parts != Split.CONTEXT if data.clicks is None else data.clicks > 0
    end = None if data.seconds is None else data.seconds.max()
    lately, ever = (recent_counts(data, counted, span, end) for span in (days, np.inf))
    return np.log1p(lately + ever / (ever.max() + 1)).astype(np.float32)
