"""Notices new samples whose scale is far from the training data's, as when they are in g and not in m/s²."""

import numpy as np

from recbole_ext.errors import some
from recbole_ext.sensing.samples import Samples

_FACTOR = 3  # How far outside the range of the training samples a scale must be.
_MOST_SAMPLES = 1000


def mean_squares(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(n, C) for each channel of some of these rows, which are evenly spread."""
    rows = rows[:: len(rows) // _MOST_SAMPLES + 1]
    return np.stack([np.square(x[row].reshape(-1, x.shape[-1]), dtype=float).mean(0) for row in rows])


def training_mean_squares(data: Samples) -> np.ndarray:
    """(n, C). The server of real sites has no samples, and only their overall statistics."""
    if len(rows := data.training_rows()):
        return mean_squares(data.x, rows)
    return (np.square(data.mean, dtype=float) + np.square(data.deviation, dtype=float))[None]


def scale_warning(new: np.ndarray, training: np.ndarray, channels: list[str]) -> str | None:
    """Compare two results of `mean_squares`.

    A recording may be all rest or all running, so it is compared with the range of the training samples, and not with
    their mean. A sensor's three axes are also compared together, because gravity may lie along any of them.
    """
    count = new.shape[1]
    names = channels if len(channels) == count else [f"channel {index}" for index in range(count)]
    sensors = [list(range(first, first + 3)) for first in range(0, count, 3)] if count % 3 == 0 else []
    singles = [[index] for index in range(count)] if len(training) > 1 or not sensors else []
    found: list[str] = []
    reported: set[int] = set()
    for group in sensors + singles:
        scale = np.sqrt(new[:, group].mean())
        low, high = np.quantile(np.sqrt(training[:, group].mean(1)), [0.01, 0.99])
        if reported.isdisjoint(group) and not low / _FACTOR <= scale <= high * _FACTOR:
            found.append(f"{scale:.3g} in {'/'.join(names[index] for index in group)}, not {low:.3g} to {high:.3g}")
            reported.update(group)
    if not found:
        return None
    return (
        f"These samples' scale is far from the training samples'. The root mean square is {some(found)}. "
        "Check the units: in other units, the labels are unreliable however high their probabilities are."
    )
