"""Many rows of results, as a table, CSV or JSON."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import click

from recbole_ext.display import csv_text

from .terminal import print_table

_PAGE = 1000  # A long list is aligned a page at a time, so that it streams.


def print_rows(columns: Sequence[str], rows: Iterator[tuple[Any, ...]], form: str) -> None:
    """`form` is table, csv, jsonl or json."""
    page = list(itertools.islice(rows, _PAGE))  # Any error comes before any output.
    click.echo({"json": "[", "csv": csv_text([columns])}.get(form, ""), nl=False)
    lead = "\n"
    while page:
        if form == "table":
            print_table(columns, [["-" if cell is None else cell for cell in row] for row in page])
        elif form == "csv":
            click.echo(csv_text(page), nl=False)
        else:
            records = [json.dumps(dict(zip(columns, row, strict=True))) for row in page]
            click.echo(lead + ",\n".join(records) if form == "json" else "\n".join(records) + "\n", nl=False)
        page, lead = list(itertools.islice(rows, _PAGE)), ",\n"
    if form == "json":
        click.echo("\n]")
