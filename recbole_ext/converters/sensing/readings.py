"""A sensor table in DuckDB, from which one stream at a time is taken into memory."""

import numpy as np

from recbole_ext.converters.request import GROUPS
from recbole_ext.converters.sensing.columns import Columns
from recbole_ext.converters.sensing.streams import NO_LABEL, Stream
from recbole_ext.converters.table_base import Table, drop_bad_rows, malformed
from recbole_ext.converters.times import Times, read_times
from recbole_ext.converters.workspace import Workspace, literal
from recbole_ext.errors import InputError, quoted

_EMPTY = "empty row"
_UNLABELLED = "('null', 'nan', 'na', 'n/a')"
_COMMA = r"[-+]?\d+,\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d?\d?,\d\d\d"


class Readings:
    """The valid rows of one table, with parsed times and values. Bad rows are refused or counted on loading."""

    def __init__(
        self, table: Table, columns: Columns, time_format: str | None, skip_bad_rows: bool, space: Workspace
    ) -> None:
        self._table, self._space, self._roles = table, space, columns.roles
        self._name = f"readings_{space.new_path().name}"
        self.groups = [group for group in GROUPS if group in columns.roles]
        self._cells = {f"c{index}": name for index, name in enumerate(columns.channels)}
        space.summary.sources.append(table.path.name)
        space.summary.dropped["malformed row"] += self._load(columns, skip_bad_rows)
        with space.progress.task("Checking rows", None):
            self._fix_decimal_commas()
            if columns.numeric_only:
                self._cells = {cell: name for cell, name in self._cells.items() if self._holds_numbers(cell)}
            if not self._cells:
                raise InputError(f"{table.path} has no column of numbers that could be a channel.")
            self._interpret(read_times(space, time_format) if "time" in self._roles else Times("row"), skip_bad_rows)
        drop_bad_rows(self._name, space)
        self.channels = list(self._cells.values())
        self.labels = [label for (label,) in self._distinct("label") if label is not None]

    def _load(self, columns: Columns, skip_bad_rows: bool) -> int:
        roles = ["time", "clock", "label", *self.groups]
        cells = [*roles, *self._cells]
        self._space.rows(f"CREATE TABLE cells ({', '.join(f'{cell}_ VARCHAR' for cell in cells)})")
        bad = self._table.load("cells", [*map(self._roles.get, roles), *columns.channels.values()], skip_bad_rows)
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

    def _holds_numbers(self, cell: str) -> bool:
        like_a_number = rf"regexp_matches({cell}, '^[-+]?[.]?\d')"
        return self._space.row(f"SELECT 2 * count(*) FILTER ({like_a_number}) > count({cell}) FROM raw")[0]

    def _interpret(self, times: Times, skip_bad_rows: bool) -> None:
        groups = [f'"{group}"' for group in self.groups]
        # From each problem to its test, and the cell to show with it.
        tests = {_EMPTY: (f"coalesce({', '.join(['time', 'label', *groups, *self._cells])}) IS NULL", "time")}
        tests["unreadable time"] = "ns IS NULL", "time"
        tests |= {f"no {group}": (f'"{group}" IS NULL', group) for group in self.groups}
        for cell, name in self._cells.items():
            tests[f"{quoted(name)} is not a number"] = f"NOT coalesce(abs({cell}_value) < 3e38, false)", cell
        problem = " ".join(f"WHEN {test} THEN {literal(reason)}" for reason, (test, _) in tests.items())
        values = [f"{cell}_value" for cell in self._cells]
        names = [f"nfc_normalize({group}) AS {group}" for group in groups]
        casts = (f"TRY_CAST({cell} AS DOUBLE) AS {cell}_value" for cell in self._cells)
        self._space.rows(
            f"""CREATE TABLE {self._name} AS
                SELECT row, time, ns, if(lower(label) IN {_UNLABELLED}, NULL, nfc_normalize(label)) AS label,
                    {", ".join([*names, *values])}, CASE {problem} END AS problem
                FROM (SELECT *, {times.nanoseconds} AS ns, {", ".join(casts)} FROM {times.relation})"""
        )
        first_bad = f"SELECT row, problem FROM {self._name} WHERE problem <> '{_EMPTY}' ORDER BY row LIMIT 1"
        if not skip_bad_rows and (found := self._space.rows(first_bad)):
            row, reason = found[0]
            (value,) = self._space.row(f'SELECT "{tests[reason][1]}" FROM raw WHERE rowid = ?', row)
            raise malformed(self._table.location(row), f"{reason}: {quoted(value) if value else 'the cell is empty'}")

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

    def written_times(self, rows: np.ndarray) -> list[str | None]:
        """The times of these rows, as the file spells them."""
        query = f"SELECT row, time FROM {self._name} WHERE row IN (SELECT unnest(?::BIGINT[]))"
        cells = dict(self._space.rows(query, rows.tolist()))
        return [cells[row] for row in rows.tolist()]

    def close(self) -> None:
        self._space.rows(f"DROP TABLE {self._name}")
