"""The sensing task: its scores by client, and its tables."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.config.settings import Layer
from recbole_ext.data.catalogue import has_samples
from recbole_ext.data.dataset import Split
from recbole_ext.display import Table, protocol_in_full
from recbole_ext.errors import NotFound, Unsupported, quoted, some, suggestion
from recbole_ext.federated.settings import protections
from recbole_ext.federated.task import SITES, FederatedTask
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished, ids_digest
from recbole_ext.runs.folder import Run
from recbole_ext.sensing.cases import accuracy, macro_f1, worst_tenth
from recbole_ext.sensing.data.loading import (
    load_samples,
    shared_vocabulary,
    site_data,
)
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.settings import (
    OF_THE_TRANSFORMER,
    SCORES,
    SensingSettings,
    check,
)
from recbole_ext.user_models import importing

CONFUSION, PRETRAINED, ADDED = "confusion.csv", "pretrained.safetensors", "added-clients.safetensors"
BASELINE, _ACCURACY = "FedRidge", "accuracy"
_OF_DIRICHLET = ("n_clients", "dirichlet_alpha", "min_client_samples")


def _cell(score: float | None) -> str | None:
    return None if score is None else f"{score:.2f}"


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

    name, unit, property_files, cases_file = "sensing", "clients", ("federated", "sensing", "network"), CONFUSION
    Settings, Data = SensingSettings, Samples
    input_files, derived_files, unscored = (SITES, ADDED), (PRETRAINED,), ("reading", "plan")
    class_keys, equal_in_studies = ("model", "network"), (*FederatedTask.equal_in_studies, "mean_of", "network")
    overview_note = (
        "The first three are macro-F1 x 100. Accuracy and the worst tenth (in macro-F1) are those of the clients' own "
        "models on their own samples. Sent is what all clients upload in a whole run."
    )
    site_settings = MappingProxyType({"n_clients": 1, "min_client_samples": 1, "pretrain_epochs": 0})
    check, reads, site_data = staticmethod(check), staticmethod(has_samples), staticmethod(site_data)

    def model_defaults(self, entry: registry.Entry, given: Layer | None = None) -> dict[str, Any]:
        """A user's network adds its own `defaults`."""
        if entry.counting:
            return properties.read("federated") | properties.read("sensing") | properties.read(f"model/{entry.name}")
        found = super().model_defaults(entry)
        network = str((given or {}).get("network") or found["network"])
        return found | (getattr(importing.import_class(network), "defaults", {}) if importing.is_users(network) else {})

    def defaults_for_data(self, given: Layer, entry: registry.Entry | None) -> dict[str, Any]:
        """A setting that only the transformer has chooses it, unless a network is named."""
        is_open = entry and "network" not in given and self.model_defaults(entry).get("network") == "convolutions"
        return {"network": "transformer"} if is_open and any(given.get(key) for key in OF_THE_TRANSFORMER) else {}

    def shortlist(self, folder: Path, given: Layer) -> str | None:
        return "shortlist-sensing" if has_samples(folder) else None

    def baseline(self, settings: SensingSettings, data: Samples, device: Any) -> dict[str, Any]:
        """FedRidge on the same clients. A run with privacy settings does without, since no noise would cover it."""
        from recbole_ext.federated.job import build_strategy
        from recbole_ext.federated.rounds import Federation, LocalEngine

        if not settings.get("baseline") or protections(settings):
            return {}
        everyone = {"model": BASELINE, "client_fraction": 1.0, "client_dropout": 0.0}
        own: Any = {**settings} | properties.read(f"model/{BASELINE}") | everyone
        federation = Federation(strategy := build_strategy(own, data, device), LocalEngine(strategy, own), own)
        federation.train_round(1)
        scores = {part.name.lower(): federation.score(part) for part in (Split.VALID, Split.TEST)}
        return {"baseline": {"model": BASELINE, **scores}}

    def summary(self, result: dict[str, Any], settings: SensingSettings) -> Iterator[str]:
        yield from super().summary(result, settings)
        if "network" in settings:
            yield f"Network: {settings['network']}, with {result['parameters']:,} parameters."
        metric = settings["valid_metric"]
        ours, theirs = (one.get("valid", {}).get(metric) for one in (result, result.get("baseline", {})))
        if ours is not None and theirs is not None and theirs > ours:
            yield (
                f"{BASELINE} is better in validation {metric}, with {theirs:.2f} against {ours:.2f}. "
                f"To use it, train with --model {BASELINE}."
            )

    def overview(self, run: Finished) -> dict[str, float | None]:
        scores = {name: run.result["test"].get(name) for name in SCORES}
        own = {"accuracy": float(run.cases(_ACCURACY).values.mean())}
        return scores | own | {"worst tenth": worst_tenth(run.cases("personalization").values)} | super().overview(run)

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
            f"{part}_worst_tenth": "  worst tenth of the clients",
            f"{part}_accuracy": "  accuracy",
            f"{part}_cosine": "  with cosine matching, as in `recx predict`",
            f"{part}_sinkhorn": "  with the paper's Sinkhorn matching",
            f"{part}_last_round": "The last round",
        }
        titles.pop(f"{part}_{report.get('protocol', {}).get('matching')}", None)  # That is the first row.
        scores = {title: report[key] for key, title in titles.items() if key in report}
        scores |= {f"Baseline: {BASELINE}": report["baseline"][part]} if "baseline" in report else {}
        rows = [[title, *(_cell(own.get(name)) for name in names)] for title, own in scores.items()]
        about = protocol_in_full(report["protocol"]) if "protocol" in report else ""
        found = [Table(part, about, [f"{part.title()} (macro-F1 x 100)", *names], rows)]
        if "on" in report.get("protocol", {}):
            found.append(_by_client(report, names))
        if "added_clients" in report:
            found.append(added_table(report["added_clients"]))
        return found

    def default_metric(self, run: Finished) -> str:
        return "generalization"

    def comparable_by(self, settings: SensingSettings, metric: str | None) -> list[str]:
        known = ["personalization", "generalization", "unseen_generalization", _ACCURACY]
        if metric and "global" in metric.lower() and registry.find(settings["model"]).load().has_global:
            known += ["global", "unseen_global"]
        if metric and metric.lower() not in known:
            raise NotFound(
                f"{settings['model']} has no metric {quoted(metric)}.{suggestion(metric, known)}", name=metric
            )
        return []

    def cases_by(self, run: Finished, metric: str) -> Cases:
        """A pooled score has no value for one client, so it gets jackknife pseudo-values.

        `accuracy` is that of each client's model on its own samples.
        """
        run.require_metric(score := "personalization" if metric == _ACCURACY else metric, without_cases="mean")
        table = run.table(["client"], row_per_case=False)
        table = table[table["score"] == score]
        clients, ids = table["client"].factorize()[0], ids_digest(table["client"].drop_duplicates())
        names, classes = np.unique(table[["truth", "prediction"]].to_numpy(str).T, return_inverse=True)
        matrices = np.zeros((clients.max() + 1, len(names), len(names)), np.int64)
        np.add.at(matrices, (clients, *classes.reshape(2, -1)), table["count"].to_numpy(np.int64))
        values = (accuracy if metric == _ACCURACY else macro_f1)(matrices)
        if metric.endswith("global") and len(matrices) > 1:
            without = macro_f1(matrices.sum(0) - matrices)
            values = macro_f1(matrices.sum(0)) + (len(matrices) - 1) * (without.mean() - without)
        return Cases(values, np.arange(len(values)), run.result["protocol"], ids)
