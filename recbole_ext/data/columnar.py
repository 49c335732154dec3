"""Whole columns of a large atomic file, read by DuckDB in bounded memory. `AtomicFile.rows` is the reference.

It takes regular files only: tab-separated UTF-8 with the header on top, and no cell that needs cleaning or a message.
"""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recbole_ext import mapped
from recbole_ext.data.atomic import AtomicFile
from recbole_ext.errors import ProcessFailed, first_line
from recbole_ext.files import scratch_folder
from recbole_ext.io.database import literal, open_database, threads_of
from recbole_ext.io.ids import MappedIds
from recbole_ext.progress import Progress

LEAST_BYTES = 2**23  # Below this, importing DuckDB and pandas takes longer than it saves.
GROUPED_BYTES, _BUFFERED_ROWS = 2**30, 2**19
_MOST_THREADS, _VECTORS_AT_ONCE, _FIRST_TABLE_SIZE = 8, 256, 2**16
_BUFFER, _MB_PER_THREAD, _MB_PER_COLUMN = 2**22, 70, 30  # A thread has a hash table for each column.


class Coded(NamedTuple):
    """A column of text."""

    codes: np.ndarray  # Each row's index into the cells.
    cells: MappedIds  # The blank, and then the other distinct cells in order of appearance.
    has_blank: bool


class IrregularError(Exception):
    """The file must be read line by line."""


class _HasFractionsError(Exception):
    """The numbers must be read as decimals."""


class _Coder:
    """Numbers a column's cells by their hashes. The `keys` ascend, and are those of the distinct `texts`."""

    def __init__(self, keys: np.ndarray, texts: np.ndarray) -> None:
        self._keys, self._texts = keys, texts
        self._codes = mapped.each(lambda own: -(own != b"").astype(np.int32), texts)  # -1 until it has appeared.
        self._cells = mapped.Growing()
        self._cells.append(np.zeros(1, texts.dtype))

    def codes(self, hashes: np.ndarray) -> np.ndarray:
        import pandas as pd

        local, distinct = pd.factorize(hashes, size_hint=_FIRST_TABLE_SIZE)
        places, order = np.empty(len(distinct), np.int64), np.argsort(distinct)
        places[order] = np.searchsorted(self._keys, distinct[order])  # In order, the search stays in the cache.
        new = places[self._codes[places] < 0]
        self._codes[new] = self._cells.rows + np.arange(len(new))
        self._cells.append(self._texts[new])
        return self._codes[places][local]

    def coded(self, codes: np.ndarray) -> Coded:
        return Coded(codes, MappedIds(self._cells.array()), self._cells.rows == len(self._keys))


class RegularFile:
    """It is never held, but scanned: once for the distinct cells, and once for each row's hashes and number."""

    def __init__(self, file: AtomicFile, database: Any, scratch: Path) -> None:
        self._file, self._database, self._scratch = file, database, scratch
        columns = {f"c{index}": "VARCHAR" for index in range(file.width)}
        options = {"delimiter": "\t", "quotechar": "", "escapechar": "", "header": True, "auto_detect": False}
        options |= {"buffer_size": _BUFFER}
        table = database.read_csv(str(file.path.absolute()), columns=columns, hive_partitioning=False, **options)
        table.select(", ".join(f"coalesce({name}, '') AS {name}" for name in columns)).create_view("file")

    def _blocks(self, query: str) -> Iterator[list[np.ndarray]]:
        result = self._database.execute(query)
        while len(frame := result.fetch_df_chunk(_VECTORS_AT_ONCE)):
            yield [np.array(frame[name]) for name in frame]

    def _portions(self, cells: list[str]) -> Iterator[str]:
        """Tables that have these columns' cells, with equal cells in one table.

        DuckDB's memory for a grouping grows with the rows, although it spills. So a huge file is first dealt by hash.
        """
        if (count := math.ceil(self._file.path.stat().st_size / GROUPED_BYTES)) == 1:
            yield "file"
            return
        columns = " UNION ALL BY NAME ".join(f"SELECT {cell}, hash({cell}) % {count} AS p FROM file" for cell in cells)
        options = f"FORMAT parquet, PARTITION_BY p, ROW_GROUP_SIZE {max(2048, _BUFFERED_ROWS // count)}"
        self._database.execute(f"COPY ({columns}) TO {literal(folder := self._scratch / 'portions')} ({options})")
        for portion in folder.iterdir():
            yield f"read_parquet([{', '.join(map(literal, portion.iterdir()))}], hive_partitioning = false)"
            shutil.rmtree(portion)

    def _distinct(self, cell: str) -> list[np.ndarray]:
        """A column's hashes in ascending order, and its cells."""
        odd = rf"""regexp_matches({cell}, '["\r\x00]|^ | $')"""
        width, irregular = self._database.execute(f"SELECT max(strlen({cell})), bool_or({odd}) FROM cells").fetchone()
        if width is None or irregular:
            raise IrregularError
        found = self._blocks(f"SELECT hash({cell}), {cell} FROM cells WHERE {cell} NOTNULL ORDER BY 1")
        kind = f"S{max(width, 1)}"
        keys, texts = mapped.joined_columns((key, np.array(list(map(str.encode, own)), kind)) for key, own in found)
        if mapped.count(np.equal, keys[1:], keys[:-1]):  # Two cells have one hash.
            raise IrregularError
        return [keys, texts]

    def _rows(self, cells: list[str], coders: list[_Coder], numbers: list[str]) -> Iterator[list[np.ndarray]]:
        for block in self._blocks(f"SELECT {', '.join([*(f'hash({cell})' for cell in cells), *numbers])} FROM file"):
            if block[len(cells)].min() < 0:
                raise _HasFractionsError if len(numbers) == 1 else IrregularError
            yield [*map(_Coder.codes, coders, block), *block[len(cells) :]]

    def read(self, names: list[str], number: str) -> tuple[dict[str, Coded], np.ndarray, np.ndarray | None]:
        """The columns `names`; and the column `number` as `atomic.exact_numbers` gives it, if it has no signs.

        The fractions are None if all numbers are whole.
        """
        cells, time = [f"c{self._file.index[name]}" for name in names], f"c{self._file.index[number]}"
        listed = ", ".join(cells)
        self._database.execute(f"CREATE TABLE cells AS SELECT {listed} FROM file LIMIT 0")
        for table in self._portions(cells):
            self._database.execute(f"INSERT INTO cells SELECT {listed} FROM {table} GROUP BY GROUPING SETS ({listed})")
        coders = [_Coder(*self._distinct(cell)) for cell in cells]
        self._database.execute("DROP TABLE cells")
        whole = f"if(regexp_full_match({time}, '[0-9]{{1,18}}'), {time}::BIGINT, -1)"
        decimals = [
            f"if(regexp_full_match({time}, '[0-9]{{1,18}}([.][0-9]*)?'), split_part({time}, '.', 1)::BIGINT, -1)",
            f"coalesce(try_cast('0.' || split_part({time}, '.', 2) AS DOUBLE), 0)",
        ]
        try:
            *codes, wholes = mapped.joined_columns(self._rows(cells, coders, [whole]))
            fractions = None
        except _HasFractionsError:
            *codes, wholes, fractions = mapped.joined_columns(self._rows(cells, coders, decimals))
        return dict(zip(names, map(_Coder.coded, coders, codes), strict=True)), wholes, fractions


@contextmanager
def regular_file(file: AtomicFile, progress: Progress) -> Iterator[RegularFile]:
    """Raises `IrregularError` at once, or from any call that finds a reason."""
    is_pattern = any(mark in str(file.path.absolute()) for mark in "*?[\\")  # To DuckDB.
    if not file.is_plain or is_pattern or file.path.stat().st_size < LEAST_BYTES:
        raise IrregularError
    import duckdb

    try:
        with (
            tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch,
            open_database(Path(scratch, "spilled"), _MOST_THREADS) as database,
        ):
            memory = max(threads_of(database), 2) * (_MB_PER_THREAD + _MB_PER_COLUMN * max(file.width - 1, 3))
            database.execute(f"SET memory_limit = '{memory}MB'")
            yield RegularFile(file, database, Path(scratch))
    except duckdb.IOException as error:
        raise ProcessFailed(f"Reading {file.path} failed: {first_line(error)}") from error
    except duckdb.Error as error:
        if isinstance(error, duckdb.OutOfMemoryException):
            progress.note(f"DuckDB ran out of memory, so {file.path.name} was read line by line, which is slower.")
        raise IrregularError from error
