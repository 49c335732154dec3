"""Scores from confusion matrices, which have a row for each true class. All are times 100."""

import numpy as np


def confusion(truth: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(truth * classes + predictions, minlength=classes**2).reshape(classes, classes)


def macro_f1(matrices: np.ndarray) -> np.ndarray:
    """Confusion matrices (..., classes, classes) to (...).

    The score is over the classes that occur in the truth or the predictions. NaN where there are no cases.
    """
    sizes = matrices.sum(-1) + matrices.sum(-2)
    each = 2 * np.diagonal(matrices, axis1=-2, axis2=-1) / np.maximum(sizes, 1)
    with np.errstate(invalid="ignore"):
        return 100 * each.sum(-1) / (sizes > 0).sum(-1)


def accuracy(matrices: np.ndarray) -> np.ndarray:
    """(..., classes, classes) to (...)."""
    return 100 * np.trace(matrices, axis1=-2, axis2=-1) / matrices.sum((-2, -1))


def worst_tenth(scores: np.ndarray) -> float:
    """The mean of the lowest tenth of the clients' scores, which is at least one client."""
    return float(np.sort(scores)[: -(-len(scores) // 10)].mean())
