"""The tables that go with a request for lists: item ids, item columns and new histories."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.conditions import BLANKS, Condition
from recbole_ext.converters import names
from recbole_ext.converters.events import read_events
from recbole_ext.converters.features import LISTS, as_list
from recbole_ext.converters.frames import as_file
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.table_base import File, HeaderScore, Table
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.workspace import Workspace, workspace
from recbole_ext.data.atomic import split_fields
from recbole_ext.data.item_table import Cell, ItemTable
from recbole_ext.data.lines import HEADER_WITHIN, read_blocks
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import Progress

_NOT_TEXT = (".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers")
_SEPARATORS = "\t,;|"
_HISTORY_KEYS = ("history", "times", "events")


@contextmanager
def _scratch(progress: Progress) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory() as folder, workspace(Path(folder, "scratch"), progress) as space:
        yield space


def _lines(path: Path, encoding: str) -> list[str]:
    return [line.strip(BLANKS) for _, block in read_blocks(path, encoding, "--encoding ") for line in block]


def _has_header(lines: list[str], score: HeaderScore) -> bool:
    return any(score(split_fields(line, mark)) for line in lines[:HEADER_WITHIN] for mark in _SEPARATORS)


def _rows(table: Table, indices: list[int], space: Workspace) -> list[list[str]]:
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


def read_ids(source: Any, encoding: str, progress: Progress) -> list[str]:
    """One id on each line, or the item column of a table."""
    with as_file(source) as path:
        if path.suffix.lower() not in _NOT_TEXT:
            lines = list(filter(None, _lines(path, encoding)))
            if not (lines and lines[0][0] in "{[") and not _has_header(lines, _id_header):
                return [split_fields(line, "\n")[0] for line in lines]
        with _scratch(progress) as space:
            table, key = _open_by_item(path, encoding, space)
            return [row[0] for row in _rows(table, [key], space)]


def _cells(column: str, cells: list[str]) -> list[Cell]:
    if column.lower().endswith(":token_seq"):
        return [cell.split() for cell in cells]
    if names.field_name(column) in LISTS or (any(cells) and all(cell[0] == "[" for cell in cells if cell)):
        return [[str(value).strip() for value in as_list(cell)] for cell in cells]
    return list(cells)


def read_item_table(source: Any, encoding: str, progress: Progress) -> ItemTable:
    """An item may have several rows, as with one for each warehouse."""
    with as_file(source) as path, _scratch(progress) as space:
        table, key = _open_by_item(path, encoding, space)
        others = [index for index, name in enumerate(table.columns) if name and index != key]
        rows = _rows(table, [key, *others], space)
    columns = {table.columns[index]: [row[place] for row in rows] for place, index in enumerate(others, 1)}
    return ItemTable(ids=[row[0] for row in rows], columns={name: _cells(name, x) for name, x in columns.items()})


def _json_histories(path: Path, lines: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line else None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON: {error}.") from None
        if record is None:
            continue
        if not isinstance(record, dict) or not isinstance(record.get("history"), list):
            raise InputError(f'{path}, line {number} has no list of items, as in {{"user": "u", "history": ["a"]}}.')
        own = {key: record.pop(key) for key in _HISTORY_KEYS if key in record}
        keys = list(record)
        found = (names.matches(keys, "user") or names.named(keys, "id"))[:1]
        if other := [key for index, key in enumerate(keys) if index not in found]:
            raise InputError(f"{path}, line {number}: {quoted(other[0])} is none of user, {some(_HISTORY_KEYS)}.")
        yield str(record[keys[found[0]]] if found else number), own


def _event_histories(file: File, table: Table, space: Workspace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Times are read as in `recx convert`. A user whose only row has no item has an empty history."""
    user = names.pick(file.path, table.columns, "user", None, required=True) or 0
    users = {row[0]: None for row in _rows(table, [user], space)}
    timed = bool(names.matches(table.columns, "time"))
    if not timed:
        space.progress.note(f"{file.path.name} has no time column, so each user's rows are taken as oldest first.")
    histories: dict[str, list[tuple[Any, ...]]] = {name: [] for name in users}
    if users:
        own: dict[str, Any] = {"columns": {} if timed else {"time": ""}, "output": space.folder}
        item = names.pick(file.path, table.columns, "item", None, required=True) or 0
        own["where"] = (Condition(table.columns[item], "!=", ("",)),)
        read_events(Plan([EventFile(file)]), Request(format="table", sources=(file.path,), name="new", **own), space)
        for name, *event in space.stream('SELECT "user", item, ns / 1e9, event FROM events ORDER BY ns, row'):
            histories.setdefault(name, []).append(tuple(event))
    for reason, count in (+space.summary.dropped).items():
        space.progress.warn(f"{count:,} rows of {file.path.name} were skipped: {reason}.")
    for name, rows in histories.items():
        items, times, events = np.array(rows, object).reshape(-1, 3).T.tolist()
        typed = {"events": events} if "event" in space.summary.columns else {}
        yield name, {"history": items, **({"times": times} if timed else {}), **typed}


def _history_header(row: list[str]) -> int:
    return 2 if names.named(row, "history") else names.roles_found(("user", "item"), {}, row)


def _table_histories(file: File, space: Workspace) -> Iterator[tuple[str, dict[str, Any]]]:
    table = open_table(file, _history_header, space, partial(names.roles_found, ("item",), {}))
    if not (lists := names.named(table.columns, "history")):
        yield from _event_histories(file, table, space)
        return
    users = (names.matches(table.columns, "user") or names.named(table.columns, "id"))[:1]
    for number, (cell, *user) in enumerate(_rows(table, [lists[0], *users], space), 1):
        items = as_list(cell) if cell.startswith("[") else split_fields(cell, " ")
        yield user[0] if user else str(number), {"history": [item for item in items if item != ""]}


def read_histories(source: Any, encoding: str, progress: Progress) -> list[tuple[str, dict[str, Any]]]:
    """Each history's name, and its `history` of item ids with any `times` and `events`."""
    with as_file(source) as path:
        if path.suffix.lower() not in _NOT_TEXT:
            lines = _lines(path, encoding)
            first = next(filter(None, lines), "")
            if first.startswith("{") and '"history"' in first:
                return list(_json_histories(path, lines))
            if not first.startswith(("{", "[")) and not _has_header(lines, _history_header):
                progress.note(f"{path.name} has no header, so each line is one history of ids, named by its number.")
                numbered = ((str(number), split_fields(line, " ")) for number, line in enumerate(lines, 1) if line)
                return [(name, {"history": list(filter(None, items))}) for name, items in numbered]
        with _scratch(progress) as space:
            return list(_table_histories(File(path, encoding), space))
