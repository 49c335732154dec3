"""The roles that a column of events can have, and how a column is found by its name.

To add an optional column with its own flag, add one entry to ROLES.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from recbole_ext.errors import Ambiguous, MissingColumn, quoted, some, suggestion

UsualNames = dict[str, list[str]]  # From each role to its groups of names, as in `Role.usual_names`.


@dataclass(frozen=True)
class Role:
    """How one kind of column is found in a source table, and how it is written to the .inter file."""

    type: Literal["token", "float"]
    # Groups of names as `names.simplified` spells them. An earlier group wins. Within one, the values decide.
    usual_names: list[str]
    required: bool = False
    help: str | None = None


# A key is the name of the flag and of the written field. It must differ from the other flags of `recx convert`, and
# from row, ns, part, problem, place, excluded and clock, which a conversion uses for its own columns.
ROLES = {
    "user": Role(
        "token",
        [
            "userid uid customerid reviewerid visitorid clientid memberid accountid",
            "user customer reviewer visitor client member username",
            "sessionid session",
        ],
        required=True,
        help="The user's id. Columns with usual names are found without these flags.",
    ),
    "item": Role(
        "token",
        [
            "parentasin",
            "itemid iid productid movieid asin videoid sku articleid trackid songid bookid isbn businessid gmapid "
            "stockcode",
            "item product movie video article track song book",
            "aid",
        ],
        required=True,
        help="The item's id.",
    ),
    "time": Role(
        "float",
        [
            "timestamp",
            "unixreviewtime timems timestampms unixtime epoch eventtimestamp",
            "datetime ts eventtime createdat",
            "time date eventdate orderdate purchasedate invoicedate reviewtime day",
        ],
        required=True,
        help="When it happened.",
    ),
    "rating": Role("float", ["rating", "overall stars"], help="'' leaves it out, as for any optional column."),
    "label": Role(
        "float", ["label", "click isclick clicked"], help="What to predict: a click (1 or 0), or a sensor's activity."
    ),
    "domain": Role("token", ["domain"], help="Each event's domain, such as books or films."),
    "basket": Role("token", ["basketid basket"], help="Groups an order's lines.  [default: those with one time]"),
    "event": Role(
        "token",
        ["eventtype", "event", "behaviortype", "behavior behaviour", "actiontype", "action", "eventname"],
        help="Each event's type, such as view or purchase.",
    ),
}


def optional_roles(*types: str) -> list[str]:
    """The names of the optional roles that have one of these atomic types."""
    return [name for name, role in ROLES.items() if not role.required and role.type in types]


def reserved_fields() -> list[str]:
    """RecBole keeps one table of fields for all files, so no other column may have one of these names."""
    return ["user_id", "item_id", "timestamp", "position", *optional_roles("float", "token")]


def flag(role: str) -> str:
    return "--" + role.replace("_", "-")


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
        both = " and ".join(quoted(columns[index]) for index in found)
        advice = f"Choose with {flag(role)}."
        fields = {"role": role, "flag": flag(role), "choices": [columns[index] for index in found]}
        raise Ambiguous(f"{path}: both {both} could be the {role} column.", advice, **fields)
    if not found and (given or required):
        listed = some((quoted(column) for column in columns if column), 20)
        if given:
            text = f"{path} has no column {quoted(given)}, only {listed}.{suggestion(given, columns)}"
            raise MissingColumn(text, column=given)
        hint = " If the rows are already in order, use --no-time." if role == "time" else ""
        advice = f"Name it with {flag(role)}.{hint}"
        raise MissingColumn(f"{path} has no usual {role} column among {listed}.", advice, role=role, flag=flag(role))
    return found[0] if found else None


def natural_key(name: object) -> list[str | tuple[int, str]]:
    """A sort key that puts s2 before s10."""
    return [(len(part), part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]
