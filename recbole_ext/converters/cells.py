"""Loads the chosen columns of all event files, as text, into the table `raw`."""

from collections.abc import Sequence
from dataclasses import dataclass

from recbole_ext.conditions import BLANKS
from recbole_ext.converters import names
from recbole_ext.converters.layout import REQUIRED, Layout
from recbole_ext.converters.request import Request
from recbole_ext.converters.roles import ROLES
from recbole_ext.converters.where import sql_test, warn_of_idle_conditions
from recbole_ext.converters.workspace import Workspace, literal

MISSING = r"('na', 'n/a', 'nan', 'null', 'none', '-', '\n', '<na>')"  # In lower case. Databases export NULL as \N.
# In the table `raw`, the suffix keeps a role's name apart from SQL's keywords and from the columns of `times.py`.
CELLS = {name: f'"{name}"' if name in REQUIRED else f"{name}_cell" for name in ROLES}


@dataclass(frozen=True)
class LoadedFile:
    """A file whose rows in `raw` are range(first, end)."""

    layout: Layout
    first: int
    end: int


def _trimmed(cell: str) -> str:
    """Trimming is slow, and few cells need it."""
    edge = "ascii({0}) IN (9, 10, 32, 160) OR suffix({0}, ' ') OR suffix({0}, chr(160)) OR suffix({0}, chr(9))"
    return f"nullif(if({edge.format(cell)}, trim({cell}, {literal(BLANKS)}), {cell}), '')"


def _join_clock(space: Workspace) -> None:
    """Join a date and a time of day. Columns such as `event_date` and `event_time` may also each be a whole time."""
    columns = space.summary.columns
    counts = (rf"2 * count(*) FILTER (regexp_matches({c}, '^\s*\d\d?:\d\d')) > count({c})" for c in ("time_", "clock_"))
    first_is_clock, second_is_clock = space.row(f"SELECT {', '.join(counts)} FROM cells")
    (counted,) = space.row(r"SELECT bool_and(regexp_full_match(time_, '\d{5}|\d{9,}')) FROM cells")  # Days or seconds.
    if first_is_clock and not second_is_clock:
        space.rows("UPDATE cells SET time_ = clock_, clock_ = time_")
        columns["time"], columns["clock"] = columns["clock"], columns["time"]
    elif (counted or not second_is_clock) and names.simplified(columns["clock"]) != "time":
        space.summary.plan["unused"].append(columns.pop("clock"))
        return
    day = "regexp_replace(time_, '[ T]00:00(:00)?$', '')"  # Spreadsheets write a date as its midnight.
    space.rows(f"UPDATE cells SET time_ = {day} || ' ' || clock_ WHERE clock_ NOTNULL AND ':' NOT IN {day}")


def _name_anonymous_users(space: Workspace) -> None:
    """Sessions get a prefix with which no user's id starts."""
    prefix = "session:"
    while space.rows('SELECT 1 FROM raw WHERE starts_with("user", ?) LIMIT 1', prefix):
        prefix = "_" + prefix
    session = f"if(lower(session_cell) IN {MISSING}, NULL, ? || session_cell)"
    anonymous = f'("user" IS NULL OR lower("user") IN {MISSING}) AND excluded IS NULL'
    space.rows(f'UPDATE raw SET "user" = {session} WHERE {anonymous}', prefix)
    (rows,) = space.row('SELECT count(*) FROM raw WHERE starts_with("user", ?)', prefix)
    space.summary.plan["sessions"] = {"prefix": prefix, "rows": rows}


def _create_raw(extras: Sequence[str], request: Request, space: Workspace) -> None:
    """`excluded` is the number of the first condition that a row fails. Such a row's time is not read."""
    tests = [sql_test(condition, f"where{n}_") for n, condition in enumerate(request.where)]
    cells = CELLS | {extra: f"{extra}_cell" for extra in extras if not extra.startswith("where")}
    values = {cell: _trimmed(f"{name}_") for name, cell in cells.items()}
    values[CELLS["time"]] = f"if(excluded IS NULL, {values[CELLS['time']]}, NULL)"
    cases = " ".join(f"WHEN NOT {test} THEN {n}" for n, (test, _) in enumerate(tests))
    space.rows(
        f"""CREATE TABLE raw AS SELECT excluded, {", ".join(f"{sql} AS {cell}" for cell, sql in values.items())}
            FROM (SELECT *, {f"CASE {cases} END" if tests else "NULL::INTEGER"} AS excluded FROM cells)""",
        *(value for _, value in tests),
    )
    for n, count in space.rows("SELECT excluded, count(*) FROM raw WHERE excluded NOTNULL GROUP BY 1 ORDER BY 1"):
        space.summary.dropped[f"does not meet {request.where[n]}"] += count


def load_cells(layouts: Sequence[Layout], request: Request, space: Workspace) -> list[LoadedFile]:
    summary, extras = space.summary, list(layouts[0].extras)
    space.rows(f"CREATE TABLE cells ({', '.join(f'{cell}_ VARCHAR' for cell in (*layouts[0].roles, *extras))})")
    loaded, end = [], 0
    for layout in layouts:
        summary.columns = layout.columns | summary.columns
        summary.sources.append(layout.table.path.name)
        indices = [*layout.roles.values(), *layout.extras.values()]
        summary.dropped["malformed row"] += layout.table.load("cells", indices, request.skip_bad_rows)
        first, end = end, space.row("SELECT count(*) FROM cells")[0]
        loaded.append(LoadedFile(layout, first, end))
    summary.plan["unused"] = list(dict.fromkeys(column for layout in layouts for column in layout.unused))
    summary.plan["other_names"] = {
        layout.table.path.name: other
        for layout in layouts
        if (other := {role: name for role, name in layout.columns.items() if name != summary.columns[role]})
    }
    if any(layout.source.domain for layout in layouts):
        summary.columns.setdefault("domain", "the file's name")
    if "clock" in summary.columns:
        _join_clock(space)
    warn_of_idle_conditions({f"where{n}_": condition for n, condition in enumerate(request.where)}, "cells", space)
    _create_raw(extras, request, space)
    space.rows("DROP TABLE cells")
    if request.session:
        summary.columns["session"] = layouts[0].table.columns[layouts[0].extras["session"]]
        _name_anonymous_users(space)
    return loaded
