"""AUC and LogLoss of click probabilities, by RecBole's `Evaluator`; and the plain predictor to beat."""

import numpy as np
import scipy.stats
import torch
from recbole.evaluator import Evaluator
from recbole.evaluator.collector import DataStruct

from recbole_ext.ctr.batches import PRIOR_EVENTS
from recbole_ext.data.dataset import Dataset, Part

_RESAMPLES = 500


def _pooled(probabilities: np.ndarray, labels: np.ndarray, places: int = 15) -> dict[str, float]:
    """AUC is left out where all labels are the same."""
    inputs = DataStruct()
    inputs.set("rec.score", torch.as_tensor(probabilities, dtype=torch.float64)[:, None])
    inputs.set("data.label", torch.as_tensor(labels, dtype=torch.float64)[:, None])
    names = ["AUC", "LogLoss"] if labels.min() < labels.max() else ["LogLoss"]
    values = Evaluator({"metrics": names, "metric_decimal_place": places}).evaluate(inputs)
    return {name: float(value) for name, value in values.items()}


def _by_user(users: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(users, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(users[order])) + 1)


def click_metrics(probabilities: np.ndarray, labels: np.ndarray, users: np.ndarray, places: int) -> dict[str, float]:
    """`auc` pools all cases. `user_auc` is the mean over the users who have cases of both kinds, if any do."""
    if not len(labels):
        return {}
    metrics, within = _pooled(probabilities, labels, places), []
    for cases in _by_user(users):
        if 0 < (clicks := int(labels[cases].sum())) < len(cases):
            ranks = scipy.stats.rankdata(probabilities[cases])[labels[cases] == 1]
            within.append((ranks.mean() - (clicks + 1) / 2) / (len(cases) - clicks))
    return metrics | ({"user_auc": round(float(np.mean(within)), places)} if within else {})


def click_rates(data: Dataset) -> np.ndarray:
    """(users) each user's click rate in training, smoothed towards everyone's."""
    assert data.clicks is not None
    training = data.parts == Part.TRAIN
    users, clicks = data.event_users()[training], data.clicks[training]
    totals = np.bincount(users, clicks, data.n_users) + PRIOR_EVENTS * clicks.mean()
    return totals / (np.bincount(users, minlength=data.n_users) + PRIOR_EVENTS)


def intervals(
    model: np.ndarray, peer: np.ndarray, labels: np.ndarray, users: np.ndarray, seed: int
) -> dict[str, list[float]]:
    """95% intervals from resampling users, for the model's scores and for their paired differences from the peer's."""
    generator, groups = np.random.default_rng(seed), _by_user(users)
    samples: dict[str, list[float]] = {}
    for _ in range(_RESAMPLES if len(labels) else 0):
        cases = np.concatenate([groups[user] for user in generator.integers(len(groups), size=len(groups))])
        ours, theirs = _pooled(model[cases], labels[cases]), _pooled(peer[cases], labels[cases])
        for name, value in ours.items():
            samples.setdefault(name, []).append(value)
            samples.setdefault(f"{name}_minus_click_rate", []).append(value - theirs[name])
    return {name: np.quantile(samples[name], [0.025, 0.975]).round(4).tolist() for name in sorted(samples)}
