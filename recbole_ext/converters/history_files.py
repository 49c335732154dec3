"""Files with many new histories, for `recx recommend --histories`."""

import json
from collections import Counter
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.conditions import Condition
from recbole_ext.converters import names
from recbole_ext.converters.events import read_events
from recbole_ext.converters.features import as_list
from recbole_ext.converters.frames import as_file
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.request_files import SEPARATORS, fields, header_line, is_id, scratch, text_lines, text_rows
from recbole_ext.converters.table_base import File, Table
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.workspace import Workspace
from recbole_ext.data.lines import HEADER_WITHIN
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import Progress

History = tuple[str, dict[str, Any]]  # A name, and its `history` of item ids with any `times` and `events`.
_KEYS = ("history", "times", "events")
_EXAMPLE = '{"user": "u", "history": ["a"]}'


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
