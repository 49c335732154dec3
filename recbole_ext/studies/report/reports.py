"""The report of a run, a study or a search: one page that needs no other file and runs no script."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.config import yaml_io
from recbole_ext.display import Table
from recbole_ext.errors import NoData, NotFound, quoted
from recbole_ext.files import make_folder, write_atomically
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import reading
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.report import paper, tables
from recbole_ext.studies.report.formats import as_html
from recbole_ext.studies.report.paper import advice
from recbole_ext.studies.stats.arms import Arm, study_arms
from recbole_ext.studies.stats.comparison import Comparison, full_models, metric_names
from recbole_ext.studies.tuning import search_folder

if TYPE_CHECKING:
    from recbole_ext.studies.report.charts import Chart


class Report:
    """A subclass sets the title, and gives the tables and the charts."""

    title: str
    above_charts: Sequence[str] = ()  # The keys of the tables that a page shows first.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.warnings: list[str] = []
        self.advice: list[str] = []
        self.not_compared: list[dict[str, str]] = []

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
            raise NotFound(f"{self.folder} has no table {quoted(keys[0])}, only {known}.", name=keys[0])
        return found

    def write_figures(self, folder: Path) -> list[Path]:
        """Each chart as PDF and PNG, named by its section and its title."""
        make_folder(folder)
        written: list[Path] = []
        with reading(self.folder / "result.json"):
            for section, chart in ((section, chart) for section, charts in self._all_charts() for chart in charts):
                name = re.sub(r"[^a-z0-9]+", "-", f"{section} {chart.title}".lower()).strip("-")[:120]
                name += f"--{len(written) // 2}" if folder / f"{name}.pdf" in written else ""
                for form in ("pdf", "png"):
                    write_atomically(path := folder / f"{name}.{form}", chart.picture(form))
                    written.append(path)
        return written

    def html(self, key: str | None = None) -> str:
        """The whole report, or a page with one table."""
        page = partial(as_html, title=self.title, warnings=self.warnings)
        if key:
            return page(first_tables=self.tables(key))
        first = self.tables(*self.above_charts)
        others = [table for table in self._tables if table.key not in self.above_charts]
        settings = [
            (title, yaml_io.dump({key: value for key, value in own.items() if key != "data_path"}))
            for title, own in self._settings().items()
        ]
        with reading(self.folder / "result.json"):
            charts = list(self._all_charts())
            return page(advice=self.advice, first_tables=first, charts=charts, other_tables=others, settings=settings)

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
            rest = ("cost",) if study.advice else ("ablation", "scores", "comparisons")
            self.above_charts = ("paper", "overview", *rest)
            if missing := len(study.unfinished()):
                self.warnings.append(f"Runs left out because they are not finished: {missing:,}.")
        else:
            run = Finished(folder)
            self._arms = [Arm(str(run.result.get("dataset")), str(run.result.get("model")), [run])]
            self.title, self.above_charts = f"{self._arms[0].name} on {self._arms[0].dataset}", ("scores", "protocols")
        self.above_charts = (*self.above_charts, "protocols") if not self._has_cases and study else self.above_charts
        self._bases = bases = full_models(self._arms, study) if study else {}
        found = Comparison(self._arms, metric_names(metrics), protocol, False, bases) if self._has_cases else None
        self.comparison, self._columns = (found.record(), found.columns()) if found else ({}, {})
        self.not_compared = self.comparison.get("not_compared", [])
        runs = (run for arm in self._arms for run in arm.runs)
        own = (f"{run.run.folder}: {text}" for run in runs for text in run.task.warnings(run.result))
        self.warnings += self.comparison["warnings"] if found else own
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
            yield from tables.comparison_tables(self.comparison)
        if (study := self._study) and self._columns:
            yield paper.paper_table(self._columns, study)
            yield from paper.ablation_tables(self._columns, study, self._bases)
            yield from tables.overview_tables(self._arms)
            if any(arm.name in study.sweeps for arm in self._arms):
                yield tables.sweep_table(study.sweeps, self.comparison)
        if study and study.trials:
            note = (
                f"Each search had a budget of {study.trials} trials, and ends sooner if it has tried its whole space."
            )
            header = ["Data set", "Variant", "Trials", "Failed", "Best validation", "Chosen settings"]
            yield Table("tuning", "Tuning", header, list(self._searches(study)), note)
        yield from (tables.protocol_table(self._arms), tables.runs_table(self._arms))
        if study:
            yield tables.cost_table(self._arms)

    def _all_charts(self) -> Iterator[tuple[str, list["Chart"]]]:
        from recbole_ext.studies.report import charts  # Imports Matplotlib.

        sweeps = self._study.sweeps if self._study else {}
        for dataset in dict.fromkeys(arm.dataset for arm in self._arms):
            arms = [arm for arm in self._arms if arm.dataset == dataset]
            found = [*charts.sensitivity(sweeps, dataset, self.comparison), *charts.overview(arms, self.comparison)]
            for arm in (arm for arm in arms if arm.name not in sweeps):
                lead = f"{arm.name}, seed {arm.runs[0].result.get('seed')}"
                found += [replace(one, title=f"{lead}: {one.title}") for one in charts.own_pictures(arm.runs[0])]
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
            raise NoData(f"{folder} has no complete trial yet. Go on with `recx tune`.")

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
        from recbole_ext.studies.report import charts  # Imports Matplotlib.

        yield "Search", list(charts.search(self._found))

    def _settings(self) -> dict[str, Any]:
        return {"Before the search": self._fixed}
