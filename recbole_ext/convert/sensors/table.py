"""One table of sensor readings: its rows in DuckDB, its sessions, its sampling rate and its windows."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from recbole_ext.convert.request import GROUPS
from recbole_ext.convert.sensors.plan import Columns, ReadingPlan
from recbole_ext.convert.sensors.windows import GAP, NO_LABEL, SECOND, Framing, Piece, Stream, cut
from recbole_ext.errors import Ambiguous, BadFile, MissingColumn, quoted, some, suggestion
from recbole_ext.io import names
from recbole_ext.io.database import literal
from recbole_ext.io.filters import Condition, sql_test
from recbole_ext.io.table_base import Table, drop_bad_rows, malformed
from recbole_ext.io.times import Times, read_times
from recbole_ext.io.values import plain, replace_cells
from recbole_ext.io.workspace import Workspace

_EMPTY = "empty row"
_UNLABELLED = "('null', 'nan', 'na', 'n/a')"
_COMMA = r"[-+]?\d+,\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d?\d?,\d\d\d"
_FAR = 100  # A time is far from 0 if it is this many typical steps away.
_UNITS = {9: "seconds", 6: "milliseconds", 3: "microseconds", 0: "nanoseconds"}  # By their power of ten, in ns.
_TOLERANCE = 0.3  # How far from a whole number of intervals a step on a regular grid may be.
_STRETCH = 16  # The number of steps over which a pattern of long and short steps is judged.
_MAX_REPEATED_FRACTION = 0.25  # The fraction of a session's rows that may repeat a time.
_MAX_UPSAMPLING = 10
_MIN_SESSION_ROWS = 16  # If the clock jumps back more often than this on average, the file is taken as shuffled.
_HOLE = 1.5  # A step of more sampling intervals than this has room for another row.


def spelling_key(text: str) -> str:
    text = re.sub(r"^0+(?=\d+$)", "", plain(unicodedata.normalize("NFKC", text)).rstrip("."))
    return text.casefold() if len(text) > 1 else text


def _exclusion(condition: Condition) -> str:
    """The reason under which the rows that fail a condition are counted."""
    return f"does not meet {condition}"


def _tested_column(table: Table, condition: Condition) -> int:
    found = names.named(table.columns, condition.column)
    if len(found) != 1:
        listed = some((quoted(column) for column in table.columns if column), 20)
        raise MissingColumn(
            f"--where {quoted(str(condition))} needs one column {quoted(condition.column)}, and {table.path} has "
            f"{listed}.{'' if found else suggestion(condition.column, table.columns)}",
            column=condition.column,
        )
    return found[0]


class Readings:
    """The valid rows of one table, with parsed times and values. Bad rows are refused or counted on loading."""

    def __init__(self, table: Table, columns: Columns, plan: ReadingPlan, space: Workspace) -> None:
        self._table, self._space, self._roles = table, space, columns.roles
        self._name = f"readings_{space.new_path().name}"
        self.groups = [group for group in GROUPS if group in columns.roles]
        self._cells = {f"c{index}": name for index, name in enumerate(columns.channels)}
        self._conditions = {f"w{index}": condition for index, condition in enumerate(plan.where)}
        self.tested = [_tested_column(table, condition) for condition in plan.where]
        space.summary.sources.append(table.path.name)
        space.summary.dropped["malformed row"] += self._load(columns, plan.skip_bad_rows)
        with space.progress.task("Checking rows", None):
            for cell, condition in self._conditions.items():
                condition.respell(space, "raw", cell, plan.time_format, plan.skip_bad_rows)
            self._fix_decimal_commas()
            self._unify_spellings()
            if columns.numeric_only:
                self._cells = {cell: name for cell, name in self._cells.items() if self._holds_numbers(cell)}
            if not self._cells:
                raise MissingColumn(f"{table.path} has no column of numbers that could be a channel.")
            self._interpret(read_times(space, plan.time_format) if "time" in self._roles else Times("row"))
            self.named_values = {condition: self._named_values(cell) for cell, condition in self._conditions.items()}
            if not plan.skip_bad_rows:
                self._refuse_bad_rows()
            self._mark_zero_times()
        kept = ", ".join(f'"{column}"' for column in ("row", *self.groups))
        space.rows(f"CREATE TABLE {self._name}_excluded AS SELECT {kept} FROM {self._name} WHERE excluded")
        drop_bad_rows(self._name, space)
        self.channels = list(self._cells.values())
        self.labels = [label for (label,) in self._distinct("label") if label is not None]

    def _load(self, columns: Columns, skip_bad_rows: bool) -> int:
        roles = ["time", "clock", "label", *self.groups]
        cells = [*roles, *self._cells, *self._conditions]
        self._space.rows(f"CREATE TABLE cells ({', '.join(f'{cell}_ VARCHAR' for cell in cells)})")
        indices = [*map(self._roles.get, roles), *columns.channels.values(), *self.tested]
        bad = self._table.load("cells", indices, skip_bad_rows)
        if "clock" in self._roles:
            self._space.rows("UPDATE cells SET time_ = time_ || ' ' || clock_")
        cells.remove("clock")
        blanks = literal(" \t\n\xa0")
        trimmed = (f"nullif(trim(replace({c}_, '\N{MINUS SIGN}', '-'), {blanks}), '') AS \"{c}\"" for c in cells)
        self._space.rows(f"CREATE TABLE raw AS SELECT {', '.join(trimmed)} FROM cells; DROP TABLE cells")
        return bad

    def _fix_decimal_commas(self) -> None:
        """Replace decimal commas by points, but only if some comma in the table cannot be a thousands separator."""
        cells = ["time", *self._cells]
        proofs = (
            f"(',' IN {c} AND regexp_full_match({c}, '{_COMMA}') AND NOT regexp_full_match({c}, '{_THOUSANDS}'))"
            for c in cells
        )
        if self._space.rows(f"SELECT 1 FROM raw WHERE {' OR '.join(proofs)} LIMIT 1"):
            fixed = (f"{c} = if(regexp_full_match({c}, '{_COMMA}'), replace({c}, ',', '.'), {c})" for c in cells)
            self._space.rows(f"UPDATE raw SET {', '.join(fixed)}")

    def _unify_spellings(self) -> None:
        """`Walk` and `walk` are one class, and `01` and `1` one wearer. Single letters may differ by their case."""
        for role in ("label", *self.groups):
            texts = self._space.rows(
                f'SELECT "{role}" FROM raw WHERE "{role}" NOTNULL GROUP BY 1 ORDER BY count(*) DESC, 1'
            )
            usual = {
                text: self._space.summary.spellings.setdefault((role, spelling_key(text)), plain(text))
                for (text,) in texts
            }
            replace_cells(self._space, "raw", f'"{role}"', usual)
            for text in (text for text, spelt in usual.items() if plain(text) != spelt):
                self._space.note_once(f"The {role} {quoted(text)} is read as {quoted(usual[text])}.")

    def _holds_numbers(self, cell: str) -> bool:
        like_a_number = rf"regexp_matches({cell}, '^[-+]?[.]?\d') AND NOT regexp_matches({cell}, '\d[-/:]\d')"
        return self._space.row(f"SELECT 2 * count(*) FILTER ({like_a_number}) > count({cell}) FROM raw")[0]

    def _named_values(self, cell: str) -> set[str]:
        """Which of the values in the cell's condition some row has."""
        test, values = sql_test(replace(self._conditions[cell], operator="="), cell)
        found = self._space.rows(f"SELECT DISTINCT {cell} FROM raw WHERE {test}", values)
        return {x for x in self._conditions[cell].values for (text,) in found if Condition("", "=", (x,)).matches(text)}

    def _tests(self) -> dict[str, tuple[str, str]]:
        """From each problem to its test, and the cell to show with it. A row has the first problem that applies."""
        cells = ["time", "label", *(f'"{group}"' for group in self.groups), *self._cells]
        tests = {_EMPTY: (f"coalesce({', '.join(cells)}) IS NULL", "time")}
        tests |= {_exclusion(condition): (f"NOT {cell}_met", cell) for cell, condition in self._conditions.items()}
        tests["unreadable time"] = "ns IS NULL", "time"
        tests |= {f"no {group}": (f'"{group}" IS NULL', group) for group in self.groups}
        for cell, name in self._cells.items():
            tests[f"{quoted(name)} is not a number"] = f"NOT coalesce(abs({cell}_value) < 3e38, false)", cell
        return tests

    def _interpret(self, times: Times) -> None:
        problem = " ".join(f"WHEN {test} THEN {literal(reason)}" for reason, (test, _) in self._tests().items())
        values = [f"{cell}_value" for cell in self._cells]
        groups = [f'nfc_normalize("{group}") AS "{group}"' for group in self.groups]
        casts = [f"TRY_CAST({cell} AS DOUBLE) AS {cell}_value" for cell in self._cells]
        met = {f"{cell}_met": sql_test(condition, cell) for cell, condition in self._conditions.items()}
        casts += [f"{test} AS {name}" for name, (test, _) in met.items()]
        self._space.rows(
            f"""CREATE TABLE {self._name} AS
                SELECT row, time, ns, if(lower(label) IN {_UNLABELLED}, NULL, nfc_normalize(label)) AS label,
                    {", ".join([*groups, *values])}, CASE {problem} END AS problem,
                    NOT ({" AND ".join(["true", *met])}) AND problem <> '{_EMPTY}' AS excluded
                FROM (SELECT *, {times.nanoseconds} AS ns, {", ".join(casts)} FROM {times.relation})""",
            *(parameter for _, parameter in met.values()),
        )

    def _mark_zero_times(self) -> None:
        """Loggers such as WISDM's write 0 for a missing time. Then several rows have it, and none is near it."""
        zeros, nearest = self._space.row(
            f"SELECT count(*) FILTER (ns = 0), min(abs(ns)) FILTER (ns <> 0) FROM {self._name} WHERE problem ISNULL"
        )
        steps = f"SELECT abs(ns::DOUBLE - lag(ns) OVER (ORDER BY row)) AS step FROM {self._name} WHERE ns <> 0"
        typical = f"SELECT quantile_disc(step, 0.5) FROM (FROM ({steps}) WHERE step > 0 LIMIT 10000)"
        if zeros > 1 and nearest and nearest > _FAR * (self._space.row(typical)[0] or math.inf):
            self._space.rows(f"UPDATE {self._name} SET problem = 'the time is 0' WHERE ns = 0 AND problem ISNULL")

    def _refuse_bad_rows(self) -> None:
        bad = f"FROM {self._name} WHERE problem <> '{_EMPTY}' AND NOT excluded"
        if found := self._space.rows(f"SELECT row, problem {bad} ORDER BY row LIMIT 1"):
            row, reason = found[0]
            (value,) = self._space.row(f'SELECT "{self._tests()[reason][1]}" FROM raw WHERE rowid = ?', row)
            raise malformed(self._table.location(row), f"{reason}: {quoted(value) if value else 'the cell is empty'}")

    def time_unit(self) -> str | None:
        """How the times were read: as dates, or as numbers of which unit. None if no row shows it."""
        latest = f"SELECT TRY_CAST(time AS DOUBLE), ns FROM {self._name} WHERE ns <> 0 ORDER BY ns DESC LIMIT 1"
        if not (found := self._space.rows(latest)):
            return None
        number, nanoseconds = found[0]
        factor = nanoseconds / number if number else 0
        return next((unit for power, unit in _UNITS.items() if math.isclose(factor, 10**power, rel_tol=1e-3)), "dates")

    def _distinct(self, *columns: str) -> list[tuple]:
        selected = ", ".join(f'"{column}"' for column in columns) or "1"
        return self._space.rows(f"SELECT DISTINCT {selected} FROM {self._name} ORDER BY ALL")

    def stream_keys(self) -> list[dict[str, str]]:
        """Each stream's subject, position and device."""
        return [dict(zip(self.groups, key, strict=False)) for key in self._distinct(*self.groups)]

    def stream(self, key: dict[str, str]) -> tuple[Stream, np.ndarray]:
        """One stream in file order, and its row numbers, which also serve as times if there is no time column."""
        condition = " AND ".join(["true", *(f'"{group}" = ?' for group in key)])
        otherwise = NO_LABEL if "label" in self._roles else 0  # A table without labels is all one class.
        found = self._space.database.execute(
            f"""SELECT row, ns, coalesce(list_position(?::VARCHAR[], label) - 1, {otherwise}) AS code,
                {", ".join(f"{cell}_value" for cell in self._cells)} FROM {self._name}
                WHERE {condition} ORDER BY row""",
            [self.labels, *key.values()],
        ).fetchnumpy()
        rows, times, labels, *values = map(np.asarray, found.values())
        return Stream(times, np.stack(values, axis=1), labels), rows  # The labels are indices into `self.labels`.

    def excluded_rows(self, key: dict[str, str]) -> np.ndarray:
        """The numbers of the stream's rows that fail a condition, in ascending order."""
        condition = " AND ".join(["true", *(f'"{group}" = ?' for group in key)])
        query = f"SELECT row FROM {self._name}_excluded WHERE {condition} ORDER BY row"
        return np.asarray(self._space.database.execute(query, list(key.values())).fetchnumpy()["row"])

    def written_times(self, rows: np.ndarray) -> list[str | None]:
        """The times of these rows, as the file spells them."""
        query = f"SELECT row, time FROM {self._name} WHERE row IN (SELECT unnest(?::BIGINT[]))"
        cells = dict(self._space.rows(query, rows.tolist()))
        return [cells[row] for row in rows.tolist()]

    def close(self) -> None:
        self._space.rows(f"DROP TABLE {self._name}; DROP TABLE {self._name}_excluded")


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
            raise Ambiguous(
                f"{problem} Either the times are rounded, or a column for the subject, position or device "
                "was not found."
            )
        if not self.plan.skip_bad_rows:
            raise BadFile(f"{problem} They repeat its readings too. Drop these copies with --skip-bad-rows.")

    def _refuse_unknown_unit(self, row: np.ndarray, step: float) -> None:
        (time,) = self.readings.written_times(row)
        if re.fullmatch(r"[-+.\deE]+", time or ""):
            raise Ambiguous(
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
                    raise BadFile(
                        f"{self._path} has {rate:.3g} rows a second, too few for {framing.rate:g} Hz.", path=self._path
                    )
                for stream in session.without(excluded):
                    for piece in cut([stream], framing, self._summary, max(GAP, round(3 * step))):
                        yield key, piece, session.rows[session.stream.times.searchsorted(piece.times - round(step / 2))]

    def _evenly_spaced(self, key: dict[str, str], rate: float, excluded: np.ndarray) -> _Session:
        stream, rows = self.readings.stream(key)
        places = np.arange(len(rows)) + excluded.searchsorted(rows)
        return _Session(replace(stream, times=np.rint(places * (SECOND / rate)).astype(np.int64)), rows, SECOND / rate)
