"""Joins a format's recordings into the arrays of a data set of windows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from recbole_ext.converters.request import GROUPS
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

MOTION = ("acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z")
MOTION_RATE = 50.0  # The sampling rate of HHAR, RealWorld and HAPT, in Hz.
_MAX_HALF_ERROR = 0.01  # The error allowed for float16, relative to a channel's standard deviation within windows.
_BATCH = 2**22  # The number of values that are processed at once.
MAX_VALUES = 2**30  # The largest size of `x`, which is built in memory.


@dataclass(frozen=True)
class Recording:
    """The n windows of one continuous segment that has one label and comes from one device."""

    x: np.ndarray  # [n, T, C]
    starts: np.ndarray  # [n]
    label: str
    groups: dict[str, str]  # Those of GROUPS that the source has.
    times: np.ndarray | None = None  # [n] integers. Without them, recordings must come in time order.


@dataclass(frozen=True)
class Recordings:
    """What a sensor format yields: its recordings, read lazily, with their channel names and sampling rate."""

    items: Iterable[Recording]
    channels: Sequence[str]
    rate: float
    order: dict[str, Sequence[str]] = field(default_factory=dict)  # Fixed orders for the names of labels or groups.
    details: dict[str, object] = field(default_factory=dict)  # For the record. Complete once the items are read.


def check_size(values: int, advice: str) -> None:
    if values > MAX_VALUES:
        raise InputError(f"The samples would hold more than the limit of {MAX_VALUES:,} values. {advice}")


def natural_key(name: object) -> list[str | tuple[int, str]]:
    """A sort key that puts s2 before s10."""
    return [(len(part), part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def encode_names(names: list[str], order: Sequence[str] = ()) -> tuple[np.ndarray, np.ndarray]:
    """An integer code for each name, and the distinct names in the order of their codes."""
    present = set(names)
    known = [name for name in order if name in present] + sorted(present.difference(order), key=natural_key)
    codes = {name: code for code, name in enumerate(known)}
    return np.array([codes[name] for name in names], np.int32), np.array(known)


def window_arrays(recordings: Recordings, space: Workspace) -> dict[str, np.ndarray]:
    """Windows are sorted by subject, position, device and time. They are kept on disk until their dtype is known."""
    spool, total, window = space.new_path(), 0, 0
    names, starts, times = [], [], []
    error, variance = np.zeros((2, len(recordings.channels)))
    with spool.open("wb") as file, np.errstate(over="ignore"):
        for item in recordings.items:
            count, window, channels = item.x.shape
            check_size((total + count) * window * channels, "Lower --overlap or --rate.")
            for part in np.array_split(item.x, min(count, item.x.size // _BATCH + 1)):
                part.astype(np.float32).tofile(file)
                error += np.square(part - part.astype(np.float16), dtype=float).mean(axis=1).sum(axis=0)
                variance += (part - part[:, :1]).var(axis=1, dtype=float).sum(axis=0)
            names.append({"label": item.label, **item.groups})
            starts.append(item.starts)
            times.append(total + np.arange(count) if item.times is None else item.times)
            total += count
    if not total:
        raise space.summary.nothing_left("No window could be cut")

    source = np.repeat(np.arange(len(names)), [len(own) for own in starts])
    coded = {key: encode_names([own[key] for own in names], recordings.order.get(key, ())) for key in names[0]}
    groups = [group for group in GROUPS if group in coded]
    order = np.lexsort([np.concatenate(times), *(coded[group][0][source] for group in reversed(groups))])
    source, places = source[order], np.argsort(order)

    half = np.isfinite(error).all() and (error <= _MAX_HALF_ERROR**2 * variance)[variance > 0].all()
    x = np.empty((total, window, len(recordings.channels)), np.float16 if half else np.float32)
    with spool.open("rb") as file:
        for batch in np.array_split(places, min(total, x.size // _BATCH + 1)):
            x[batch] = np.fromfile(file, np.float32, len(batch) * x[0].size).reshape(-1, *x.shape[1:])
    arrays = {"x": x, "y": coded["label"][0][source], "classes": coded["label"][1]}
    for group in groups:
        arrays |= {group: coded[group][0][source] + np.int32(group == "subject"), f"{group}s": coded[group][1]}
    by_first_window = np.argsort(np.argsort(np.unique(source, return_index=True)[1]))
    return arrays | {
        "recording": by_first_window[source].astype(np.int32),
        "start": np.concatenate(starts)[order].astype(np.int64),
        "channels": np.array(recordings.channels),
        "rate": np.array(recordings.rate, float),
    }
