"""Each client's macro-F1, from confusion matrices (..., classes, classes) that have a row for each true class."""

import numpy as np

from recbole_ext import registry
from recbole_ext.errors import InputError, quoted, suggestion
from recbole_ext.runs.finished import Cases, Finished, ids_digest, read_table
from recbole_ext.runs.folder import reading
from recbole_ext.sensing.settings import SensingSettings


def confusion(truth: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(truth * classes + predictions, minlength=classes**2).reshape(classes, classes)


def macro_f1(matrices: np.ndarray) -> np.ndarray:
    """(...) times 100, over the classes that occur in the truth or the predictions. NaN where there are no cases."""
    sizes = matrices.sum(-1) + matrices.sum(-2)
    each = 2 * np.diagonal(matrices, axis1=-2, axis2=-1) / np.maximum(sizes, 1)
    with np.errstate(invalid="ignore"):
        return 100 * each.sum(-1) / (sizes > 0).sum(-1)


def default_metric(run: Finished) -> str:
    return "generalization"


def comparable_by(settings: SensingSettings, metric: str | None) -> list[str]:
    known = ["personalization", "generalization", "unseen_generalization"]
    if metric and "global" in metric.lower() and registry.find(settings["model"]).load().has_global:
        known += ["global", "unseen_global"]
    if metric and metric.lower() not in known:
        raise InputError(f"{settings['model']} has no metric {quoted(metric)}.{suggestion(metric, known)}")
    return []


def cases(run: Finished, metric: str, protocol: str | None) -> Cases:
    """From confusion.csv. A pooled score has no value for one client, so it gets jackknife pseudo-values."""
    run.require_metric(metric, without_cases="mean")
    with reading(run.run.confusion_file):
        table = read_table(run.run.confusion_file, ["client"])
        table = table[table["score"] == metric]
        clients = table["client"].factorize()[0]
        names, classes = np.unique(table[["truth", "prediction"]].to_numpy(str).T, return_inverse=True)
        matrices = np.zeros((clients.max() + 1, len(names), len(names)), np.int64)
        np.add.at(matrices, (clients, *classes.reshape(2, -1)), table["count"].to_numpy(np.int64))
        values = macro_f1(matrices)
        if metric.endswith("global") and len(matrices) > 1:
            without = macro_f1(matrices.sum(0) - matrices)
            values = macro_f1(matrices.sum(0)) + (len(matrices) - 1) * (without.mean() - without)
        run.require_score(metric, values.mean(), run.result["test"][metric], places=2)
    return Cases(values, np.arange(len(values)), run.result["protocol"], ids_digest(table["client"].drop_duplicates()))
