"""The click prediction task."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from recbole_ext.ctr.data import load_clicks, shared_vocabulary, site_data
from recbole_ext.ctr.settings import ClickSettings, check
from recbole_ext.data.catalogue import has_events
from recbole_ext.data.dataset import STORED_APART, UNSCORED, Dataset
from recbole_ext.display import Table
from recbole_ext.errors import NotFound, quoted
from recbole_ext.federated.task import FederatedTask
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished, ids_digest
from recbole_ext.runs.folder import Run

_LEAST = 1e-15  # A probability is kept this far from 0 and 1, as in RecBole's LogLoss.
PREDICTIONS = "predictions.csv"
_RECALIBRATED = "recalibrated_logloss"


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


class ClickTask(FederatedTask):
    """Will a user click an item? Each user is a client."""

    name, unit, property_files, cases_file = "ctr", "users", ("federated", "ctr"), PREDICTIONS
    Settings, Data = ClickSettings, Dataset
    stored_apart, unscored = STORED_APART, UNSCORED
    check, reads, site_data = staticmethod(check), staticmethod(has_events), staticmethod(site_data)

    def open(self, run: Run, device: str, progress: Progress) -> Any:
        from recbole_ext.ctr.predictor import ClickPredictor

        return ClickPredictor(run, device, progress)

    def summary(self, result: dict[str, Any], settings: ClickSettings) -> Iterator[str]:
        yield from super().summary(result, settings)
        if fit := result.get("test_recalibrated"):
            yield f"After recalibration on the validation cases, the test LogLoss is {fit['logloss']:.4f}."

    def load_data(self, settings: ClickSettings, progress: Progress) -> Dataset:
        return shared_vocabulary(settings) if settings["flower_address"] else load_clicks(settings, progress)

    def strategy(self, settings: ClickSettings, data: Dataset, device: Any) -> Any:
        from recbole_ext.ctr.strategy import CentralClicks, ClickStrategy

        return (CentralClicks if settings["federation"] == "central" else ClickStrategy)(settings, data, device)

    def tables(self, report: dict[str, Any], part: str) -> list[Table]:
        """The model's scores beside those of each user's click rate. The server of real sites has only the first."""
        names, spans, protocol = list(report[part]), report.get(f"{part}_intervals"), report["protocol"]

        def span(metric: str) -> str | None:
            return "{:.4f} to {:.4f}".format(*spans[metric]) if spans and metric in spans else None

        rows = [[f"This model, {'with' if protocol['past_labels'] else 'without'} past labels", *report[part].values()]]
        if spans is not None:
            rows += [
                ["  95% interval over users", *map(span, names)],
                ["Each user's click rate in training", *report[f"{part}_click_rate"].values()],
                ["  95% interval of model minus click rate", *(span(f"{metric}_minus_click_rate") for metric in names)],
            ]
        return [Table(part, "", [f"{part.title()} ({protocol['split']}, logged labels)", *names], rows)]

    def default_metric(self, run: Finished) -> str:
        return "auc" if "auc" in run.result["test"] else "logloss"

    def comparable_by(self, settings: ClickSettings, metric: str | None) -> list[str]:
        if metric and metric.lower() not in ("auc", "logloss", _RECALIBRATED):
            raise NotFound(
                f"{settings['model']} has no metric {quoted(metric)}, only auc, logloss and {_RECALIBRATED}."
            )
        return []

    def cases_by(self, run: Finished, metric: str) -> Cases:
        fit = run.result.get("test_recalibrated") if metric == _RECALIBRATED else None
        if not fit:
            run.require_metric(metric, without_cases="user_auc")
        table = run.table(ids := ["user", "item", "label"])
        labels, probabilities = table["label"].to_numpy(np.int64), table["probability"].to_numpy(np.float64)
        probabilities = recalibrated(probabilities, fit["slope"], fit["intercept"]) if fit else probabilities
        values = (auc_by_case if metric == "auc" else log_losses)(probabilities, labels)
        return Cases(values, table["user"].factorize()[0], run.result["protocol"], ids_digest(table[ids]))
