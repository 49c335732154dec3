"""One page for a run or a study. It needs no other file, and runs no script."""

import base64
import warnings
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from recbole_ext.config import yaml_io
from recbole_ext.display import Table, printable
from recbole_ext.errors import InputError, quoted
from recbole_ext.files import write_atomically
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import reading
from recbole_ext.studies import summaries
from recbole_ext.studies.comparison import Arm, compare_arms, study_arms
from recbole_ext.studies.folder import StudyFolder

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
.number { text-align: right; white-space: nowrap }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: .5em 2em }
figure { margin: 0 } img { width: 100% } pre { overflow-x: auto }
</style>"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _table(table: Table) -> str:
    numeric = [any(isinstance(row[i], int | float) for row in table.rows) for i in range(len(table.header))]

    def line(cells: Iterable[str], tag: str) -> str:
        kinds = (' class="number"' if is_number else "" for is_number in numeric)
        tagged = (f"<{tag}{kind}>{_text(cell)}</{tag}>" for cell, kind in zip(cells, kinds, strict=True))
        return f"<tr>{''.join(tagged)}</tr>"

    rows = "\n".join([line(table.header, "th"), *(line(row, "td") for row in table.cells())])
    return f'<h2>{_text(table.title)}</h2><div class="wide"><table>{rows}</table></div><p>{_text(table.note)}</p>'


def _figures(charts: Iterable[Any]) -> str:
    figures = [
        f'<figure><figcaption>{_text(chart.title)}</figcaption><img alt="{_text(chart.title)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(chart.svg).decode()}"></figure>'
        for chart in charts
    ]
    return f'<div class="charts">{"".join(figures)}</div>' if figures else ""


class Report:
    """The tables and charts of a run or a study, which can be written as one HTML page."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._missing, metric, protocol = folder, 0, None, None
        if StudyFolder.is_one(folder):
            study = StudyFolder.open(folder)
            self.title, self._arms, self._missing = study.title, study_arms(study), len(study.unfinished())
            metric, protocol = study.metric, study.protocol
        else:
            run = Finished(folder)
            self._arms = [Arm(str(run.result.get("dataset")), str(run.result.get("model")), [run])]
            self.title = f"{self._arms[0].name} on {self._arms[0].dataset}"
        paired = all(run.has_cases for arm in self._arms for run in arm.runs)
        self.comparison = compare_arms(self._arms, metric, protocol, strict=False) if paired else {}
        self.warnings: list[str] = self.comparison.get("warnings", [])

    def tables(self, key: str | None = None) -> list[Table]:
        with reading(self.folder / "result.json"):
            tables = summaries.comparison_tables(self.comparison) if self.comparison else []
            tables += [summaries.protocol_table(self._arms), summaries.cost_table(self._arms)]
        if key and key not in (keys := [table.key for table in tables]):
            raise InputError(f"{self.folder} has no table {quoted(key)}, only {', '.join(keys)}.")
        return [table for table in tables if key in (None, table.key)]

    def html(self) -> str:
        from recbole_ext.studies import charts  # Imports Matplotlib.

        tables, first = self.tables(), ("scores", "comparisons")
        parts = [f"{_HEAD}<title>{_text(self.title)}</title></head><body><h1>{_text(self.title)}</h1>"]
        parts += [f"<p>Runs left out because they are not finished: {self._missing:,}.</p>"] if self._missing else []
        parts += [f"<p>Warning: {_text(warning)}</p>" for warning in self.warnings]
        parts += [_table(table) for table in tables if table.key in first]
        # The browser draws the text, so it does not matter that Matplotlib's font lacks some letters.
        with warnings.catch_warnings(action="ignore"), reading(self.folder / "result.json"):
            for dataset in dict.fromkeys(arm.dataset for arm in self._arms):
                arms = [arm for arm in self._arms if arm.dataset == dataset]
                parts += [f"<h2>{_text(dataset)}</h2>", _figures(charts.overview(arms, self.comparison))]
                own = (
                    charts.Chart(f"{arm.name}, seed {arm.runs[0].result.get('seed')}: {chart.title}", chart.svg)
                    for arm in arms
                    for chart in charts.own_pictures(arm.runs[0])
                )
                parts.append(_figures(own))
        parts += [*(_table(table) for table in tables if table.key not in first), "<h2>Settings</h2>"]
        for arm in self._arms:
            settings = {key: value for key, value in arm.runs[0].settings.items() if key != "data_path"}
            summary = f"<summary>{_text(arm.name)} on {_text(arm.dataset)}</summary>"
            parts.append(f"<details>{summary}<pre>{_text(yaml_io.dump(settings))}</pre></details>")
        return "\n".join([*parts, "</body></html>\n"])

    def write(self, path: Path | None = None) -> Path:
        write_atomically(path := path or self.folder / "report.html", self.html())
        return path
