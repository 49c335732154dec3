"""Row filters: the conditions of `--where`, RecBole's intervals, and the k-core.

A filter that works both on arrays and in DuckDB has its two forms side by side. They keep the same rows.
"""

import csv
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recbole_ext.errors import BadArgument, quoted, some
from recbole_ext.io.workspace import Workspace, literal

BLANKS = " \t\n\xa0"
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
DECIMAL_COMMA = r"-?[0-9]+,[0-9][0-9]?"  # A comma before three digits may separate thousands.
DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
WHOLE_FLOAT = r"(-?[0-9]+)\.0+"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_INTERVAL = re.compile(r"\s*([\[(])([^,]+),([^,]+)([\])])\s*")


def plain(cell: object) -> str:
    """A cell as `=` compares it: `1.0` equals `1`, but `007` does not equal `7`. A missing cell is empty."""
    text = "" if cell is None else str(cell).strip(BLANKS)
    return whole[1] if (whole := re.fullmatch(WHOLE_FLOAT, text)) else text


@dataclass(frozen=True)
class Condition:
    """A test of one column. `=` and `!=` take several values. The other operators take one number or one date."""

    column: str
    operator: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{','.join(self.values)}"

    @property
    def compares_dates(self) -> bool:
        return self.operator in _COMPARISONS and bool(re.fullmatch(DATE, self.values[0]))

    def can_compare(self, text: str) -> bool:
        """Whether a `plain` cell is a number, or starts with a date, as the condition needs."""
        if self.operator not in _COMPARISONS:
            return True
        return bool(re.match(DATE, text) if self.compares_dates else re.fullmatch(f"{NUMBER}|{DECIMAL_COMMA}", text))

    def matches(self, cell: object) -> bool:
        """A cell that is not a number, or does not start with a date, fails a comparison with one."""
        text = plain(cell)
        if self.operator not in _COMPARISONS:
            return (text in self.values) == (self.operator == "=")
        if not self.can_compare(text):
            return False
        compare, value = _COMPARISONS[self.operator], self.values[0]
        if self.compares_dates:
            return compare(text[: len(value)], value)
        return compare(float(text.replace(",", ".")), float(value))


def parse_condition(text: str) -> Condition:
    """Values are separated by commas. A value that holds a comma goes in double quotes, as in CSV."""
    match = re.fullmatch(r"\s*([^=<>\s][^=<>]*?)\s*(!=|<=|>=|==|=|<|>)\s*([^\r\n]*)", text)
    if not match or not text.replace("\t", "").replace("\xa0", "").isprintable():
        raise BadArgument(
            f"--where {quoted(text)} is not a condition such as 'event=view,cart', 'id!=NA' or 'price>0'."
        )
    column, sign, rest = match[1], match[2].replace("==", "="), match[3]
    values = tuple(map(plain, next(csv.reader([rest], skipinitialspace=True)))) or ("",)
    if sign in _COMPARISONS and (len(values) > 1 or not re.fullmatch(f"{NUMBER}|{DATE}", values[0])):
        raise BadArgument(f"--where {quoted(text)}: {sign} needs one number, or one date such as 2024-01-31.")
    return Condition(column, sign, values)


def _plain(cell: str) -> str:
    text = f"trim(coalesce({cell}, ''), {literal(BLANKS)})"
    return rf"regexp_replace({text}, '^{WHOLE_FLOAT}$', '\1')"


def sql_number(text: str) -> str:
    """SQL for the number that `text` spells in digits, or NULL."""
    number = f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)"
    return f"if(regexp_full_match({text}, '{NUMBER}|{DECIMAL_COMMA}'), {number}, NULL)"


def _comparable(condition: Condition, cell: str) -> str:
    """SQL for the cell's date or number, which is NULL if it has none."""
    text = f"trim({cell}, {literal(BLANKS)})"
    if condition.compares_dates:
        return f"nullif(regexp_extract({text}, '^{DATE}'), '')"
    return sql_number(text)


def sql_test(condition: Condition, cell: str) -> tuple[str, object]:
    """A test of the text column `cell` that is never NULL, and the value of its one parameter."""
    if condition.operator in ("=", "!="):
        return f"(list_contains(?, {_plain(cell)}) = {condition.operator == '='})", list(condition.values)
    value = condition.values[0] if condition.compares_dates else float(condition.values[0])
    return f"coalesce({_comparable(condition, cell)} {condition.operator} ?, false)", value


def _warn_of_spellings(condition: Condition, cell: str, table: str, space: Workspace) -> None:
    start = f"--where {quoted(str(condition))}:"
    distinct = f"SELECT {_plain(cell)} AS value FROM (SELECT {cell} FROM {table} GROUP BY 1)"
    alike = f"FROM ({distinct}) WHERE list_contains(?, lower(value)) OR list_contains(?, value) ORDER BY 1"
    found = [value for (value,) in space.rows(alike, [v.lower() for v in condition.values], list(condition.values))]
    if absent := [quoted(value) for value in condition.values if value and value not in found]:
        common = space.rows(f"SELECT {cell} FROM {table} GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 5")
        examples = some(quoted(value or "") for (value,) in common)
        space.progress.warn(f"{start} no row has {some(absent)}. The most common values are {examples}.")
    elif others := [quoted(value) for value in found if value not in condition.values]:
        space.progress.warn(f"{start} some rows have {some(others)}, which is another value. Letter case counts.")


def warn_of_idle_conditions(conditions: Mapping[str, Condition], table: str, space: Workspace) -> None:
    """Warn of values that no row has, and of cells that cannot be compared. The keys are columns of `table`."""
    for cell, condition in conditions.items():
        if condition.operator in ("=", "!="):
            _warn_of_spellings(condition, cell, table, space)
            continue
        start = f"--where {quoted(str(condition))}:"
        odd = f"{_comparable(condition, cell)} IS NULL AND trim({cell}) <> ''"
        count, example = space.row(f"SELECT count(*), min({cell}) FROM {table} WHERE {odd}")
        if count:
            kind = "a date such as 2024-01-31" if condition.compares_dates else "a number such as 1234.5"
            space.progress.warn(f"{start} {quoted(example)} is not {kind}. Such rows ({count:,}) are dropped.")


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
    import numpy as np  # --help does without it.

    alive = np.ones(len(users), bool)
    sides = [(ids, interval) for ids, interval in ((users, user_interval), (items, item_interval)) if interval]
    while sides:
        survivors = alive.copy()
        for ids, interval in sides:
            survivors &= in_intervals(interval, np.bincount(ids[alive], minlength=ids.max(initial=0) + 1))[ids]
        if np.array_equal(survivors, alive):
            break
        alive = survivors
    return alive


def sql_outside_core(k: int) -> str:
    """A test of the rows of the table `events`. Deleting those that meet it, until none does, leaves the k-core."""
    return " OR ".join(
        f"{c} IN (SELECT {c} FROM events GROUP BY 1 HAVING count(*) < {k:d})" for c in ('"user"', "item")
    )
