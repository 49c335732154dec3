"""The phones of the Heterogeneity Human Activity Recognition set."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from recbole_ext.converters.request import Request
from recbole_ext.converters.sensing.columns import open_sensor_table
from recbole_ext.converters.sensing.downloads import by_name, find, require
from recbole_ext.converters.sensing.reading_plan import ReadingPlan
from recbole_ext.converters.sensing.readings import Readings
from recbole_ext.converters.sensing.recordings import MOTION, MOTION_RATE, Recording, Recordings
from recbole_ext.converters.sensing.streams import NO_LABEL, Framing, Stream, cut
from recbole_ext.converters.table_base import File
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError, quoted

CLASSES = ("sit", "stand", "walk", "stairsup", "stairsdown", "bike")
_FILES = ("Phones_accelerometer.csv", "Phones_gyroscope.csv")
_COLUMNS = {"time": "Creation_Time", "label": "gt", "subject": "User", "position": "", "device": "Device"}


def _model(key: dict[str, str]) -> str:
    """The handsets nexus4_1 and nexus4_2 are one model."""
    return key["device"].rsplit("_", 1)[0]


def _load(path: Path, request: Request, space: Workspace) -> Readings:
    table, columns = open_sensor_table(File(path), _COLUMNS, ["x", "y", "z", "Arrival_Time"], space, labelled=True)
    readings = Readings(table, columns, ReadingPlan(time_format="ns", skip_bad_rows=request.skip_bad_rows), space)
    if unknown := set(readings.labels).difference(CLASSES):
        raise InputError(f"{path} has the activity {quoted(min(unknown))}, which HHAR does not have.")
    return readings


def _stream(readings: Readings, key: dict[str, str]) -> Stream:
    stream, _ = readings.stream(key)
    codes = np.array([*map(CLASSES.index, readings.labels), NO_LABEL])
    return replace(stream, labels=codes[stream.labels])


def _recordings(paths: list[Path], request: Request, space: Workspace) -> Iterator[Recording]:
    acc, gyro = (_load(path, request, space) for path in paths)
    framing = Framing.from_request(request, MOTION_RATE)
    keys, gyro_keys = acc.stream_keys(), gyro.stream_keys()
    without = sorted(set(map(_model, keys)).difference(map(_model, gyro_keys)))
    if without:
        space.progress.warn(f"There are no gyroscope rows for {', '.join(without)}. Those channels are zero there.")
    keys += [key for key in gyro_keys if key not in keys]
    with space.progress.task("Cutting windows", len(keys)) as advance:
        for key in keys:
            streams = [_stream(readings, key) for readings in ([acc] if _model(key) in without else [acc, gyro])]
            # Each handset's clock has its own origin. Arrival times are coarse, but put all handsets in one order.
            order = np.argsort(streams[0].times)
            created, arrived = streams[0].times[order], streams[0].values[order, 3]
            for piece in cut([replace(s, values=s.values[:, :3]) for s in streams], framing, space.summary):
                x = np.pad(piece.x, [(0, 0), (0, 0), (0, len(MOTION) - piece.x.shape[2])])
                times = int(arrived[created.searchsorted(piece.times[0])]) + (piece.times - piece.times[0]) // 10**6
                groups = {"subject": key["subject"], "device": _model(key)}
                yield Recording(x, piece.starts, CLASSES[piece.label], groups, times)
            advance(1)
    acc.close()
    gyro.close()


def read(request: Request, space: Workspace) -> Recordings:
    found = by_name(find(request.sources, "|".join(_FILES), space, inner=r"Activity.*recognition.*exp\.zip"))
    paths = require(found, _FILES, "HHAR")
    return Recordings(_recordings(paths, request, space), MOTION, MOTION_RATE, {"label": CLASSES})
