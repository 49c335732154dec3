"""The sensing task: its scores by client, and its tables."""

from types import MappingProxyType
from typing import Any

import numpy as np

from recbole_ext import registry
from recbole_ext.data.catalogue import has_samples
from recbole_ext.display import Table
from recbole_ext.errors import NotFound, Unsupported, quoted, some, suggestion
from recbole_ext.federated.task import SITES, FederatedTask
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished, ids_digest
from recbole_ext.runs.folder import Run
from recbole_ext.sensing.data.loading import (
    load_samples,
    shared_vocabulary,
    site_data,
)
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.settings import (
    SensingSettings,
    check,
)

CONFUSION, PRETRAINED, ADDED = "confusion.csv", "pretrained.safetensors", "added-clients.safetensors"
_OF_DIRICHLET = ("n_clients", "dirichlet_alpha", "min_client_samples")


def confusion(truth: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(truth * classes + predictions, minlength=classes**2).reshape(classes, classes)


def macro_f1(matrices: np.ndarray) -> np.ndarray:
    """Confusion matrices (..., classes, classes), with a row for each true class, to (...).

    The score is times 100, over the classes that occur in the truth or the predictions. NaN where there are no cases.
    """
    sizes = matrices.sum(-1) + matrices.sum(-2)
    each = 2 * np.diagonal(matrices, axis1=-2, axis2=-1) / np.maximum(sizes, 1)
    with np.errstate(invalid="ignore"):
        return 100 * each.sum(-1) / (sizes > 0).sum(-1)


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


class SensingTask(FederatedTask):
    """What does a window of sensor readings or an image show? A client is a wearer, a device or a random share."""

    name, unit, property_files, cases_file = "sensing", "clients", ("federated", "sensing"), CONFUSION
    Settings, Data = SensingSettings, Samples
    input_files, derived_files, unscored = (SITES, ADDED), (PRETRAINED,), ("reading",)
    site_settings = MappingProxyType({"n_clients": 1, "min_client_samples": 1, "pretrain_epochs": 0})
    check, reads, site_data = staticmethod(check), staticmethod(has_samples), staticmethod(site_data)

    def open(self, run: Run, device: str, progress: Progress) -> Any:
        from recbole_ext.sensing.inference.classifier import Classifier

        return Classifier(run, device, progress)

    def require_resumable(self, run: Run) -> None:
        if (run.folder / ADDED).exists():
            raise Unsupported(
                f"{run.folder} has clients from `recx personalize`, who took no part in its rounds, so it cannot be "
                "trained further. Resume the run that it was made from, and personalize that again."
            )

    def warnings(self, result: dict[str, Any]) -> list[str]:
        added = some(map(quoted, result.get("added_clients", ())))
        own = [f"The run's scores leave out the clients from `recx personalize`: {added}."] if added else []
        return super().warnings(result) + own

    def load_data(self, settings: SensingSettings, progress: Progress) -> Samples:
        if settings["flower_address"]:
            return shared_vocabulary(settings)
        data, defaults = load_samples(settings, progress), self.shared_defaults()
        unread = [key for key, value in settings.items() if key in _OF_DIRICHLET and value != defaults[key]]
        if unread and not data.partition.startswith("Dirichlet"):
            progress.unused(
                unread,
                f"The clients are the data's own ({data.partition}), so {', '.join(unread)} has no effect. "
                "To partition the samples at random, use --set partition=dirichlet.",
            )
        return data

    def strategy(self, settings: SensingSettings, data: Samples, device: Any) -> Any:
        return registry.find(settings["model"]).load()(settings, data, device)

    def tables(self, report: dict[str, Any], part: str) -> list[Table]:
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

    def default_metric(self, run: Finished) -> str:
        return "generalization"

    def comparable_by(self, settings: SensingSettings, metric: str | None) -> list[str]:
        known = ["personalization", "generalization", "unseen_generalization"]
        if metric and "global" in metric.lower() and registry.find(settings["model"]).load().has_global:
            known += ["global", "unseen_global"]
        if metric and metric.lower() not in known:
            raise NotFound(
                f"{settings['model']} has no metric {quoted(metric)}.{suggestion(metric, known)}", name=metric
            )
        return []

    def cases_by(self, run: Finished, metric: str) -> Cases:
        """A pooled score has no value for one client, so it gets jackknife pseudo-values."""
        run.require_metric(metric, without_cases="mean")
        table = run.table(["client"], row_per_case=False)
        table = table[table["score"] == metric]
        clients, ids = table["client"].factorize()[0], ids_digest(table["client"].drop_duplicates())
        names, classes = np.unique(table[["truth", "prediction"]].to_numpy(str).T, return_inverse=True)
        matrices = np.zeros((clients.max() + 1, len(names), len(names)), np.int64)
        np.add.at(matrices, (clients, *classes.reshape(2, -1)), table["count"].to_numpy(np.int64))
        values = macro_f1(matrices)
        if metric.endswith("global") and len(matrices) > 1:
            without = macro_f1(matrices.sum(0) - matrices)
            values = macro_f1(matrices.sum(0)) + (len(matrices) - 1) * (without.mean() - without)
        return Cases(values, np.arange(len(values)), run.result["protocol"], ids)
