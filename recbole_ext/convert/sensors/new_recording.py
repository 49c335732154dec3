"""Reads a new recording for a trained model, by the plan that its training data was read with."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from recbole_ext.convert.images import SUFFIXES, list_files, read_image
from recbole_ext.convert.request import GROUPS
from recbole_ext.convert.sensors.plan import ReadingPlan, check_units, has_channels, is_label, open_sensor_table
from recbole_ext.convert.sensors.readings import Readings
from recbole_ext.convert.sensors.table import SensorTable
from recbole_ext.convert.sensors.windows import Framing, Piece, Recording, Recordings, check_size, window_arrays
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.io import names
from recbole_ext.io.filters import Condition
from recbole_ext.io.lines import read_blocks
from recbole_ext.io.table_base import File, Table
from recbole_ext.io.workspace import Workspace, temporary_workspace
from recbole_ext.progress import Progress

_NOT_TEXT = (".parquet", ".pq", ".xlsx", ".xlsm")  # Only text files have lines whose fields can be counted.


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The flags of `recx predict` and `recx personalize` for a table that differs from the training data's."""

    encoding: str | None = None
    time: str | None = None
    subject: str | None = None
    label: str | None = ""  # '' reads no labels. None reads the training data's column, or one with a usual name.
    header: tuple[str, ...] = ()
    time_format: str | None = None
    rate: float | None = None
    where: tuple[Condition, ...] | None = None
    skip_bad_rows: bool = False


def _stored_plan(stored: dict[str, Any] | None, progress: Progress) -> ReadingPlan | None:
    try:
        return pydantic.TypeAdapter(ReadingPlan).validate_python(stored) if stored else None
    except pydantic.ValidationError:
        progress.warn("The record of how the training data was read is damaged, so it is not followed.")
        return None


def _encoding(path: Path, plan: ReadingPlan) -> str:
    """UTF-8 if the file is that, which text in another encoding hardly ever is. Otherwise the training data's."""
    if plan.encoding != "utf-8" and path.suffix.lower() not in _NOT_TEXT:
        try:
            for _ in read_blocks(path, "utf-8", ""):
                pass
        except InputError:
            return plan.encoding
    return "utf-8"


def _header(file: File, plan: ReadingPlan, progress: Progress) -> tuple[str, ...]:
    """The training data's --columns, unless this file has a header. A new recording may lack the label."""
    if not plan.header or file.path.suffix.lower() in _NOT_TEXT:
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
        raise InputError(
            f"{file.path} does not have the training data's {len(plan.header)} columns: {some(plan.header, 20)}. "
            "Name its columns with --columns."
        )
    progress.warn(f"{file.path} has one column fewer than the training data, taken to be the label. See --columns.")
    return unlabelled


def _roles(table: Table, plan: ReadingPlan, overrides: Overrides) -> dict[str, str]:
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
    given = {"time": "" if overrides.rate else overrides.time, "subject": overrides.subject, "label": overrides.label}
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


def _open(path: Path, channels: list[str], plan: ReadingPlan, overrides: Overrides, space: Workspace) -> SensorTable:
    file = File(path, overrides.encoding or _encoding(path, plan))
    file = replace(file, header=overrides.header or _header(file, plan, space.progress))
    unassigned = dict.fromkeys(("time", "label", *GROUPS), "")
    table, _ = open_sensor_table(file, unassigned, channels, space, labelled=False)
    roles = _roles(table, plan, overrides)
    labelled = overrides.label != ""
    where = _conditions(table, plan, labelled, space.progress) if overrides.where is None else overrides.where
    table, columns = open_sensor_table(file, roles, channels, space, labelled=False)
    if labelled and "label" not in columns.roles:
        listed = some((quoted(column) for column in table.columns if column), 20)
        raise InputError(f"{path} has no label column among {listed}. Name it with --label.")
    time = table.columns[columns.roles["time"]] if "time" in columns.roles else ""
    same_clock = names.simplified(time) == names.simplified(plan.columns.get("time", ""))
    asked = ReadingPlan(
        columns=roles,
        time_format=overrides.time_format or (plan.time_format if same_clock else None),
        where=where,
        skip_bad_rows=overrides.skip_bad_rows or plan.skip_bad_rows,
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
    path: Path,
    shape: tuple[int, ...],
    channels: list[str],
    rate: float | None,
    stored_plan: dict[str, Any] | None,
    overrides: Overrides,
    space: Workspace,
) -> Iterator[tuple[Readings, dict[str, str], Piece, np.ndarray]]:
    """What `SensorTable.pieces` yields, after the table's readings. The windows do not overlap."""
    progress, (window, width) = space.progress, shape
    if overrides.rate and (overrides.time or overrides.time_format):
        raise InputError("--rate is for a table without times, so it does not go with --time or --time-format.")
    plan = _stored_plan(stored_plan, progress)
    table = _open(path, channels, plan or ReadingPlan(), overrides, space)
    if len(found := table.readings.channels) != width:
        raise InputError(f"The model takes {width} channels, and {path} has {len(found)}: {some(found, 20)}.")
    if plan:
        check_units(table.plan, plan, path, "the training data", progress)
    _report(path, table.plan, plan, progress)

    row_rate = overrides.rate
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


def read_recording(
    path: Path,
    shape: tuple[int, ...],
    channels: list[str],
    rate: float | None,
    stored_plan: dict[str, Any] | None,
    overrides: Overrides,
    space: Workspace,
) -> tuple[list[str], np.ndarray]:
    """A name for each window, and x [N, *shape]. `channels`, `rate` and `stored_plan` are the training data's."""
    window_names, parts = [], []
    for readings, key, piece, rows in _pieces(path, shape, channels, rate, stored_plan, overrides, space):
        for row, time in zip(rows, readings.written_times(rows), strict=True):
            window_names.append(" ".join([*key.values(), time or f"row {row + 1}"]))
        parts.append(piece.x.astype(np.float32))
    return window_names, np.concatenate(parts)


def read_labelled_recording(
    path: Path,
    shape: tuple[int, ...],
    channels: list[str],
    rate: float | None,
    stored_plan: dict[str, Any] | None,
    overrides: Overrides,
    space: Workspace,
) -> dict[str, np.ndarray]:
    """The arrays that a data set of this table would have. Each window has one label."""
    recordings = (
        Recording(piece.x, piece.starts, readings.labels[piece.label], key)
        for readings, key, piece, _ in _pieces(path, shape, channels, rate, stored_plan, overrides, space)
    )
    return window_arrays(Recordings(recordings, channels or [""] * shape[1], rate or 1.0), space)


def check_plans(ours: dict[str, Any] | None, trained: dict[str, Any] | None, name: str, progress: Progress) -> None:
    """Refuse a data set whose tables named other units than the training data's did."""
    if (first := _stored_plan(ours, progress)) and (second := _stored_plan(trained, progress)):
        check_units(first, second, name, "the training data", progress)


def _images(path: Path, shape: tuple[int, ...], space: Workspace) -> tuple[list[str], np.ndarray]:
    files = list_files(path, space)
    names = {file: name.as_posix() for file, name in files.items() if file == path or file.suffix.lower() in SUFFIXES}
    if not names:
        raise InputError(f"{path} holds no image. These kinds are read: {', '.join(SUFFIXES)}.")
    if len(names) < len(files):
        others = some(quoted(name.as_posix()) for file, name in files.items() if file not in names)
        space.progress.warn(f"Skipped these files, which are not a known kind of image: {others}.")
    check_size(len(names) * math.prod(shape), "Give fewer images at a time.")
    return list(names.values()), np.stack([read_image(file, shape) for file in names])


@contextmanager
def workspace_for(path: Path, shape: tuple[int, ...], progress: Progress) -> Iterator[Workspace]:
    """A temporary workspace, if `path` can hold samples of this shape."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if len(shape) == 2 and (not path.is_file() or path.suffix.lower() in SUFFIXES):
        raise InputError(f"{path} is not a table of sensor readings, which is what this model takes.")
    with temporary_workspace(progress) as space:
        yield space


def read_unlabelled(
    path: Path,
    shape: tuple[int, ...],
    channels: list[str],
    rate: float | None,
    overrides: Overrides,
    progress: Progress,
    plan: dict[str, Any] | None = None,
) -> tuple[list[str], np.ndarray]:
    """A name for each sample, and x [N, *shape]: float32 for a shape (T, C), uint8 for (H, W, 1 or 3).

    A window is named by its subject, position and device, if the table has them, and by its first row's time or number.
    """
    with workspace_for(path, shape, progress) as space:
        if len(shape) == 3:
            return _images(path, shape, space)
        return read_recording(path, shape, channels, rate, plan, overrides, space)
