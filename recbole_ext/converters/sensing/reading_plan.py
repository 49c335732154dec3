"""How the sensor tables of one data set are read. The plan is stored, so that `recx predict` can follow it."""

import re
import unicodedata
from dataclasses import dataclass, field

from recbole_ext.conditions import Condition
from recbole_ext.converters import names
from recbole_ext.errors import InputError, quoted
from recbole_ext.progress import Progress

_SPELLINGS = {"m/s/s": "m/s2", "ms-2": "m/s2", "m/sec2": "m/s2", "°/s": "deg/s", "dps": "deg/s", "rad/sec": "rad/s"}


@dataclass(frozen=True, kw_only=True)
class ReadingPlan:
    """What was asked for, and what was found in the first table. Later releases may add fields with defaults."""

    columns: dict[str, str] = field(default_factory=dict)  # From role to column. '' is a role that was left out.
    channels: dict[str, str] = field(default_factory=dict)  # From each channel's name to its column.
    unused: list[str] = field(default_factory=list)  # The columns of any table that have no role.
    header: tuple[str, ...] = ()  # The columns of tables that have no header.
    encoding: str = "utf-8"
    time_format: str | None = None
    times: str | None = None  # How the times were read, such as "seconds".
    source_rate: float | None = None  # Rows a second, before resampling.
    subject_from: str | None = None
    where: tuple[Condition, ...] = ()
    skip_bad_rows: bool = False


def unit_of(column: str) -> str | None:
    """The unit in a header's brackets. `Acc X (m/s²)` and `ax [m/s^2]` both give `m/s2`."""
    if not (match := re.search(r"[(\[]([^()\[\]]+)[)\]]", column)):
        return None
    unit = re.sub(r"[\s^*·]", "", unicodedata.normalize("NFKC", match[1]).casefold()).replace("\N{MINUS SIGN}", "-")
    return _SPELLINGS.get(unit, unit)


def check_units(
    ours: ReadingPlan, theirs: ReadingPlan, our_name: object, their_name: object, progress: Progress
) -> None:
    """Refuse headers that name different units for one channel, and warn if only one of them names a unit."""
    doubt = None
    for channel, column in ours.channels.items():
        other = theirs.channels.get(channel, column)
        both = f"{our_name} has the column {quoted(column)}, and {their_name} has {quoted(other)}."
        if (unit := unit_of(column)) != (other_unit := unit_of(other)):
            if unit and other_unit:
                raise InputError(f"{both} These are different units. Convert the values to one unit, and rename them.")
            doubt = doubt or f"{both} Both are taken to be in {unit or other_unit}."
    if doubt:
        progress.warn(doubt)


def check_agreement(
    ours: ReadingPlan, first: ReadingPlan, path: object, first_path: object, progress: Progress
) -> None:
    """Refuse a table that would be read in another way than the first one."""
    for role in ours.columns | first.columns:
        column, other = ours.columns.get(role, ""), first.columns.get(role, "")
        if role == "clock" or names.simplified(column) == names.simplified(other):
            continue
        if not (column and other):
            advice = "" if role in ("time", "label") else f" Add it, or leave it out with --{role} ''."
            raise InputError(f"Only one of {path} and {first_path} has a {role} column.{advice}")
        raise InputError(
            f"The {role} column is {quoted(column)} in {path}, but {quoted(other)} in {first_path}. "
            f"Give it one name and one meaning in all files, or choose with --{role}."
        )
    if ours.times and first.times and ours.times != first.times:
        raise InputError(
            f"The times are {ours.times} in {path}, but {first.times} in {first_path}. "
            "Write them in one way, or say which is right with --time-format."
        )
    check_units(ours, first, path, first_path, progress)
