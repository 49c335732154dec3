"""Daily and Sports Activities. Its segments are not always contiguous, so each is one window."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recbole_ext.converters.request import WINDOW, Request
from recbole_ext.converters.sensing.downloads import by_name, find, read_numbers
from recbole_ext.converters.sensing.recordings import MOTION, Recording, Recordings
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

_CLASSES = (
    *("sitting", "standing", "lying", "lying_right", "stairs_up", "stairs_down", "elevator_standing"),
    *("elevator_moving", "walking", "treadmill_flat", "treadmill_inclined", "running", "stepper", "cross_trainer"),
    *("cycling_horizontal", "cycling_vertical", "rowing", "jumping", "basketball"),
)
_POSITIONS = ("torso", "right_arm", "left_arm", "right_leg", "left_leg")
_RATE, _ROWS, _UNIT = 25.0, 125, 9  # A unit's columns are its accelerometer, gyroscope and magnetometer.


def _segment(path: Path) -> np.ndarray:
    """[positions, WINDOW, 6]. The last reading is repeated to fill the window."""
    rows = read_numbers(path, len(_POSITIONS) * _UNIT, ",")
    if len(rows) != _ROWS:
        raise InputError(f"{path} has {len(rows):,} rows, not {_ROWS}.")
    padded = np.pad(rows, [(0, WINDOW - _ROWS), (0, 0)], mode="edge")
    return padded.reshape(WINDOW, -1, _UNIT)[..., : len(MOTION)].transpose(1, 0, 2)


def _recordings(sessions: dict[tuple[int, int], list[Path]], space: Workspace) -> Iterator[Recording]:
    with space.progress.task("Reading segments", len(sessions)) as advance:
        for (activity, subject), paths in sorted(sessions.items()):
            segments = sorted((int(path.stem[1:]), path) for path in by_name(paths).values())
            windows = np.stack([_segment(path) for _, path in segments], axis=1)
            starts = np.array([number - segments[0][0] for number, _ in segments]) * WINDOW
            space.summary.sources.append(f"a{activity:02}/p{subject}")
            space.summary.kept += _ROWS * len(segments)
            for position, x in zip(_POSITIONS, windows, strict=True):
                yield Recording(x, starts, _CLASSES[activity - 1], {"subject": str(subject), "position": position})
            advance(1)


def read(request: Request, space: Workspace) -> Recordings:
    sessions = defaultdict(list)
    for path in find(request.sources, r"s\d+\.txt", space, inner=r"data\.zip"):
        match = re.fullmatch(r"a(\d+)/p(\d+)", "/".join(path.absolute().parts[-3:-1]), re.IGNORECASE)
        if not match or not 1 <= int(match[1]) <= len(_CLASSES):
            raise InputError(f"{path} is in no folder such as a01/p1, so its activity and subject are unknown.")
        sessions[int(match[1]), int(match[2])].append(path)
    if not sessions:
        raise InputError("No DSADS file, such as data/a01/p1/s01.txt, is among the sources.")
    return Recordings(_recordings(sessions, space), MOTION, _RATE, {"label": _CLASSES, "position": _POSITIONS})
