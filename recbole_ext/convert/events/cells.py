"""Decides what each column of the event files is used for, and loads the chosen ones as text into the table `raw`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from recbole_ext.convert.events.roles import Sample
from recbole_ext.convert.request import EventFile, Request
from recbole_ext.errors import BadArgument, BadFile, Mismatch, quoted
from recbole_ext.io import names
from recbole_ext.io.filters import sql_test, warn_of_idle_conditions
from recbole_ext.io.names import ROLES, flag
from recbole_ext.io.table_base import Table, trimming
from recbole_ext.io.tables import open_table
from recbole_ext.io.values import MISSING_IDS, fill_down, sql_among, sql_plain
from recbole_ext.io.workspace import Workspace
from recbole_ext.progress import Progress

REQUIRED = [name for name, role in ROLES.items() if role.required]
# In the table `raw`, the suffix keeps a role's name apart from SQL's keywords and from the columns of `times.py`.
CELLS = {name: f'"{name}"' if name in REQUIRED else f"{name}_cell" for name in ROLES}


@dataclass(frozen=True)
class Layout:
    """An opened file of events, and the index of the column that fills each cell of an event."""

    source: EventFile
    table: Table
    roles: dict[str, int | None]  # Those of ROLES, and `clock`, which may hold the other half of a date and time.
    extras: dict[str, int | None]  # The other columns that are read: session, owner, title, where0, order0, keep0, ...

    @property
    def columns(self) -> dict[str, str]:
        """From each role that was found to its column."""
        return {role: self.table.columns[index] for role, index in self.roles.items() if index is not None}

    @property
    def unused(self) -> list[str]:
        used = {*self.roles.values(), *(index for cell, index in self.extras.items() if cell != "session")}
        return [column for index, column in enumerate(self.table.columns) if column and index not in used]


def _extras(table: Table, request: Request) -> dict[str, int | None]:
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


def _own_roles(
    source: EventFile, table: Table, given: dict[str, str], taken: list[int | None], space: Workspace
) -> dict[str, int | None]:
    """The user, the item and the time of the user's own table, and the `owner` of sessions that restart."""
    sample, pick = Sample(table, space), partial(names.pick, table.path, table.columns, required=True)
    found = {role: pick(role, given[role]) for role in REQUIRED if given.get(role)}
    for role in ("user", "item"):
        found[role] = found[role] if role in found else sample.id_column(role, found.values())
    user, item = found["user"] or 0, found["item"] or 0
    sample.refuse_lists(item)
    if "time" not in given:
        found["time"] = sample.time_column(user, item, [*taken, user, item], not source.may_lack_time)
    return found | {"owner": sample.owner_of_sessions(user, found.values())}


def open_events(source: EventFile, request: Request, space: Workspace, first: Layout | None = None) -> Layout:
    """A file with the header of the `first` is read as that is."""
    given = source.columns | request.columns
    header_score = partial(names.roles_found, REQUIRED, given)
    table = open_table(source.file, header_score, space)
    if first and (table.columns, source.columns) == (first.table.columns, first.source.columns):
        return replace(first, source=source, table=table)
    if not source.file.header and not header_score(table.columns) and any(map(str.isdigit, table.columns)):
        raise BadFile(
            f"{table.path} seems to have no header.",
            "Name its columns, as in --columns user,item,time.",
            flag="--columns",
        )
    extras, pick = _extras(table, request), partial(names.pick, table.path, table.columns)
    if (clock := names.clock_column(table.columns, given)) is not None:
        given["time"] = "date"
    if request.session and not names.matches(table.columns, "user"):
        given.setdefault("user", request.session)
    taken = [index for cell, index in extras.items() if cell.startswith("order")]  # No rival for the time.
    found = _own_roles(source, table, given, taken, space) if request.format == "table" else {}
    extras["owner"] = found.pop("owner", None)
    for role in ROLES:
        if role not in found:
            found[role] = None if given.get(role) == "" else pick(role, given.get(role), required=role in REQUIRED)
    if found["user"] == found["item"] or None in (found["user"], found["item"]):
        raise BadArgument("--user and --item must name two different columns.")
    if "event" not in given and list(found.values()).count(found["event"]) > 1:  # As with --item event.
        found["event"] = None
    # A pattern or a unit describes one column. `dayfirst` and the like apply to a joined date too.
    may_join = "time" not in given and (request.time_format or "first").lower().endswith("first")
    if given.get("clock"):
        clock = pick("time", given["clock"], required=True)
    elif may_join and found["time"] is not None:
        clock = _other_half(table.columns, found["time"])
    sessions = (index for name in ("sessionid", "session") for index in names.named(table.columns, name))
    extras.setdefault("session", next(sessions, found["basket"]) if request.format == "table" else None)
    return Layout(source, table, {role: found[role] for role in ROLES} | {"clock": clock}, dict(sorted(extras.items())))


def _conflict(role: str, one: Layout, other: Layout) -> bool:
    """Two names conflict if one file has both. For ids they also conflict unless they are like `user` and `user_id`."""
    first, second = one.columns[role], other.columns[role]
    if names.simplified(first) == names.simplified(second):
        return False
    if names.named(one.table.columns, second) or names.named(other.table.columns, first):
        return True
    return role in ("user", "item") and len({names.simplified(n).removesuffix("id") for n in (first, second)}) > 1


def check_agreement(layouts: Sequence[Layout], progress: Progress) -> None:
    """Refuse files that fill one role from different columns, or that do not all have it. A rating may be left out."""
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
            text = f"{having[0].table.path} has the {role} column {quoted(having[0].columns[role])}, but "
            text += f"{lacking.table.path} has none."
            if role != "rating":
                raise Mismatch(
                    text, remedy, flag=option, choices=[having[0].columns["time"] if role == "clock" else ""]
                )
            progress.warn(f"{text} {remedy}")


@dataclass(frozen=True)
class LoadedFile:
    """A file whose rows in `raw` are range(first, end)."""

    layout: Layout
    first: int
    end: int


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


def _name_guests(request: Request, space: Workspace) -> int:
    """A row without a user gets its session as one, after a prefix with which no user's id starts. Returns how many."""
    prefix = "session:"
    if not space.rows('SELECT 1 FROM raw WHERE "user" ISNULL AND session_cell NOTNULL LIMIT 1') and not request.session:
        return 0
    while space.rows('SELECT 1 FROM raw WHERE starts_with("user", ?) LIMIT 1', prefix):
        prefix = "_" + prefix
    guests = '"user" ISNULL AND session_cell NOTNULL AND excluded ISNULL'
    (rows,) = space.row(f'UPDATE raw SET "user" = ? || session_cell WHERE {guests}', prefix)
    space.summary.plan["sessions"] = {"prefix": prefix, "rows": rows}
    return rows


def _create_raw(extras: Sequence[str], has_sessions: bool, request: Request, space: Workspace) -> None:
    """`excluded` is the number of the first condition that a row fails. Such a row's time is not read."""
    tests = [sql_test(condition, f"where{n}_") for n, condition in enumerate(request.where)]
    cells = CELLS | {extra: f"{extra}_cell" for extra in extras if not extra.startswith(("where", "owner"))}
    values = {cell: f"{name}_" for name, cell in cells.items()}
    for name in ("user", "item", "session"):
        missing = [*(() if request.keep_all_ids else MISSING_IDS), *(request.guests if name == "user" else ())]
        values[cells[name]] = f"if({sql_among(f'{name}_plain', missing)}, NULL, {name}_plain)"
    values[CELLS["user"]] = (
        f"if(owner_ ISNULL, {(own := values[CELLS['user']])}, {sql_plain('owner_')} || '/' || {own})"
    )
    values |= {} if has_sessions else {"session_cell": "session_"}
    is_empty = f"coalesce({', '.join(f'{name}_' for name in CELLS)}) ISNULL"
    values[CELLS["time"]] = f"if(excluded IS NULL, {values[CELLS['time']]}, NULL)"
    cases = " ".join(f"WHEN NOT {test} THEN {n}" for n, (test, _) in enumerate(tests))
    ids = ", ".join(f"{sql_plain(f'{name}_')} AS {name}_plain" for name in ("user", "item", "session"))
    space.rows(
        f"""CREATE TABLE raw AS SELECT excluded, {is_empty} AS is_empty,
                {", ".join(f"{sql} AS {cell}" for cell, sql in values.items())}
            FROM (SELECT *, {ids},
                {f"CASE {cases} END" if tests else "NULL::INTEGER"} AS excluded FROM cells)""",
        *(value for _, value in tests),
    )
    for n, count in space.rows("SELECT excluded, count(*) FROM raw WHERE excluded NOTNULL GROUP BY 1 ORDER BY 1"):
        space.summary.dropped[f"does not meet {request.where[n]}"] += count


def _prepare_conditions(extras: Sequence[str], request: Request, space: Workspace) -> None:
    if {"time", "basket"} & space.summary.columns.keys():
        if "basket" in space.summary.columns:
            fill_down(space, "cells", ["time_", "user_"], "coalesce(basket_, 'row ' || rowid)")
        of_orders = ["event_", *(f"{cell}_" for cell in extras if cell.startswith(("where", "keep")))]
        fill_down(space, "cells", of_orders, "coalesce(user_, 'row ' || rowid), time_, basket_")
    conditions = {f"where{n}_": condition for n, condition in enumerate(request.where)}
    order = request.time_format or request.usual_time_format
    for cell, condition in conditions.items():
        condition.respell(space, "cells", cell, order, request.skip_bad_rows)
    warn_of_idle_conditions(conditions, "cells", space)


def load_cells(layouts: Sequence[Layout], request: Request, space: Workspace) -> list[LoadedFile]:
    summary, extras = space.summary, list(layouts[0].extras)
    found = [layout.roles | layout.extras for layout in layouts]
    cells = {f"{cell}_": any(own[cell] is not None for own in found) for cell in found[0]}
    loaded, end = [], 0
    with trimming("cells", cells, space):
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
    if request.format == "table":
        summary.decided["columns"] = dict.fromkeys(ROLES, "") | summary.columns
    _prepare_conditions(extras, request, space)
    _create_raw(extras, cells["session_"], request, space)
    space.rows("DROP TABLE cells")
    named = {cell: layouts[0].table.columns[at] for cell, at in layouts[0].extras.items() if at is not None}
    if (_name_guests(request, space) or request.session) and "session" in named:
        summary.columns["session"] = named["session"]
        summary.plan["unused"] = [column for column in summary.plan["unused"] if column != named["session"]]
    if "owner" in named:
        space.progress.note(
            f"{summary.columns['user']} restarts for each {named['owner']}, so a user's id is both, as in 7/1."
        )
    return loaded
