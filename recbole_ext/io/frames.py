"""Between Python and Parquet files: a DataFrame as a file for the one reader, and rows as a file for the user."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from recbole_ext.errors import Ambiguous, BadArgument, BadFile, InputError, quoted
from recbole_ext.files import replacing
from recbole_ext.io.database import literal
from recbole_ext.io.folders import readable_twice
from recbole_ext.io.ids import id_text
from recbole_ext.io.workspace import temporary_workspace
from recbole_ext.progress import SILENT

_PAGE = 50_000


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | set | dict | np.ndarray):
        return json.dumps(
            value, default=lambda x: x.tolist() if hasattr(x, "tolist") else [*x] if isinstance(x, set) else str(x)
        )
    return id_text(value)


def _readable(column: pd.Series) -> pd.Series:
    """DuckDB does not know periods, intervals or sparse columns. It would round long integers, and forget a zone."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if column.dtype == object:
        return column.map(_text, na_action="ignore").astype("string")
    as_text = isinstance(column.dtype, pd.PeriodDtype | pd.IntervalDtype | pd.DatetimeTZDtype)
    return column.astype("string") if as_text else column


@contextmanager
def as_file(table: Any) -> Iterator[Path]:
    """A file as it is, or a pipe or a DataFrame as a temporary one. An index that has a name becomes a column."""
    if isinstance(table, str | Path):
        with tempfile.TemporaryDirectory() as folder:
            yield readable_twice(Path(table), Path(folder, "pipe"))
        return
    if not isinstance(table, pd.DataFrame):
        raise BadArgument(f"Give a DataFrame or the path of a table, not {type(table).__name__}.")
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    frame = (table.reset_index(named) if named else table).rename(columns=str)
    if (twice := frame.columns.duplicated()).any():  # DuckDB would rename one, and the first would be used.
        raise Ambiguous(f"The DataFrame has two columns named {quoted(frame.columns[twice][0])}. Rename or drop one.")
    frame = pd.DataFrame({name: _readable(column) for name, column in frame.reset_index(drop=True).items()})
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        try:
            database.register("frame", frame)
            database.execute(f"COPY frame TO {literal(path := Path(folder, 'DataFrame.parquet'))} (FORMAT parquet)")
        except duckdb.Error as error:
            raise BadFile(f"Cannot read the DataFrame: {str(error).splitlines()[0]}") from error
        try:
            yield path
        except InputError as error:
            error.message = error.message.replace(str(path), "The DataFrame")
            raise


def write_parquet(path: Path, types: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> None:
    """`types` has each column's type in DuckDB. The file is replaced only once all rows are there."""
    rows = iter(rows)
    with temporary_workspace(SILENT) as space:
        space.rows(f"""CREATE TABLE written ({", ".join(f'"{name}" {kind}' for name, kind in types.items())})""")
        while page := list(itertools.islice(rows, _PAGE)):
            try:
                space.database.register("page", pd.DataFrame(page, columns=list(types)))
                space.rows("INSERT INTO written FROM page")
            except (duckdb.InvalidInputException, UnicodeEncodeError) as error:  # As for half of a surrogate pair.
                raise BadArgument(f"Cannot write {path}, because Parquet holds only valid Unicode: {error}") from error
        with replacing(path) as partial:
            try:
                space.rows(f"COPY written TO {literal(partial)} (FORMAT parquet)")
            except duckdb.IOException as error:
                raise OSError(str(error).splitlines()[0]) from error
