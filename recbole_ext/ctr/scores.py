"""The scores of click predictions: from the cases themselves, or from the histograms that sites send."""

import numpy as np
import scipy.stats
import torch
from recbole.evaluator import Evaluator
from recbole.evaluator.collector import DataStruct

from recbole_ext.ctr.cases import log_losses, log_odds
from recbole_ext.errors import NotFinite
from recbole_ext.federated.messages import Report, Tensors, join

_RESAMPLES = 500
_EDGES = np.linspace(-12, 12, 1023)  # Of the histograms' bins, in log-odds.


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


def joined_cases(reports: list[Report]) -> dict[str, np.ndarray]:
    """The cases of all reports, in the order of the data."""
    values = {name: value.numpy() for name, value in join([report.values for report in reports]).items()}
    if np.isnan(values["probability"]).any():
        raise NotFinite("The model's predictions hold NaN, so they cannot be scored. Try a lower learning_rate.")
    order = np.lexsort((values["case"], values["user"]))
    return {name: value[order] for name, value in values.items()}


def tally(probabilities: np.ndarray, labels: np.ndarray) -> Tensors:
    """The summed LogLoss, and a histogram (2, bins) of the predictions for cases without and with a click."""
    bins = np.searchsorted(_EDGES, log_odds(probabilities))
    histogram = np.stack([np.bincount(bins[labels == label], minlength=len(_EDGES) + 1) for label in (0, 1)])
    return {"histogram": torch.from_numpy(histogram), "logloss": torch.tensor(log_losses(probabilities, labels).sum())}


def tally_metrics(sums: Tensors, places: int) -> dict[str, float]:
    """Two predictions in one bin count as equal, which moves the AUC by less than 0.001 or so."""
    if not sums or not (histogram := sums["histogram"].double().cpu()).any():
        return {}
    (skipped, clicked), found = histogram, {"logloss": float(sums["logloss"]) / histogram.sum()}
    if pairs := skipped.sum() * clicked.sum():
        found = {"auc": clicked @ (skipped.cumsum(0) - skipped / 2) / pairs} | found
    return {name: round(float(value), places) for name, value in found.items()}
