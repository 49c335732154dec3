"""Public recordings of activities: HAPT, Daily and Sports Activities, WISDM, and HHAR and RealWorld, also as one."""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.constants import g

from recbole_ext.convert.public.files import by_name, find, read_numbers, require
from recbole_ext.convert.request import WINDOW, Request
from recbole_ext.convert.sensors.plan import ReadingPlan, open_sensor_table
from recbole_ext.convert.sensors.table import Readings
from recbole_ext.convert.sensors.windows import (
    MOTION,
    MOTION_RATE,
    NO_LABEL,
    Framing,
    Recording,
    Recordings,
    Stream,
    cut,
)
from recbole_ext.errors import BadArgument, BadFile, BadRow, Mismatch, NoData, quoted
from recbole_ext.io.dataset_files import conversion_record
from recbole_ext.io.folders import expand
from recbole_ext.io.lines import read_blocks
from recbole_ext.io.table_base import File
from recbole_ext.io.workspace import Workspace

_HAPT_CLASSES = ("walking", "stairs_up", "stairs_down", "sitting", "standing", "lying")
_HAPT_SIGNAL = r"(?:acc|gyro)_(exp(\d+)_user(\d+)\.txt)"
_DSADS_CLASSES = (
    *("sitting", "standing", "lying", "lying_right", "stairs_up", "stairs_down", "elevator_standing"),
    *("elevator_moving", "walking", "treadmill_flat", "treadmill_inclined", "running", "stepper", "cross_trainer"),
    *("cycling_horizontal", "cycling_vertical", "rowing", "jumping", "basketball"),
)
_DSADS_POSITIONS = ("torso", "right_arm", "left_arm", "right_leg", "left_leg")
_DSADS_RATE, _DSADS_ROWS, _DSADS_UNIT = (
    25.0,
    125,
    9,
)  # A unit's columns are its accelerometer, gyroscope and magnetometer.
_WISDM_CLASSES = (
    *("walking", "jogging", "stairs", "sitting", "standing", "typing", "brushing_teeth", "eating_soup"),
    *("eating_chips", "eating_pasta", "drinking", "eating_sandwich", "kicking", "playing_catch", "dribbling"),
    *("writing", "clapping", "folding_clothes"),
)
_WISDM_LETTERS, _WISDM_RATE = "ABCDEFGHIJKLMOPQRS", 20.0
_WISDM_FILE = r"data_(\d+)_(?:accel|gyro)_(phone|watch)\.txt"
_WISDM_ROW = re.compile(rf"\d+,([{_WISDM_LETTERS}]),(-?\d{{1,18}})" + r",(-?\d+(?:\.\d*)?(?:[eE]-?\d)?)" * 3 + ";?")
_WISDM_POSITIONS = {"phone": "phone_pocket", "watch": "watch_wrist"}
_HHAR_CLASSES = ("sit", "stand", "walk", "stairsup", "stairsdown", "bike")
_HHAR_FILES = ("Phones_accelerometer.csv", "Phones_gyroscope.csv")
_HHAR_COLUMNS = {"time": "Creation_Time", "label": "gt", "subject": "User", "position": "", "device": "Device"}
_REALWORLD_CLASSES = ("climbingdown", "climbingup", "running", "sitting", "standing", "walking", "lying", "jumping")
_REALWORLD_POSITIONS = ("chest", "forearm", "head", "shin", "thigh", "upperarm", "waist")
_REALWORLD_STEM = rf"(acc|gyr|gyroscope)_({'|'.join(_REALWORLD_CLASSES)})(?:_\d)?_"
_REALWORLD_ZIP = rf"{_REALWORLD_STEM}csv\.zip"
_REALWORLD_CSV = rf"{_REALWORLD_STEM}({'|'.join(_REALWORLD_POSITIONS)})\.csv"
_REALWORLD_HEADER = "id,attr_time,attr_x,attr_y,attr_z"
_COMBINED_CLASSES = (*_HHAR_CLASSES, "running", "lying", "jumping")
_RENAMED = {"climbingdown": "stairsdown", "climbingup": "stairsup"}  # From RealWorld's names to HHAR's.
_RENAMED |= {"sitting": "sit", "standing": "stand", "walking": "walk"}
_SETS = {"hhar": (_HHAR_CLASSES, "device"), "realworld": (_REALWORLD_CLASSES, "position")}  # With the group it adds.


def _hapt_recordings(files: dict[str, Path], framing: Framing, space: Workspace) -> Iterator[Recording]:
    segments = read_numbers(files["labels.txt"], 5, None).astype(np.int64)
    experiments = {(int(m[2]), int(m[3]), m[1]) for name in files if (m := re.fullmatch(_HAPT_SIGNAL, name))}
    for experiment, user, ending in sorted(experiments):
        pair = f"acc_{ending}", f"gyro_{ending}"
        acc, gyro = (read_numbers(path, 3, None) for path in require(files, pair, "HAPT"))
        if len(acc) != len(gyro):
            raise Mismatch(f"{pair[0]} has {len(acc):,} rows and {pair[1]} {len(gyro):,}. One is cut short.")
        space.summary.sources += pair
        own = segments[segments[:, 0] == experiment]
        numbers = np.full(len(acc), NO_LABEL)  # Segment numbers keep two segments of one activity apart.
        for number, (first, last) in enumerate(own[:, 3:]):
            if not 1 <= first <= last <= len(acc):
                raise Mismatch(f"labels.txt names rows {first} to {last} of {pair[0]}, which has {len(acc):,}.")
            numbers[first - 1 : last] = number
        transition = np.isin(numbers, np.flatnonzero(~np.isin(own[:, 2] - 1, range(len(_HAPT_CLASSES)))))
        space.summary.dropped["postural transition"] += 2 * int(transition.sum())
        times = framing.times(np.arange(len(acc)))
        streams = [Stream(times, values, numbers)[~transition] for values in (acc * g, gyro)]
        for piece in cut(streams, framing, space.summary):
            groups = {"subject": str(user), "position": "waist"}
            yield Recording(piece.x, piece.starts, _HAPT_CLASSES[own[piece.label, 2] - 1], groups)


def read_hapt(request: Request, space: Workspace) -> Recordings:
    """The six basic activities, without the postural transitions."""
    files = by_name(find(request.sources, rf"{_HAPT_SIGNAL}|labels\.txt", space, inner=r"HAPT.*\.zip"))
    if "labels.txt" not in files or len(files) == 1:
        raise NoData("The sources need HAPT's RawData folder: labels.txt and files such as acc_exp01_user01.txt.")
    items = _hapt_recordings(files, Framing.from_request(request, MOTION_RATE, overlap=0), space)
    return Recordings(items, MOTION, MOTION_RATE, {"label": _HAPT_CLASSES})


def _dsads_segment(path: Path) -> np.ndarray:
    """[positions, WINDOW, 6]. The last reading is repeated to fill the window."""
    rows = read_numbers(path, len(_DSADS_POSITIONS) * _DSADS_UNIT, ",")
    if len(rows) != _DSADS_ROWS:
        raise BadFile(f"{path} has {len(rows):,} rows, not {_DSADS_ROWS}.", path=path)
    padded = np.pad(rows, [(0, WINDOW - _DSADS_ROWS), (0, 0)], mode="edge")
    return padded.reshape(WINDOW, -1, _DSADS_UNIT)[..., : len(MOTION)].transpose(1, 0, 2)


def _dsads_recordings(sessions: dict[tuple[int, int], list[Path]], space: Workspace) -> Iterator[Recording]:
    with space.progress.task("Reading segments", len(sessions)) as advance:
        for (activity, subject), paths in sorted(sessions.items()):
            segments = sorted((int(path.stem[1:]), path) for path in by_name(paths).values())
            windows = np.stack([_dsads_segment(path) for _, path in segments], axis=1)
            starts = np.array([number - segments[0][0] for number, _ in segments]) * WINDOW
            space.summary.sources.append(f"a{activity:02}/p{subject}")
            space.summary.kept += _DSADS_ROWS * len(segments)
            for position, x in zip(_DSADS_POSITIONS, windows, strict=True):
                yield Recording(
                    x, starts, _DSADS_CLASSES[activity - 1], {"subject": str(subject), "position": position}
                )
            advance(1)


def read_dsads(request: Request, space: Workspace) -> Recordings:
    """Its segments are not always contiguous, so each is one window."""
    sessions = defaultdict(list)
    for path in find(request.sources, r"s\d+\.txt", space, inner=r"data\.zip"):
        match = re.fullmatch(r"a(\d+)/p(\d+)", "/".join(path.absolute().parts[-3:-1]), re.IGNORECASE)
        if not match or not 1 <= int(match[1]) <= len(_DSADS_CLASSES):
            raise BadFile(f"{path} is in no folder such as a01/p1, so its activity and subject are unknown.", path=path)
        sessions[int(match[1]), int(match[2])].append(path)
    if not sessions:
        raise NoData("No DSADS file, such as data/a01/p1/s01.txt, is among the sources.")
    return Recordings(
        _dsads_recordings(sessions, space), MOTION, _DSADS_RATE, {"label": _DSADS_CLASSES, "position": _DSADS_POSITIONS}
    )


def _wisdm_stream(path: Path) -> Stream:
    """A line has the subject, the activity's letter, nanoseconds, x, y and z."""
    rows = []
    for number, line in enumerate((line.strip() for _, block in read_blocks(path) for line in block), 1):
        if match := _WISDM_ROW.fullmatch(line):
            rows.append(match.groups())
        elif line:
            where = f"{path}, line {number}"
            raise BadRow(f"{where}: {quoted(line)} is no reading such as 1600,A,2522076,-0.3,8.7,1.0;", where=where)
    cells = np.array(rows, str).reshape(-1, 5)
    labels = np.searchsorted(list(_WISDM_LETTERS), cells[:, 0])
    return Stream(cells[:, 1].astype(np.int64), cells[:, 2:].astype(float), labels)


def _wisdm_recordings(files: dict[str, Path], framing: Framing, space: Workspace) -> Iterator[Recording]:
    clients = {match.groups() for name in files if (match := re.fullmatch(_WISDM_FILE, name))}
    with space.progress.task("Cutting windows", len(clients)) as advance:
        for subject, device in sorted(clients):
            pair = [f"data_{subject}_{sensor}_{device}.txt" for sensor in ("accel", "gyro")]
            streams = list(map(_wisdm_stream, require(files, pair, "WISDM")))
            space.summary.sources += pair
            groups = {"subject": subject, "position": _WISDM_POSITIONS[device]}
            for label, name in enumerate(_WISDM_CLASSES):  # Each is a recording, and a clock may restart between two.
                for piece in cut([stream[stream.labels == label] for stream in streams], framing, space.summary):
                    yield Recording(piece.x, piece.starts, name, groups)
            advance(1)


def read_wisdm(request: Request, space: Workspace) -> Recordings:
    files = by_name(find(request.sources, _WISDM_FILE, space, inner=r"wisdm-dataset\.zip"))
    if not files:
        raise NoData("No WISDM file, such as raw/phone/accel/data_1600_accel_phone.txt, is among the sources.")
    items = _wisdm_recordings(files, Framing.from_request(request, _WISDM_RATE, overlap=0), space)
    return Recordings(items, MOTION, _WISDM_RATE, {"label": _WISDM_CLASSES})


def _phone_model(key: dict[str, str]) -> str:
    """The handsets nexus4_1 and nexus4_2 are one model."""
    return key["device"].rsplit("_", 1)[0]


def _hhar_readings(path: Path, request: Request, space: Workspace) -> Readings:
    table, columns = open_sensor_table(File(path), _HHAR_COLUMNS, ["x", "y", "z", "Arrival_Time"], space, labelled=True)
    readings = Readings(table, columns, ReadingPlan(time_format="ns", skip_bad_rows=request.skip_bad_rows), space)
    if unknown := set(readings.labels).difference(_HHAR_CLASSES):
        raise BadFile(f"{path} has the activity {quoted(min(unknown))}, which HHAR does not have.", path=path)
    return readings


def _hhar_stream(readings: Readings, key: dict[str, str]) -> Stream:
    stream, _ = readings.stream(key)
    codes = np.array([*map(_HHAR_CLASSES.index, readings.labels), NO_LABEL])
    return replace(stream, labels=codes[stream.labels])


def _hhar_recordings(paths: list[Path], request: Request, space: Workspace) -> Iterator[Recording]:
    acc, gyro = (_hhar_readings(path, request, space) for path in paths)
    framing = Framing.from_request(request, MOTION_RATE)
    keys, gyro_keys = acc.stream_keys(), gyro.stream_keys()
    without = sorted(set(map(_phone_model, keys)).difference(map(_phone_model, gyro_keys)))
    if without:
        space.progress.warn(f"There are no gyroscope rows for {', '.join(without)}. Those channels are zero there.")
    keys += [key for key in gyro_keys if key not in keys]
    with space.progress.task("Cutting windows", len(keys)) as advance:
        for key in keys:
            streams = [
                _hhar_stream(readings, key) for readings in ([acc] if _phone_model(key) in without else [acc, gyro])
            ]
            # Each handset's clock has its own origin. Arrival times are coarse, but put all handsets in one order.
            order = np.argsort(streams[0].times)
            created, arrived = streams[0].times[order], streams[0].values[order, 3]
            for piece in cut([replace(s, values=s.values[:, :3]) for s in streams], framing, space.summary):
                x = np.pad(piece.x, [(0, 0), (0, 0), (0, len(MOTION) - piece.x.shape[2])])
                times = int(arrived[created.searchsorted(piece.times[0])]) + (piece.times - piece.times[0]) // 10**6
                groups = {"subject": key["subject"], "device": _phone_model(key)}
                yield Recording(x, piece.starts, _HHAR_CLASSES[piece.label], groups, times)
            advance(1)
    acc.close()
    gyro.close()


def read_hhar(request: Request, space: Workspace) -> Recordings:
    """The phones, without the watches."""
    found = by_name(find(request.sources, "|".join(_HHAR_FILES), space, inner=r"Activity.*recognition.*exp\.zip"))
    paths = require(found, _HHAR_FILES, "HHAR")
    return Recordings(_hhar_recordings(paths, request, space), MOTION, MOTION_RATE, {"label": _HHAR_CLASSES})


def _realworld_sessions(sources: tuple[Path, ...], space: Workspace) -> dict[tuple[int, str], list[Path]]:
    """The zips and loose tables of each subject and activity."""
    sessions = defaultdict(list)
    for source in sources:
        is_inner = source.is_file() and re.fullmatch(_REALWORLD_ZIP, source.name, re.IGNORECASE)
        for path in [source] if is_inner else find([source], f"{_REALWORLD_ZIP}|{_REALWORLD_CSV}", space):
            inside = path.relative_to(space.folder) if path.is_relative_to(space.folder) else path
            subjects = re.findall(r"proband(\d+)", f"{source.absolute()}/{inside}", re.IGNORECASE)
            if not subjects:
                raise BadFile(f"{path.name} is in no folder such as proband1, so its subject is unknown.")
            sessions[int(subjects[-1]), path.name.lower().split("_")[1]].append(path)
    if not sessions:
        raise NoData("No RealWorld file, such as proband1/data/acc_walking_csv.zip, is among the sources.")
    return sessions


def _realworld_stream(paths: list[Path], request: Request, space: Workspace) -> Stream:
    """The parts of a session are joined: their times tell them apart."""
    parts = [
        read_numbers(path, 5, ",", _REALWORLD_HEADER, space.summary if request.skip_bad_rows else None)
        for path in paths
    ]
    rows = np.concatenate([np.empty((0, 5)), *parts])
    return Stream(rows[:, 1].astype(np.int64) * 10**6, rows[:, 2:], np.zeros(len(rows), np.int8))


def _realworld_recordings(
    sessions: dict[tuple[int, str], list[Path]], request: Request, space: Workspace
) -> Iterator[Recording]:
    framing = Framing.from_request(request, MOTION_RATE)
    with space.progress.task("Cutting windows", len(sessions)) as advance:
        for (subject, activity), paths in sorted(sessions.items()):
            space.summary.sources += [f"proband{subject}/{path.name}" for path in paths]
            tables = find(expand(paths, space), _REALWORLD_CSV, space)  # Unpacks twice, as some zips hold zips.
            for position in _REALWORLD_POSITIONS:
                here = [path for path in tables if path.name.lower().endswith(f"_{position}.csv")]
                sensors = [[path for path in here if path.name.lower().startswith(s)] for s in ("acc", "gyr")]
                for piece in cut([_realworld_stream(own, request, space) for own in sensors], framing, space.summary):
                    groups = {"subject": str(subject), "position": position}
                    yield Recording(piece.x, piece.starts, activity, groups, piece.times)
            for path in tables:
                if path.is_relative_to(space.folder):
                    path.unlink()
            advance(1)


def read_realworld(request: Request, space: Workspace) -> Recordings:
    items = _realworld_recordings(_realworld_sessions(request.sources, space), request, space)
    return Recordings(items, MOTION, MOTION_RATE, {"label": _REALWORLD_CLASSES})


def _converted(source: Path) -> Path | None:
    path = source / f"{source.resolve().name}.npz" if source.is_dir() else source
    return path if path.suffix.lower() == ".npz" and path.is_file() else None


def _converted_arrays(path: Path) -> tuple[str, dict[str, np.ndarray]]:
    """Which of the two sets this is, and its arrays."""
    conversion_record(path.parent)
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        for name, (classes, group) in _SETS.items():
            keys = {"y", "recording", "start", "subject", "subjects", group, f"{group}s"}
            if keys <= arrays.keys() and set(arrays["classes"]) <= set(classes):
                if arrays["x"].shape[1:] != (WINDOW, len(MOTION)) or arrays["rate"] != MOTION_RATE:
                    raise BadFile(f"{path} does not have windows of {WINDOW} samples at {MOTION_RATE:g} Hz.", path=path)
                return name, arrays
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadFile(f"{path} is damaged, or is not a set that recx converted.", path=path) from error
    raise BadFile(f"{path} was not made by `recx convert hhar` or `recx convert realworld`.", path=path)


def _stored(arrays: dict[str, np.ndarray], group: str) -> Iterator[Recording]:
    order = np.argsort(arrays["recording"], kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(arrays["recording"][order])) + 1):
        subject = arrays["subjects"][arrays["subject"][rows[0]] - 1]
        groups = {"subject": str(subject), group: str(arrays[f"{group}s"][arrays[group][rows[0]]])}
        label = str(arrays["classes"][arrays["y"][rows[0]]])
        yield Recording(arrays["x"][rows].astype(np.float32), arrays["start"][rows], label, groups, rows)
    arrays.clear()  # Makes room for the joined windows.


def _renamed(name: str, item: Recording) -> Recording:
    """Every window needs a position and a device. HHAR's phones were in a pouch; RealWorld's forearm has a watch."""
    device = "watch" if item.groups.get("position") == "forearm" else "phone"
    groups = {"position": "pouch", "device": device} | item.groups | {"subject": f"{name}-{item.groups['subject']}"}
    return replace(item, label=_RENAMED.get(item.label, item.label), groups=groups)


def read_combined(request: Request, space: Workspace) -> Recordings:
    parts = {}
    for path in filter(None, map(_converted, request.sources)):
        name, arrays = _converted_arrays(path)
        if name in parts:
            raise BadArgument(f"Two of the sources are converted {name} sets. Give one hhar and one realworld.")
        parts[name] = _stored(arrays, _SETS[name][1])
        space.summary.sources.append(path.name)
        space.summary.kept += len(arrays["y"])
    raw = replace(request, sources=tuple(source for source in request.sources if not _converted(source)))
    if len(parts) == len(_SETS) and raw.sources:
        raise BadArgument(f"Both sets are given as converted, so {raw.sources[0]} would not be used.")
    readers = {"hhar": read_hhar, "realworld": read_realworld}
    items = {name: parts.get(name) or read(raw, space).items for name, read in readers.items()}
    joined = (_renamed(name, item) for name, own in items.items() for item in own)
    return Recordings(joined, MOTION, MOTION_RATE, {"label": _COMBINED_CLASSES})
