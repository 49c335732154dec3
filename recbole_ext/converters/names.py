"""Finding columns by their usual names."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from recbole_ext.converters.roles import ROLES, flag
from recbole_ext.errors import InputError, quoted, some, suggestion

UsualNames = dict[str, list[str]]  # From each role to its groups of names, as in `Role.usual_names`.
USUAL = {name: role.usual_names for name, role in ROLES.items()}


def simplified(name: str) -> str:
    """`User ID`, `userId` and `user_id:token` are all `userid`."""
    return re.sub(r":(token|float)(_seq)?\s*$|[\W_]+", "", name.casefold())


def field_name(column: str) -> str:
    """The column's name in an atomic file: `Unit Price` is `unit_price`."""
    return re.sub(r"\W+", "_", re.sub(r":(token|float)(_seq)?$", "", column.lower())).strip("_") or "column"


def named(columns: Sequence[str], name: str) -> list[int]:
    exact = [index for index, column in enumerate(columns) if column == name]
    return exact or [i for i, column in enumerate(columns) if column and simplified(column) == simplified(name)]


def matches(columns: Sequence[str], role: str, given: str | None = None, usual: UsualNames = USUAL) -> list[int]:
    """The columns that have the given name or, without one, the role's most usual name."""
    if given:
        return named(columns, given)
    simple = [simplified(column) for column in columns]
    found = ([i for i, name in enumerate(simple) if name in group.split()] for group in usual[role])
    return next(filter(None, found), [])


def roles_found(roles: Iterable[str], given: dict[str, str], row: Sequence[str], usual: UsualNames = USUAL) -> int:
    """Count the roles that have a column in this row. The header is the row with the highest count."""
    return sum(bool(matches(row, role, given.get(role), usual)) for role in roles if given.get(role) != "")


def clock_column(columns: Sequence[str], given: dict[str, str], usual: UsualNames = USUAL) -> int | None:
    """The index of the time of day, if the table splits its timestamps into the columns `date` and `time`."""
    found = sorted((simplified(columns[index]), index) for index in matches(columns, "time", None, usual))
    return found[1][1] if "time" not in given and [name for name, _ in found] == ["date", "time"] else None


def pick(
    path: Path, columns: Sequence[str], role: str, given: str | None, *, required: bool, usual: UsualNames = USUAL
) -> int | None:
    """The index of the role's column."""
    found = matches(columns, role, given, usual)
    if len(found) > 1:
        names = " and ".join(quoted(columns[index]) for index in found)
        raise InputError(f"{path}: both {names} could be the {role} column. Choose with {flag(role)}.")
    if not found and (given or required):
        listed = some((quoted(column) for column in columns if column), 20)
        if given:
            raise InputError(f"{path} has no column {quoted(given)}, only {listed}.{suggestion(given, columns)}")
        hint = " If the rows are already in order, use --no-time." if role == "time" else ""
        raise InputError(f"{path} has no usual {role} column among {listed}. Name it with {flag(role)}.{hint}")
    return found[0] if found else None
