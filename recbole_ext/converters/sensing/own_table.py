"""The `sensors` format: the user's own tables of sensor readings."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recbole_ext.converters import names
from recbole_ext.converters.archives import expand
from recbole_ext.converters.request import Request
from recbole_ext.converters.sensing.columns import Columns, open_sensor_table
from recbole_ext.converters.sensing.readings import Readings
from recbole_ext.converters.sensing.recordings import Recording, Recordings, natural_key
from recbole_ext.converters.sensing.streams import GAP, SECOND, Framing, Piece, Stream, cut
from recbole_ext.converters.table_base import File, Table
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError, quoted, some

_EARLIEST_DATE = 6 * 10**8 * SECOND  # Later times are dates. Earlier ones count from when a logger started.
_MAX_REPEATED_FRACTION = 0.25  # The fraction of a session's rows that may repeat a time.
_MAX_UPSAMPLING = 10
_MIN_SESSION_ROWS = 16  # If the clock jumps back more often than this on average, the file is taken as shuffled.


@dataclass(frozen=True)
class _Session:
    """Rows in time order, between two restarts of the clock."""

    stream: Stream
    rows: np.ndarray
    step: float | None  # The typical interval between rows, in nanoseconds.


class SensorTable:
    """Splits a table's readings into sessions, estimates their sampling rate and cuts them into windows."""

    def __init__(
        self, table: Table, columns: Columns, time_format: str | None, skip_bad_rows: bool, space: Workspace
    ) -> None:
        self._path, self._summary, self._timed = table.path, space.summary, "time" in columns.roles
        heading = names.simplified(table.columns[columns.roles["time"]]) if self._timed else ""
        if unit := re.fullmatch(r"(?:time|timestamp|epoch)(ms|us|ns)|(millis)|time(?:s|sec)|seconds.*", heading):
            time_format = time_format or unit[1] or ("ms" if unit[2] else "s")
        self._unit_known = bool(time_format)
        self.readings = Readings(table, columns, time_format, skip_bad_rows, space)

    def _sessions(self, key: dict[str, str]) -> Iterator[_Session]:
        stream, rows = self.readings.stream(key)
        steps = np.diff(stream.times)
        restarts = np.flatnonzero(steps < -max(GAP, 3 * np.median(np.abs(steps)))) + 1 if len(steps) else steps
        shuffled = len(restarts) * _MIN_SESSION_ROWS >= len(rows)
        for indices in np.split(np.arange(len(rows)), [] if shuffled else restarts):
            indices = indices[np.argsort(stream.times[indices], kind="stable")]
            steps = np.diff(stream.times[indices])
            if np.count_nonzero(steps == 0) > max(1, _MAX_REPEATED_FRACTION * len(indices)):
                raise InputError(
                    f"{self._path}: {np.count_nonzero(steps == 0):,} of {len(indices):,} rows repeat a time. Either "
                    "the times are rounded, or a column for the subject, position or device was not found."
                )
            steps = steps[steps > 0]
            step = float(steps[steps <= 2.5 * np.median(steps)].mean()) if len(steps) else None
            if step and step >= SECOND and not self._unit_known and len(indices) >= _MIN_SESSION_ROWS:
                self._refuse_unknown_unit(rows[:1], step)
            yield _Session(stream[indices], rows[indices], step)

    def _refuse_unknown_unit(self, row: np.ndarray, step: float) -> None:
        (time,) = self.readings.written_times(row)
        if re.fullmatch(r"[-+.\deE]+", time or ""):
            raise InputError(
                f"{self._path}: times such as {quoted(time)} put the rows {step / SECOND:g} s apart, so their unit "
                "is in doubt. Call the column time_s, time_ms, time_us or time_ns, or convert with --time-format."
            )

    def native_rate(self) -> float | None:
        """The sampling rate of the longest session, to three significant digits."""
        sessions = itertools.chain.from_iterable(map(self._sessions, self.readings.stream_keys()))
        _, step = max(((len(session.rows), session.step) for session in sessions if session.step), default=(0, None))
        return float(f"{SECOND / step:.3g}") if step else None

    def pieces(self, framing: Framing, by_time: bool = True) -> Iterator[tuple[dict[str, str], Piece, np.ndarray]]:
        """Yield each piece with its stream's key and the row at which each of its windows starts."""
        for key in self.readings.stream_keys():
            for session in self._sessions(key) if self._timed and by_time else [self._evenly_spaced(key, framing)]:
                step = session.step or 0
                if len(session.rows) >= _MIN_SESSION_ROWS and step * framing.rate > _MAX_UPSAMPLING * SECOND:
                    rate = SECOND / step
                    raise InputError(f"{self._path} has {rate:.3g} rows a second, too few for {framing.rate:g} Hz.")
                for piece in cut([session.stream], framing, self._summary, max(GAP, round(3 * step))):
                    yield key, piece, session.rows[session.stream.times.searchsorted(piece.times - round(step / 2))]

    def _evenly_spaced(self, key: dict[str, str], framing: Framing) -> _Session:
        stream, rows = self.readings.stream(key)
        return _Session(replace(stream, times=framing.times(np.arange(len(rows)))), rows, SECOND / framing.rate)


def _open(path: Path, channels: Sequence[str], request: Request, space: Workspace) -> SensorTable:
    file = File(path, request.encoding or "utf-8", request.header)
    table, columns = open_sensor_table(file, request.columns, channels, space, labelled=True)
    roles = {role: table.columns[index] for role, index in columns.roles.items()}
    if space.summary.columns and (odd := (roles.keys() ^ space.summary.columns.keys()) - {"clock"}):
        raise InputError(f"Only one of {path} and {space.summary.sources[0]} has a {min(odd)} column.")
    space.summary.columns = space.summary.columns or roles
    opened = SensorTable(table, columns, request.time_format, request.skip_bad_rows, space)
    used = {*columns.roles.values(), *(columns.channels[name] for name in opened.readings.channels)}
    if not channels and (unused := [quoted(name) for i, name in enumerate(table.columns) if name and i not in used]):
        space.progress.note(f"Not used: {some(unused, 20)}. --channels chooses the channels.")
    return opened


def _warn_of_lookalikes(texts: set[str], space: Workspace) -> None:
    seen: dict[str, str] = {}
    for text in sorted(texts):
        other = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if other != text:
            space.progress.warn(f"The labels {quoted(other)} and {quoted(text)} look alike, but are two classes.")


def read(request: Request, space: Workspace) -> Recordings:
    if request.columns.get("label") == "":
        raise InputError("A data set needs labels, so --label cannot be empty.")
    if request.columns.get("time") == "" and not request.rate:
        raise InputError("Without times, say how many rows make a second with --rate.")
    paths = [path for source in request.sources for path in sorted(expand([source], space), key=natural_key)]
    if not paths:
        raise InputError("There is no table among the sources.")
    first = _open(paths[0], request.channels, request, space)
    channels = first.readings.channels
    rate = request.rate or first.native_rate()
    if not rate:
        raise space.summary.nothing_left(f"{paths[0]} has too few rows to tell their rate")
    framing = Framing.from_request(request, rate)

    def recordings() -> Iterator[Recording]:
        labels = set()
        for table in itertools.chain([first], (_open(path, channels, request, space) for path in paths[1:])):
            for key, piece, _ in table.pieces(framing):
                times = piece.times if piece.times[0] > _EARLIEST_DATE else None
                yield Recording(piece.x, piece.starts, table.readings.labels[piece.label], key, times)
            labels.update(table.readings.labels)
            table.readings.close()
        _warn_of_lookalikes(labels, space)

    return Recordings(recordings(), channels, rate)
