"""Which items a list may hold: allowed ones, blocked ones, and conditions on item columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from recbole_ext.data.features import Cell, ItemTable
from recbole_ext.errors import Ambiguous, BadArgument, MissingColumn, quoted, some, suggestion
from recbole_ext.io.filters import Condition, parse_condition
from recbole_ext.io.ids import IdIndex, refuse_rounded
from recbole_ext.io.names import named
from recbole_ext.io.values import as_list, list_marks, plain

Where = str | Sequence[str] | None
_SPELLINGS = {"true": ("true", "yes", "y", "t", "1"), "false": ("false", "no", "n", "f", "0")}


class Allowed(NamedTuple):
    """What some rules leave, and what the user should hear about them."""

    items: np.ndarray | None  # (V) a mask; None where there are no rules.
    unknown: list[str]  # The ids in the rules that the run does not know.
    warnings: list[str]


def _conditions(where: Where) -> tuple[Condition, ...]:
    texts = (
        [] if where is None else [where] if isinstance(where, str) or not isinstance(where, Iterable) else list(where)
    )
    if not all(isinstance(text, str) for text in texts):
        raise BadArgument("where takes conditions as text, such as 'price<20'. To give ids, use only or exclude.")
    return tuple(map(parse_condition, texts))


def _test(condition: Condition) -> Callable[[Cell], bool]:
    """`true` and `false` match their usual spellings. A list meets a condition if one of its values does."""
    positive = replace(condition, operator="=") if condition.operator == "!=" else condition
    spellings = {spelling for value in condition.values for spelling in _SPELLINGS.get(value.lower(), ())}
    matches = lru_cache(maxsize=4096)(lambda cell: positive.matches(cell) or plain(cell).lower() in spellings)

    def test(cell: Cell) -> bool:
        # In an atomic file's list, `_` stands for a space.
        values = [cell] if isinstance(cell, str) else [*cell, *(value.replace("_", " ") for value in cell)] or [""]
        return any(map(matches, values)) == (positive is condition)

    return test


def _as_tested(condition: Condition, cells: list[Cell], date_order: str | None) -> list[Cell]:
    """With plain numbers or dates for a comparison, and otherwise with the parts of a cell that has several."""
    distinct = dict.fromkeys(x for cell in cells for x in ([cell] if isinstance(cell, str) else cell))
    if condition.compares:
        try:
            found = condition.respelt(distinct, date_order)
        except Ambiguous as error:
            error.advice = "Write dates as in 2024-01-31." if "flag" in error.fields else error.advice
            raise
        return [found.get(x, x) if isinstance(x, str) else [found.get(part, part) for part in x] for x in cells]
    marks = "|" if named([condition.column], "title") else list_marks(distinct)
    parts = {cell: [cell, *map(str, as_list(cell, marks))] for cell in distinct if any(mark in cell for mark in marks)}
    return [parts.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]


def _warnings(condition: Condition, cells: list[Cell], met: np.ndarray) -> Iterator[str]:
    """Signs that a condition and its column are not written alike."""
    distinct = dict.fromkeys(x for cell in cells for x in ([cell] if isinstance(cell, str) else cell))
    values, name = [text for text in dict.fromkeys(map(plain, distinct)) if text], quoted(str(condition))
    if not (~met if condition.operator == "!=" else met).any():
        effect = "removes no item by its value" if condition.operator == "!=" else "is true of no item"
        yield f"{name} {effect}. The column has {some(map(quoted, values)) or 'only blanks'}."
    elif condition.compares:
        if odd := [text for text in values if not re.search("[0-9]", text)]:
            yield f"{name} is false of {some(map(quoted, odd))}, which has no digits."
    elif len(condition.values) == 1 and condition.values[0].lower() in _SPELLINGS:
        if odd := [text for text in values if not any(text.lower() in group for group in _SPELLINGS.values())]:
            yield f"{name} takes {some(map(quoted, odd))} as neither true nor false."
    else:
        present = {"", *_SPELLINGS, *(text.lower().replace("_", mark) for text in values for mark in "_ ")}
        if absent := [value for value in condition.values if value.lower() not in present]:
            yield f"{name}: no item has {some(map(quoted, absent))}."


class _Table:
    """An `ItemTable` whose rows are matched to a run's items."""

    def __init__(self, table: ItemTable, index: IdIndex) -> None:
        self.columns = table["columns"]
        self.items = np.array([index.find(token) for token in table["ids"]], np.int64)
        self.unmatched = defaultdict[str, list[int]](list)  # The rows of each id that the run does not know.
        for row in np.flatnonzero(self.items == 0).tolist():
            self.unmatched[plain(table["ids"][row])].append(row)

    def column(self, name: str) -> list[Cell] | None:
        """The conversion puts `item_` before a name that events have too."""
        names = list(self.columns)
        found = named(names, name) or named(names, f"item_{name}")
        if len(found) > 1:
            raise Ambiguous(f"Both {quoted(names[found[0]])} and {quoted(names[found[1]])} could be the column {name}.")
        return self.columns[names[found[0]]] if found else None


class Rules:
    """Turns rules into masks of a run's items. A fresh table's columns take the place of the stored ones."""

    def __init__(
        self,
        index: IdIndex,
        stored: Callable[[], Iterable[ItemTable]],
        date_order: str | None,
        fresh: ItemTable | None = None,
    ) -> None:
        self._index, self._read_stored, self._size, self._date_order = index, stored, index.size, date_order
        self._fresh = _Table(fresh, index) if fresh else None
        self._meeting = lru_cache(maxsize=64)(self._uncached_meeting)

    @cached_property
    def _stored(self) -> list[_Table]:
        return [_Table(table, self._index) for table in self._read_stored()]

    def _without_row(self, table: _Table) -> int:
        return int((np.bincount(table.items, minlength=self._size)[1 : self._index.used] == 0).sum())

    def match_new_item(self, token: str) -> None:
        """The index has gained this item, which the fresh table may already describe."""
        if self._fresh and (rows := self._fresh.unmatched.pop(token, None)):
            self._fresh.items[rows] = self._index.find(token)
            self._meeting.cache_clear()

    def without_fresh_row(self) -> int:
        return self._without_row(self._fresh) if self._fresh else 0

    def _cells(self, name: str) -> tuple[_Table, list[Cell]]:
        if self._fresh and (cells := self._fresh.column(name)) is not None:
            return self._fresh, cells
        for table in self._stored:
            if (cells := table.column(name)) is not None:
                return table, cells
        names = dict.fromkeys(one for table in [self._fresh, *self._stored] if table for one in table.columns)
        known = f", only {some(names, 20)}" if names else ""
        raise MissingColumn(
            f"The items have no column {quoted(name)}{known}.{suggestion(name, names)} "
            "Give a table that has it with --item-file.",
            column=name,
        )

    def _uncached_meeting(self, conditions: tuple[Condition, ...]) -> tuple[np.ndarray, list[str]]:
        """An item needs a row that meets all the conditions on that row's table."""
        rows: dict[_Table, np.ndarray] = {}
        warnings: list[str] = []
        for condition in conditions:
            table, cells = self._cells(condition.column)
            cells = _as_tested(condition, cells, self._date_order)
            met = np.fromiter(map(_test(condition), cells), bool, len(cells))
            rows[table] = rows.get(table, True) & met
            warnings += _warnings(condition, cells, met)
        for table in rows:  # A fresh table's missing rows are reported when it is set.
            if table is not self._fresh and (missing := self._without_row(table)):
                warnings.append(
                    f"{missing:,} items have no row among the run's item columns, and meet no condition on them."
                )
        masks = [np.bincount(table.items[met], minlength=self._size) > 0 for table, met in rows.items()]
        return np.all(masks, axis=0), warnings

    def _among(self, ids: Sequence[str]) -> np.ndarray:
        mask = np.zeros(self._size, bool)
        mask[[self._index.find(token) for token in ids]] = True
        return mask

    def allowed(self, only: Sequence[str] | None, exclude: Sequence[str] | None, where: Where) -> Allowed:
        masks = ([] if only is None else [self._among(only)]) + ([~self._among(exclude)] if exclude else [])
        warnings: list[str] = []
        if conditions := _conditions(where):
            met, warnings = self._meeting(conditions)
            masks.append(met)
        unknown = [token for token in dict.fromkeys([*(only or ()), *(exclude or ())]) if token not in self._index]
        refuse_rounded(unknown, "item")
        return Allowed(np.all(masks, axis=0) if masks else None, unknown, warnings)
