"""The sensing task: its scores by client, and its tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.display import Table
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.federated.guarantee import privacy_summary, privacy_warnings
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished, ids_digest, read_table
from recbole_ext.runs.folder import reading
from recbole_ext.sensing.data.loading import (
    load_samples,
    shared_vocabulary,
    site_data,  # noqa: F401
)
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.settings import (
    SensingSettings,
    check,  # noqa: F401
)
from recbole_ext.tasks import RunData, task_named

name, step_key, unit, federated = "sensing", "rounds", "clients", True
property_files: tuple[str, ...] = ("federated", "sensing")
site_settings: dict[str, Any] = {"n_clients": 1, "min_client_samples": 1, "pretrain_epochs": 0}
job_class, run_class = "federated.job:FederatedJob", "sensing.inference.classifier:Classifier"
Settings: type = SensingSettings
Data: type[RunData] = Samples
_OF_DIRICHLET = ("n_clients", "dirichlet_alpha", "min_client_samples")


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


def _cell(score: float | None) -> str | None:
    return None if score is None else f"{score:.2f}"


def _about(protocol: dict[str, Any]) -> str:
    shown = {key: some(value, 99) if isinstance(value, list) else value for key, value in protocol.items()}
    return "; ".join(f"{key}: {value}" for key, value in shown.items() if key != "mode")


def added_table(records: dict[str, dict[str, Any]]) -> Table:
    """The clients from `recx personalize`, by name."""
    header = ["Client", "training samples", "held out", "before", "after"]
    rows = [
        [name, one["counts"]["train_targets"], one["counts"]["test_cases"], _cell(one["before"]), _cell(one["after"])]
        for name, one in records.items()
    ]
    note = f"Before: {next(iter(records.values()))['baseline'] or 'this run holds no model to compare with'}."
    return Table("added_clients", "Added clients, on their held-out samples (macro-F1 x 100)", header, rows, note)


def _by_client(report: dict[str, Any], names: list[str]) -> Table:
    rows = [[client, *(_cell(own.get(name)) for name in names)] for client, own in report["test_by_client"].items()]
    return Table("test_by_client", "", ["Client", *names], rows)


def tables(report: dict[str, Any], part: str) -> list[Table]:
    names = [score for score in report[part] if score != "mean"]
    titles = {
        part: "The round kept",
        f"{part}_deviation": "  standard deviation over clients",
        f"{part}_cosine": "  with cosine matching, as in `recx predict`",
        f"{part}_last_round": "The last round",
    }
    rows = [[title, *(_cell(report[key][s]) for s in names)] for key, title in titles.items() if key in report]
    found = [Table(part, _about(report.get("protocol", {})), [f"{part.title()} (macro-F1 x 100)", *names], rows)]
    if "on" in report.get("protocol", {}):
        found.append(_by_client(report, names))
    if "added_clients" in report:
        found.append(added_table(report["added_clients"]))
    return found


def load_data(settings: SensingSettings, progress: Progress) -> Samples:
    if settings["flower_address"]:
        return shared_vocabulary(settings)
    data, defaults = load_samples(settings, progress), properties.task_defaults(task_named(name))
    unread = [key for key, value in settings.items() if key in _OF_DIRICHLET and value != defaults[key]]
    if unread and not data.partition.startswith("Dirichlet"):
        progress.warn(
            f"The clients are the data's own ({data.partition}), so {', '.join(unread)} has no effect. "
            "To partition the samples at random, use --set partition=dirichlet."
        )
    return data


def strategy(settings: SensingSettings, data: Samples, device: Any) -> Any:
    return registry.find(settings["model"]).load()(settings, data, device)


def warnings(result: dict[str, Any]) -> list[str]:
    found = privacy_warnings(result)
    if added := result.get("added_clients"):
        found.append(f"The run's scores leave out the clients from `recx personalize`: {some(map(quoted, added))}.")
    return found


def summary(result: dict[str, Any], settings: SensingSettings) -> Iterator[str]:
    yield f"Round {result['best_step']} of {len(result['history'])} is kept."
    yield from privacy_summary(result)
