import shlex
from pathlib import Path
from typing import Any

import click

from recbole_ext.data.converters.request import FORMATS, ROLES, Request

from . import options
from .terminal import TerminalProgress, print_json, print_line

_FILE = click.Path(path_type=Path)
_TABLE_ONLY = ("title", "item_domain", "item_file", "user_file", "valid", "test")


@click.command()
@click.argument("format", type=click.Choice(FORMATS, case_sensitive=False))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=_FILE)
@click.option("--name", required=True, help="The data set's name, for --dataset.")
@click.option("--output", "--data-path", metavar="DIR", help="Writes DIR/NAME/.  [default: the data path]")
@click.option("--user", metavar="COLUMN", help="Columns with usual names are found without these flags.")
@click.option("--item", metavar="COLUMN")
@click.option("--time", metavar="COLUMN")
@click.option("--rating", metavar="COLUMN", help="'' leaves it out, here and in the next two.")
@click.option("--label", metavar="COLUMN")
@click.option("--domain", metavar="COLUMN")
@click.option("--no-time", is_flag=True, help="The rows are in order, and have no times.")
@click.option("--columns", "header", metavar="A,B,C", default="", help="The columns of a file with no header.")
@click.option("--time-format", help="s, ms, us, ns, excel, dayfirst, monthfirst, yearfirst, or like '%d/%m/%Y %H:%M'.")
@options.encoding
@click.option("--item-file", type=_FILE, help="A table about items, such as their titles.")
@click.option("--user-file", type=_FILE, help="A table about users.")
@click.option("--title", metavar="COLUMN", help="Items' titles: in the item file if there is one, else in the events.")
@click.option("--item-domain", metavar="COLUMN", help="Items' domains, in the item file.")
@click.option("--valid", type=_FILE, help="Your own validation events.")
@click.option("--test", type=_FILE, help="Your own test events. SOURCE is then the training data.")
@click.option("--min-rating", type=float, help="Drop rows rated below this.")
@click.option(
    "--duplicates",
    type=click.Choice(["keep", "first", "last"], case_sensitive=False),
    default="keep",
    show_default=True,
    help="Which events of one user and item stay.",
)
@click.option(
    "--k-core", type=click.IntRange(min=0), default=0, metavar="K", help="Keep users and items with K events."
)
@click.option("--skip-bad-rows", is_flag=True, help="Count and drop malformed rows instead of stopping.")
@click.option("--force", is_flag=True, help="Replace a data set of this name.")
@options.as_json
def convert(output: str | None, header: str, no_time: bool, as_json: bool, **given: Any) -> None:
    """Turn a table or a public download into a data set.

    A SOURCE is a file, a folder, or a zip or tar archive. Tables are CSV, TSV, JSON lines or Parquet.
    """
    from recbole_ext.config.settings import data_folder
    from recbole_ext.data.converters.convert import convert as run

    for key in _TABLE_ONLY:
        if given[key] and given["format"] != "table":
            raise click.UsageError(f"--{key.replace('_', '-')} goes with `recx convert table` only.")
    columns = options.given(**{role: given.pop(role) for role in ROLES}) | ({"time": ""} if no_time else {})
    names = tuple(name.strip() for name in header.split(",")) if header else ()
    request = Request(output=data_folder(output), columns=columns, header=names, **given)
    record = run(request, TerminalProgress())
    if as_json:
        print_json(record)
        return
    print_line("Columns: " + ", ".join(f"{role} from {column}" for role, column in record["columns"].items()))
    for title, account in {
        "Events": record,
        **{f"{s.title()} file": a for s, a in record["side_files"].items()},
    }.items():
        print_line(f"{title}: {account['rows']:,} rows read, {account['kept']:,} kept")
        for reason, count in account["dropped"].items():
            print_line(f"  {count:,} dropped: {reason}")
        if account.get("without_a_row"):
            print_line(f"  {account['without_a_row']:,} ids in the events have no row here")
    counts = record["counts"]
    print_line(f"Wrote {request.output / request.name}: {counts['users']:,} users, {counts['items']:,} items.")
    command = ["recx", "train", "--model", "STARRec", "--dataset", request.name]
    print_line("Next: " + shlex.join(command + (["--data-path", output] if output else [])))
