"""The tables and charts of a run, a study or a search."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.config import yaml_io
from recbole_ext.display import Table
from recbole_ext.errors import InputError, quoted
from recbole_ext.files import write_atomically
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import reading
from recbole_ext.studies import page, paper, search_folder, summaries
from recbole_ext.studies.advice import advice
from recbole_ext.studies.arms import Arm, study_arms
from recbole_ext.studies.comparison import Comparison, metric_names
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.tables import as_html

if TYPE_CHECKING:
    from recbole_ext.studies.charts import Chart


class Report:
    """A subclass sets the title, and gives the tables and the charts."""

    title: str
    above_charts: Sequence[str] = ()  # The keys of the tables that a page shows first.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.warnings: list[str] = []
        self.advice: list[str] = []

    def _all_tables(self) -> Iterator[Table]:
        raise NotImplementedError

    def _all_charts(self) -> Iterator[tuple[str, list["Chart"]]]:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    @cached_property
    def _tables(self) -> list[Table]:
        with reading(self.folder / "result.json"):
            return list(self._all_tables())

    def tables(self, *keys: str) -> list[Table]:
        """All, or those that it has of the given ones."""
        found = [table for key in keys for table in self._tables if table.key == key] if keys else self._tables
        if not found:
            known = ", ".join(dict.fromkeys(table.key for table in self._tables))
            raise InputError(f"{self.folder} has no table {quoted(keys[0])}, only {known}.")
        return found

    def write_figures(self, folder: Path) -> list[Path]:
        with reading(self.folder / "result.json"):
            return page.write_figures(dict(self._all_charts()), folder)

    def html(self, key: str | None = None) -> str:
        """The whole report, or a page with one table."""
        if key:
            return page.whole(self.title, self.warnings, map(as_html, self.tables(key)))
        parts = [f'<p class="advice">{page.text(sentence)}</p>' for sentence in self.advice]
        parts += map(as_html, self.tables(*self.above_charts))
        with reading(self.folder / "result.json"):
            parts += [f"<h2>{page.text(title)}</h2>{page.figures(charts)}" for title, charts in self._all_charts()]
        parts += [
            *(as_html(table) for table in self._tables if table.key not in self.above_charts),
            "<h2>Settings</h2>",
        ]
        for title, settings in self._settings().items():
            shown = yaml_io.dump({key: value for key, value in settings.items() if key != "data_path"})
            parts.append(f"<details><summary>{page.text(title)}</summary><pre>{page.text(shown)}</pre></details>")
        return page.whole(self.title, self.warnings, parts)

    def write(self, path: Path | None = None, key: str | None = None) -> Path:
        write_atomically(path := path or self.folder / (f"{key}.html" if key else "report.html"), self.html(key))
        return path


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
                yield [arm.dataset, arm.name, len(found["trials"]), best["valid"], chosen]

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
            header = ["Data set", "Variant", "Trials", "Best validation", "Chosen settings"]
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


class SearchReport(Report):
    """Of a tuning folder. It has validation scores only."""

    above_charts = ("best",)

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._found, self._fixed = search_folder.summary(folder), search_folder.record(folder)["settings"]
        self.title = f"Tuning {self._fixed['model']} on {self._fixed['dataset']}"
        if not self._found["best"]:
            raise InputError(f"{folder} has no complete trial yet. Go on with `recx tune`.")

    def _all_tables(self) -> Iterator[Table]:
        best, trials, metric = (self._found[key] for key in ("best", "trials", "metric"))
        note = f"The best of {len(trials)} trials has validation {metric} {best['valid']:.4f}. No test case was scored."
        rows = [[key, str(value)] for key, value in best["settings"].items()]
        yield Table("best", "Best settings", ["Setting", "Value"], rows, note)
        keys = list(best["settings"])
        rows = [
            [number, row["state"], row["valid"], *(str(row["settings"].get(key)) for key in keys)]
            for number, row in enumerate(trials, 1)
        ]
        note = "A pruned trial was stopped early, because it was below the median of the earlier ones."
        yield Table("trials", "Trials", ["Trial", "State", f"Validation {metric}", *keys], rows, note)

    def _all_charts(self) -> Iterator[tuple[str, list["Chart"]]]:
        from recbole_ext.studies import charts  # Imports Matplotlib.

        yield "Search", list(charts.search(self._found))

    def _settings(self) -> dict[str, Any]:
        return {"Before the search": self._fixed}


def open_report(folder: Path, metrics: Sequence[str] = (), protocol: str | None = None) -> Report:
    if not search_folder.is_one(folder):
        return RunsReport(folder, metrics, protocol)
    if metrics or protocol:
        raise InputError(
            "A search has scores under its own metric and protocol only. Leave out --metric and --protocol."
        )
    return SearchReport(folder)
