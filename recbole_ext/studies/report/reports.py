"""The report of a run, a study or a search: one page that needs no other file and runs no script."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.config import yaml_io
from recbole_ext.display import Table, printable
from recbole_ext.errors import InputError, quoted
from recbole_ext.files import write_atomically
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import reading
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.report import paper, tables
from recbole_ext.studies.report.formats import as_html
from recbole_ext.studies.report.paper import advice
from recbole_ext.studies.stats.arms import Arm, study_arms
from recbole_ext.studies.stats.comparison import Comparison, metric_names
from recbole_ext.studies.tuning import search_folder

if TYPE_CHECKING:
    from recbole_ext.studies.report.charts import Chart

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1140px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h2 { margin: 1.6em 0 .5em; font-size: 1.2em } h3 { margin-bottom: .3em; font-size: 1em }
p, figcaption { color: #525c6b; margin: .5em 0 } .wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25em .6em; text-align: left; border-bottom: 1px solid #e2e6ec } th { border-color: #1c2430 }
.group { text-align: center; border: 0 } .advice { font-size: 1.15em; color: inherit; font-weight: 600 }
.number { text-align: right; white-space: nowrap }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: .5em 2em }
figure { margin: 0 } img { width: 100% } pre { overflow-x: auto }
</style>"""


def text(value: object) -> str:
    return escape(printable(str(value)))


def figures(charts: Iterable["Chart"]) -> str:
    found = [
        f'<figure><figcaption>{text(chart.title)}</figcaption><img alt="{text(chart.title)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(chart.picture("svg")).decode()}"></figure>'
        for chart in charts
    ]
    return f'<div class="charts">{"".join(found)}</div>' if found else ""


def whole(title: str, warnings: Sequence[str], parts: Iterable[str]) -> str:
    start = f"{_HEAD}<title>{text(title)}</title></head><body><h1>{text(title)}</h1>"
    return "\n".join([start, *(f"<p>Warning: {text(warning)}</p>" for warning in warnings), *parts, "</body></html>\n"])


def write_figures(sections: dict[str, list["Chart"]], folder: Path) -> list[Path]:
    """Each chart as PDF and PNG, named by its section and its title."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    written: list[Path] = []
    for section, charts in sections.items():
        for chart in charts:
            words = f"{section} {re.sub(r', with 95% intervals( and each seed)?|[.] A dot.*', '', chart.title)}"
            name = stem = re.sub(r"[^a-z0-9]+", "-", words.lower()).strip("-")[:120]
            if folder / f"{stem}.pdf" in written:
                name = f"{stem}--{len(written) // 2}"
            for form in ("pdf", "png"):
                write_atomically(path := folder / f"{name}.{form}", chart.picture(form))
                written.append(path)
    return written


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
            raise InputError(f"{self.folder} has no table {quoted(keys[0])}, only {known}.")
        return found

    def write_figures(self, folder: Path) -> list[Path]:
        with reading(self.folder / "result.json"):
            return write_figures(dict(self._all_charts()), folder)

    def html(self, key: str | None = None) -> str:
        """The whole report, or a page with one table."""
        if key:
            return whole(self.title, self.warnings, map(as_html, self.tables(key)))
        parts = [f'<p class="advice">{text(sentence)}</p>' for sentence in self.advice]
        parts += map(as_html, self.tables(*self.above_charts))
        with reading(self.folder / "result.json"):
            parts += [f"<h2>{text(title)}</h2>{figures(charts)}" for title, charts in self._all_charts()]
        parts += [
            *(as_html(table) for table in self._tables if table.key not in self.above_charts),
            "<h2>Settings</h2>",
        ]
        for title, settings in self._settings().items():
            shown = yaml_io.dump({key: value for key, value in settings.items() if key != "data_path"})
            parts.append(f"<details><summary>{text(title)}</summary><pre>{text(shown)}</pre></details>")
        return whole(self.title, self.warnings, parts)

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
            yield from tables.comparison_tables(self.comparison)
        if (study := self._study) and self._columns:
            yield paper.paper_table(self._columns, study)
            yield from paper.ablation_tables(self._columns, study)
            if any(arm.name in study.sweeps for arm in self._arms):
                yield tables.sweep_table(study.sweeps, self._arms, self.comparison)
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
        from recbole_ext.studies.report import charts  # Imports Matplotlib.

        yield "Search", list(charts.search(self._found))

    def _settings(self) -> dict[str, Any]:
        return {"Before the search": self._fixed}
