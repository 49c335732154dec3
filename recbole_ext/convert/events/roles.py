"""Finds the user, the item and the time in a user's own table. A column must fit by its name and by its values.

Where no column or more than one does, the user is asked. The values are those of the table's first rows.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import pandas as pd

from recbole_ext.errors import Ambiguous, BadFile, InputError, MissingColumn, quoted
from recbole_ext.io import names
from recbole_ext.io.table_base import Table, load_trimmed
from recbole_ext.io.times import read_times
from recbole_ext.io.values import MISSING, MISSING_IDS
from recbole_ext.io.workspace import Workspace, quiet

_MOST_COLUMNS, _MOST = 200, 0.9
_LEAST_ROWS = 20  # With fewer, it means nothing that no item occurs twice.
_LIKE_AN_ID = re.compile(r"(id|code|no|number|sku|key|ref)$")
_LIKE_A_TIME = re.compile(r"date|time|ed(at|on)$")
_DATE = r"(?i)\W*(\w+,? )?(\d{1,4}(st|nd|rd|th)?[-/., ]+\w{1,9}|[a-z]{3,9}\.? \d\d?\w*)[-/., ]+\d{1,4}([ tT_,].*)?"
_SEVERAL_IDS = r"[^\s,;|]*\d[^\s,;|]*([\s,;|]+[^\s,;|]*\d[^\s,;|]*)+"


class Sample:
    """A table's first rows as text, with a column for each index."""

    def __init__(self, table: Table, space: Workspace) -> None:
        self._table, self._space, self._names = table, space, [names.simplified(name) for name in table.columns]
        usual = {name for groups in names.USUAL.values() for group in groups for name in group.split()}
        indices = [i for i, name in enumerate(self._names) if i < _MOST_COLUMNS or name in usual]
        self.rows = pd.DataFrame(columns=indices, dtype=object)
        with suppress(InputError):  # Reading the whole table reports it.
            load_trimmed(table, "sample", {f"c{index}": index for index in indices}, space, True, sample=True)
            self.rows = pd.DataFrame(space.rows("FROM sample"), columns=indices, dtype=object).dropna(how="all")

    def _cells(self, index: int, missing: Collection[str] = MISSING_IDS) -> pd.Series:
        cells = self.rows[index].dropna() if index in self.rows else pd.Series(dtype=object)
        return cells[~cells.str.lower().isin(missing)]

    def _both(self, first: int, second: int) -> pd.DataFrame:
        return pd.concat({"first": self._cells(first), "second": self._cells(second)}, axis=1, join="inner")

    def _decides(self, first: int, second: int) -> bool:
        """Whether each value of the first column goes with one value of the second."""
        return self._both(first, second).drop_duplicates()["first"].is_unique

    def _same_ids(self, first: int, second: int) -> bool:
        same_rows = self._cells(first).index.equals(self._cells(second).index)
        return same_rows and self._decides(first, second) and self._decides(second, first)

    def _repeats(self, index: int) -> bool:
        return not self._cells(index).is_unique

    def _shown(self, indices: Sequence[int]) -> str:
        examples = (", ".join(quoted(cell, 30) for cell in self._cells(index, ()).unique()[:3]) for index in indices)
        lines = [f"\n  {quoted(self._table.columns[i])}: {text}" for i, text in zip(indices, examples, strict=True)]
        return "".join(lines[:20]) + "\n"

    def _asking(
        self, kind: type[InputError], role: str, text: str, indices: Sequence[int], hint: str = ""
    ) -> Exception:
        choices = [self._table.columns[index] for index in indices] if kind is Ambiguous else ["COLUMN"]
        fields = {"role": role, "flag": names.flag(role), "choices": choices}
        return kind(
            f"{self._table.path}: {text}{self._shown(indices)}", f"Name it with {fields['flag']}.{hint}", **fields
        )

    def _several(self, role: str, indices: Sequence[int]) -> Exception:
        listed = " and ".join(quoted(self._table.columns[index]) for index in indices[:5])
        text = f"{'both' if len(indices) == 2 else 'each of'} {listed} could be the {role} column."
        return self._asking(Ambiguous, role, text, indices)

    def _none(self, role: str, free: Sequence[int], hint: str = "") -> Exception:
        return self._asking(MissingColumn, role, f"no column has a usual name and values for the {role}.", free, hint)

    def _by_name(self, role: str, free: Sequence[int]) -> Iterator[list[int]]:
        """The columns of each group of usual names, in the group's order."""
        for group in names.USUAL[role]:
            yield [index for name in group.split() for index in free if self._names[index] == name]

    def free(self, taken: Collection[int | None]) -> list[int]:
        return [index for index, name in enumerate(self._table.columns) if name and index not in taken]

    def id_column(self, role: str, taken: Collection[int | None]) -> int:
        """Columns that are the same ids under other names count as one."""
        free = self.free(taken)
        groups = [group for group in self._by_name(role, free) if group]
        if not groups:
            raise self._none(role, free)
        filled = next(filter(None, ([i for i in group if len(self._cells(i))] for group in groups)), groups[0])
        first, *others = [index for index in filled if self._repeats(index)] or filled
        if rivals := [index for index in others if not self._same_ids(first, index)]:
            raise self._several(role, [first, *rivals])
        if role == "item" and len(self._cells(first)) >= _LEAST_ROWS and not self._repeats(first):
            named = [index for group in groups for index in group]
            if rivals := [i for i in free if (i in named or _LIKE_AN_ID.search(self._names[i])) and self._repeats(i)]:
                text = f"no value of {quoted(self._table.columns[first])} occurs twice, so it may number the rows."
                raise self._asking(Ambiguous, role, text, [*rivals, first])
        return first

    def refuse_lists(self, item: int) -> None:
        """As with the impressions of one page in one cell."""
        cells = self._cells(item)
        sizes = cells[cells.str.fullmatch(_SEVERAL_IDS).astype(bool)].str.count(r"[\s,;|]+")
        if len(sizes) > max(1, len(cells) / 2) and (sizes.nunique() > 2 or (sizes.min() > 1 and cells.is_unique)):
            raise BadFile(
                f"{self._table.path}: each cell of {quoted(self._table.columns[item])} holds several ids, as in "
                f"{quoted(cells[sizes.index[0]])}.",
                "Give each item its own row. If a line is a user and then items, use `recx convert sequences`.",
                column=self._table.columns[item],
            )

    def owner_of_sessions(self, user: int, taken: Collection[int | None]) -> int | None:
        """The column of users, if the `user` column numbers sessions that start again for each of them."""
        owner = next((group[0] for group in list(self._by_name("user", self.free(taken)))[:-1] if group), None)
        if owner is None or not re.search("session|visit(?!or)", self._names[user]):
            return None
        owners = self._both(user, owner).groupby("first")["second"].nunique()
        return owner if (owners > 1).sum() > (1 - _MOST) * len(owners) else None

    def _holds_dates(self, index: int) -> bool:
        cells = self._cells(index, MISSING)
        if _LIKE_A_TIME.search(self._names[index]):
            numbers = pd.to_numeric(cells, errors="coerce")
            if sum(numbers.between(6e8 * 1000**n, 4.2e9 * 1000**n).sum() for n in range(4)) > _MOST * len(cells):
                return True
        return cells.str.fullmatch(_DATE).sum() > _MOST * len(cells)

    def _times(self, index: int) -> list[pd.Series]:
        """The column's times, in each way in which it can be read."""
        self._space.rows(f"CREATE OR REPLACE TABLE raw AS SELECT c{index} AS time FROM sample")
        found, formats = list[pd.Series](), list[str | None]([None])
        for time_format in formats:
            try:
                times = read_times(quiet(self._space), time_format, self._table.columns[index])
            except Ambiguous as error:
                formats += error.fields["choices"]
                continue
            rows = self._space.rows(f"SELECT row, {times.nanoseconds} AS ns FROM {times.relation} WHERE ns NOTNULL")
            found += [pd.Series(dict(rows))] if len(rows) > _MOST * len(self._cells(index, MISSING)) else []
        self._space.rows("DROP TABLE raw; DROP TABLE IF EXISTS clocks")
        return found

    def _orders_alike(self, user: int, first: Sequence[pd.Series], second: Sequence[pd.Series]) -> bool:
        """Whether the second times never put a user's events in an order that the first do not have."""
        for pair in ((a, b) for a in first for b in second):
            rows = pd.concat([self._cells(user), *pair], axis=1, join="inner", keys=range(3)).sort_values([0, 1, 2])
            steps = rows[[1, 2]].diff()[rows[0] == rows[0].shift()]
            if not ((steps[2] < 0) | ((steps[1] == 0) & (steps[2] != 0))).any():
                return True
        return False

    def time_column(self, user: int, item: int, taken: Collection[int | None], required: bool) -> int | None:
        """A date that is fixed for each user or each item, such as that of a signup, is not an event's time."""
        groups = list(self._by_name("time", free := self.free(taken)))
        usual = [index for group in groups for index in group]
        usual = [index for index in usual if len(self._cells(index))] or usual
        others = [i for i in free if i not in usual and self._holds_dates(i)]
        others = [i for i in others if not any(self._repeats(by) and self._decides(by, i) for by in (user, item))]
        fitting = [*usual[:1], *filter(self._holds_dates, usual[1:]), *others]
        named = [index for index in fitting if index in usual or _LIKE_A_TIME.search(self._names[index])]
        if named and self._names[named[0]] == "day" and "month" in self._names:
            raise self._asking(
                MissingColumn, "time", "the date is split over several columns.", free, " Join them first."
            )
        if not named and (others or required):
            raise self._none("time", others or free, " If the rows are already in order, use --no-time.")
        if len(fitting) < 2:
            return next(iter(named), None)
        times = {index: found for index in fitting if (found := self._times(index))}
        if usual and usual[0] not in times:  # Its own cells get a message.
            return usual[0]
        for index in named:
            rivals = (found for other, found in times.items() if other != index)
            if index in times and all(self._orders_alike(user, times[index], rival) for rival in rivals):
                return index
        raise self._several("time", fitting)
