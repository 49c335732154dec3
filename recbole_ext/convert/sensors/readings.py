"""A sensor table in DuckDB, from which one stream at a time is taken into memory."""

import math
from dataclasses import replace

import numpy as np

from recbole_ext.convert.request import GROUPS
from recbole_ext.convert.sensors.plan import Columns, ReadingPlan
from recbole_ext.convert.sensors.windows import NO_LABEL, Stream
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.io import names
from recbole_ext.io.filters import Condition, plain, sql_test
from recbole_ext.io.table_base import Table, drop_bad_rows, malformed
from recbole_ext.io.times import Times, read_times
from recbole_ext.io.workspace import Workspace, literal

_EMPTY = "empty row"
_UNLABELLED = "('null', 'nan', 'na', 'n/a')"
_COMMA = r"[-+]?\d+,\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d?\d?,\d\d\d"
_FAR = 100  # A time is far from 0 if it is this many typical steps away.
_UNITS = {9: "seconds", 6: "milliseconds", 3: "microseconds", 0: "nanoseconds"}  # By their power of ten, in ns.


def _exclusion(condition: Condition) -> str:
    """The reason under which the rows that fail a condition are counted."""
    return f"does not meet {condition}"


def _tested_column(table: Table, condition: Condition) -> int:
    found = names.named(table.columns, condition.column)
    if len(found) != 1:
        listed = some((quoted(column) for column in table.columns if column), 20)
        raise InputError(
            f"--where {quoted(str(condition))} needs one column {quoted(condition.column)}, and {table.path} has "
            f"{listed}.{'' if found else suggestion(condition.column, table.columns)}"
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
            self._fix_decimal_commas()
            if columns.numeric_only:
                self._cells = {cell: name for cell, name in self._cells.items() if self._holds_numbers(cell)}
            if not self._cells:
                raise InputError(f"{table.path} has no column of numbers that could be a channel.")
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
        compared = (cell for cell, condition in self._conditions.items() if condition.operator[0] in "<>")
        cells = ["time", *self._cells, *compared]
        proofs = (
            f"(',' IN {c} AND regexp_full_match({c}, '{_COMMA}') AND NOT regexp_full_match({c}, '{_THOUSANDS}'))"
            for c in cells
        )
        if self._space.rows(f"SELECT 1 FROM raw WHERE {' OR '.join(proofs)} LIMIT 1"):
            fixed = (f"{c} = if(regexp_full_match({c}, '{_COMMA}'), replace({c}, ',', '.'), {c})" for c in cells)
            self._space.rows(f"UPDATE raw SET {', '.join(fixed)}")

    def _holds_numbers(self, cell: str) -> bool:
        like_a_number = rf"regexp_matches({cell}, '^[-+]?[.]?\d')"
        return self._space.row(f"SELECT 2 * count(*) FILTER ({like_a_number}) > count({cell}) FROM raw")[0]

    def _named_values(self, cell: str) -> set[str]:
        """Which of the values in the cell's condition some row has."""
        test, values = sql_test(replace(self._conditions[cell], operator="="), cell)
        return {plain(value) for (value,) in self._space.rows(f"SELECT DISTINCT {cell} FROM raw WHERE {test}", values)}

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
