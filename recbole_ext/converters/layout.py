"""Decides what each column of an event file is used for, and checks that the files of a conversion agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from recbole_ext.converters import names
from recbole_ext.converters.plan import EventFile
from recbole_ext.converters.request import Request
from recbole_ext.converters.roles import ROLES, flag
from recbole_ext.converters.table_base import Table
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError, quoted
from recbole_ext.progress import Progress

REQUIRED = [name for name, role in ROLES.items() if role.required]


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
        raise InputError(f"{table.path} seems to have no header. Name its columns, as in --columns user,item,time.")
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
        raise InputError("--user and --item must name two different columns.")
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
            raise InputError(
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
