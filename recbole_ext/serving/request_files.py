"""The files that go with a request: item ids, item columns, new histories, and pairs of users and items."""

import json
import re
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.convert.events.atomic_files import LISTS, as_list
from recbole_ext.convert.events.rows import read_events
from recbole_ext.convert.request import EventFile, Plan, Request
from recbole_ext.data.atomic import split_fields
from recbole_ext.data.features import Cell, ItemTable
from recbole_ext.errors import Ambiguous, BadFile, BadRow, MissingColumn, quoted, some
from recbole_ext.io import names
from recbole_ext.io.filters import BLANKS, Condition
from recbole_ext.io.frames import as_file
from recbole_ext.io.lines import HEADER_WITHIN
from recbole_ext.io.table_base import WORKBOOKS, File, HeaderScore, Table
from recbole_ext.io.tables import open_table
from recbole_ext.io.workspace import Workspace, temporary_workspace
from recbole_ext.progress import Progress

History = tuple[str, dict[str, Any]]  # A name, and its `history` of item ids with any `times` and `events`.
_KEYS = ("history", "times", "events")
_PAIR = ("user", "item")
_SEPARATORS = "\t,;|"


@contextmanager
def _opened(source: Any, encoding: str | None, progress: Progress) -> Iterator[tuple[File, Workspace]]:
    with as_file(source) as path, temporary_workspace(progress, "Give the table one column named {role}.") as space:
        yield File(path, encoding), space


def _bare_lines(file: File, header_score: HeaderScore, space: Workspace) -> list[str] | None:
    """The lines of a text file that has no header and is not JSON lines. None for any other file."""
    if not file.is_text:
        return None
    lines = [line.strip(BLANKS) for _, block in file.blocks(space) for line in block]
    rows = (split_fields(line, mark) for line in lines[:HEADER_WITHIN] for mark in _SEPARATORS)
    return None if next(filter(None, lines), "").startswith("{") or any(map(header_score, rows)) else lines


def _refuse_joined_ids(where: str, text: str, known: Container[str], advice: str) -> None:
    """An unknown id is harmless, unless it is several ids in a layout that is not read."""
    if text not in known and any(part in known for part in re.split(r"""[\s,;|'"\[\]]+""", text)):
        raise BadRow(f"{where} has more than one id in {quoted(text)}.", advice, where=where)


def _rows(table: Table, indices: list[Any], space: Workspace) -> list[list[str]]:
    space.rows(f"CREATE OR REPLACE TABLE listed ({', '.join(f'c{index} VARCHAR' for index in range(len(indices)))})")
    table.load("listed", indices, False)
    return [[(cell or "").strip(BLANKS) for cell in row] for row in space.stream("FROM listed")]


def _id_columns(row: list[str]) -> list[int]:
    return names.matches(row, "item") or names.named(row, "id")


def _open_by_item(file: File, space: Workspace) -> tuple[Table, int]:
    """A workbook of one column needs no header, and Parquet's one column may have any name."""
    table = open_table(file, lambda row: 2 * bool(_id_columns(row)), space)
    if len(keys := _id_columns(table.columns) or ([0] if len(table.columns) == 1 else [])) != 1:
        text = f"{file.path} has no one item id among {some(table.columns, 20)}."
        raise MissingColumn(text, "Call that column item_id.", role="item")
    if not _id_columns(table.columns) and file.path.suffix.lower() in WORKBOOKS:
        return _open_by_item(replace(file, header=["item_id"]), space)
    return table, keys[0]


def read_ids(source: Any, encoding: str | None, known: Container[str], progress: Progress) -> list[str]:
    """One id on each line, a JSON list, or the item column of a table. `known` has the run's item ids."""

    def is_header(row: list[str]) -> bool:
        return any(
            row[index] not in known or any(row[1:]) for index in _id_columns(row)
        )  # An item may be called `book`.

    with _opened(source, encoding, progress) as (file, space):
        if (lines := _bare_lines(file, is_header, space)) is None:
            table, key = _open_by_item(file, space)
            return [token for (token,) in _rows(table, [key], space) if token]
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads("\n".join(lines), parse_int=str, parse_float=str), list):
            if not all(isinstance(value, str) for value in values):
                raise BadFile(
                    f"{file.path} is a JSON list of more than ids.", "Put one id on each line.", path=file.path
                )
            return values
    ids = [line if line in known else split_fields(line.rstrip(_SEPARATORS), "\n")[0] for line in lines]
    advice = "Put one id on each line, or give the table a header with a column item_id."
    for number, token in enumerate(ids, 1):
        if lines[number - 1] != f'"{token}"':
            _refuse_joined_ids(f"{file.path}, line {number}", token, known, advice)
    return list(filter(None, ids))


def _cells(column: str, cells: list[str]) -> list[Cell]:
    if column.lower().endswith(":token_seq"):
        return [cell.split() for cell in cells]
    if names.field_name(column) in LISTS or (any(cells) and all(cell[0] + cell[-1] == "[]" for cell in cells if cell)):
        return [[str(value).strip() for value in as_list(cell)] for cell in cells]
    return list(cells)


def read_item_table(source: Any, encoding: str | None, progress: Progress) -> ItemTable:
    """An item may have several rows, as with one for each warehouse."""
    with _opened(source, encoding, progress) as (file, space):
        table, key = _open_by_item(file, space)
        if twice := [name for name, count in Counter(table.columns).items() if name and count > 1]:
            raise Ambiguous(f"{file.path} has two columns named {quoted(twice[0])}. Rename one.", column=twice[0])
        others = [index for index, name in enumerate(table.columns) if name and index != key]
        rows = list(filter(any, _rows(table, [key, *others], space)))
    columns = {table.columns[index]: [row[place] for row in rows] for place, index in enumerate(others, 1)}
    return ItemTable(ids=[row[0] for row in rows], columns={name: _cells(name, x) for name, x in columns.items()})


def _pairs(table: Table, given: dict[str, str], space: Workspace) -> list[list[str]]:
    indices = [names.pick(table.path, table.columns, role, given.get(role), required=True) for role in _PAIR]
    return _rows(table, indices, space)


def read_pairs(path: Path, given: dict[str, str], encoding: str | None, progress: Progress) -> list[list[str]]:
    """Users and items. `given` names the columns that have no usual name. Empty rows are skipped."""
    with temporary_workspace(progress) as space:
        table = open_table(File(path, encoding), partial(names.roles_found, _PAIR, given), space)
        for row, pair in enumerate(pairs := _pairs(table, given, space)):
            if any(pair) and not all(pair):
                raise BadRow(f"{table.location(row)}: the user or the item is empty.", where=table.location(row))
    return list(filter(all, pairs))


def _note_unused(table: Table, unused: list[str], space: Workspace) -> None:
    if unused:
        space.progress.note(f"These columns of {table.path.name} are not used: {some(map(quoted, unused), 20)}.")


def _event_histories(file: File, table: Table, space: Workspace) -> Iterator[History]:
    """Times are read as in `recx convert`. A user whose only row has no item has an empty history."""
    histories: dict[str, list[tuple[Any, ...]]] = {row[0]: [] for row in _pairs(table, {}, space) if any(row)}
    timed = bool(names.matches(table.columns, "time"))
    if not timed:
        space.progress.note(f"{file.path.name} has no time column, so each user's rows are taken as oldest first.")
    if histories:
        unread = dict.fromkeys(["rating", "label", "domain", *([] if timed else ["time"])], "")
        with_item = Condition(table.columns[names.matches(table.columns, "item")[0]], "!=", ("",))
        own: dict[str, Any] = {"columns": unread, "where": (with_item,)}
        request = Request(format="table", sources=(file.path,), name="new", output=space.folder, **own)
        read_events(Plan([EventFile(file)]), request, space)
        _note_unused(table, space.summary.plan["unused"], space)
        for name, *event in space.stream('SELECT "user", item, ns / 1e9, event FROM events ORDER BY ns, row'):
            histories.setdefault(name, []).append(tuple(event))
    if count := space.summary.dropped.total():
        space.progress.warn(f"Skipped rows of {file.path.name} that have no item: {count:,}.")
    for name, rows in histories.items():
        items, times, events = np.array(rows, object).reshape(-1, 3).T.tolist()
        typed = {"events": events} if "event" in space.summary.columns else {}
        yield name, {"history": items, **({"times": times} if timed else {}), **typed}


def _values(cell: str, where: str, known: Container[str], is_line: bool = False) -> list[Any]:
    """A list in brackets, or words with separators between them. A whole line with commas may be a row of events."""
    words = [word for word in split_fields(cell, " ") if word]
    if cell.startswith("[") and words[0] not in known:
        values = as_list(cell)
        if wrong := [value for value in values if type(value) not in (str, int, float)]:
            raise BadRow(f"{where}: a list should hold text or numbers, not {json.dumps(wrong[0])[:60]}.", where=where)
        return values
    advice = (
        "Put spaces between the ids of a history. If this is a table of events, give it a header such as user,item."
    )
    for word in words if is_line else ():
        _refuse_joined_ids(where, word, known, advice)
    return [part for word in words for part in ([word] if word in known else re.split("[,;|]", word)) if part]


def _listed_histories(table: Table, known: Container[str], space: Workspace) -> Iterator[History]:
    """One history in each row. Its `times` and `events` are written as its items are."""
    chosen = {key: found[0] for key in _KEYS if (found := names.named(table.columns, key))}
    if users := names.matches(table.columns, "user") or names.named(table.columns, "id"):
        chosen["user"] = users[0]
    else:
        space.progress.note(f"{table.path.name} has no user column, so each history is named by its row's number.")
    _note_unused(table, [name for at, name in enumerate(table.columns) if name and at not in chosen.values()], space)
    for number, row in enumerate(filter(any, _rows(table, list(chosen.values()), space)), 1):
        cells = dict(zip(chosen, row, strict=True))
        name, where = cells.pop("user", "") or str(number), f"{table.path}, row {number}"
        yield name, {"history": []} | {key: _values(cell, where, known) for key, cell in cells.items() if cell}


def _history_header(row: list[str]) -> int:
    return 2 if names.named(row, "history") else names.roles_found(_PAIR, {}, row)


def read_histories(source: Any, encoding: str | None, known: Container[str], progress: Progress) -> list[History]:
    """A table of events, a table with a column `history`, or one history on each line. `known` has the run's items."""
    with _opened(source, encoding, progress) as (file, space):
        lines = _bare_lines(file, lambda row: not all(x in known for x in row) and _history_header(row), space)
        if lines is not None:
            progress.note(f"{file.path.name} has no header, so each line is one history of ids, named by its number.")
            numbered = (
                (n, _values(line, f"{file.path}, line {n}", known, True)) for n, line in enumerate(lines, 1) if line
            )
            return [(str(number), {"history": items}) for number, items in numbered]
        table = open_table(file, _history_header, space, partial(names.roles_found, ("item",), {}))
        is_listed = names.named(table.columns, "history")
        histories = list(_listed_histories(table, known, space) if is_listed else _event_histories(file, table, space))
    if repeated := [name for name, count in Counter(name for name, _ in histories).items() if count > 1]:
        progress.warn(f"Several histories are named {some(map(quoted, repeated))}. Each gets a list of its own.")
    return histories
