"""Decides how a sensor table is read: its time, label, group and channel columns, and their units.

The plan is stored, so that `recx predict` can follow it.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from recbole_ext.convert.request import GROUPS
from recbole_ext.convert.sensors.side_by_side import SideBySide
from recbole_ext.convert.sensors.windows import MOTION
from recbole_ext.errors import (
    Ambiguous,
    BadFile,
    Mismatch,
    MissingColumn,
    OverLimit,
    quoted,
    some,
    suggestion,
)
from recbole_ext.io import names
from recbole_ext.io.filters import Condition
from recbole_ext.io.table_base import File, Table
from recbole_ext.io.tables import open_table
from recbole_ext.io.workspace import Workspace
from recbole_ext.progress import Progress

MAX_CHANNELS = 256
_USUAL = {
    "time": [
        "timestamp timestamps timestampms timestampus timestampns",
        "times timesec timems timeus timens creationtime attrtime unixtime epoch epochms",
        "datetime time date",
        "secondselapsed elapsed elapseds seconds millis t ts",
    ],
    "label": ["label", "activity activityname activitylabel", "class gt activityid target gesture"],
    "subject": ["subject subjectid", "user userid participant participantid person personid proband"],
    "position": ["position bodyposition", "placement bodypart"],
    "device": ["device deviceid", "model phone"],
}
_COUNTERS = ("", "id", "index", "idx", "row", "sample", "unnamed0", "arrivaltime", "trial", "session", "recording")
_CLOCK = re.compile(r"time|date|clock|epoch|elapsed|.*(timestamp|time(fine|s|ms|us|ns)?$)")
_SENSORS = {"acc": "a|acc|accel|acceleration|accelerometer", "gyro": "g|gyr|gyro|gyroscope"}
_SPELLINGS = {"m/s/s": "m/s2", "ms-2": "m/s2", "m/sec2": "m/s2", "°/s": "deg/s", "dps": "deg/s", "rad/sec": "rad/s"}


@dataclass(frozen=True)
class Columns:
    """The index of the column that holds each role and each channel."""

    roles: dict[str, int]  # The keys may be time, clock (the time of day beside a date), label and those in GROUPS.
    channels: dict[str, int]
    numeric_only: bool = False  # The channels are only candidates, and those that do not hold numbers are left out.


def motion_name(column: str) -> str | None:
    """`Accel X (m/s²)`, `ax` and `x_acc` are all `acc_x`."""
    simple = names.simplified(re.sub(r"\(.*\)|\[.*\]", "", column))
    for sensor, words in _SENSORS.items():
        if match := re.fullmatch(f"(?:{words})([xyz])(?:axis)?|([xyz])(?:axis)?(?:{words})", simple):
            return f"{sensor}_{match[1] or match[2]}"
    return None


def _channel(columns: Sequence[str], name: str) -> list[int]:
    usual = motion_name(name)
    alike = (index for index, column in enumerate(columns) if usual and motion_name(column) == usual)
    return names.named(columns, name) or list(alike)


def _header_score(given: dict[str, str], channels: Sequence[str], row: list[str]) -> int:
    """How much a row looks like the header."""
    roles = names.roles_found(_USUAL, given, row, _USUAL)
    return roles + sum(bool(_channel(row, name)) for name in channels or MOTION)


def _has_times(given: dict[str, str], row: list[str]) -> bool:
    return bool(names.matches(row, "time", given.get("time"), _USUAL))


def _named_channels(table: Table, channels: Sequence[str]) -> dict[str, int]:
    found = {}
    for name in channels:
        indices = _channel(table.columns, name)
        if not indices:
            listed = some(map(quoted, table.columns), 20)
            hint = suggestion(name, table.columns)
            raise MissingColumn(
                f"{table.path} has no column for the channel {quoted(name)}, only {listed}.{hint}", column=name
            )
        if len(indices) > 1:
            both = " and ".join(quoted(table.columns[index]) for index in indices[:2])
            raise Ambiguous(f"{table.path}: both {both} could be the channel {quoted(name)}. Rename one.")
        found[name] = indices[0]
    return found


def has_channels(columns: Sequence[str], channels: Sequence[str]) -> bool:
    return all(_channel(columns, name) for name in channels)


def is_label(column: str, given: str | None) -> bool:
    return bool(names.matches([column], "label", given, _USUAL))


def _refuse_two(table: Table, columns: Sequence[str], role: str, given: str | None) -> None:
    if len(found := names.matches(columns, role, given, _USUAL)) > 1:
        both = " and ".join(quoted(columns[index]) for index in found)
        raise Ambiguous(f"{table.path}: both {both} could be the {role} column. Rename one.")


def _side_by_side(files: list[File], given: dict[str, str], space: Workspace) -> Table:
    parts = [
        open_sensor_table(file, {"time": given["time"]} if given.get("time") else {}, (), space, labelled=False)
        for file in files
    ]
    return SideBySide([(table, found.roles, found.channels.values()) for table, found in parts], space)


def open_sensor_table(
    file: File,
    given: dict[str, str],
    channels: Sequence[str],
    space: Workspace,
    *,
    labelled: bool,
    beside: Sequence[Path] = (),
) -> tuple[Table, Columns]:
    """`given` maps roles to columns ('' omits one). `channels` defaults to MOTION, or else to the unused columns.

    `beside` are the files of the other sensors of the same recording.
    """
    if beside:
        table = _side_by_side([file, *(replace(file, path=path) for path in beside)], given, space)
    else:
        table = open_table(file, partial(_header_score, given, channels), space, partial(_has_times, given))
    header, roles = table.columns, {}
    if labelled and not file.header and any(re.fullmatch(r"-?\d+[.,]\d+", column) for column in header):
        raise BadFile(
            f"{table.path} seems to have no header. Name its columns, as in --columns time,x,y,z,label.",
            path=table.path,
        )
    chosen = _named_channels(table, channels or [name for name in MOTION if name in map(motion_name, header)])
    free = ["" if index in chosen.values() else column for index, column in enumerate(header)]
    if (clock := names.clock_column(free, given, _USUAL)) is not None:
        roles["clock"], given = clock, given | {"time": "date"}
    for role in ("time", "label", *GROUPS):
        if given.get(role) != "":
            required = labelled and role not in GROUPS
            if not labelled and role in ("position", "device"):  # `recx predict` has no flags for these.
                _refuse_two(table, free, role, given.get(role))
            index = names.pick(table.path, free, role, given.get(role), required=required, usual=_USUAL)
            if index is not None:
                roles[role], free[index] = index, ""
    numeric_only = not chosen
    if numeric_only:
        others = {*_COUNTERS, *(name for groups in _USUAL.values() for group in groups for name in group.split())}
        others.update(map(names.simplified, space.partitions.get(file.path, ())))  # Constant within a file.
        rest = [
            column for column in free if (name := names.simplified(column)) not in others and not _CLOCK.match(name)
        ]
        chosen = _named_channels(table, rest[: MAX_CHANNELS + 1])
    if len(chosen) > MAX_CHANNELS:
        raise OverLimit(
            f"{table.path} has more than the limit of {MAX_CHANNELS} channels. A row is one time step.",
            limit=MAX_CHANNELS,
        )
    return table, Columns(roles, chosen, numeric_only)


@dataclass(frozen=True, kw_only=True)
class ReadingPlan:
    """What was asked for, and what was found in the first table. Later releases may add fields with defaults."""

    columns: dict[str, str] = field(default_factory=dict)  # From role to column. '' is a role that was left out.
    channels: dict[str, str] = field(default_factory=dict)  # From each channel's name to its column.
    unused: list[str] = field(default_factory=list)  # The columns of any table that have no role.
    header: tuple[str, ...] = ()  # The columns of tables that have no header.
    encoding: str | None = None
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
    warning = None
    for channel, column in ours.channels.items():
        other = theirs.channels.get(channel, column)
        both = f"{our_name} has the column {quoted(column)}, and {their_name} has {quoted(other)}."
        if (unit := unit_of(column)) != (other_unit := unit_of(other)):
            if unit and other_unit:
                raise Mismatch(f"{both} These are different units. Convert the values to one unit, and rename them.")
            warning = warning or f"{both} Both are taken to be in {unit or other_unit}."
    if warning:
        progress.warn(warning)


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
            raise Mismatch(f"Only one of {path} and {first_path} has a {role} column.{advice}")
        raise Mismatch(
            f"The {role} column is {quoted(column)} in {path}, but {quoted(other)} in {first_path}. "
            f"Give it one name and one meaning in all files, or choose with --{role}."
        )
    if ours.times and first.times and ours.times != first.times:
        raise Mismatch(
            f"The times are {ours.times} in {path}, but {first.times} in {first_path}. "
            "Write them in one way, or say which is right with --time-format."
        )
    check_units(ours, first, path, first_path, progress)
