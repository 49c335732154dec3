"""Row filters: the conditions of `--where`, RecBole's intervals, and the k-core.

A filter that works both on arrays and in DuckDB has its two forms side by side. They keep the same rows.
"""

import csv
import operator
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from recbole_ext.errors import BadArgument, BadRow, quoted, some
from recbole_ext.io import values
from recbole_ext.io.database import literal
from recbole_ext.io.values import DATE, NUMBER, plain
from recbole_ext.io.workspace import Workspace

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_INTERVAL = re.compile(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*")


@dataclass(frozen=True)
class Condition:
    """A test of one column. `=` and `!=` take several values. The other operators take one number or one date."""

    column: str
    operator: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{','.join(self.values)}"

    @property
    def compares(self) -> bool:
        return self.operator in _COMPARISONS

    @property
    def compares_dates(self) -> bool:
        return self.compares and bool(re.fullmatch(DATE, self.values[0]))

    def _compared(self, text: str) -> Any:
        if self.compares_dates:
            return text[:10] if re.match(DATE, text) else None
        return float(text) if re.fullmatch(NUMBER, text) else None

    def matches(self, cell: object) -> bool:
        """`=` ignores letter case, and finds a part between bars. A comparison takes a cell as `respelt` gives it."""
        text = plain(cell)
        if not self.compares:
            parts = {text.lower(), *(plain(part).lower() for part in text.split("|"))}
            return parts.isdisjoint(map(str.lower, self.values)) != (self.operator == "=")
        value = self._compared(text)
        return value is not None and _COMPARISONS[self.operator](value, self._compared(self.values[0]))

    def _unreadable(self, cell: str, **fields: str) -> BadRow:
        kind = "a date" if self.compares_dates else "a number"
        advice = "Fix it, or drop such rows with --skip-bad-rows." if fields else "Fix it, or leave it blank."
        return BadRow(f"{quoted(str(self))} cannot be tested, because {quoted(cell)} is not {kind}.", advice, **fields)

    def respelt(self, cells: Collection[str], date_order: str | None) -> dict[str, str]:
        """A column's numbers or dates in their plain form. A cell without digits is neither, and fails the test."""
        found = values.as_dates(cells, date_order) if self.compares_dates else values.as_numbers(cells, self.column)
        for cell in cells:
            if re.search("[0-9]", cell) and self._compared(found.get(cell, cell)) is None:
                raise self._unreadable(cell)
        return found

    def respell(self, space: Workspace, table: str, cell: str, date_order: str | None, skip_bad_rows: bool) -> None:
        """The same in place, for a column of trimmed text."""
        if self.compares_dates:
            values.respell_dates(space, table, cell, date_order)
        elif self.compares:
            values.replace_cells(space, table, cell, values.column_numbers(space, table, cell, self.column))
        if self.compares and not skip_bad_rows:
            odd = f"{_comparable(self, cell)} IS NULL AND regexp_matches({cell}, '[0-9]')"
            for (example,) in space.rows(f"SELECT {cell} FROM {table} WHERE {odd} LIMIT 1"):
                raise self._unreadable(example, flag="--skip-bad-rows")


def parse_condition(text: str) -> Condition:
    """Values are separated by commas. A value that holds a comma goes in double quotes, as in CSV."""
    match = re.fullmatch(r"\s*([^=<>\s][^=<>]*?)\s*(!=|<=|>=|==|=|<|>)\s*([^\r\n]*)", text)
    if not match or not text.replace("\t", "").replace("\xa0", "").isprintable():
        raise BadArgument(
            f"--where {quoted(text)} is not a condition such as 'event=view,cart', 'id!=NA' or 'price>0'."
        )
    column, sign, rest = match[1], match[2].replace("==", "="), match[3]
    given = tuple(map(plain, next(csv.reader([rest], skipinitialspace=True)))) or ("",)
    if sign in _COMPARISONS and (len(given) > 1 or not re.fullmatch(f"{NUMBER}|{DATE}", given[0])):
        raise BadArgument(f"--where {quoted(text)}: {sign} needs one number, or one date such as 2024-01-31.")
    return Condition(column, sign, given)


def _comparable(condition: Condition, cell: str) -> str:
    """SQL for the cell's date or number, which is NULL if it has none."""
    return f"nullif(regexp_extract({cell}, '^{DATE}'), '')" if condition.compares_dates else values.sql_number(cell)


def sql_test(condition: Condition, cell: str) -> tuple[str, object]:
    """A test of the column `cell` of trimmed text that is never NULL, and the value of its one parameter."""
    if not condition.compares:
        part = values.sql_plain(f"trim(x, {literal(values.BLANKS)})")
        parts = f"list_transform(string_split({cell}, '|'), lambda x: {part})"
        texts = f"if('|' IN {cell}, [{cell}] || {parts}, [coalesce({values.sql_plain(cell)}, '')])"
        found = f"list_has_any(?, list_transform({texts}, lambda x: lower(x)))"
        return f"({found} = {condition.operator == '='})", [value.lower() for value in condition.values]
    value = condition.values[0] if condition.compares_dates else float(condition.values[0])
    return f"coalesce({_comparable(condition, cell)} {condition.operator} ?, false)", value


def warn_of_idle_conditions(conditions: Mapping[str, Condition], table: str, space: Workspace) -> None:
    """Of values that no row has. The keys are columns of `table`."""
    for cell, condition in conditions.items():
        absent = []
        for value in filter(None, () if condition.compares else condition.values):
            test, parameter = sql_test(Condition("", "=", (value,)), cell)
            absent += [] if space.rows(f"SELECT 1 FROM {table} WHERE {test} LIMIT 1", parameter) else [quoted(value)]
        if absent:
            common = space.rows(f"SELECT {cell} FROM {table} GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 5")
            examples = some(quoted(value or "") for (value,) in common)
            space.progress.warn(
                f"--where {quoted(str(condition))}: no row has {some(absent)}. The most common values are {examples}."
            )


def parse_intervals(value: Any) -> list[tuple[str, float, float, str]]:
    """An unquoted `[5,10]` reaches us from YAML as a list, and means the same."""
    text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
    intervals = []
    for part in text.split(";"):
        match = _INTERVAL.fullmatch(part)
        try:
            if match and float(match[2]) <= float(match[3]):
                intervals.append((match[1], float(match[2]), float(match[3]), match[4]))
                continue
        except ValueError:
            pass
        raise ValueError('should be an interval such as "[5,inf)"')
    return intervals


def in_intervals(intervals: Any, numbers: Any) -> Any:
    """Which of an array's numbers lie in any of the intervals."""
    inside = False
    for opening, low, high, closing in parse_intervals(intervals):
        above = numbers >= low if opening == "[" else numbers > low
        inside = inside | (above & (numbers <= high if closing == "]" else numbers < high))
    return inside


def k_core(users: Any, items: Any, user_interval: object, item_interval: object) -> Any:
    """A mask of the events left when users and items with counts outside the intervals go, repeatedly."""
    from recbole_ext import mapped  # --help does without NumPy.

    alive, before = mapped.full(len(users), True, bool), -1
    sides = [(ids, interval) for ids, interval in ((users, user_interval), (items, item_interval)) if interval]
    while sides and before != (before := int(alive.sum())):
        counts = [mapped.tally(ids, int(ids.max(initial=0)) + 1, alive) for ids, _ in sides]
        for (ids, interval), own in zip(sides, counts, strict=True):
            alive &= mapped.take(mapped.each(partial(in_intervals, interval), own), ids)
    return alive


def sql_outside_core(k: int) -> str:
    """A test of the rows of the table `events`. Deleting those that meet it, until none does, leaves the k-core."""
    return " OR ".join(
        f"{c} IN (SELECT {c} FROM events GROUP BY 1 HAVING count(*) < {k:d})" for c in ('"user"', "item")
    )
