"""Decides what each column of the event files is used for, and loads the chosen ones as text into the table `raw`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from recbole_ext.convert.request import EventFile, Request
from recbole_ext.errors import BadArgument, BadFile, Mismatch, quoted
from recbole_ext.io import names
from recbole_ext.io.filters import BLANKS, sql_test, warn_of_idle_conditions
from recbole_ext.io.names import ROLES, flag
from recbole_ext.io.table_base import Table
from recbole_ext.io.tables import open_table
from recbole_ext.io.workspace import Workspace, literal
from recbole_ext.progress import Progress

REQUIRED = [name for name, role in ROLES.items() if role.required]
MISSING = r"('na', 'n/a', 'nan', 'null', 'none', '-', '\n', '<na>')"  # In lower case. Databases export NULL as \N.
# In the table `raw`, the suffix keeps a role's name apart from SQL's keywords and from the columns of `times.py`.
CELLS = {name: f'"{name}"' if name in REQUIRED else f"{name}_cell" for name in ROLES}


@dataclass(frozen=True)
class Layout:
    """An opened file of events, and the index of the column that fills each cell of an event."""

    source: EventFile
    table: Table
    roles: dict[str, int | None]  # Those of ROLES, and `clock`, which may hold the other half of a date and time.
    extras: dict[str, int]  # The columns that other flags name: session, title, where0, order0, keep0, keep1, ...

    @property
    def columns(self) -> dict[str, str]:
        """From each role that was found to its column."""
        return {role: self.table.columns[index] for role, index in self.roles.items() if index is not None}

    @property
    def unused(self) -> list[str]:
        used = {*self.roles.values(), *self.extras.values()}
        return [column for index, column in enumerate(self.table.columns) if column and index not in used]


def _extras(table: Table, request: Request) -> dict[str, int]:
    wanted = {"session": ("session", request.session), "title": ("title", None if request.item_file else request.title)}
    wanted |= {f"where{n}": ("where", condition.column) for n, condition in enumerate(request.where)}
    wanted |= {f"order{n}": ("order_by", column) for n, column in enumerate(request.order_by)}
    wanted |= {f"keep{n}": ("keep", column) for n, column in enumerate(request.keep)}
    pick = partial(names.pick, table.path, table.columns, required=True)
    return {cell: pick(option, column) or 0 for cell, (option, column) in wanted.items() if column}


def _other_half(columns: Sequence[str], time: int) -> int | None:
    """`order_time` beside `order_date`, or the reverse."""
    name = names.simplified(columns[time])
    other = re.sub("(date|time)$", lambda match: "time" if match[0] == "date" else "date", name)
    return next(iter(names.named(columns, other)), None) if other != name else None


def open_events(source: EventFile, request: Request, space: Workspace) -> Layout:
    given = source.columns | request.columns
    header_score = partial(names.roles_found, REQUIRED, given)
    table = open_table(source.file, header_score, space)
    if not source.file.header and not header_score(table.columns) and any(map(str.isdigit, table.columns)):
        raise BadFile(
            f"{table.path} seems to have no header.",
            "Name its columns, as in --columns user,item,time.",
            flag="--columns",
        )
    extras = _extras(table, request)
    if (clock := names.clock_column(table.columns, given)) is not None:
        given["time"] = "date"
    if request.session and not names.matches(table.columns, "user"):
        given.setdefault("user", request.session)
    found: dict[str, int | None] = dict.fromkeys(ROLES)
    for role in ROLES:
        if given.get(role) != "":
            found[role] = names.pick(table.path, table.columns, role, given.get(role), required=role in REQUIRED)
    if found["user"] == found["item"] or None in (found["user"], found["item"]):
        raise BadArgument("--user and --item must name two different columns.")
    if "event" not in given and list(found.values()).count(found["event"]) > 1:  # As with --item event.
        found["event"] = None
    # A pattern or a unit describes one column. `dayfirst` and the like apply to a joined date too.
    may_join = "time" not in given and (request.time_format or "first").lower().endswith("first")
    if may_join and found["time"] is not None:
        clock = _other_half(table.columns, found["time"])
    return Layout(source, table, found | {"clock": clock}, extras)


def _conflict(role: str, one: Layout, other: Layout) -> bool:
    """Two names conflict if one file has both. For ids they also conflict unless they are like `user` and `user_id`."""
    first, second = one.columns[role], other.columns[role]
    if names.simplified(first) == names.simplified(second):
        return False
    if names.named(one.table.columns, second) or names.named(other.table.columns, first):
        return True
    return role in ("user", "item") and len({names.simplified(n).removesuffix("id") for n in (first, second)}) > 1


def check_agreement(layouts: Sequence[Layout], progress: Progress) -> None:
    """Refuse files that fill one role from different columns, and warn of a role that only some files have."""
    for role in layouts[0].roles:
        having = [layout for layout in layouts if role in layout.columns]
        option = flag("time" if role == "clock" else role)
        if other := next((layout for layout in having if _conflict(role, having[0], layout)), None):
            raise Mismatch(
                f"The files disagree: the {role} is {quoted(having[0].columns[role])} in {having[0].table.path}, but "
                f"{quoted(other.columns[role])} in {other.table.path}. "
                f"Name a column that they all have with {option}, or give them the same header."
            )
        if having and (lacking := next((layout for layout in layouts if role not in layout.columns), None)):
            remedy = f"Name one time column with {option}." if role == "clock" else f"Leave it out with {option} ''."
            progress.warn(
                f"{having[0].table.path} has the {role} column {quoted(having[0].columns[role])}, but "
                f"{lacking.table.path} has none, so its rows have no {role}. {remedy}"
            )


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
