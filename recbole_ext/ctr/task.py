"""The click prediction task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.config.settings import Layer
from recbole_ext.ctr.cases import PREDICTIONS, auc_by_case, log_losses, recalibrated
from recbole_ext.ctr.click_rate import ClickRate
from recbole_ext.ctr.data import load_clicks, shared_vocabulary, site_data
from recbole_ext.ctr.settings import ClickSettings, check
from recbole_ext.data.catalogue import has_events
from recbole_ext.data.dataset import STORED_APART, UNSCORED, Dataset
from recbole_ext.data.loading import open_file
from recbole_ext.display import Table
from recbole_ext.errors import NotFound, quoted
from recbole_ext.federated.task import FederatedTask
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished, ids_digest
from recbole_ext.runs.folder import Run

_RECALIBRATED = "recalibrated_logloss"


class ClickTask(FederatedTask):
    """Will a user click an item? Each user is a client."""

    name, unit, property_files, cases_file = "ctr", "users", ("federated", "ctr"), PREDICTIONS
    Settings, Data = ClickSettings, Dataset
    overview_note = (
        "Accuracy is that of predicting a click where its probability is above one half. The worst tenth is that of "
        "the users. Sent is what all clients upload in a whole run."
    )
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

    def shortlist(self, folder: Path, given: Layer) -> str | None:
        """A log is for clicks if it has labels, or if the user says how to make them."""
        layout = {key: given[key] for key in ("encoding", "field_separator") if key in given}
        settings: Any = self.schema().defaults | layout
        has_labels = (file := open_file(folder, "inter", settings)) and "label" in file.types
        return "shortlist-clicks" if has_labels or given.keys() & {"threshold", "label_field"} else None

    def built_in_baseline(self, run: Finished) -> Finished | None:
        return ClickRate(run.run.folder) if run.has_cases else None

    def overview(self, run: Finished) -> dict[str, float | None]:
        cases = run.cases("logloss")
        by_user = np.sort(np.bincount(cases.units, cases.values) / np.bincount(cases.units))
        own = {"accuracy": float((cases.values < np.log(2)).mean())}
        own["logloss of the worst tenth"] = float(by_user[len(by_user) * 9 // 10 :].mean())
        return {name: run.result["test"].get(name) for name in ("auc", "logloss")} | own | super().overview(run)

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
