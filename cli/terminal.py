"""Results go to standard output; progress and warnings to standard error."""

import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

import click
import rich.progress
from rich.cells import cell_len
from rich.console import Console

from recbole_ext.display import Cell, Table, csv_text, printable, shown
from recbole_ext.progress import CURRENT, Progress

_LOG_EVERY = 30  # Seconds between progress lines, where there is no terminal to draw a bar on.
_PAGE = 1000  # A long list is aligned a page at a time, so that it streams.


class TerminalProgress(Progress):
    """Shows the library's reports on standard error, with a progress bar where that is a terminal."""

    def __init__(self) -> None:
        self.quiet = False  # Warnings still show.
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        CURRENT.set(self)

    def note(self, text: str) -> None:
        if not self.quiet:
            self._console.print(printable(text))

    def warn(self, text: str) -> None:
        self._console.print(f"Warning: {printable(text)}", style="yellow")

    @contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Callable[[float], None]]:
        if self.quiet or not self._console.is_terminal:
            yield self._logger(title, total)
            return
        label = rich.progress.TextColumn("{task.description}", markup=False)
        columns = label, *rich.progress.Progress.get_default_columns()[1:]
        with rich.progress.Progress(*columns, console=self._console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(printable(title), total=total)
            yield lambda amount: bar.advance(task, amount)

    def _logger(self, title: str, total: float | None) -> Callable[[float], None]:
        started = logged = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, logged
            done += amount
            if total and done and time.monotonic() - logged > _LOG_EVERY:
                logged = time.monotonic()
                left = timedelta(seconds=round((logged - started) * max(0, total / done - 1)))
                self.note(f"{title}: {done / total:.0%}, {left} remaining")

        return advance


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_line(text: str = "") -> None:
    click.echo(printable(text))


def _styled(text: str, value: object) -> str:
    style = value.style if isinstance(value, Cell) else ""
    return click.style(text, bold=style == "bold", underline=style == "underline") if style else text


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain aligned columns that are never cut or wrapped, so that ids can be copied."""
    values = [header, *rows]
    lines = [[f"{value:.4f}" if isinstance(value, float) else shown(value) for value in row] for row in values]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, (row, line) in enumerate(zip(values, lines, strict=True)):
        cells = (
            _styled(text, value) + " " * (width - cell_len(text))
            for value, text, width in zip(row, line, widths, strict=True)
        )
        click.secho("  ".join(cells).rstrip(), bold=number == 0 or None)


def print_tables(tables: Sequence[Table]) -> None:
    for index, table in enumerate(tables):
        if index:
            print_line()
        if table.title:
            print_line(table.title)
        if table.header:
            rows = ([value if isinstance(value, Cell) else shown(value) for value in row] for row in table.rows)
            print_table(table.flat_header(), rows)
        if table.note:
            print_line(table.note)


def print_rows(columns: Sequence[str], rows: Iterator[tuple[Any, ...]], form: str, file: TextIO | None = None) -> None:
    """Stream many rows. `form` is table, csv, jsonl or json."""
    page = list(itertools.islice(rows, _PAGE))  # Any error comes before any output.
    click.echo({"json": "[", "csv": csv_text([columns])}.get(form, ""), file, nl=False)
    lead = "\n"
    while page:
        if form == "table":
            print_table(columns, page)
        elif form == "csv":
            click.echo(csv_text(page), file, nl=False)
        else:
            records = [json.dumps(dict(zip(columns, row, strict=True))) for row in page]
            click.echo(lead + ",\n".join(records) if form == "json" else "\n".join(records) + "\n", file, nl=False)
        page, lead = list(itertools.islice(rows, _PAGE)), ",\n"
    if form == "json":
        click.echo("\n]", file)
