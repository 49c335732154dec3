"""Platt scaling: a logistic regression of the labels on a model's log-odds. It keeps the order, and so the AUC."""

import numpy as np

_LEAST = 1e-15  # A probability is kept this far from 0 and 1, as in RecBole's LogLoss.


def log_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(np.where(labels == 1, probabilities, 1 - probabilities).clip(min=_LEAST))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(min=_LEAST)) - np.log((1 - probabilities).clip(min=_LEAST))


def platt_scaling(probabilities: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The slope and the intercept. The default L2 penalty keeps the slope finite where the labels are separable."""
    from sklearn.linear_model import LogisticRegression  # It takes a second.

    fitted = LogisticRegression().fit(_log_odds(probabilities)[:, None], labels)
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])


def recalibrated(probabilities: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -slope * _log_odds(probabilities) - intercept))
