"""The files that go with a request: item ids, item columns, new histories, and pairs of users and items."""

import json
import re
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.convert.events.rows import read_events
from recbole_ext.convert.events.side_tables import LISTS, key_columns, load_side_table
from recbole_ext.convert.plan import Options, for_later_table
from recbole_ext.convert.request import EventFile, Plan, Request
from recbole_ext.data.atomic import split_fields
from recbole_ext.data.features import Cell, ItemTable
from recbole_ext.display import from_csv
from recbole_ext.errors import Ambiguous, BadFile, BadRow, quoted, some
from recbole_ext.io import names
from recbole_ext.io.frames import as_file
from recbole_ext.io.json_lines import is_document
from recbole_ext.io.lines import HEADER_WITHIN
from recbole_ext.io.table_base import WORKBOOKS, File, HeaderScore, Table, load_trimmed
from recbole_ext.io.tables import open_table
from recbole_ext.io.values import BLANKS, MISSING_IDS, as_list, plain
from recbole_ext.io.workspace import Workspace, temporary_workspace
from recbole_ext.progress import Progress

History = tuple[str, dict[str, Any]]  # A name, and its `history` of item ids with any `times` and `events`.
_KEYS = ("history", "times", "events")
_PAIR = ("user", "item")
_NAMING = "Give the table one column named {role}."
_PLACEHOLDERS = [spelt for word in MISSING_IDS for spelt in (word, word.upper(), word.title())]
_SEPARATORS = "\t,;|"


@dataclass(frozen=True)
class Reading:
    """What a run knows that helps to read a file: its plan, which is empty if it has none, and its item ids."""

    plan: Options
    items: Container[str]
    encoding: str | None
    progress: Progress

    @property
    def item_keys(self) -> list[str | None]:
        return [self.plan.get("item_key"), self.plan.get("columns", {}).get("item")]

    def roles(self, columns: list[str]) -> dict[str, str]:
        """The plan's columns of the user and the item, as far as a table has them."""
        planned = self.plan.get("columns", {})
        return {role: planned[role] for role in _PAIR if planned.get(role) and names.named(columns, planned[role])}

    def pair_score(self, row: list[str]) -> int:
        return names.roles_found(_PAIR, self.roles(row), row)

    @contextmanager
    def opened(self, source: Any, naming: str | None = _NAMING) -> Iterator[tuple[File, Workspace]]:
        with as_file(source) as path, temporary_workspace(self.progress, naming) as space:
            yield File(path, self.encoding, usual_encoding=self.plan.get("usual_encoding")), space


def _bare_lines(file: File, header_score: HeaderScore, space: Workspace) -> list[str] | None:
    """The lines of a text file that has no header and is not JSON lines. None for any other file."""
    if not file.is_text or is_document(file):
        return None
    lines = [line.strip(BLANKS) for _, block in file.blocks(space) for line in block]
    rows = (split_fields(line, mark) for line in lines[:HEADER_WITHIN] for mark in _SEPARATORS)
    return None if next(filter(None, lines), "").startswith("{") or any(map(header_score, rows)) else lines


def _refuse_joined_ids(where: str, text: str, known: Container[str], advice: str) -> None:
    """An unknown id is harmless, unless it is several ids in a layout that is not read."""
    if text not in known and any(part in known for part in re.split(r"""[\s,;|'"\[\]]+""", text)):
        raise BadRow(f"{where} has more than one id in {quoted(text)}.", advice, where=where)


def _rows(table: Table, indices: list[Any], space: Workspace) -> list[list[str]]:
    load_trimmed(table, "listed", {f"c{place}": index for place, index in enumerate(indices)}, space, False)
    return [[cell or "" for cell in row] for row in space.stream("FROM listed")]


def _load_by_item(file: File, reading: Reading, space: Workspace) -> tuple[Table, int]:
    """As `load_side_table`. A workbook of one column needs no header."""
    keys = partial(key_columns, "item", reading.item_keys)
    table = open_table(file, lambda row: 2 * bool(keys(row)), space)
    if len(table.columns) == 1 and not keys(table.columns) and file.path.suffix.lower() in WORKBOOKS:
        return _load_by_item(replace(file, header=["item_id"]), reading, space)
    return table, load_side_table(table, "item", reading.item_keys, reading.items, space)[0]


def read_ids(source: Any, reading: Reading) -> list[str]:
    """One id on each line, a JSON list, or the item column of a table."""
    known = reading.items

    def is_header(row: list[str]) -> bool:  # An item may be called `book`.
        return any(row[index] not in known or any(row[1:]) for index in key_columns("item", reading.item_keys, row))

    with reading.opened(source) as (file, space):
        if (lines := _bare_lines(file, is_header, space)) is None:
            _, key = _load_by_item(file, reading, space)
            return [token for (token,) in space.stream(f"SELECT c{key} FROM features WHERE c{key} NOTNULL")]
    if re.match(r"(?i)<(!doctype|html|head|body|\?xml|error)", next(filter(None, lines), "")):
        raise BadFile(f"{file.path} is a web page, and no list of ids.", path=file.path)
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads("\n".join(lines), parse_int=str, parse_float=str), list):
            if not all(isinstance(value, str) for value in values):
                raise BadFile(
                    f"{file.path} is a JSON list of more than ids.", "Put one id on each line.", path=file.path
                )
            return values
    ids = [line if line in known else from_csv(split_fields(line.rstrip(_SEPARATORS), "\n")[0]) for line in lines]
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


def read_item_table(source: Any, reading: Reading) -> ItemTable:
    """An item may have several rows, as with one for each warehouse."""
    with reading.opened(source) as (file, space):
        table, key = _load_by_item(file, reading, space)
        if twice := [name for name, count in Counter(table.columns).items() if name and count > 1]:
            raise Ambiguous(f"{file.path} has two columns named {quoted(twice[0])}. Rename one.", column=twice[0])
        rows = [[cell or "" for cell in row] for row in space.stream("FROM features") if any(row)]
    columns = {name: [row[index] for row in rows] for index, name in enumerate(table.columns) if name and index != key}
    return ItemTable(ids=[row[key] for row in rows], columns={name: _cells(name, x) for name, x in columns.items()})


def read_pairs(path: Path, given: dict[str, str], reading: Reading) -> list[list[str]]:
    """Users and items. `given` names some columns, above the plan's. Empty rows are skipped."""
    with reading.opened(path, None) as (file, space):
        table = open_table(file, lambda row: names.roles_found(_PAIR, reading.roles(row) | given, row), space)
        named = reading.roles(table.columns) | given
        indices = [names.pick(table.path, table.columns, role, named.get(role), required=True) for role in _PAIR]
        for row, pair in enumerate(pairs := _rows(table, indices, space)):
            if any(pair) and not all(pair):
                raise BadRow(f"{table.location(row)}: the user or the item is empty.", where=table.location(row))
    return list(filter(all, pairs))


def _note_unused(table: Table, unused: list[str], space: Workspace) -> None:
    if unused:
        space.progress.note(f"These columns of {table.path.name} are not used: {some(map(quoted, unused), 20)}.")


def _event_histories(file: File, table: Table, reading: Reading, space: Workspace) -> Iterator[History]:
    """As the training data was read. A user who has no row with an item has an empty history."""
    unread = dict.fromkeys(["rating", "domain"], "")
    request = Request(format="table", sources=(file.path,), name="new", output=space.folder, columns=unread)
    request = for_later_table(request, reading.plan, table.columns)
    request = replace(
        request, keep=(), keep_all_ids=request.keep_all_ids or any(x in reading.items for x in _PLACEHOLDERS)
    )
    read_events(Plan([EventFile(file, may_lack_time=True)]), request, space, of_requests=True)
    columns, histories = space.summary.columns, dict[str, list[tuple[Any, ...]]]()
    space.progress.note(
        f"{file.path.name}: " + ", ".join(f"{role} from {name}" for role, name in columns.items()) + "."
    )
    if "time" not in columns:
        space.progress.note(f"{file.path.name} has no time column, so each user's rows are taken as oldest first.")
    _note_unused(table, space.summary.plan["unused"], space)
    for reason, count in (+space.summary.dropped).items():
        space.progress.warn(f"Skipped rows of {file.path.name}: {count:,} ({reason}).")
    histories |= {name: [] for (name,) in space.stream('SELECT "user" FROM named ORDER BY first')}
    when = 'if(basket ISNULL, ns, max(ns) OVER (PARTITION BY "user", basket))'  # As in training.
    rows = f'SELECT "user", item, {when} AS last, event, basket FROM events WHERE label IS DISTINCT FROM 0'
    for name, item, last, *more in space.stream(f"{rows} ORDER BY last, basket, row"):
        histories[name].append((item, last / 1e9, *more))
    for name, events in histories.items():
        own = dict(zip((*_KEYS, "baskets"), np.array(events, object).reshape(-1, 4).T.tolist(), strict=True))
        yield (
            name,
            {
                key: own[key]
                for key, role in zip(own, ("item", "time", "event", "basket"), strict=True)
                if role in columns
            },
        )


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


def _listed_histories(table: Table, reading: Reading, space: Workspace) -> Iterator[History]:
    """One history in each row. Its `times` and `events` are written as its items are."""
    chosen = {key: found[0] for key in _KEYS if (found := names.named(table.columns, key))}
    if users := names.matches(table.columns, "user", reading.roles(table.columns).get("user")) or names.named(
        table.columns, "id"
    ):
        chosen["user"] = users[0]
    else:
        space.progress.note(f"{table.path.name} has no user column, so each history is named by its row's number.")
    _note_unused(table, [name for at, name in enumerate(table.columns) if name and at not in chosen.values()], space)
    for number, row in enumerate(filter(any, _rows(table, list(chosen.values()), space)), 1):
        cells = dict(zip(chosen, row, strict=True))
        name, where = plain(cells.pop("user", "")) or str(number), f"{table.path}, row {number}"
        yield name, {"history": []} | {key: _values(cell, where, reading.items) for key, cell in cells.items() if cell}


def _with_planned_header(file: File, lines: list[str], plan: Options) -> File | None:
    """If the training data had no header, and these lines have its columns."""
    header, separators = plan.get("header", ()), [plan["separator"]] if "separator" in plan else [*_SEPARATORS, "::"]
    rows = [line for line in lines[:HEADER_WITHIN] if line]
    fits = header and rows and any(all(len(row.split(mark)) == len(header) for row in rows) for mark in separators)
    return replace(file, header=header, separator=plan.get("separator")) if fits else None


def read_histories(source: Any, reading: Reading) -> list[History]:
    """A table of events, a table with a column `history`, or one history on each line."""

    def header_score(row: list[str]) -> int:
        return 2 if names.named(row, "history") else reading.pair_score(row)

    with reading.opened(source) as (file, space):
        known, separator = reading.items, reading.plan.get("separator")
        if separator and file.is_text and any(header_score(x.split(separator)) > 1 for x in file.top()[:HEADER_WITHIN]):
            file, lines = replace(file, separator=separator), None
        else:
            lines = _bare_lines(file, lambda row: not all(x in known for x in row) and header_score(row), space)
        if lines is not None and not (planned := _with_planned_header(file, lines, reading.plan)):
            space.progress.note(
                f"{file.path.name} has no header, so each line is one history of ids, named by its number."
            )
            numbered = (
                (n, _values(line, f"{file.path}, line {n}", known, True)) for n, line in enumerate(lines, 1) if line
            )
            return [(str(number), {"history": items}) for number, items in numbered]
        file = file if lines is None else planned or file
        table = open_table(file, header_score, space, lambda row: names.roles_found(("item",), reading.roles(row), row))
        is_listed = names.named(table.columns, "history")
        histories = list(
            _listed_histories(table, reading, space) if is_listed else _event_histories(file, table, reading, space)
        )
    if repeated := [name for name, count in Counter(name for name, _ in histories).items() if count > 1]:
        reading.progress.warn(
            f"Several histories are named {some(map(quoted, repeated))}. Each gets a list of its own."
        )
    return histories
