"""What is computed from click predictions with NumPy alone, so that comparisons start quickly."""

import numpy as np

from recbole_ext.data.dataset import Dataset, Split

PREDICTIONS = "predictions.csv"
PRIOR_EVENTS = 5  # A click rate is smoothed as if by this many events.
_LEAST = 1e-15  # A probability is kept this far from 0 and 1, as in RecBole's LogLoss.


def click_rates(data: Dataset) -> np.ndarray:
    """(users) each user's click rate in training, smoothed towards everyone's."""
    assert data.clicks is not None
    training = data.parts == Split.TRAIN
    users, clicks = data.event_users()[training], data.clicks[training]
    totals = np.bincount(users, clicks, data.n_users) + PRIOR_EVENTS * clicks.mean()
    return totals / (np.bincount(users, minlength=data.n_users) + PRIOR_EVENTS)


def log_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(np.where(labels == 1, probabilities, 1 - probabilities).clip(min=_LEAST))


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(min=_LEAST)) - np.log((1 - probabilities).clip(min=_LEAST))


def platt_scaling(probabilities: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The slope and the intercept. The default L2 penalty keeps the slope finite where the labels are separable."""
    from sklearn.linear_model import LogisticRegression  # It takes a second.

    fitted = LogisticRegression().fit(log_odds(probabilities)[:, None], labels)
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])


def recalibrated(probabilities: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -slope * log_odds(probabilities) - intercept))


def auc_by_case(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One number for each case, with the AUC as their mean and DeLong's variance."""
    import scipy.stats  # It takes a second.

    clicked, ranks = labels == 1, scipy.stats.rankdata(probabilities)
    placements = np.empty(len(labels))
    for side in (clicked, ~clicked):  # The share of the other side that lies below.
        placements[side] = (ranks[side] - scipy.stats.rankdata(probabilities[side])) / (~side).sum()
    placements[~clicked] = 1 - placements[~clicked]
    auc = placements[clicked].mean()
    return auc + (placements - auc) / np.where(clicked, clicked.mean(), 1 - clicked.mean())
