"""The tables that go with a request for lists: item ids and item columns."""

import json
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recbole_ext.conditions import BLANKS
from recbole_ext.converters import names
from recbole_ext.converters.advice import without_flags
from recbole_ext.converters.features import LISTS, as_list
from recbole_ext.converters.frames import as_file
from recbole_ext.converters.table_base import File, HeaderScore, Table
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.workspace import Workspace, temporary_workspace
from recbole_ext.data.atomic import split_fields
from recbole_ext.data.item_table import Cell, ItemTable
from recbole_ext.data.lines import HEADER_WITHIN, read_blocks
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import Progress

_NOT_TEXT = (".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers")
SEPARATORS = "\t,;|"


@contextmanager
def scratch(progress: Progress) -> Iterator[Workspace]:
    with without_flags(progress) as reworded, temporary_workspace(reworded) as space:
        yield space


def text_lines(path: Path, encoding: str) -> list[str] | None:
    """None for Parquet and for spreadsheets."""
    if path.suffix.lower() in _NOT_TEXT:
        return None
    return [line.strip(BLANKS) for _, block in read_blocks(path, encoding, "--encoding ") for line in block]


def fields(line: str, separator: str) -> list[str]:
    """Those that are not empty."""
    return list(filter(None, split_fields(line, separator)))


def is_id(value: object) -> bool:
    """Of a JSON value."""
    return type(value) in (str, int, float)


def header_line(lines: list[str], score: HeaderScore, is_data: Callable[[str], bool]) -> int | None:
    """The header's index. An item may be called `book` or `id`, so no header comes at or after a line of data."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        if line and is_data(line):
            break
        if any(score(split_fields(line, mark)) for mark in SEPARATORS):
            return index
    return None


def text_rows(table: Table, indices: list[int], space: Workspace) -> list[list[str]]:
    """Empty rows are skipped."""
    space.rows(f"CREATE OR REPLACE TABLE listed ({', '.join(f'c{index} VARCHAR' for index in range(len(indices)))})")
    table.load("listed", indices, False)
    return [
        row for row in ([(cell or "").strip(BLANKS) for cell in row] for row in space.stream("FROM listed")) if any(row)
    ]


def _id_columns(row: list[str]) -> list[int]:
    return names.matches(row, "item") or names.named(row, "id")


def _id_header(row: list[str]) -> int:
    return 2 * bool(_id_columns(row))


def _open_by_item(path: Path, encoding: str, space: Workspace) -> tuple[Table, int]:
    table = open_table(File(path, encoding), _id_header, space)
    if len(keys := _id_columns(table.columns) or ([0] if len(table.columns) == 1 else [])) != 1:
        raise InputError(f"{path} has no one item id among {some(table.columns, 20)}. Call that column item_id.")
    return table, keys[0]


def _json_ids(path: Path, lines: list[str]) -> list[str] | None:
    """None unless the whole file is one JSON list."""
    try:
        values = json.loads("\n".join(lines))
    except (ValueError, RecursionError):
        return None
    if not all(map(is_id, values)):
        raise InputError(f"{path} is a JSON list of more than ids. List only the ids, or put one object on each line.")
    return list(map(str, values))


def _ids_in_line(line: str, known: Container[str]) -> list[str]:
    """The whole line, unless it is unknown and its parts are known."""
    if (whole := split_fields(line, "\n")[0]) in known:
        return [whole]
    for mark in SEPARATORS:
        if any(part in known for part in fields(line, mark)):
            return fields(line, mark)
    words = fields(line, " ")
    return words if all(word in known for word in words) else [whole]


def _listed_ids(path: Path, lines: list[str], known: Container[str], progress: Progress) -> list[str]:
    """The ids in a file that has no header."""
    rows = {number: _ids_in_line(line, known) for number, line in enumerate(lines, 1) if line}
    if several := [number for number, ids in rows.items() if len(ids) > 1]:
        if len(rows) > 1:
            raise InputError(
                f"{path}, line {several[0]} has more than an id: {quoted(lines[several[0] - 1])}. Put one id on each "
                "line, or give the table a header with a column item_id."
            )
        progress.note(f"The one line of {path.name} is read as {len(rows[several[0]]):,} ids.")
    ids = [token for row in rows.values() for token in row]
    if ids and _id_columns(ids[:1]):
        progress.warn(
            f"{path.name} starts with {quoted(ids[0])}, which is read as the item with that id, not as a header."
        )
    return ids


def read_ids(source: Any, encoding: str, known: Container[str], progress: Progress) -> list[str]:
    """One id on each line, a list of ids, or the item column of a table. `known` has the run's item ids."""
    with as_file(source) as path:
        if (lines := text_lines(path, encoding)) is not None:
            first = next(filter(None, lines), "")
            opening = "" if first in known else first[:1]
            if opening == "[" and (ids := _json_ids(path, lines)) is not None:
                return ids
            has_header = header_line(lines, _id_header, lambda line: split_fields(line, "\n")[0] in known) is not None
            if opening != "{" and not has_header:
                return _listed_ids(path, lines, known, progress)
        with scratch(progress) as space:
            table, key = _open_by_item(path, encoding, space)
            return [row[0] for row in text_rows(table, [key], space)]


def _cells(column: str, cells: list[str]) -> list[Cell]:
    if column.lower().endswith(":token_seq"):
        return [cell.split() for cell in cells]
    if names.field_name(column) in LISTS or (any(cells) and all(cell[0] + cell[-1] == "[]" for cell in cells if cell)):
        return [[str(value).strip() for value in as_list(cell)] for cell in cells]
    return list(cells)


def read_item_table(source: Any, encoding: str, progress: Progress) -> ItemTable:
    """An item may have several rows, as with one for each warehouse."""
    with as_file(source) as path, scratch(progress) as space:
        table, key = _open_by_item(path, encoding, space)
        if twice := [name for name, count in Counter(table.columns).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {quoted(twice[0])}. Rename or remove one.")
        others = [index for index, name in enumerate(table.columns) if name and index != key]
        rows = text_rows(table, [key, *others], space)
    columns = {table.columns[index]: [row[place] for row in rows] for place, index in enumerate(others, 1)}
    return ItemTable(ids=[row[0] for row in rows], columns={name: _cells(name, x) for name, x in columns.items()})
