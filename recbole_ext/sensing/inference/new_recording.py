"""Reads a new recording for a trained model, by the plan that its training data was read with."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from recbole_ext.convert.images import SUFFIXES
from recbole_ext.convert.request import GROUPS, TableFlags
from recbole_ext.convert.sensors.plan import ReadingPlan, check_units, has_channels, is_label, open_sensor_table
from recbole_ext.convert.sensors.side_by_side import sensor_files
from recbole_ext.convert.sensors.table import Readings, SensorTable, spelling_key
from recbole_ext.convert.sensors.windows import Framing, Piece, Recording, Recordings, window_arrays
from recbole_ext.errors import BadArgument, BadFile, Damaged, Mismatch, MissingColumn, quoted, some
from recbole_ext.io import names
from recbole_ext.io.filters import Condition
from recbole_ext.io.table_base import File, Table
from recbole_ext.io.workspace import Workspace
from recbole_ext.progress import Progress
from recbole_ext.sensing.data.samples import Samples


def _stored_plan(stored: dict[str, Any] | None) -> ReadingPlan | None:
    try:
        return pydantic.TypeAdapter(ReadingPlan).validate_python(stored) if stored else None
    except pydantic.ValidationError as error:
        raise Damaged("The record of how the training data was read is damaged.", "Convert it again.") from error


def _header(file: File, plan: ReadingPlan, progress: Progress) -> tuple[str, ...]:
    """The training data's --columns, unless this file has a header. A new recording may lack the label."""
    if not plan.header or not file.is_text:
        return ()
    line = next(line for line in file.top() if line.strip()).strip()
    splits = [line.rstrip(";,").split(separator) for separator in (",", ";", "|", "\t", "::", None)]
    if any(has_channels(fields, list(plan.channels)) for fields in splits):
        return ()
    widths = set(map(len, splits))
    if len(plan.header) in widths:
        return plan.header
    unlabelled = tuple(column for column in plan.header if column != plan.columns.get("label"))
    if len(unlabelled) not in widths:
        raise Mismatch(
            f"{file.path} does not have the training data's {len(plan.header)} columns: {some(plan.header, 20)}. "
            "Name its columns with --columns."
        )
    progress.warn(f"{file.path} has one column fewer than the training data, taken to be the label. See --columns.")
    return unlabelled


def _roles(table: Table, plan: ReadingPlan, flags: TableFlags) -> dict[str, str]:
    """The training data's columns, where this table has them. The others are looked for by their usual names."""
    roles = {
        role: column
        for role in ("time", "label", *GROUPS)
        if (column := plan.columns.get(role)) is not None and (not column or names.named(table.columns, column))
    }
    if "clock" in plan.columns:  # A date and a time of day are found only together, by their names.
        roles.pop("time", None)
    if not roles.get("subject"):  # Even if the training data pooled its wearers, a window holds only one.
        roles.pop("subject", None)
    given = {"time": "" if flags.rate else flags.time, "subject": flags.subject, "label": flags.label}
    return roles | {role: column for role, column in given.items() if column is not None}


def _conditions(table: Table, plan: ReadingPlan, labelled: bool, progress: Progress) -> tuple[Condition, ...]:
    """Conditions on the wearer and the time chose what to train on. Others select the readings, or the classes."""
    roles = ["time", "clock", *GROUPS, *([] if labelled else ["label"])]
    choices = {names.simplified(plan.columns.get(role, "")) for role in roles}
    applied = []
    for condition in plan.where:
        if names.simplified(condition.column) in choices:
            progress.note(f"The training data's condition {condition} is not applied. To apply it, give --where.")
        elif names.named(table.columns, condition.column):
            progress.note(f"Only rows with {condition} are read, as in the training data. --where replaces this.")
            applied.append(condition)
        else:
            progress.warn(f"The training data met {condition}, but {table.path} has no such column. See --where.")
    return tuple(applied)


def _open(path: Path, channels: list[str], plan: ReadingPlan, flags: TableFlags, space: Workspace) -> SensorTable:
    path, *beside = sensor_files(path, space) if path.is_dir() else [path]
    file = File(path, flags.encoding, usual_encoding=plan.encoding)
    file = replace(file, header=tuple(flags.columns) or _header(file, plan, space.progress))
    unassigned = dict.fromkeys(("time", "label", *GROUPS), "")
    table, _ = open_sensor_table(file, unassigned, channels, space, labelled=False, beside=beside)
    roles = _roles(table, plan, flags)
    labelled = flags.label != ""
    where = _conditions(table, plan, labelled, space.progress) if flags.where is None else flags.conditions()
    table, columns = open_sensor_table(file, roles, channels, space, labelled=False, beside=beside)
    if labelled and "label" not in columns.roles:
        listed = some((quoted(column) for column in table.columns if column), 20)
        raise MissingColumn(f"{path} has no label column among {listed}. Name it with --label.", role="label")
    time = table.columns[columns.roles["time"]] if "time" in columns.roles else ""
    same_clock = names.simplified(time) == names.simplified(plan.columns.get("time", ""))
    asked = ReadingPlan(
        columns=roles,
        time_format=flags.time_format or (plan.time_format if same_clock else None),
        where=where,
        skip_bad_rows=flags.skip_bad_rows or plan.skip_bad_rows,
    )
    return SensorTable(table, columns, asked, space)


def _report(path: Path, found: ReadingPlan, plan: ReadingPlan | None, progress: Progress) -> None:
    """Say what was read, and what had to be assumed about the wearer."""
    origins = [f"{role} from {column}" for role, column in found.columns.items() if column]
    times = f" Times are read as {found.times}." if found.times else ""
    label = plan.columns.get("label") if plan else None
    unused = [quoted(column) for column in found.unused if not is_label(column, label)]
    progress.note(
        f"Columns: {', '.join([*origins, 'channels from ' + some(found.channels.values(), 9)])}.{times}"
        + (f" Not used: {some(unused, 20)}." if unused else "")
    )
    if not plan:
        progress.note("This run does not record how its tables were read, so columns are found by their usual names.")
    if "subject" in found.columns:
        return
    if plan and (column := plan.columns.get("subject")):
        progress.warn(f"{path} has no column {quoted(column)}, so it is taken to be of one wearer. See --subject.")
    elif unused and not plan:
        progress.warn(f"{path} is taken to be of one wearer. If one of {some(unused)} names wearers, give --subject.")


def _pieces(
    path: Path, data: Samples, flags: TableFlags, space: Workspace
) -> Iterator[tuple[Readings, dict[str, str], Piece, np.ndarray]]:
    """What `SensorTable.pieces` yields, after the table's readings. The windows do not overlap."""
    progress, (window, width), rate = space.progress, data.shape, data.rate
    if not path.exists() or path.suffix.lower() in SUFFIXES:
        raise BadFile(f"{path} is not a table of sensor readings, which is what this model takes.", path=path)
    if flags.rate is not None and not 1e-5 <= flags.rate <= 1e6:
        raise BadArgument(f"--rate should be a number of rows a second, not {flags.rate}.")
    if flags.rate and (flags.time or flags.time_format):
        raise BadArgument("--rate is for a table without times, so it does not go with --time or --time-format.")
    plan = _stored_plan(data.reading)
    space.summary.spellings |= {("label", spelling_key(name)): name for name in data.classes}
    table = _open(path, data.channels, plan or ReadingPlan(), flags, space)
    if len(found := table.readings.channels) != width:
        raise Mismatch(f"The model takes {width} channels, and {path} has {len(found)}: {some(found, 20)}.")
    if plan:
        check_units(table.plan, plan, path, "the training data", progress)
    _report(path, table.plan, plan, progress)

    row_rate = flags.rate
    if not rate:
        row_rate = 1.0
        progress.warn("The training data has no sampling rate, so the rows are used as they are, without resampling.")
    elif not row_rate and not table.plan.columns.get("time"):
        row_rate = (plan and plan.source_rate) or rate
        say = progress.note if plan and not plan.columns.get("time") else progress.warn
        say(f"No time column is read, so {path} is taken to have {row_rate:g} rows a second. See --time and --rate.")
    piece = None
    for key, piece, rows in table.pieces(Framing(rate or 1.0, window, window, "Give a shorter recording."), row_rate):
        yield table.readings, key, piece, rows
    if piece is None:
        pace = f" at {rate:g} Hz" if rate else ""
        raise space.summary.nothing_left(f"{path} has no unbroken stretch of {window} samples{pace}")
    for reason, count in (+space.summary.dropped).items():
        progress.note(f"{count:,} rows not used: {reason}.")


def read_recording(path: Path, data: Samples, flags: TableFlags, space: Workspace) -> tuple[list[str], np.ndarray]:
    """A name for each window, and x [N, T, C]. `data` is the training data."""
    window_names, parts = [], []
    for readings, key, piece, rows in _pieces(path, data, flags, space):
        for row, time in zip(rows, readings.written_times(rows), strict=True):
            window_names.append(" ".join([*key.values(), time or f"row {row + 1}"]))
        parts.append(piece.x.astype(np.float32))
    return window_names, np.concatenate(parts)


def read_labelled_recording(path: Path, data: Samples, flags: TableFlags, space: Workspace) -> dict[str, np.ndarray]:
    """The arrays that a data set of this table would have. Each window has one label."""
    recordings = (
        Recording(piece.x, piece.starts, readings.labels[piece.label], key)
        for readings, key, piece, _ in _pieces(path, data, flags, space)
    )
    return window_arrays(Recordings(recordings, data.channels or [""] * data.shape[1], data.rate or 1.0), space)


def check_plans(ours: dict[str, Any] | None, trained: dict[str, Any] | None, name: str, progress: Progress) -> None:
    """Refuse a data set whose tables named other units than the training data's did."""
    if (first := _stored_plan(ours)) and (second := _stored_plan(trained)):
        check_units(first, second, name, "the training data", progress)
