"""The tables and charts of a run or a study."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.display import Table
from recbole_ext.runs.finished import Finished
from recbole_ext.studies import paper, search_folder, summaries
from recbole_ext.studies.advice import advice
from recbole_ext.studies.arms import Arm, study_arms
from recbole_ext.studies.comparison import Comparison, metric_names
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.report import Report

if TYPE_CHECKING:
    from recbole_ext.studies.charts import Chart


class RunsReport(Report):
    """Of a run, or of a study."""

    def __init__(self, folder: Path, metrics: Sequence[str] = (), protocol: str | None = None) -> None:
        super().__init__(folder)
        self._study = study = StudyFolder.open(folder) if StudyFolder.is_one(folder) else None
        if study:
            self.title, self._arms = study.title, study_arms(study)
            metrics, protocol = metrics or [study.metric or ""], protocol or study.protocol
            self.above_charts = ("paper", "cost") if study.advice else ("paper", "ablation", "scores", "comparisons")
            if missing := len(study.unfinished()):
                self.warnings.append(f"Runs left out because they are not finished: {missing:,}.")
        else:
            run = Finished(folder)
            self._arms = [Arm(str(run.result.get("dataset")), str(run.result.get("model")), [run])]
            self.title, self.above_charts = f"{self._arms[0].name} on {self._arms[0].dataset}", ("scores", "protocols")
        self.above_charts = (*self.above_charts, "protocols") if not self._has_cases and study else self.above_charts
        found = Comparison(self._arms, metric_names(metrics), protocol, strict=False) if self._has_cases else None
        self.comparison, self._columns = (found.record(), found.columns()) if found else ({}, {})
        self.not_compared = self.comparison.get("not_compared", [])
        self.warnings += self.comparison.get("warnings", [])
        self.advice = list(advice(paper.main_columns(self._columns, study))) if study and study.advice else []

    @property
    def _has_cases(self) -> bool:
        return all(run.has_cases for arm in self._arms for run in arm.runs)

    def _searches(self, study: StudyFolder) -> Iterator[list[Any]]:
        for arm in self._arms:
            if search_folder.is_one(folder := study.search_folder(arm.dataset, arm.name)):
                best = (found := search_folder.summary(folder))["best"] or {"valid": None, "settings": {}}
                chosen = ", ".join(f"{key} {value}" for key, value in best["settings"].items())
                failed = sum(row["state"] == "fail" for row in found["trials"])
                yield [arm.dataset, arm.name, len(found["trials"]), failed, best["valid"], chosen]

    def _all_tables(self) -> Iterator[Table]:
        if self.comparison:
            yield from summaries.comparison_tables(self.comparison)
        if (study := self._study) and self._columns:
            yield paper.paper_table(self._columns, study)
            yield from paper.ablation_tables(self._columns, study)
            if any(arm.name in study.sweeps for arm in self._arms):
                yield summaries.sweep_table(study.sweeps, self._arms, self.comparison)
        if study and study.trials:
            note = (
                f"Each search had a budget of {study.trials} trials, and ends sooner if it has tried its whole space."
            )
            header = ["Data set", "Variant", "Trials", "Failed", "Best validation", "Chosen settings"]
            yield Table("tuning", "Tuning", header, list(self._searches(study)), note)
        yield from (summaries.protocol_table(self._arms), summaries.runs_table(self._arms))
        if study:
            yield summaries.cost_table(self._arms)

    def _all_charts(self) -> Iterator[tuple[str, list["Chart"]]]:
        from recbole_ext.studies import charts, method_charts  # Imports Matplotlib.

        sweeps = self._study.sweeps if self._study else {}
        for dataset in dict.fromkeys(arm.dataset for arm in self._arms):
            arms = [arm for arm in self._arms if arm.dataset == dataset]
            found = [*charts.sensitivity(sweeps, dataset, self.comparison), *charts.overview(arms, self.comparison)]
            for arm in (arm for arm in arms if arm.name not in sweeps):
                lead = f"{arm.name}, seed {arm.runs[0].result.get('seed')}"
                found += [replace(one, title=f"{lead}: {one.title}") for one in method_charts.own_pictures(arm.runs[0])]
            yield dataset, found

    def _settings(self) -> dict[str, Any]:
        return {f"{arm.name} on {arm.dataset}": arm.runs[0].settings for arm in self._arms}
