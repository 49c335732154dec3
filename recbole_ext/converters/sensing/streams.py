"""Aligns the readings of sensors by time, resamples them and cuts them into windows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.signal import resample_poly

from recbole_ext.converters.request import OVERLAP, WINDOW, Request
from recbole_ext.converters.sensing.recordings import check_size
from recbole_ext.converters.workspace import Summary

SECOND = 10**9
GAP = SECOND  # Nothing is interpolated across a longer gap between readings.
NO_LABEL = -1
_JITTER = 1.05  # A stream that is no faster than this, relative to the rate, needs no filter.
_OVERSAMPLING = 4  # Without oversampling, the corners of the linear interpolation would cause aliasing.
_OUTCOMES = ("kept", "no label", "too few in a row to fill a window", "the other sensor has no readings then")
_KEPT, _UNLABELLED, _TOO_FEW, _UNPAIRED = range(len(_OUTCOMES))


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
