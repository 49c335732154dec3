"""HHAR and RealWorld as one set, from their downloads or from converted sets."""

import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from recbole_ext.converters.request import WINDOW, Request
from recbole_ext.converters.sensing import hhar, realworld
from recbole_ext.converters.sensing.recordings import MOTION, MOTION_RATE, Recording, Recordings
from recbole_ext.converters.workspace import Workspace
from recbole_ext.data.folder import check_format
from recbole_ext.errors import InputError

_CLASSES = (*hhar.CLASSES, "running", "lying", "jumping")
_RENAMED = {"climbingdown": "stairsdown", "climbingup": "stairsup"}  # From RealWorld's names to HHAR's.
_RENAMED |= {"sitting": "sit", "standing": "stand", "walking": "walk"}
_SETS = {"hhar": (hhar, "device"), "realworld": (realworld, "position")}  # Each set, and the group that it adds.


def _converted(source: Path) -> Path | None:
    path = source / f"{source.resolve().name}.npz" if source.is_dir() else source
    return path if path.suffix.lower() == ".npz" and path.is_file() else None


def _load(path: Path) -> tuple[str, dict[str, np.ndarray]]:
    """Which of the two sets this is, and its arrays."""
    check_format(path.parent)
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        for name, (module, group) in _SETS.items():
            keys = {"y", "recording", "start", "subject", "subjects", group, f"{group}s"}
            if keys <= arrays.keys() and set(arrays["classes"]) <= set(module.CLASSES):
                if arrays["x"].shape[1:] != (WINDOW, len(MOTION)) or arrays["rate"] != MOTION_RATE:
                    raise InputError(f"{path} does not have windows of {WINDOW} samples at {MOTION_RATE:g} Hz.")
                return name, arrays
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a set that recx converted.") from error
    raise InputError(f"{path} was not made by `recx convert hhar` or `recx convert realworld`.")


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


def read(request: Request, space: Workspace) -> Recordings:
    parts = {}
    for path in filter(None, map(_converted, request.sources)):
        name, arrays = _load(path)
        if name in parts:
            raise InputError(f"Two of the sources are converted {name} sets. Give one hhar and one realworld.")
        parts[name] = _stored(arrays, _SETS[name][1])
        space.summary.sources.append(path.name)
        space.summary.kept += len(arrays["y"])
    raw = replace(request, sources=tuple(source for source in request.sources if not _converted(source)))
    if len(parts) == len(_SETS) and raw.sources:
        raise InputError(f"Both sets are given as converted, so {raw.sources[0]} would not be used.")
    items = {name: parts.get(name) or module.read(raw, space).items for name, (module, _) in _SETS.items()}
    joined = (_renamed(name, item) for name, own in items.items() for item in own)
    return Recordings(joined, MOTION, MOTION_RATE, {"label": _CLASSES})
