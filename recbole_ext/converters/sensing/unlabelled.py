"""New samples for a trained model, from a sensor table or from images."""

import math
import tempfile
from pathlib import Path

import numpy as np

from recbole_ext.converters.sensing.columns import open_sensor_table
from recbole_ext.converters.sensing.images import SUFFIXES, list_files, read_image
from recbole_ext.converters.sensing.own_table import SensorTable
from recbole_ext.converters.sensing.recordings import check_size
from recbole_ext.converters.sensing.streams import Framing
from recbole_ext.converters.table_base import File
from recbole_ext.converters.workspace import Workspace, workspace
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import Progress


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


def _windows(
    file: File, shape: tuple[int, ...], channels: list[str], rate: float | None, space: Workspace
) -> tuple[list[str], np.ndarray]:
    if not file.path.is_file() or file.path.suffix.lower() in SUFFIXES:
        raise InputError(f"{file.path} is not a table of sensor readings, which is what this model takes.")
    window, width = shape
    table, columns = open_sensor_table(file, {"label": ""}, channels, space, labelled=False)
    opened = SensorTable(table, columns, None, False, space)
    found = opened.readings.channels
    if len(found) != width:
        raise InputError(f"The model takes {width} channels, and {file.path} has {len(found)}: {some(found, 20)}.")
    names, parts = [], []
    for key, piece, rows in opened.pieces(Framing(rate or 1.0, window, window), by_time=bool(rate)):
        for row, time in zip(rows, opened.readings.written_times(rows), strict=True):
            names.append(" ".join([*key.values(), time or f"row {row + 1}"]))
        parts.append(piece.x.astype(np.float32))
    if not parts:
        pace = f" at {rate:g} Hz" if rate else ""
        raise space.summary.nothing_left(f"{file.path} has no unbroken stretch of {window} samples{pace}")
    for reason, count in (+space.summary.dropped).items():
        space.progress.note(f"{count:,} rows not used: {reason}.")
    return names, np.concatenate(parts)


def read_unlabelled(
    path: Path, shape: tuple[int, ...], channels: list[str], rate: float | None, encoding: str, progress: Progress
) -> tuple[list[str], np.ndarray]:
    """A name for each sample, and x [N, *shape]: float32 for a shape (T, C), uint8 for (H, W, 1 or 3).

    A window is named by its subject, position and device, if the table has them, and by its first row's time or number.
    """
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    with tempfile.TemporaryDirectory() as folder, workspace(Path(folder, "scratch"), progress) as space:
        if len(shape) == 3:
            return _images(path, shape, space)
        return _windows(File(path, encoding), shape, channels, rate, space)
