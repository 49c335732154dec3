from pathlib import Path
from typing import Any

import click

from . import options
from .terminal import print_json, print_line


@click.command()
@options.run_folder
@click.option("--output", required=True, metavar="DIR", help="A new folder for the files.")
@options.new_items
@options.encoding
@options.trusted_model
@options.device
@options.as_json
def export(run: Path, output: str, as_json: bool, **flags: Any) -> None:
    """Write the vectors of items and users as Parquet, for a vector database."""
    from recbole_ext.runs.api import load_listing

    record = load_listing(run, **options.take_loading(flags)).export(output)
    if as_json:
        print_json(record)
        return
    print_line(
        f"Wrote {output}: {record['items']:,} items and {record['users']:,} users, as vectors of "
        f"{record['dimensions']} numbers. Search by {record['metric']}."
    )
