"""The files that go with a request for lists: item ids, item columns and new histories."""

import json
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.convert.advice import without_flags
from recbole_ext.convert.events.atomic_files import LISTS, as_list
from recbole_ext.convert.events.rows import read_events
from recbole_ext.convert.request import EventFile, Plan, Request
from recbole_ext.data.atomic import split_fields
from recbole_ext.data.features import Cell, ItemTable
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.io import names
from recbole_ext.io.filters import BLANKS, Condition
from recbole_ext.io.frames import as_file
from recbole_ext.io.lines import HEADER_WITHIN, read_blocks
from recbole_ext.io.table_base import File, HeaderScore, Table
from recbole_ext.io.tables import open_table
from recbole_ext.io.workspace import Workspace, temporary_workspace
from recbole_ext.progress import Progress

_NOT_TEXT = (".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers")
SEPARATORS = "\t,;|"
History = tuple[str, dict[str, Any]]  # A name, and its `history` of item ids with any `times` and `events`.
_KEYS = ("history", "times", "events")
_EXAMPLE = '{"user": "u", "history": ["a"]}'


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


def _user_columns(columns: list[str]) -> list[int]:
    return (names.matches(columns, "user") or names.named(columns, "id"))[:1]


def _separator(text: str, known: Container[str]) -> str:
    """A space, unless another one gives more known ids."""
    marks = [" ", *(mark for mark in SEPARATORS if mark in text)]
    return max(marks, key=lambda mark: sum(item in known for item in fields(text, mark))) if marks[1:] else " "


def _line_histories(path: Path, lines: list[str], known: Container[str]) -> Iterator[History]:
    """With other separators the file may as well be a table of events that lacks its header."""
    for number, line in enumerate(lines, 1):
        if (mark := _separator(line, known)) != " ":
            raise InputError(
                f"{path}, line {number} has {quoted(mark)} between ids: {quoted(line)}. Put spaces between the ids of "
                "a history. If this is a table of events, give it a header such as user,item,time."
            )
        if line:
            yield str(number), {"history": fields(line, " ")}


def _json_histories(path: Path, lines: list[str]) -> Iterator[History]:
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line else None
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number} is not one whole JSON object, such as {_EXAMPLE}: {error}."
            ) from None
        if record is None:
            continue
        if not isinstance(record, dict) or not isinstance(record.get("history"), list):
            raise InputError(f"{path}, line {number} is not one object with a list of items, such as {_EXAMPLE}.")
        own = {key: record.pop(key) for key in _KEYS if key in record}
        keys = list(record)
        found = _user_columns(keys)
        if other := [key for index, key in enumerate(keys) if index not in found]:
            raise InputError(f"{path}, line {number}: {quoted(other[0])} is none of user, {some(_KEYS)}.")
        name = record[keys[found[0]]] if found else number
        if wrong := [value for value in (name, *own["history"]) if not is_id(value)]:
            raise InputError(
                f"{path}, line {number}: an id should be text or a number, not {json.dumps(wrong[0])[:60]}."
            )
        yield str(name), own


def _note_unused(table: Table, unused: list[str], space: Workspace) -> None:
    if unused:
        space.progress.note(f"These columns of {table.path.name} are not used: {some(map(quoted, unused), 20)}.")


def _event_histories(file: File, table: Table, space: Workspace) -> Iterator[History]:
    """Times are read as in `recx convert`. A user whose only row has no item has an empty history."""
    user, item = (names.pick(file.path, table.columns, role, None, required=True) or 0 for role in ("user", "item"))
    histories: dict[str, list[tuple[Any, ...]]] = {row[0]: [] for row in text_rows(table, [user, item], space)}
    timed = bool(names.matches(table.columns, "time"))
    if not timed:
        space.progress.note(f"{file.path.name} has no time column, so each user's rows are taken as oldest first.")
    if histories:
        unread = dict.fromkeys(["rating", "label", "domain", *([] if timed else ["time"])], "")
        own: dict[str, Any] = {"columns": unread, "where": (Condition(table.columns[item], "!=", ("",)),)}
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


def _listed_histories(table: Table, known: Container[str], space: Workspace) -> Iterator[History]:
    """One history in each row. Its `times` and `events` are written as its items are."""
    chosen = {key: found[0] for key in _KEYS if (found := names.named(table.columns, key))}
    if users := _user_columns(table.columns):
        chosen["user"] = users[0]
    else:
        space.progress.note(f"{table.path.name} has no user column, so each history is named by its row's number.")
    _note_unused(table, [name for at, name in enumerate(table.columns) if name and at not in chosen.values()], space)
    for number, row in enumerate(text_rows(table, list(chosen.values()), space), 1):
        cells = dict(zip(chosen, row, strict=True))
        name, mark = cells.pop("user", str(number)), _separator(cells["history"], known)
        are_lists = cells["history"].startswith("[") and fields(cells["history"], mark)[0] not in known
        own = {key: as_list(cell) if are_lists else fields(cell, mark) for key, cell in cells.items() if cell}
        yield name, {"history": []} | own


def _header_score(row: list[str]) -> int:
    return 2 if names.named(row, "history") else names.roles_found(("user", "item"), {}, row)


def _read(path: Path, encoding: str, known: Container[str], progress: Progress) -> list[History]:
    if (lines := text_lines(path, encoding)) is not None:
        first = next(filter(None, lines), "")
        is_json = first.startswith(("{", "[")) and fields(first, " ")[0] not in known
        records = (line for line in lines[:HEADER_WITHIN] if line.startswith("{"))
        if (is_json and first.startswith("[")) or '"history"' in next(records, ""):
            return list(_json_histories(path, lines))
        if not is_json and header_line(lines, _header_score, lambda line: _all_known(line, known)) is None:
            histories = list(_line_histories(path, lines, known))
            progress.note(f"{path.name} has no header, so each line is one history of ids, named by its number.")
            return histories
    with scratch(progress) as space:
        file = File(path, encoding)
        table = open_table(file, _header_score, space, partial(names.roles_found, ("item",), {}))
        if names.named(table.columns, "history"):
            return list(_listed_histories(table, known, space))
        return list(_event_histories(file, table, space))


def _all_known(line: str, known: Container[str]) -> bool:
    return all(item in known for item in fields(line, " "))


def read_histories(source: Any, encoding: str, known: Container[str], progress: Progress) -> list[History]:
    """`known` has the run's item ids, which settle layouts that would be ambiguous without them."""
    with as_file(source) as path:
        histories = _read(path, encoding, known, progress)
    if repeated := [name for name, count in Counter(name for name, _ in histories).items() if count > 1]:
        progress.warn(f"Several histories are named {some(map(quoted, repeated))}. Each gets a list of its own.")
    return histories
