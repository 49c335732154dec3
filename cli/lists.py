"""`recx recommend`, `similar`, `audience` and `export`. Rows are printed, or written whole or not at all."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from recbole_ext.display import Table, protocol_in_full
from recbole_ext.errors import BadOutput, Unsupported

from . import options
from .terminal import print_json, print_line, print_rows, print_tables

_BY_SUFFIX = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".json": "json"}
_NOT_WRITTEN = (".gz", ".bz2", ".xz", ".zst", ".zip", ".xlsx", ".xls", ".tsv")
row_format = click.option(
    "--format", "form", type=options.choice("table", "csv", "jsonl", "parquet"), default="table", help="Of the rows."
)


def _own_files(folder: Path) -> list[Path]:
    """Of the run, the data set, the study or the search in a folder."""
    from recbole_ext.io.dataset_files import RECORD, own_files
    from recbole_ext.runs.folder import Run

    names = RECORD, "study.json", "tuning.json", "best.yaml", "trials.log", "export.json"
    found = [*own_files(folder), *(folder / name for name in names)]
    if (run := Run(folder)).settings_file.exists() and run.manifest_file.exists():
        found += [*run.input_files(), *run.derived_files(), run.last_file, run.digests_file]
    return found


def check_writable(output: Path) -> None:
    """Call this before the work whose result goes there."""
    from recbole_ext.files import is_writable

    target = output.resolve()
    if output.exists() and not output.is_file():
        raise BadOutput(
            f"{output} is not a plain file, and would be replaced by one. Leave out --output to print.", path=output
        )
    if not target.parent.is_dir():
        raise BadOutput(f"Cannot write {output}: there is no folder {target.parent}.", path=output)
    if not is_writable(target.parent):
        raise BadOutput(f"Cannot write {output}: the folder {target.parent} is read-only.", path=output)
    if not target.exists():
        return
    given = (value for key, value in click.get_current_context().params.items() if key != "output")
    if any(isinstance(path, Path) and path.is_file() and path.samefile(target) for path in given):
        raise BadOutput(f"{output} is read by this command too. Give --output another name.", path=output)
    if target in _own_files(target.parent):
        raise BadOutput(f"{output} is one of recx's own files in that folder. Give --output another name.", path=output)


def _open(run: Path, flags: dict[str, Any]) -> Any:
    from recbole_ext.api import load
    from recbole_ext.serving.lists import ListingRun

    if not isinstance(opened := load(run, **options.take_loading(flags)), ListingRun):
        raise Unsupported(f"{run} labels windows or images, and recommends nothing. Use `recx predict`.")
    return opened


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
        from recbole_ext.io.frames import write_parquet

        write_parquet(target, types, rows)
    else:
        from recbole_ext.files import replacing

        with replacing(target) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            print_rows(list(types), rows, form, file)
    click.echo(f"Wrote {click.format_filename(output)}.", err=True)


@click.command()
@options.run_folder
@click.argument("more_users", nargs=-1, metavar="")
@click.option("--user", "users", multiple=True, metavar="ID...", help="One or more known users.")
@click.option(
    "--history", metavar='"ID ID ..."', help="Item ids, oldest first. With --user, they follow that user's events."
)
@click.option("--cart", metavar='"ID ID ..."', help="List the rest of a basket that has these items.")
@click.option("--times", metavar='"T T ..."', help="The history's epoch seconds, for a model that reads times.")
@click.option("--events", metavar='"TYPE TYPE ..."', help="The history's event types, for a model that reads them.")
@click.option(
    "--histories",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Many new histories: a table of events, JSON lines, or one history a line.",
)
@click.option("--all-users", is_flag=True, help="All but the sessions of guests.")
@options.list_length
@options.keep_seen
@click.option(
    "--unknown",
    type=options.choice("error", "skip"),
    default="error",
    show_default=True,
    help="skip: drop unknown items, and give recent popularity to an unknown user or an empty history.",
)
@options.rules
@options.shaping
@click.option("--explain", is_flag=True, help="Add the column reason.")
@click.option("--domain", metavar="NAME", help="List only this domain's items.")
@options.new_items
@click.option("--only-new", is_flag=True, help="List only items from --new-items.")
@row_format
@options.rows_output
@options.trusted_model
@options.device
@options.as_json
def recommend(
    run: Path,
    more_users: tuple[str, ...],
    users: tuple[str, ...],
    history: str | None,
    cart: str | None,
    times: str | None,
    events: str | None,
    histories: Path | None,
    all_users: bool,
    form: str,
    output: Path | None,
    as_json: bool,
    **listing: Any,  # k, keep_seen, unknown, only_new, domain, the rules, and how to open the run.
) -> None:
    """List the next items for known users or new histories, or the rest of a cart.

    The file of --histories may be a table of events, which is read by the run's plan. It may be a table or JSON lines
    with `history`, and optional `user`, `times` and `events`. It may also have one history on each line, which is named
    by its line number. A name is only a label, so the run's own history of that user is not added.

    The file of --new-items is a table with the item id and the run's text_fields. For a run on text_vectors it is a
    file of vectors.
    """
    is_new = history is not None or cart is not None
    if (bool(users) or is_new) + bool(histories) + all_users != 1:
        raise click.UsageError("Give --histories, or --all-users, or any of --user, --history and --cart.")
    if is_new and len(users + more_users) > 1:
        raise click.UsageError('--history and --cart go with one user. Quote their items: --history "a b c".')
    if more_users and not users:
        raise click.UsageError(f'Unexpected argument {more_users[0]!r}. Quote a history: --history "a b c".')
    if (times or events) and history is None:
        raise click.UsageError("--times and --events go with --history.")
    form = chosen_format(form, as_json, output)
    seconds = [click.FLOAT(time) for time in times.split()] if times else None
    from recbole_ext.data.atomic import split_fields
    from recbole_ext.serving import lists

    opened = _open(run, listing)
    rules = options.take_rules(opened, listing)
    if histories:
        found = opened.recommend_histories(histories, **listing, **rules)
    elif not is_new:
        found = opened.recommend_users(None if all_users else users + more_users, **listing, **rules)
    else:
        items, in_cart, types = (
            [x for x in split_fields((text or "").strip(), " ") if x] for text in (history, cart, events)
        )
        own = {"user": users[0] if users else None, "cart": in_cart, "times": seconds, "events": types or None}
        found = [(own["user"], opened.recommend(items, **own, **listing, **rules))]
    marked = listing["unknown"] == "skip"
    write_rows(lists.column_types(marked, explain=listing["explain"]), lists.rows(found, marked), form, output)


@click.command()
@options.run_folder
@click.argument("more_items", nargs=-1, metavar="")
@click.option("--item", "items", multiple=True, metavar="ID...", help="One or more items.")
@click.option("--all-items", is_flag=True, help="Every item of the run.")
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
    """List the items that are most like the given ones.

    The score is the cosine of two items' vectors. Counting models and RecBole's classes have none, so they list what
    they would recommend after that one item.
    """
    if bool(items) == all_items or (more_items and not items):
        raise click.UsageError("Give one of --item and --all-items.")
    form = chosen_format(form, as_json, output)
    from recbole_ext.serving import lists

    opened = _open(run, flags)
    found = opened.similar(None if all_items else items + more_items, k, **options.take_rules(opened, flags))
    write_rows(lists.column_types(False, "source"), lists.rows(found, False), form, output)


@click.command()
@options.run_folder
@click.argument("more_items", nargs=-1, metavar="")
@click.option("--item", "items", multiple=True, required=True, metavar="ID...", help="One or more items.")
@click.option("-k", type=click.IntRange(min=1), default=100, show_default=True, help="Users for each item.")
@click.option("--keep-seen/--mask-seen", default=None, help="Whether earlier takers count.  [default: as scored]")
@options.new_items
@options.encoding
@row_format
@options.rows_output
@options.trusted_model
@options.device
@options.as_json
def audience(
    run: Path,
    more_items: tuple[str, ...],
    items: tuple[str, ...],
    form: str,
    output: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """List the users who are most likely to take an item.

    A user's score is the item's share of their next events, times their number of events, of which the earlier weigh
    less. Guests are left out.
    """
    form = chosen_format(form, as_json, output)
    from recbole_ext.next_item.service.audience import COLUMNS, rows

    found = _open(run, flags).audience(items + more_items, flags["k"], keep_seen=flags["keep_seen"])
    write_rows(COLUMNS, rows(found), form, output)


@click.command()
@options.run_folder
@click.option("--output", required=True, metavar="DIR", help="A new folder for the files.")
@click.option("--onnx", is_flag=True, help="Write model.onnx: a history's encoder, a classifier or a click model.")
@click.option("--client", metavar="NAME", help="In a federated run: this client's or user's own model.")
@options.new_items
@options.encoding
@options.trusted_model
@options.device
@options.as_json
def export(run: Path, output: str, onnx: bool, client: str | None, as_json: bool, **flags: Any) -> None:
    """Write the vectors of items and users as Parquet, for a vector database; or a federated model as ONNX.

    A next-item run gives items.parquet (item, title, vector), users.parquet (user, vector) and export.json (format 1).
    The inner product of two vectors is the network's score. Its model.onnx makes the vector of any history from `items`
    (int64), oldest first. It also takes `baskets` (int64, from 0 and without gaps) if the log has baskets, and `times`
    (float64 seconds) for HSTU. Encoders that read event types, domains or M2Rec's real time are refused. Side features
    of events and users count as blanks.

    A click model takes a user's whole history as `items` (int64) and `clicks` (float32), and `candidates` (int64).
    Without --client it is a new user's model. An item's number is always its row in items.parquet, from 0.

    A sensing model takes float32 `samples` in the data's own units. Its `probabilities` have a column for each of the
    `classes` in export.json.

    --onnx needs the extra `onnx`. The file is kept only if ONNX Runtime gives the model's own answers.
    """
    from recbole_ext.api import load

    opened: Any = load(run, **options.take_loading(flags))
    if client is not None and opened.task.name == "next_item":
        raise click.UsageError("--client goes with a federated run. users.parquet has every user's vector.")
    record = opened.export(output, onnx, **options.given(client=client))
    if as_json:
        print_json(record)
        return
    if "client" in record:
        whose, file = "shared model" if client is None else f"model of {client}", record["onnx"]
        print_line(f"Wrote the {whose} to {Path(output, file['file'])}. export.json beside it describes the data.")
        print_line(f"It takes {', '.join(file['inputs'])}, and gives {file['output']}.")
        return
    print_line(
        f"Wrote {output}: {record['items']:,} items and {record['users']:,} users, as vectors of "
        f"{record['dimensions']} numbers. Search by {record['metric']}."
    )
    if missing := record["not_in_vectors"]:
        print_line(f"The vectors leave out {'; '.join(missing)}.")
    if "test" in record:
        rows = [["the vectors", *record["test"].values()], ["the run", *map(record["test_of_run"].get, record["test"])]]
        print_tables(
            [Table("test", f"\nTest ({protocol_in_full(record['protocol'])})", ["Lists of", *record["test"]], rows)]
        )
