from pathlib import Path
from typing import Any

import click

from . import options
from .output import chosen_format, row_format, write_rows


@click.command()
@options.run_folder
@click.argument("more_users", nargs=-1, metavar="")
@click.option("--user", "users", multiple=True, metavar="ID...", help="One or more known users.")
@click.option("--history", metavar='"ID ID ..."', help="Item ids, oldest first. Quote an id that has spaces.")
@click.option("--times", metavar='"T T ..."', help="The history's epoch seconds, for a model that reads times.")
@click.option("--events", metavar='"TYPE TYPE ..."', help="The history's event types, for a model that reads them.")
@click.option(
    "--histories",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Many new histories: a table of events, JSON lines, or one history a line.",
)
@click.option("--all-users", is_flag=True)
@options.list_length
@click.option("--keep-seen", is_flag=True, help="Let the history's own items be recommended.")
@click.option(
    "--unknown",
    type=options.choice("error", "skip"),
    default="error",
    show_default=True,
    help="skip: drop unknown items, and give recent popularity to an unknown user or an empty history.",
)
@options.rules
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
    times: str | None,
    events: str | None,
    histories: Path | None,
    all_users: bool,
    form: str,
    output: Path | None,
    as_json: bool,
    **listing: Any,  # k, keep_seen, unknown, only_new, domain, the rules, and how to open the run.
) -> None:
    """List the next items for known users or for new histories."""
    if bool(users) + (history is not None) + bool(histories) + all_users != 1:
        raise click.UsageError("Give one of --user, --history, --histories and --all-users.")
    if more_users and not users:
        raise click.UsageError(f'Unexpected argument {more_users[0]!r}. Quote a history: --history "a b c".')
    if (times or events) and history is None:
        raise click.UsageError("--times and --events go with --history.")
    form = chosen_format(form, as_json, output)
    seconds = [click.FLOAT(time) for time in times.split()] if times else None
    from recbole_ext.data.atomic import split_fields
    from recbole_ext.runs import lists
    from recbole_ext.runs.api import load_listing

    opened = load_listing(run, **options.take_loading(listing))
    rules = options.take_rules(opened, listing)
    if histories:
        found = opened.recommend_histories(histories, **listing, **rules)
    elif history is None:
        found = opened.recommend_users(None if all_users else users + more_users, **listing, **rules)
    else:
        items = [item for item in split_fields(history.strip(), " ") if item]
        types = [kind for kind in split_fields(events.strip(), " ") if kind] if events else None
        found = [(None, opened.recommend(items, times=seconds, events=types, **listing, **rules))]
    marked = listing["unknown"] == "skip"
    write_rows(lists.column_types(marked), lists.rows(found, marked), form, output)
