"""The scores of the fallback list."""

import numpy as np

from recbole_ext.data.dataset import Dataset, Part

_DAY = 86_400


def recent_popularity(data: Dataset, days: float) -> np.ndarray:
    """(V) the logarithm of each item's targets, or clicks, in the log's last days. Earlier ones only break ties."""
    counted = data.parts != Part.CONTEXT if data.clicks is None else data.clicks > 0
    recent = counted if data.seconds is None else counted & (data.seconds > data.seconds.max() - days * _DAY)
    lately, ever = (np.bincount(data.items[mask], minlength=data.n_items) for mask in (recent, counted))
    return np.log1p(lately + ever / (ever.max() + 1)).astype(np.float32)
