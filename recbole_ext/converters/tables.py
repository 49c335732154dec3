"""Chooses the reader for a table."""

from collections.abc import Callable

from recbole_ext.converters.delimited import Delimited
from recbole_ext.converters.json_lines import JsonLines
from recbole_ext.converters.parquet import Parquet
from recbole_ext.converters.table_base import File, Table
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError


def open_table(file: File, header_score: Callable[[list[str]], int], space: Workspace) -> Table:
    suffix = file.path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return Parquet(file.path, space)
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{file.path} is a spreadsheet. Save it as CSV first.")
    top = file.top()
    first = next(line.strip() for line in top if line.strip())
    if first.startswith("{") or {".json", ".jsonl", ".ndjson"} & {part.lower() for part in file.path.suffixes[-2:]}:
        return JsonLines(file, top, space)
    return Delimited(file, top, header_score, space)
