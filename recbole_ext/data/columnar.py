"""Whole columns of a large atomic file, read by DuckDB. `AtomicFile.rows` is the reference.

It takes regular files only: tab-separated UTF-8 with the header on top, and no cell that needs cleaning or a message.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from recbole_ext.data.atomic import AtomicFile, Rows
from recbole_ext.errors import raise_if_interrupted

LEAST_BYTES = 2**23  # Below this, importing DuckDB and pandas takes longer than it saves.
_MOST_THREADS, _VECTORS_AT_ONCE, _FIRST_TABLE_SIZE = 8, 128, 2**16
Coded = tuple[np.ndarray, Rows]  # Each row's index into a column's distinct cells, and those in order of appearance.


class IrregularError(Exception):
    """The file must be read line by line."""


class RegularFile:
    """It is never held, but scanned: for each row's numbers and hashes, for the distinct cells, and for decimals."""

    def __init__(self, file: AtomicFile, database: Any) -> None:
        self._file, self._database = file, database
        columns = {f"c{index}": "VARCHAR" for index in range(file.width)}
        options = {"delimiter": "\t", "quotechar": "", "escapechar": "", "header": True, "auto_detect": False}
        table = database.read_csv(str(file.path.absolute()), columns=columns, hive_partitioning=False, **options)
        table.select(", ".join(f"coalesce({name}, '') AS {name}" for name in columns)).create_view("file")

    def _arrays(self, expressions: list[str]) -> list[np.ndarray]:
        """A part at a time, or DuckDB would hold a second copy of the whole result."""
        result = self._database.execute(f"SELECT {', '.join(expressions)} FROM file")
        buffers, kinds = [bytearray() for _ in expressions], []  # A bytearray grows in place.
        while len(frame := result.fetch_df_chunk(_VECTORS_AT_ONCE)):
            kinds = list(frame.dtypes)
            for buffer, name in zip(buffers, frame, strict=True):
                buffer.extend(np.ascontiguousarray(frame[name]).data)
        if not kinds:
            raise IrregularError
        return [np.frombuffer(buffer, kind) for buffer, kind in zip(buffers, kinds, strict=True)]

    def _distinct(self, cells: list[str]) -> Iterator[dict[str, np.ndarray]]:
        """For each column, its distinct `cell`s and their hashes."""
        listed = ", ".join(cells)
        self._database.execute(f"CREATE TABLE cells AS SELECT {listed} FROM file GROUP BY GROUPING SETS ({listed})")
        for cell in cells:
            query = f"SELECT {cell} AS cell, hash({cell}) AS key FROM cells WHERE {cell} IS NOT NULL"
            yield self._database.execute(query).fetchnumpy()
        self._database.execute("DROP TABLE cells")

    def read(self, names: list[str], number: str) -> tuple[dict[str, Coded], np.ndarray, np.ndarray]:
        """The columns `names`; and the column `number` as `columns.exact_numbers` gives it, if it has no signs."""
        import pandas as pd

        cells, time = [f"c{self._file.index[name]}" for name in names], f"c{self._file.index[number]}"
        whole = f"if(regexp_full_match({time}, '[0-9]{{1,18}}'), {time}::BIGINT, -1) AS whole"
        wholes, *hashes = self._arrays([whole, *(f"hash({cell})" for cell in cells)])
        has_fractions, numbered, coded = wholes.min() < 0, [], {}
        if has_fractions:
            del wholes  # They are read again at the end.
        while hashes:
            codes, keys = pd.factorize(hashes.pop(0), size_hint=_FIRST_TABLE_SIZE)
            numbered.append((codes := codes.astype(np.int32), keys))
        for name, (codes, keys), distinct in zip(names, numbered, self._distinct(cells), strict=True):
            if len(distinct["key"]) != len(keys):  # Two cells have one hash.
                raise IrregularError
            texts = distinct["cell"][pd.Index(distinct["key"]).get_indexer(keys)].tolist()
            joined = "\t".join(["", *texts, ""])
            if any(odd in joined for odd in ('"', "\r", "\t ", " \t")):
                raise IrregularError
            coded[name] = codes, Rows(self._file.path, np.zeros(len(texts), np.int64), {name: texts})
        wholes, fractions = self._decimals(time) if has_fractions else (wholes, np.zeros(len(wholes)))
        return coded, wholes, fractions

    def _decimals(self, cell: str) -> tuple[np.ndarray, np.ndarray]:
        whole = f"if(regexp_full_match({cell}, '[0-9]{{1,18}}([.][0-9]*)?'), split_part({cell}, '.', 1)::BIGINT, -1)"
        wholes, fractions = self._arrays(
            [whole, f"coalesce(try_cast('0.' || split_part({cell}, '.', 2) AS DOUBLE), 0)"]
        )
        if wholes.min() < 0:
            raise IrregularError
        return wholes, fractions


@contextmanager
def regular_file(file: AtomicFile) -> Iterator[RegularFile]:
    """Raises `IrregularError` at once, or from any call that finds a reason."""
    is_pattern = any(mark in str(file.path.absolute()) for mark in "*?[\\")  # To DuckDB.
    if not file.is_plain or is_pattern or file.path.stat().st_size < LEAST_BYTES:
        raise IrregularError
    import duckdb

    options: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    try:
        with duckdb.connect(config=options | {"temp_directory": ""}) as database:
            threads = min(_MOST_THREADS, database.sql("SELECT current_setting('threads')").fetchall()[0][0])
            database.execute(f"SET threads = {threads}; SET enable_progress_bar = false")
            yield RegularFile(file, database)
    except duckdb.Error as error:
        raise IrregularError from error
    except RuntimeError as error:
        raise_if_interrupted(error)
        raise
