"""What all reports share: choosing tables, and writing the page and the figures."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.config import yaml_io
from recbole_ext.display import Table
from recbole_ext.errors import InputError, quoted
from recbole_ext.files import write_atomically
from recbole_ext.runs.folder import reading
from recbole_ext.studies import page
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
