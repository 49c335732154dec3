"""Where the rows of lists go: to standard output, or whole or not at all to a file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import InputError

from .terminal import print_rows

_BY_SUFFIX = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".json": "json"}
row_format = click.option(
    "--format", "form", type=click.Choice(["table", "csv", "jsonl", "parquet"], case_sensitive=False), default="table"
)


def chosen_format(form: str, as_json: bool, output: Path | None) -> str:
    """From the flags, or from the file's suffix."""
    form = "json" if as_json else form
    if output is None:
        if form == "parquet":
            raise click.UsageError("Parquet is not text, so it needs --output FILE.")
        return form
    if not output.absolute().parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}.")
    if (by_suffix := _BY_SUFFIX.get(output.suffix.lower(), form)) == "table":
        raise click.UsageError(f"Give --format, or end --output with one of {', '.join(_BY_SUFFIX)}.")
    if form not in ("table", by_suffix):
        raise click.UsageError(f"The format is {form}, but {output.name} is the name of a {by_suffix} file.")
    return by_suffix


def write_rows(types: Mapping[str, str], rows: Iterator[tuple[Any, ...]], form: str, output: Path | None) -> None:
    if output is None:
        print_rows(list(types), rows, form)
        return
    if form == "parquet":
        from recbole_ext.converters.parquet import write_parquet

        write_parquet(output, types, rows)
    else:
        from recbole_ext.files import replacing

        with replacing(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            print_rows(list(types), rows, form, file)
    click.echo(f"Wrote {click.format_filename(output)}.", err=True)
