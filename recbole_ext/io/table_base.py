"""What the readers of tables share.

DuckDB never guesses a type here: its guesses merge the ids `1e3` and `1000`, and swap day and month.
Text files are first copied to plain UTF-8, so compression and unusual line endings are handled in one place.
"""

import glob
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from recbole_ext.errors import BadRow, OverLimit
from recbole_ext.io.database import literal
from recbole_ext.io.lines import MAX_LINE, encoding_of, read_blocks, top_lines
from recbole_ext.io.values import sql_trimmed, sql_untrimmed
from recbole_ext.io.workspace import Workspace

LINE_BYTES = 4 * MAX_LINE
MAX_COLUMNS, SAMPLE_ROWS = 10_000, 10_000
PARQUET, WORKBOOKS, OTHER_SPREADSHEETS = (".parquet", ".pq"), (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
NO_TEXT = "ENUM('')"  # The type of a column that is always NULL. It acts as text, in one byte for a row and not 16.
HeaderScore = Callable[[list[str]], int]  # How many of the wanted columns a row names.


@dataclass(frozen=True)
class File:
    """A table's path, and what is known about its layout before it is opened."""

    path: Path
    encoding: str | None = None
    header: Sequence[str] = ()  # The columns of a file that has no header.
    separator: str | None = None
    sequences: bool = False  # Each line is a user, and then that user's items.
    usual_encoding: str | None = None  # That of the training data.

    @property
    def is_text(self) -> bool:
        return self.path.suffix.lower() not in (*PARQUET, *WORKBOOKS, *OTHER_SPREADSHEETS)

    @cached_property
    def codec(self) -> str:
        return self.encoding or encoding_of(self.path, self.usual_encoding)

    def blocks(self, space: Workspace, sample: bool = False) -> Iterable[tuple[int, list[str]]]:
        space.summary.encodings.add(self.codec)
        return [(1, self.top()[:SAMPLE_ROWS])] if sample else read_blocks(self.path, self.codec, space.progress)

    def top(self) -> list[str]:
        return top_lines(self.path, self.codec)


class Table(Protocol):
    """An opened source file, from which chosen columns can be loaded into DuckDB as text."""

    path: Path
    columns: list[str]

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        """Append these columns' well-formed rows to the table `into`. Returns how many were malformed.

        With `sample`, it may stop after about SAMPLE_ROWS rows.
        """

    def location(self, row: int) -> str:
        """The file and line of the row with this index (counted from 0), for use in a message."""


def malformed(where: str, problem: str, hint: str = "", **fields: str) -> BadRow:
    advice = f"{hint} Fix it, or drop such rows with --skip-bad-rows.".lstrip()
    return BadRow(f"{where}: {problem}.", advice, where=where, flag="--skip-bad-rows", **fields)


def check_width(name: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise OverLimit(f"{name} has more than the limit of {MAX_COLUMNS:,} columns.", limit=MAX_COLUMNS)


def drop_bad_rows(table: str, space: Workspace) -> None:
    """Count and delete the rows that have a `problem`, and drop the text tables from which `table` was made."""
    bad = f"FROM {table} WHERE problem NOTNULL"
    space.summary.dropped.update(dict(space.rows(f"SELECT problem::VARCHAR, count(*) {bad} GROUP BY 1 ORDER BY 1")))
    space.rows(f"DELETE {bad}; DROP TABLE raw; DROP TABLE IF EXISTS clocks")


def sql_path(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))


def reader_options(parallel: bool = False) -> str:
    """DuckDB's parallel reader guesses where a buffer's first row starts. Quoted line breaks can mislead it."""
    return f"parallel={parallel}, max_line_size={LINE_BYTES}, buffer_size={LINE_BYTES}, hive_partitioning=false"


def select_cells(indices: Sequence[int | None], cell: Callable[[int], str]) -> str:
    return ", ".join("NULL" if index is None else cell(index) for index in indices)


@contextmanager
def trimming(table: str, cells: Mapping[str, bool], space: Workspace) -> Iterator[None]:
    """Makes a table of text, for the block to fill. Afterwards its cells are trimmed, and a blank is NULL.

    `cells` says of each whether it may have a value.
    """
    kinds = (f"{cell} {'VARCHAR' if present else NO_TEXT}" for cell, present in cells.items())
    space.rows(f"CREATE OR REPLACE TABLE {table} ({', '.join(kinds)})")
    yield
    tests = " OR ".join(["false", *(sql_untrimmed(cell) for cell in cells if cells[cell])])
    if space.row(f"SELECT count(*) FROM {table} WHERE {tests}")[0]:
        trimmed = ", ".join(f"{sql_trimmed(cell)} AS {cell}" if cells[cell] else cell for cell in cells)
        space.rows(f"CREATE OR REPLACE TABLE {table} AS SELECT {trimmed} FROM {table}")


def load_trimmed(
    table: Table,
    into: str,
    cells: Mapping[str, int | None],
    space: Workspace,
    skip_bad_rows: bool,
    sample: bool = False,
) -> int:
    """As `Table.load`, into a new table with these `cells`, in which a blank is NULL."""
    with trimming(into, dict.fromkeys(cells, True), space):
        bad = table.load(into, list(cells.values()), skip_bad_rows, sample)
        if sample:
            space.rows(f"DELETE FROM {into} WHERE rowid >= {SAMPLE_ROWS}")
    return bad
