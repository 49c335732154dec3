from pathlib import Path

import click

from . import options
from .terminal import TerminalProgress, print_json, print_line


@click.command()
@options.run_folder
@click.option("--output", required=True, metavar="DIR", help="A new folder for the files.")
@options.new_items
@options.trusted_model
@options.device
@options.as_json
def export(run: Path, output: str, new_items: str | None, model: str | None, device: str | None, as_json: bool) -> None:
    """Write the vectors of items and users as Parquet, for a vector database."""
    from recbole_ext.runs.api import load_listing

    opened = load_listing(run, device=device or "auto", new_items=new_items, model=model, progress=TerminalProgress())
    record = opened.export(output)
    if as_json:
        print_json(record)
        return
    print_line(
        f"Wrote {output}: {record['items']:,} items and {record['users']:,} users, as vectors of "
        f"{record['dimensions']} numbers. Search by {record['metric']}."
    )
