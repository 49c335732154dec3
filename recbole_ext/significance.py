"""Intervals and paired tests. Scores are (seeds, units) arrays, where a unit is a user or a client."""

from dataclasses import dataclass

import numpy as np
import scipy.stats

CONFIDENCE, LEVEL = 0.95, 0.05  # Of every interval, and of every test.
_LEAST_P = 1e-300  # A smaller one would be rounded to zero.


@dataclass(frozen=True)
class Estimate:
    """A mean or a difference of means, with its confidence interval and p-value."""

    value: float
    interval: tuple[float, float] | None  # None if there is no variance to estimate it from.
    p_value: float  # Two-sided, against zero.
    covers_seeds: bool


def _seed_terms(scores: np.ndarray) -> tuple[float, float]:
    """The variance of the mean as estimated between seeds, and the part of it that is residual noise."""
    seeds, units = scores.shape
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    return scores.mean(1).var(ddof=1) / seeds, np.square(residuals).sum() / ((seeds - 1) * (units - 1) * seeds * units)


def estimate(scores: np.ndarray, baseline: np.ndarray | None = None, fixed: int = 0) -> Estimate:
    """The mean, or its difference from the baseline's on the same units.

    With one seed this is the paired t test. With several on each side, units and seeds are crossed random effects,
    and the degrees of freedom are Satterthwaite's. `fixed` sides have one row because no seed would change them.
    """
    sides = [scores] if baseline is None else [scores, baseline]
    by_unit = scores.mean(0) - (0 if baseline is None else baseline.mean(0))
    varying = [side for side in sides if len(side) > 1]
    value, units, seeded = float(by_unit.mean()), len(by_unit), 0 < len(varying) >= len(sides) - fixed
    sides = varying
    if units < 2:
        return Estimate(value, None, 1.0, False)
    variance = by_unit.var(ddof=1) / units
    denominator = variance**2 / (units - 1)  # Of Satterthwaite's formula.
    if seeded:
        terms = [_seed_terms(side) for side in sides]
        variance += max(0.0, sum(spread - noise for spread, noise in terms))
        denominator += sum(spread**2 / (len(side) - 1) for (spread, _), side in zip(terms, sides, strict=True))
    if variance < 1e-28:
        # Units with identical differences, such as clients that share one model, count as one observation.
        return Estimate(value, (value, value) if abs(value) < 1e-14 else None, 1.0, seeded)
    fewest = min(units, *(len(side) for side in sides)) if seeded else units
    distribution = scipy.stats.t(max(variance**2 / denominator, fewest - 1))
    error = float(np.sqrt(variance))
    margin = float(distribution.ppf((1 + CONFIDENCE) / 2)) * error
    p_value = max(float(2 * distribution.sf(abs(value) / error)), _LEAST_P)
    return Estimate(value, (value - margin, value + margin), p_value, seeded)


def holm(p_values: list[float]) -> list[float]:
    """Holm-Bonferroni adjusted p-values, which control the family-wise error rate."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def by_unit(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """One number for each unit, whose mean is that of the cases' values and whose spread respects their clustering."""
    index = np.unique(units, return_inverse=True)[1]
    return values.mean() + np.bincount(index, values - values.mean()) * (index.max() + 1) / len(values)


def smaller_is_better(metric: str) -> bool:
    from recbole.evaluator.register import smaller_metrics  # It imports PyTorch and scikit-learn.

    return metric.lower().partition("@")[0] in smaller_metrics
