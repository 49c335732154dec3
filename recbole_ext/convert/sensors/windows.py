"""Aligns the readings of sensors by time, resamples them, cuts them into windows, and joins those into arrays."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.signal import resample_poly

from recbole_ext.convert.request import GROUPS, OVERLAP, WINDOW, Request
from recbole_ext.errors import OverLimit
from recbole_ext.io.names import natural_key
from recbole_ext.io.workspace import Summary, Workspace

MOTION = ("acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z")
MOTION_RATE = 50.0  # The sampling rate of HHAR, RealWorld and HAPT, in Hz.
_MAX_HALF_ERROR = 0.01  # The error allowed for float16, relative to a channel's standard deviation within windows.
_BATCH = 2**22  # The number of values that are processed at once.
MAX_VALUES = 2**30  # The largest size of `x`, which is built in memory.
SECOND = 10**9
GAP = SECOND  # Nothing is interpolated across a longer gap between readings.
NO_LABEL = -1
_JITTER = 1.05  # A stream that is no faster than this, relative to the rate, needs no filter.
_OVERSAMPLING = 4  # Without oversampling, the corners of the linear interpolation would cause aliasing.
_OUTCOMES = ("kept", "no label", "too few in a row to fill a window", "the other sensor has no readings then")
_KEPT, _UNLABELLED, _TOO_FEW, _UNPAIRED = range(len(_OUTCOMES))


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
        raise OverLimit(
            f"The samples would hold more than the limit of {MAX_VALUES:,} values. {advice}", limit=MAX_VALUES
        )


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


@dataclass(frozen=True)
class Stream:
    """One sensor's n readings, in any order."""

    times: np.ndarray  # [n] int64 nanoseconds.
    values: np.ndarray  # [n, channels]
    labels: np.ndarray  # [n] integers.

    def __getitem__(self, rows: slice | np.ndarray) -> "Stream":
        return Stream(self.times[rows], self.values[rows], self.labels[rows])


@dataclass(frozen=True)
class Framing:
    """The sampling rate in Hz, and the length and stride (`hop`) of the windows in samples."""

    rate: float
    window: int
    hop: int
    advice: str = "Lower --overlap or --rate."  # For when the windows would be too many.

    @classmethod
    def from_request(cls, request: Request, rate: float, overlap: float = OVERLAP) -> "Framing":
        window = request.window or WINDOW
        shared = overlap if request.overlap is None else request.overlap
        return cls(rate, window, max(1, round(window * (1 - shared))))

    def samples(self, begin: int, end: int) -> int:
        """The number of samples that fit between two times, with a tolerance for rounded timestamps."""
        return math.floor((end - begin) * self.rate / SECOND + 0.25) + 1

    def times(self, samples: np.ndarray) -> np.ndarray:
        return np.rint(samples * (SECOND / self.rate)).astype(np.int64)


@dataclass(frozen=True)
class Piece:
    """The n windows of one continuous segment that has one label."""

    label: int
    x: np.ndarray  # [n, T, C]
    starts: np.ndarray  # [n] samples from the segment's beginning.
    times: np.ndarray  # [n] nanoseconds.


@dataclass(frozen=True)
class _Span:
    begin: int
    end: int
    label: int
    rows: tuple[slice, ...]  # For each stream, the segment that covers the span.


def _in_order(stream: Stream, summary: Summary) -> Stream:
    first = np.unique(stream.times, return_index=True)[1]
    summary.dropped["repeated time"] += len(stream.times) - len(first)
    return stream[first]


def _segments(stream: Stream, framing: Framing, gap: int) -> Iterator[_Span]:
    """The continuous segments that have one label and are long enough for a window."""
    breaks = np.flatnonzero((np.diff(stream.times) > gap) | (np.diff(stream.labels) != 0)) + 1
    for first, stop in zip([0, *breaks], [*breaks, len(stream.times)], strict=True):
        if stop > first and stream.labels[first] != NO_LABEL:
            begin, end = int(stream.times[first]), int(stream.times[stop - 1])
            if framing.samples(begin, end) >= framing.window:
                yield _Span(begin, end, int(stream.labels[first]), (slice(first, stop),))


def _intersections(ours: list[_Span], theirs: list[_Span]) -> Iterator[_Span]:
    i = j = 0
    while i < len(ours) and j < len(theirs):
        a, b = ours[i], theirs[j]
        begin, end = max(a.begin, b.begin), min(a.end, b.end)
        if begin <= end and a.label == b.label:
            yield _Span(begin, end, a.label, a.rows + b.rows)
        i, j = (i + 1, j) if a.end < b.end else (i, j + 1)


def resample(stream: Stream, begin: int, count: int, rate: float) -> np.ndarray:
    """[count, channels] from `begin` on. A faster stream is interpolated at a multiple of `rate`, then decimated."""
    steps = np.diff(stream.times)
    step = max(np.median(steps), steps.mean() / 2)  # Readings that come in bursts have a tiny median step.
    ratio = SECOND / step / rate
    factor = math.ceil(_OVERSAMPLING * ratio) if ratio > _JITTER else 1
    grid, times = np.arange(count * factor) * (SECOND / rate / factor), (stream.times - begin).astype(float)
    result = np.empty((count, stream.values.shape[1]))
    for channel, values in enumerate(stream.values.T):
        fine = np.interp(grid, times, values)
        result[:, channel] = resample_poly(fine, 1, factor, padtype="edge")  # A copy if the factor is 1.
    return result


def cut(streams: Sequence[Stream], framing: Framing, summary: Summary, gap: int = GAP) -> Iterator[Piece]:
    """Yield windows in time order, wherever all streams have the same label. Their channels are concatenated."""
    streams = [_in_order(stream, summary) for stream in streams]
    outcomes = [np.where(stream.labels == NO_LABEL, _UNLABELLED, _TOO_FEW).astype(np.int8) for stream in streams]

    def mark(begin: int, end: int, rows: Sequence[slice], outcome: int) -> None:
        for stream, own, segment in zip(streams, outcomes, rows, strict=True):
            times = stream.times[segment]
            own[segment][times.searchsorted(begin) : times.searchsorted(end, "right")] = outcome

    segments = [list(_segments(stream, framing, gap)) for stream in streams]
    for own, found in zip(outcomes, segments, strict=True):
        for span in found:
            own[span.rows[0]] = _UNPAIRED
    spans = segments[0]
    for others in segments[1:]:
        spans = list(_intersections(spans, others))
    for span in spans:
        mark(span.begin, span.end, span.rows, _TOO_FEW)
        count = framing.samples(span.begin, span.end)
        if count < framing.window:
            continue
        starts = np.arange(0, count - framing.window + 1, framing.hop)
        channels = sum(stream.values.shape[1] for stream in streams)
        check_size(len(starts) * framing.window * channels, framing.advice)
        parts = [resample(s[rows], span.begin, count, framing.rate) for s, rows in zip(streams, span.rows, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(np.hstack(parts), framing.window, axis=0)[:: framing.hop]
        mark(span.begin, span.begin + int(framing.times(starts[-1] + framing.window - 0.5)), span.rows, _KEPT)
        yield Piece(span.label, windows.transpose(0, 2, 1), starts, span.begin + framing.times(starts))
    kept, *dropped = np.bincount(np.concatenate(outcomes), minlength=len(_OUTCOMES)).tolist()
    summary.kept += kept
    summary.dropped.update(dict(zip(_OUTCOMES[1:], dropped, strict=True)))
