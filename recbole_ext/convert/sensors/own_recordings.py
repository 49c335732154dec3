"""The `sensors` format: the user's own tables of sensor readings."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from recbole_ext.convert.request import Request
from recbole_ext.convert.sensors.plan import ReadingPlan, check_agreement, motion_name, open_sensor_table
from recbole_ext.convert.sensors.side_by_side import by_recording
from recbole_ext.convert.sensors.table import SensorTable
from recbole_ext.convert.sensors.windows import SECOND, Framing, Recording, Recordings
from recbole_ext.errors import Ambiguous, BadArgument, Mismatch, NoData, quoted, some
from recbole_ext.io.filters import Condition
from recbole_ext.io.folders import expand
from recbole_ext.io.names import natural_key
from recbole_ext.io.table_base import File
from recbole_ext.io.workspace import Workspace

_EARLIEST_DATE = 6 * 10**8 * SECOND  # Later times are dates. Earlier ones count from when a logger started.
_RATE_TOLERANCE = 0.1
_Span = tuple[int, int, Path]  # The first and the last time of some windows, and their file.


def _asked(request: Request) -> ReadingPlan:
    if request.columns.get("label") == "":
        raise BadArgument("A data set needs labels, so --label cannot be empty.")
    if request.columns.get("time") == "" and not request.rate:
        raise BadArgument("Without times, say how many rows make a second with --rate.")
    if request.subject_from and "subject" in request.columns:
        raise BadArgument("Give either --subject or --subject-from, not both.")
    return ReadingPlan(
        columns=request.columns | ({"subject": ""} if request.subject_from else {}),
        header=request.header,
        encoding=request.encoding,
        time_format=request.time_format,
        subject_from=request.subject_from,
        where=request.where,
        skip_bad_rows=request.skip_bad_rows,
    )


def _open(paths: Sequence[Path], channels: Sequence[str], asked: ReadingPlan, space: Workspace) -> SensorTable:
    file = File(paths[0], asked.encoding, asked.header)
    table, columns = open_sensor_table(file, asked.columns, channels, space, labelled=True, beside=paths[1:])
    if columns.numeric_only:  # A column that selects rows, such as a sensor's number, is not a reading.
        tested = {condition.column.casefold() for condition in asked.where if condition.operator == "="}
        columns = replace(columns, channels={k: i for k, i in columns.channels.items() if k.casefold() not in tested})
    return SensorTable(table, columns, asked, space)


def _subject(path: Path, subject_from: str | None) -> dict[str, str]:
    if not subject_from:
        return {}
    name = path.resolve().parent.name if subject_from == "folder" else Path(path.name.removesuffix(".gz")).stem
    return {"subject": unicodedata.normalize("NFC", name)}


def _warn_of_pooling(files: int, subjects: set[str], request: Request, space: Workspace) -> None:
    if files > 1 and not subjects and "subject" not in request.columns:
        space.progress.warn(
            f"The {files:,} files have no subject column, so their wearers are pooled, and clients will not be people. "
            "Give --subject COLUMN, --subject-from file or --subject-from folder; or --subject '' if that is intended."
        )
    elif files > 1 and request.subject_from and len(subjects) == 1:
        space.progress.warn(f"With --subject-from {request.subject_from}, all files are of {quoted(min(subjects))}.")


def _refuse_simultaneous(spans: Mapping[Any, list[_Span]]) -> None:
    """One sensor of one wearer cannot have two recordings of the same time. The keys are a label and a stream."""
    for own in spans.values():
        for (start, end, path), (later, last, other) in itertools.pairwise(sorted(own)):
            if other != path and 2 * (min(end, last) - later) > min(end - start, last - later):
                raise Ambiguous(
                    f"{path} and {other} cover the same time, with the same label and wearer.",
                    "If they are two sensors, name the files after those, as in acc.csv and gyro.csv. If they are two "
                    "wearers, give --subject-from. If one is a copy, leave it out.",
                    flag="--subject-from",
                    choices=["file" if path.parent == other.parent else "folder"],
                )


def read(request: Request, space: Workspace) -> Recordings:
    asked = _asked(request)
    paths = [path for source in request.sources for path in sorted(expand([source], space), key=natural_key)]
    if not paths:
        raise NoData("There is no table among the sources.")
    files = {group[0]: group for group in by_recording(paths)}
    if joined := next((group for group in files.values() if len(group) > 1), None):
        space.progress.note(f"Files such as {' and '.join(path.name for path in joined)} are joined by their times.")
    paths = list(files)
    first = _open(files[paths[0]], request.channels, asked, space)
    channels = first.readings.channels
    space.summary.columns = {role: column for role, column in first.plan.columns.items() if column}
    if request.subject_from:
        space.summary.columns["subject"] = f"the {request.subject_from}'s name"

    opened = [first]

    def later(path: Path) -> SensorTable:
        table = _open(files[path], channels, asked, space)
        check_agreement(table.plan, replace(first.plan, times=opened[-1].plan.times), path, paths[0], space.progress)
        if not request.channels and (more := [quoted(name) for name in table.plan.unused if motion_name(name)]):
            raise Mismatch(f"{path} has {some(more)}, and {paths[0]} does not. Choose with --channels.")
        return table

    # --where may leave nothing of the first tables, and then a later one has to give the rate.
    rest = map(later, paths[1:])
    while not (source_rate := opened[-1].native_rate() if "time" in space.summary.columns else request.rate):
        if not (following := next(rest, None)):
            break
        opened.append(following)
    if not (rate := request.rate or source_rate):
        raise space.summary.nothing_left(f"{paths[0]} has too few rows to tell their rate")
    framing = Framing.from_request(request, rate)
    implied = [
        *(("time", "clock") if "clock" in first.plan.columns else ()),
        *(["subject"] if request.subject_from else ()),
    ]
    columns = {role: column for role, column in first.plan.columns.items() if role not in implied}
    space.summary.decided |= {"columns": columns, "channels": channels, "rate": rate}
    reading = asdict(replace(first.plan, source_rate=source_rate, times=opened[-1].plan.times))

    def recordings() -> Iterator[Recording]:
        subjects, spans = set[str](), defaultdict[Any, list[_Span]](list)
        absent: dict[Condition, set[str]] = {c: set(c.values) for c in request.where if c.operator in ("=", "!=")}
        other_rates = []
        for path, table in zip(paths, itertools.chain(opened, rest), strict=True):
            if not request.rate and abs((own := table.native_rate() or rate) / rate - 1) > _RATE_TOLERANCE:
                other_rates.append(f"{path} ({own:g} Hz)")
            subject = _subject(path, request.subject_from)
            for key, piece, _ in table.pieces(framing):
                times = piece.times if piece.times[0] > _EARLIEST_DATE else None
                yield Recording(piece.x, piece.starts, table.readings.labels[piece.label], subject | key, times)
                if times is not None:
                    spans[table.readings.labels[piece.label], *(subject | key).values()].append(
                        (times[0], times[-1], path)
                    )
            subjects.update(filter(None, ((subject | key).get("subject") for key in table.readings.stream_keys())))
            absent = {
                condition: values - table.readings.named_values[condition] for condition, values in absent.items()
            }
            reading["unused"] = list(dict.fromkeys([*reading["unused"], *table.plan.unused]))
            table.readings.close()
        if other_rates:
            space.progress.warn(f"Resampled to the first table's {rate:g} Hz: {some(other_rates)}. See --rate.")
        _refuse_simultaneous(spans)
        _warn_of_pooling(len(paths), subjects, request, space)
        for condition, values in absent.items():
            if values:
                space.progress.warn(
                    f"--where {quoted(str(condition))}: no row has {some(map(quoted, sorted(values)))}."
                )

    return Recordings(recordings(), channels, rate, details={"reading": reading})
