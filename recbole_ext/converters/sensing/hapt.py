"""The six basic activities of Human Activities and Postural Transitions."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.constants import g

from recbole_ext.converters.request import Request
from recbole_ext.converters.sensing.downloads import by_name, find, read_numbers, require
from recbole_ext.converters.sensing.recordings import MOTION, MOTION_RATE, Recording, Recordings
from recbole_ext.converters.sensing.streams import NO_LABEL, Framing, Stream, cut
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

_CLASSES = ("walking", "stairs_up", "stairs_down", "sitting", "standing", "lying")
_SIGNAL = r"(?:acc|gyro)_(exp(\d+)_user(\d+)\.txt)"


def _recordings(files: dict[str, Path], framing: Framing, space: Workspace) -> Iterator[Recording]:
    segments = read_numbers(files["labels.txt"], 5, None).astype(np.int64)
    experiments = {(int(m[2]), int(m[3]), m[1]) for name in files if (m := re.fullmatch(_SIGNAL, name))}
    for experiment, user, ending in sorted(experiments):
        pair = f"acc_{ending}", f"gyro_{ending}"
        acc, gyro = (read_numbers(path, 3, None) for path in require(files, pair, "HAPT"))
        if len(acc) != len(gyro):
            raise InputError(f"{pair[0]} has {len(acc):,} rows and {pair[1]} {len(gyro):,}. One is cut short.")
        space.summary.sources += pair
        own = segments[segments[:, 0] == experiment]
        numbers = np.full(len(acc), NO_LABEL)  # Segment numbers keep two segments of one activity apart.
        for number, (first, last) in enumerate(own[:, 3:]):
            if not 1 <= first <= last <= len(acc):
                raise InputError(f"labels.txt names rows {first} to {last} of {pair[0]}, which has {len(acc):,}.")
            numbers[first - 1 : last] = number
        transition = np.isin(numbers, np.flatnonzero(~np.isin(own[:, 2] - 1, range(len(_CLASSES)))))
        space.summary.dropped["postural transition"] += 2 * int(transition.sum())
        times = framing.times(np.arange(len(acc)))
        streams = [Stream(times, values, numbers)[~transition] for values in (acc * g, gyro)]
        for piece in cut(streams, framing, space.summary):
            groups = {"subject": str(user), "position": "waist"}
            yield Recording(piece.x, piece.starts, _CLASSES[own[piece.label, 2] - 1], groups)


def read(request: Request, space: Workspace) -> Recordings:
    files = by_name(find(request.sources, rf"{_SIGNAL}|labels\.txt", space, inner=r"HAPT.*\.zip"))
    if "labels.txt" not in files or len(files) == 1:
        raise InputError("The sources need HAPT's RawData folder: labels.txt and files such as acc_exp01_user01.txt.")
    items = _recordings(files, Framing.from_request(request, MOTION_RATE, overlap=0), space)
    return Recordings(items, MOTION, MOTION_RATE, {"label": _CLASSES})
