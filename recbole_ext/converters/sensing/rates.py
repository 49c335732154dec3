"""Estimates the interval between a sensor's readings from their times."""

import numpy as np

_TOLERANCE = 0.3  # How far from a whole number of intervals a step on a regular grid may be.
_STRETCH = 16  # The number of steps over which a pattern of long and short steps is judged.


def _is_rounded_clock(multiples: np.ndarray) -> bool:
    """64 Hz on a clock that counts hundredths also has double steps, but they are frequent and evenly spread."""
    if len(multiples) < 2 * _STRETCH:
        return False
    sums = np.convolve(multiples, np.ones(_STRETCH), "valid")
    low, high = np.quantile(sums, [0.1, 0.9], method="nearest")
    return bool(high - low <= 1 and multiples.mean() > 1.15)


def sampling_interval(steps: np.ndarray) -> float:
    """`steps` are the positive differences of consecutive times.

    If they are multiples of one interval, the longer ones are lost rows. Otherwise the clock jitters, and their mean
    is the interval. Pauses count in neither case.
    """
    median = np.median(steps)
    steps = steps[steps <= 2.5 * median]
    for interval in (median, np.quantile(steps, 0.2, method="lower")):  # The second, if most rows follow a lost one.
        multiples = np.maximum(np.rint(steps / interval), 1)
        on_grid = np.abs(steps / interval - multiples) <= _TOLERANCE
        if on_grid.mean() >= 0.9 and multiples.max() <= 5:
            if _is_rounded_clock(multiples):
                break
            return float(steps.sum() / multiples.sum())
    return float(steps.mean())
