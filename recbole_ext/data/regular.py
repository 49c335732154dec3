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
_MOST_THREADS = 8


class IrregularError(Exception):
    """The file must be read line by line."""


class RegularFile:
    """Each call scans the file again, which is quick, and holds one column in memory and not all."""

    def __init__(self, file: AtomicFile, database: Any) -> None:
        self._file = file
        columns = {f"c{index}": "VARCHAR" for index in range(file.width)}
        options = {"delimiter": "\t", "quotechar": "", "escapechar": "", "header": True, "auto_detect": False}
        self._table = database.read_csv(str(file.path.absolute()), columns=columns, hive_partitioning=False, **options)

    def _cells(self, name: str) -> Any:
        return self._table.select(f"coalesce(c{self._file.index[name]}, '') AS cell")

    def coded(self, name: str) -> tuple[np.ndarray, Rows]:
        """Each row's index into the column's distinct cells, and those cells in order of first appearance."""
        import pandas as pd

        codes, hashes = pd.factorize(self._cells(name).select("hash(cell) AS key").fetchnumpy()["key"])
        distinct = self._cells(name).distinct().select("cell, hash(cell) AS key").fetchnumpy()
        if len(distinct["key"]) != len(hashes):  # Two cells have one hash.
            raise IrregularError
        cells = distinct["cell"][pd.Index(distinct["key"]).get_indexer(hashes)].tolist()
        text = "\t".join(["", *cells, ""])
        if any(odd in text for odd in ('"', "\r", "\t ", " \t")):
            raise IrregularError
        return codes.astype(np.int32), Rows(self._file.path, np.zeros(len(cells), np.int64), {name: cells})

    def exact_numbers(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """As `columns.exact_numbers`, for plain decimals with no sign."""
        cells = self._cells(name)
        whole = "if(regexp_full_match(cell, '[0-9]{{1,18}}{}'), split_part(cell, '.', 1)::BIGINT, -1) AS whole"
        wholes = cells.select(whole.format("")).fetchnumpy()["whole"]
        if wholes.min(initial=0) >= 0:
            return wholes, np.zeros(len(wholes))
        fraction = "coalesce(try_cast('0.' || split_part(cell, '.', 2) AS DOUBLE), 0) AS fraction"
        found = cells.select(f"{whole.format('([.][0-9]*)?')}, {fraction}").fetchnumpy()
        if found["whole"].min() < 0:
            raise IrregularError
        return found["whole"], found["fraction"]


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
