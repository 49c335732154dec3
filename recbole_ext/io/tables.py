"""Opens any table. DuckDB reads Parquet directly, and the other formats have readers of their own."""

from collections.abc import Callable, Sequence
from pathlib import Path

import duckdb

from recbole_ext.errors import BadFile, Unsupported
from recbole_ext.io.delimited import Delimited, Sequences
from recbole_ext.io.excel import Workbook
from recbole_ext.io.folders import Partitioned
from recbole_ext.io.json_lines import JsonLines, document_as_lines, is_document, write_lines
from recbole_ext.io.table_base import (
    OTHER_SPREADSHEETS,
    PARQUET,
    SAMPLE_ROWS,
    WORKBOOKS,
    File,
    HeaderScore,
    Table,
    select_cells,
    sql_path,
)
from recbole_ext.io.workspace import Workspace

_EXACT_BITS = {"DOUBLE": 53, "FLOAT": 24}


class Parquet:
    """A table whose typed values are cast to text, so that they get the same checks as CSV cells."""

    def __init__(self, path: Path, space: Workspace) -> None:
        self.path, self._space = path, space
        self._source = f"read_parquet({sql_path(path)}, hive_partitioning=false)"
        described = self._run(f"DESCRIBE FROM {self._source}")
        self.columns, self._types = [row[0] for row in described], [row[1] for row in described]

    def _run(self, sql: str) -> list[tuple]:
        try:
            return self._space.rows(sql)
        except duckdb.Error as error:
            raise BadFile(
                f"Cannot read {self.path} as Parquet: {str(error).splitlines()[0]}", path=self.path
            ) from error

    def _cell(self, index: int) -> str:
        cell, kind = f"#{index + 1}", self._types[index]
        if kind in _EXACT_BITS:  # A larger number is written so that it cannot pass for an exact id.
            return f"if(abs({cell}) >= 2 ** {_EXACT_BITS[kind]}, printf('%.16e', {cell}::DOUBLE), {cell}::VARCHAR)"
        return f"to_json({cell})::VARCHAR" if kind.endswith("]") else f"{cell}::VARCHAR"

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        with self._space.progress.task(f"Reading {self.path.name}", None):
            rows = self._source + (f" LIMIT {SAMPLE_ROWS}" if sample else "")
            self._run(f"INSERT INTO {into} SELECT {select_cells(indices, self._cell)} FROM {rows}")
        return 0

    def nested_columns(self) -> list[str]:
        """The keys of the objects in its lists, alone and as `list.key`."""
        found = []
        for index, (name, kind) in enumerate(zip(self.columns, self._types, strict=True)):
            if kind.startswith("STRUCT") and kind.endswith("[]"):
                keys = [row[0] for row in self._run(f"DESCRIBE SELECT unnest(#{index + 1}[1]) FROM {self._source}")]
                found += [*keys, *(f"{name}.{key}" for key in keys)]
        return found

    def as_lines(self) -> File:
        return write_lines(f"SELECT to_json(record) FROM {self._source} AS record", self._space)

    def location(self, row: int) -> str:
        return f"{self.path}, row {row + 1}"


def _open(file: File, header_score: HeaderScore, space: Workspace, complete: Callable[[list[str]], object]) -> Table:
    if file.sequences:
        return Sequences(file, file.top(), space)
    suffix = file.path.suffix.lower()
    if suffix in PARQUET:
        table = Parquet(file.path, space)
        has_events = header_score([*table.columns, *table.nested_columns()]) > header_score(table.columns)
        if has_events and not complete(table.columns):
            return JsonLines(table.as_lines(), header_score, space, complete, file.path)
        return table
    if suffix in WORKBOOKS:
        return Workbook(file, header_score, space)
    if suffix in OTHER_SPREADSHEETS:
        raise Unsupported(f"{file.path} is a spreadsheet in a format that is not read. Save it as CSV or .xlsx first.")
    if is_document(file):
        return JsonLines(document_as_lines(file, space), header_score, space, complete, file.path)
    top = file.top()
    first = next(line.strip() for line in top if line.strip())
    if first.startswith("{") or {".json", ".jsonl", ".ndjson"} & {part.lower() for part in file.path.suffixes[-2:]}:
        return JsonLines(file, header_score, space, complete)
    return Delimited(file, top, header_score, space)


def open_table(
    file: File, header_score: HeaderScore, space: Workspace, complete: Callable[[list[str]], object] = lambda _: False
) -> Table:
    """`header_score` finds the header, the sheets of a workbook, and the list of events in a JSON row.

    If it also counts optional columns, `complete` tells whether a JSON row's own keys are enough without a list.
    """
    table = _open(file, header_score, space, complete)
    return Partitioned(table, header_score, space) if space.partitions.get(file.path) else table
