"""One table of sensor readings: its sessions, its sampling rate and its windows."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from recbole_ext.convert.sensors.plan import Columns, ReadingPlan
from recbole_ext.convert.sensors.readings import Readings
from recbole_ext.convert.sensors.windows import GAP, SECOND, Framing, Piece, Stream, cut
from recbole_ext.errors import InputError, quoted
from recbole_ext.io import names
from recbole_ext.io.table_base import Table
from recbole_ext.io.workspace import Workspace

_TOLERANCE = 0.3  # How far from a whole number of intervals a step on a regular grid may be.
_STRETCH = 16  # The number of steps over which a pattern of long and short steps is judged.
_MAX_REPEATED_FRACTION = 0.25  # The fraction of a session's rows that may repeat a time.
_MAX_UPSAMPLING = 10
_MIN_SESSION_ROWS = 16  # If the clock jumps back more often than this on average, the file is taken as shuffled.
_HOLE = 1.5  # A step of more sampling intervals than this has room for another row.


def _is_rounded_clock(multiples: np.ndarray) -> bool:
    """64 Hz on a clock that counts hundredths also has double steps, but they are frequent and evenly spread."""
    if len(multiples) < 2 * _STRETCH:
        return False
    sums = np.convolve(multiples, np.ones(_STRETCH), "valid")
    low, high = np.quantile(sums, [0.1, 0.9], method="nearest")
    return bool(high - low <= 1 and multiples.mean() > 1.15)


def sampling_interval(steps: np.ndarray) -> float:
    """`steps` are the positive differences of consecutive times.

    If they are multiples of one interval, the longer ones are lost rows. Otherwise the clock jitters, and their mean
    is the interval. Pauses count in neither case.
    """
    median = np.median(steps)
    steps = steps[steps <= 2.5 * median]
    for interval in (median, np.quantile(steps, 0.2, method="lower")):  # The second, if most rows follow a lost one.
        multiples = np.maximum(np.rint(steps / interval), 1)
        on_grid = np.abs(steps / interval - multiples) <= _TOLERANCE
        if on_grid.mean() >= 0.9 and multiples.max() <= 5:
            if _is_rounded_clock(multiples):
                break
            return float(steps.sum() / multiples.sum())
    return float(steps.mean())


@dataclass(frozen=True)
class _Session:
    """Rows in time order, between two restarts of the clock."""

    stream: Stream
    rows: np.ndarray
    step: float | None  # The sampling interval, in nanoseconds.
    shuffled: bool = False

    def without(self, excluded: np.ndarray) -> list[Stream]:
        """The stretches between the rows that --where dropped. Those of another sensor leave no hole in time."""
        if not len(excluded):
            return [self.stream]
        between = self.shuffled | (np.diff(excluded.searchsorted(self.rows)) != 0)
        holes = np.flatnonzero(between & (np.diff(self.stream.times) > _HOLE * (self.step or 0))) + 1
        return [self.stream[first:stop] for first, stop in itertools.pairwise([0, *holes, len(self.rows)])]


class SensorTable:
    """Splits a table's readings into sessions, estimates their sampling rate and cuts them into windows."""

    def __init__(self, table: Table, columns: Columns, asked: ReadingPlan, space: Workspace) -> None:
        """`self.plan` is `asked`, completed with what this table has."""
        self._path, self._summary, self._timed = table.path, space.summary, "time" in columns.roles
        heading = names.simplified(table.columns[columns.roles["time"]]) if self._timed else ""
        time_format = asked.time_format
        if unit := re.fullmatch(r"(?:time|timestamp|epoch)(ms|us|ns)|(millis)|time(?:s|sec)|seconds.*", heading):
            time_format = time_format or unit[1] or ("ms" if unit[2] else "s")
        self._unit_known = bool(time_format)
        self.readings = Readings(table, columns, replace(asked, time_format=time_format), space)
        channels = {name: columns.channels[name] for name in self.readings.channels}
        used = {*columns.roles.values(), *channels.values(), *self.readings.tested}
        self.plan = replace(
            asked,
            columns={role: "" for role, column in asked.columns.items() if not column}
            | {role: table.columns[index] for role, index in columns.roles.items()},
            channels={name: table.columns[index] for name, index in channels.items()},
            unused=[column for index, column in enumerate(table.columns) if column and index not in used],
            times=self.readings.time_unit() if self._timed else None,
        )

    def _sessions(self, key: dict[str, str]) -> Iterator[_Session]:
        stream, rows = self.readings.stream(key)
        steps = np.diff(stream.times)
        restarts = np.flatnonzero(steps < -max(GAP, 3 * np.median(np.abs(steps)))) + 1 if len(steps) else steps
        shuffled = len(restarts) * _MIN_SESSION_ROWS >= len(rows)
        for indices in np.split(np.arange(len(rows)), [] if shuffled else restarts):
            in_order = indices[np.argsort(stream.times[indices], kind="stable")]
            ordered = stream[in_order]
            self._refuse_repeated_times(ordered)
            steps = np.diff(ordered.times)
            step = sampling_interval(steps[steps > 0]) if steps.any() else None
            if step and step >= SECOND and not self._unit_known and len(indices) >= _MIN_SESSION_ROWS:
                self._refuse_unknown_unit(rows[:1], step)
            yield _Session(ordered, rows[in_order], step, shuffled=bool((in_order != indices).mean() > 0.5))

    def _refuse_repeated_times(self, stream: Stream) -> None:
        repeats = np.diff(stream.times) == 0
        limit = max(1, _MAX_REPEATED_FRACTION * len(stream.times))
        if repeats.sum() <= limit:
            return
        problem = f"{self._path}: {repeats.sum():,} of {len(stream.times):,} rows repeat a time."
        if (repeats & np.diff(stream.values, axis=0).any(axis=1)).sum() > limit:
            raise InputError(
                f"{problem} Either the times are rounded, or a column for the subject, position or device "
                "was not found."
            )
        if not self.plan.skip_bad_rows:
            raise InputError(f"{problem} They repeat its readings too. Drop these copies with --skip-bad-rows.")

    def _refuse_unknown_unit(self, row: np.ndarray, step: float) -> None:
        (time,) = self.readings.written_times(row)
        if re.fullmatch(r"[-+.\deE]+", time or ""):
            raise InputError(
                f"{self._path}: times such as {quoted(time)} put the rows {step / SECOND:g} s apart, so their unit "
                "is in doubt. Call the column time_s, time_ms, time_us or time_ns, or give --time-format."
            )

    def native_rate(self) -> float | None:
        """The sampling rate of the longest session, to three significant digits."""
        sessions = itertools.chain.from_iterable(map(self._sessions, self.readings.stream_keys()))
        _, step = max(((len(session.rows), session.step) for session in sessions if session.step), default=(0, None))
        return float(f"{SECOND / step:.3g}") if step else None

    def pieces(
        self, framing: Framing, row_rate: float | None = None
    ) -> Iterator[tuple[dict[str, str], Piece, np.ndarray]]:
        """Yield each piece with its stream's key and the row at which each of its windows starts.

        With `row_rate`, the rows are taken as evenly spaced, that many in a second.
        """
        row_rate = row_rate or (None if self._timed else framing.rate)
        for key in self.readings.stream_keys():
            excluded = self.readings.excluded_rows(key)
            for session in [self._evenly_spaced(key, row_rate, excluded)] if row_rate else self._sessions(key):
                step = session.step or 0
                if len(session.rows) >= _MIN_SESSION_ROWS and step * framing.rate > _MAX_UPSAMPLING * SECOND:
                    rate = SECOND / step
                    raise InputError(f"{self._path} has {rate:.3g} rows a second, too few for {framing.rate:g} Hz.")
                for stream in session.without(excluded):
                    for piece in cut([stream], framing, self._summary, max(GAP, round(3 * step))):
                        yield key, piece, session.rows[session.stream.times.searchsorted(piece.times - round(step / 2))]

    def _evenly_spaced(self, key: dict[str, str], rate: float, excluded: np.ndarray) -> _Session:
        stream, rows = self.readings.stream(key)
        places = np.arange(len(rows)) + excluded.searchsorted(rows)
        return _Session(replace(stream, times=np.rint(places * (SECOND / rate)).astype(np.int64)), rows, SECOND / rate)
