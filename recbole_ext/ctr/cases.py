"""A click run's test cases, from the probabilities in predictions.csv."""

import numpy as np

from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.errors import InputError, quoted
from recbole_ext.runs.finished import Cases, Finished, read_table
from recbole_ext.runs.folder import reading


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


def default_metric(run: Finished) -> str:
    return "auc" if "auc" in run.result["test"] else "logloss"


def comparable_by(settings: ClickSettings, metric: str | None) -> list[str]:
    if metric and metric.lower() not in ("auc", "logloss"):
        raise InputError(f"{settings['model']} has no metric {quoted(metric)}, only auc and logloss.")
    return []


def cases(run: Finished, metric: str, protocol: str | None) -> Cases:
    run.require_metric(metric, without_cases="user_auc")
    with reading(run.run.predictions_file):
        table = read_table(run.run.predictions_file)
        labels, probabilities = table["label"].to_numpy(np.int64), table["probability"].to_numpy(np.float64)
        losses = -np.log(np.where(labels == 1, probabilities, 1 - probabilities).clip(min=1e-15))
        values = auc_by_case(probabilities, labels) if metric == "auc" else losses
        return Cases(values, table["user"].factorize()[0], run.result["protocol"])
