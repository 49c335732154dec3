"""The columns that `--keep`, `--order-by` and `--title` name, once they are in the table `events`."""

import re
from collections.abc import Iterator

from recbole_ext.converters import names
from recbole_ext.converters.cells import MISSING
from recbole_ext.converters.plan import Features
from recbole_ext.converters.request import Request
from recbole_ext.converters.roles import reserved_fields
from recbole_ext.converters.where import sql_number
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError, quoted

_AMOUNT = r"-?(0|[1-9]\d{0,14})(,\d\d?|(\.\d+)?([eE][-+]?\d\d?)?)"  # A leading zero or more digits make a code.


def _kept_type(column: str, cell: str, space: Workspace) -> str:
    """Numbers are floats, unless the column is named like an id. `COLUMN:token` and `COLUMN:float` decide instead."""
    present = f"FROM events WHERE lower({cell}) NOT IN {MISSING}"
    if column.endswith(":float"):
        if odd := space.rows(f"SELECT {cell} {present} AND isfinite({sql_number(cell)}) IS NOT true LIMIT 1"):
            raise InputError(f"--keep {quoted(column)}: {quoted(odd[0][0])} is not a number.")
        return "float"
    if column.endswith(":token") or re.search(r"(id|code|no|category)$", names.simplified(column)):
        return "token"
    return "float" if space.row(f"SELECT bool_and(regexp_full_match({cell}, '{_AMOUNT}')) {present}")[0] else "token"


def type_kept_columns(request: Request, space: Workspace) -> None:
    """Choose the field, such as `price:float`, of each kept column. They are written in this order."""
    fields: dict[str, str] = {}
    for number, column in enumerate(request.keep):
        name = names.field_name(column)
        while name in (*reserved_fields(), *(field.partition(":")[0] for field in fields)):
            name = f"kept_{name}"
        fields[f"{name}:{_kept_type(column, f'keep{number}_cell', space)}"] = column
    space.summary.plan["kept"] = fields


def order_ties(request: Request, timed: bool, space: Workspace) -> None:
    """Renumber the rows by time and then by `--order-by`, because training keeps the file's order among equal times."""
    keys = []
    for number, column in enumerate(request.order_by):
        cell = f"order{number}_cell"
        moment = f"coalesce(TRY_CAST({cell} AS TIMESTAMP), TRY_CAST('1970-01-01 ' || {cell} AS TIMESTAMP))"
        value = f"coalesce({sql_number(cell)}, epoch({moment}))"
        count, example = space.row(f"SELECT count(*), min(coalesce({cell}, '')) FROM events WHERE {value} IS NULL")
        if count:
            space.progress.warn(
                f"--order-by {quoted(column)}: {quoted(example)} is not a number or a time. "
                f"Such cells ({count:,}) come after the others, in alphabetical order."
            )
        keys += [value, cell]  # The text separates whole numbers that are too long for a float.
    first = "ns" if timed else "list_position(['train', 'valid', 'test'], part)"
    space.rows(
        f"""CREATE OR REPLACE TABLE events AS
            SELECT * EXCLUDE (place) REPLACE (place AS row, {"ns" if timed else "place"} AS ns)
            FROM (SELECT *, row_number() OVER (ORDER BY {first}, {", ".join(keys)}, row) - 1 AS place FROM events)"""
    )


def event_titles(space: Workspace) -> Features:
    """Each item's first title that is not blank, among the events that are kept."""

    def rows() -> Iterator[tuple[object, ...]]:
        first = "SELECT min(row) FROM events WHERE title_cell NOTNULL GROUP BY item"
        yield from space.stream(f"SELECT item, title_cell FROM events WHERE row IN ({first}) ORDER BY row")

    return Features({"title": "token"}, rows())
