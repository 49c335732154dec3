from pathlib import Path
from typing import Any

import click

from . import options
from .output import chosen_format, row_format, write_rows


@click.command()
@options.run_folder
@click.argument("more_items", nargs=-1, metavar="")
@click.option("--item", "items", multiple=True, metavar="ID...", help="One or more items.")
@click.option("--all-items", is_flag=True)
@options.list_length
@options.rules
@options.new_items
@row_format
@options.rows_output
@options.trusted_model
@options.device
@options.as_json
def similar(
    run: Path,
    more_items: tuple[str, ...],
    items: tuple[str, ...],
    all_items: bool,
    k: int,
    form: str,
    output: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """List the items that are most like the given ones."""
    if bool(items) == all_items or (more_items and not items):
        raise click.UsageError("Give one of --item and --all-items.")
    form = chosen_format(form, as_json, output)
    from recbole_ext.runs import lists
    from recbole_ext.runs.api import load_listing

    opened = load_listing(run, **options.take_loading(flags))
    found = opened.similar(None if all_items else items + more_items, k, **options.take_rules(opened, flags))
    write_rows(lists.column_types(False, "source"), lists.rows(found, False), form, output)
