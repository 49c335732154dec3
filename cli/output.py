"""Where the rows of lists go: to standard output, or whole or not at all to a file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import InputError

from .terminal import print_rows

_BY_SUFFIX = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".json": "json"}
_NOT_WRITTEN = (".gz", ".bz2", ".xz", ".zst", ".zip", ".xlsx", ".xls", ".tsv")
row_format = click.option(
    "--format", "form", type=click.Choice(["table", "csv", "jsonl", "parquet"], case_sensitive=False), default="table"
)


def check_writable(output: Path) -> None:
    """Call this before the work whose result goes there."""
    from recbole_ext.files import is_writable, recorded_digests

    target = output.resolve()
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a plain file, and would be replaced by one. Leave out --output to print.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {target.parent}.")
    if not is_writable(target.parent):
        raise InputError(f"Cannot write {output}: the folder {target.parent} is read-only.")
    if target.name in recorded_digests(target.parent):
        raise InputError(f"{output} is one of a run's own files. Give --output another name.")


def chosen_format(form: str, as_json: bool, output: Path | None) -> str:
    """From the flags, or from the file's suffix."""
    form = "json" if as_json else form
    if output is None:
        if form == "parquet":
            raise click.UsageError("Parquet is not text, so it needs --output FILE.")
        return form
    check_writable(output)
    if output.suffix.lower() in _NOT_WRITTEN:
        raise click.UsageError(
            f"recx writes no {output.suffix} files. End --output with one of {', '.join(_BY_SUFFIX)}."
        )
    if (by_suffix := _BY_SUFFIX.get(output.suffix.lower(), form)) == "table":
        raise click.UsageError(f"Give --format, or end --output with one of {', '.join(_BY_SUFFIX)}.")
    if form not in ("table", by_suffix):
        raise click.UsageError(f"The format is {form}, but {output.name} is the name of a {by_suffix} file.")
    return by_suffix


def write_rows(types: Mapping[str, str], rows: Iterator[tuple[Any, ...]], form: str, output: Path | None) -> None:
    if output is None:
        print_rows(list(types), rows, form)
        return
    target = output.resolve()  # A link stays a link.
    if form == "parquet":
        from recbole_ext.converters.parquet import write_parquet

        write_parquet(target, types, rows)
    else:
        from recbole_ext.files import replacing

        with replacing(target) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            print_rows(list(types), rows, form, file)
    click.echo(f"Wrote {click.format_filename(output)}.", err=True)
