from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from . import options
from .terminal import TerminalProgress, print_rows

_COLUMNS = ("user", "rank", "item", "score", "title")


@click.command()
@options.run_folder
@click.argument("more_users", nargs=-1, metavar="")
@click.option("--user", "users", multiple=True, metavar="ID...", help="One or more known users.")
@click.option("--history", metavar='"ID ID ..."', help="Item ids, oldest first. Quote an id that has spaces.")
@click.option("--times", metavar='"T T ..."', help="The history's epoch seconds, for a model that reads times.")
@click.option("--events", metavar='"TYPE TYPE ..."', help="The history's event types, for a model that reads them.")
@click.option("--all-users", is_flag=True)
@click.option("-k", type=click.IntRange(min=1), default=10, show_default=True, help="Items per list.")
@click.option("--keep-seen", is_flag=True, help="Let the history's own items be recommended.")
@options.row_format
@click.option("--domain", metavar="NAME", help="List only this domain's items.")
@click.option("--new-items", metavar="FILE", help="Items with text and no interactions, to rank with the others.")
@click.option("--only-new", is_flag=True, help="List only items from --new-items.")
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
    all_users: bool,
    form: str,
    new_items: str | None,
    model: str | None,
    device: str | None,
    as_json: bool,
    **listing: Any,  # k, keep_seen, only_new and domain.
) -> None:
    """List the next items for known users or for a new history."""
    if bool(users) + (history is not None) + all_users != 1:
        raise click.UsageError("Give one of --user, --history and --all-users.")
    if more_users and not users:
        raise click.UsageError(f'Unexpected argument {more_users[0]!r}. Quote a history: --history "a b c".')
    if (times or events) and history is None:
        raise click.UsageError("--times and --events go with --history.")
    seconds = [click.FLOAT(time) for time in times.split()] if times else None
    from recbole_ext.data.atomic import split_fields
    from recbole_ext.runs.api import load

    recommender = load(run, device=device or "auto", new_items=new_items, model=model, progress=TerminalProgress())
    lists: Iterable[tuple[str | None, list[Any]]]
    if history is None:
        lists = recommender.recommend_users(None if all_users else users + more_users, **listing)
    else:
        items = [item for item in split_fields(history.strip(), " ") if item]
        types = [kind for kind in split_fields(events.strip(), " ") if kind] if events else None
        lists = [(None, recommender.recommend(items, times=seconds, events=types, **listing))]
    rows = (
        (user, rank, entry.item, round(entry.score, 6), entry.title)
        for user, entries in lists
        for rank, entry in enumerate(entries, 1)
    )
    print_rows(_COLUMNS, rows, "json" if as_json else form)
