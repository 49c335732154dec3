"""Which events are for training, validation and test."""

from datetime import UTC, datetime
from typing import Any, cast

import numpy as np

from recbole_ext.data.dataset import Part
from recbole_ext.data.events import Events
from recbole_ext.data.settings import LogSettings, duration
from recbole_ext.errors import InputError

_HELD_OUT = {"valid_and_test": (Part.TEST, Part.VALID), "valid_only": (Part.VALID,), "test_only": (Part.TEST,)}


def leave_one_out(offsets: np.ndarray, mode: str) -> np.ndarray:
    """Hold out each sequence's last events. As in RecBole, one training target always stays."""
    parts = np.full(offsets[-1], Part.TRAIN, np.int8)
    for back, part in enumerate(_HELD_OUT[mode], 1):
        parts[offsets[1:][np.diff(offsets) >= back + 2] - back] = part
    return parts


def by_ratio(offsets: np.ndarray, ratios: list[float]) -> np.ndarray:
    """Cut each sequence's targets in time order, rounding as RecBole does."""
    targets = np.diff(offsets) - 1
    shares = np.outer(np.array(ratios) / sum(ratios), targets)
    counts = shares.astype(np.int64)
    counts[0] = targets - counts[1] - counts[2]
    for part in (Part.TEST, Part.VALID):  # A share under one target gets one, while training can spare it.
        lent = (shares[part] > 0) & (shares[part] < 1) & (counts[0] > 1)
        counts[part] += lent
        counts[0] -= lent
    counts[0] += 1  # The first event, which is no target.
    return np.repeat(np.tile(np.arange(3, dtype=np.int8), len(targets)), counts.T.ravel())


def by_time(events: Events, cuts: list[float] | list[str]) -> np.ndarray:
    """One pair of cuts for all users. Equal times stay together.

    `cuts` are three shares of the events, two dates, or the durations of validation and test at the end of the log.
    """
    seconds = events.seconds()
    if seconds is None:
        raise InputError("A split by global time needs timestamps, and this data has only positions.")
    if lengths := [length for length in map(duration, cuts) if length is not None]:
        valid, test = (seconds > seconds.max() - length for length in (sum(lengths), lengths[1]))
        if valid.all():
            raise InputError(
                f"The events span {np.ptp(seconds) / 86_400:.3g} days, so holding out {cuts[0]} and {cuts[1]} leaves "
                "none for training. Shorten eval_args.split, or check that the times are epoch times."
            )
    elif isinstance(cuts[0], str):
        moments = (datetime.fromisoformat(str(cut)) for cut in cuts)
        valid, test = (seconds >= moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments)
    else:
        sizes = np.round(np.cumsum(cuts)[:2] / np.sum(cuts) * len(seconds)).astype(np.int64)
        last = np.maximum(sizes - 1, 0)
        valid, test = (events.order > limit for limit in np.partition(events.order, last)[last])
    return valid.astype(np.int8) + test


def split(events: Events, offsets: np.ndarray, settings: LogSettings) -> tuple[str, np.ndarray]:
    """The split's name, and each event's part. `events` are in sequence order."""
    [(kind, value)] = cast(dict[str, Any], settings["eval_args"]["split"]).items()
    if kind == "LS":
        return "leave-one-out", leave_one_out(offsets, value)
    detail = "/".join(cut if isinstance(cut, str) else f"{cut:g}" for cut in value)
    if kind == "RS" and settings["eval_args"]["group_by"] == "user":
        return f"ratio {detail}", by_ratio(offsets, value)
    return f"time {detail}", by_time(events, value)
