"""Writes rows as a Parquet file, a page at a time."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd

from recbole_ext.converters.workspace import literal, temporary_workspace
from recbole_ext.errors import InputError
from recbole_ext.files import replacing
from recbole_ext.progress import SILENT

_PAGE = 50_000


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
                raise InputError(f"Cannot write {path}, because Parquet holds only valid Unicode: {error}") from error
        with replacing(path) as partial:
            try:
                space.rows(f"COPY written TO {literal(partial)} (FORMAT parquet)")
            except duckdb.IOException as error:
                raise OSError(str(error).splitlines()[0]) from error
