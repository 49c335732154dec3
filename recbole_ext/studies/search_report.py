"""The tables and charts of a search."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.display import Table
from recbole_ext.errors import InputError
from recbole_ext.studies import search_folder
from recbole_ext.studies.report import Report

if TYPE_CHECKING:
    from recbole_ext.studies.charts import Chart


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
