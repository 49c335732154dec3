"""The RealWorld (2016) activity recognition data set, with sensors at seven body positions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recbole_ext.converters.archives import expand
from recbole_ext.converters.request import Request
from recbole_ext.converters.sensing.downloads import find, read_numbers
from recbole_ext.converters.sensing.recordings import MOTION, MOTION_RATE, Recording, Recordings
from recbole_ext.converters.sensing.streams import Framing, Stream, cut
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

CLASSES = ("climbingdown", "climbingup", "running", "sitting", "standing", "walking", "lying", "jumping")
POSITIONS = ("chest", "forearm", "head", "shin", "thigh", "upperarm", "waist")
_STEM = rf"(acc|gyr|gyroscope)_({'|'.join(CLASSES)})(?:_\d)?_"
_ZIP = rf"{_STEM}csv\.zip"
_CSV = rf"{_STEM}({'|'.join(POSITIONS)})\.csv"
_HEADER = "id,attr_time,attr_x,attr_y,attr_z"


def _by_session(sources: tuple[Path, ...], space: Workspace) -> dict[tuple[int, str], list[Path]]:
    """The zips and loose tables of each subject and activity."""
    sessions = defaultdict(list)
    for source in sources:
        is_inner = source.is_file() and re.fullmatch(_ZIP, source.name, re.IGNORECASE)
        for path in [source] if is_inner else find([source], f"{_ZIP}|{_CSV}", space):
            inside = path.relative_to(space.folder) if path.is_relative_to(space.folder) else path
            subjects = re.findall(r"proband(\d+)", f"{source.absolute()}/{inside}", re.IGNORECASE)
            if not subjects:
                raise InputError(f"{path.name} is in no folder such as proband1, so its subject is unknown.")
            sessions[int(subjects[-1]), path.name.lower().split("_")[1]].append(path)
    if not sessions:
        raise InputError("No RealWorld file, such as proband1/data/acc_walking_csv.zip, is among the sources.")
    return sessions


def _stream(paths: list[Path], request: Request, space: Workspace) -> Stream:
    """The parts of a session are joined: their times tell them apart."""
    parts = [read_numbers(path, 5, ",", _HEADER, space.summary if request.skip_bad_rows else None) for path in paths]
    rows = np.concatenate([np.empty((0, 5)), *parts])
    return Stream(rows[:, 1].astype(np.int64) * 10**6, rows[:, 2:], np.zeros(len(rows), np.int8))


def _recordings(sessions: dict[tuple[int, str], list[Path]], request: Request, space: Workspace) -> Iterator[Recording]:
    framing = Framing.from_request(request, MOTION_RATE)
    with space.progress.task("Cutting windows", len(sessions)) as advance:
        for (subject, activity), paths in sorted(sessions.items()):
            space.summary.sources += [f"proband{subject}/{path.name}" for path in paths]
            tables = find(expand(paths, space), _CSV, space)  # Unpacks twice, as some zips hold zips.
            for position in POSITIONS:
                here = [path for path in tables if path.name.lower().endswith(f"_{position}.csv")]
                sensors = [[path for path in here if path.name.lower().startswith(s)] for s in ("acc", "gyr")]
                for piece in cut([_stream(own, request, space) for own in sensors], framing, space.summary):
                    groups = {"subject": str(subject), "position": position}
                    yield Recording(piece.x, piece.starts, activity, groups, piece.times)
            for path in tables:
                if path.is_relative_to(space.folder):
                    path.unlink()
            advance(1)


def read(request: Request, space: Workspace) -> Recordings:
    items = _recordings(_by_session(request.sources, space), request, space)
    return Recordings(items, MOTION, MOTION_RATE, {"label": CLASSES})
