"""Scores of a classifier, from confusion matrices (..., classes, classes) with the truth down the rows."""

import numpy as np


def confusion(truth: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(truth * classes + predictions, minlength=classes**2).reshape(classes, classes)


def macro_f1(matrices: np.ndarray) -> np.ndarray:
    """(...) times 100, over the classes that occur in the truth or the predictions. NaN where there are no cases."""
    sizes = matrices.sum(-1) + matrices.sum(-2)
    each = 2 * np.diagonal(matrices, axis1=-2, axis2=-1) / np.maximum(sizes, 1)
    with np.errstate(invalid="ignore"):
        return 100 * each.sum(-1) / (sizes > 0).sum(-1)
