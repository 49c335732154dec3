"""Reads the cells of `raw` as ids, times and numbers into the table `events`. Every dropped row is counted."""

import re
from collections.abc import Iterator
from dataclasses import replace

from recbole_ext.convert.events.cells import CELLS, LoadedFile, check_agreement, load_cells, open_events
from recbole_ext.convert.events.checks import IMPLAUSIBLE, check_events, mark_implausible_times
from recbole_ext.convert.request import Features, Plan, Request
from recbole_ext.errors import Ambiguous, BadRow, MissingColumn, quoted
from recbole_ext.io import names
from recbole_ext.io.database import literal
from recbole_ext.io.filters import sql_outside_core
from recbole_ext.io.names import flag, optional_roles, reserved_fields
from recbole_ext.io.table_base import NO_TEXT, drop_bad_rows, malformed
from recbole_ext.io.times import Times, read_times
from recbole_ext.io.values import (
    MISSING,
    ROUNDED,
    ROUNDED_ADVICE,
    column_numbers,
    is_number,
    replace_cells,
    sql_among,
    sql_number,
    sql_token,
)
from recbole_ext.io.workspace import Workspace

_AMOUNT = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?"  # A leading zero or more digits make a code.
_BOOLEANS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
_EMPTY, _NO_USER, _NO_ITEM = "empty row", "no user id", "no item id"  # Such rows are dropped without an error.
_ROUNDED = {f"the {role} id is a rounded number": role for role in ("user", "item")}
_NESTED = {f"the {role} id is an object or a list": role for role in ("user", "item")}
_IDS = '"user"', "item"
_FLOATS, _TOKENS = optional_roles("float"), optional_roles("token")
_MOSTLY = 0.9
_MAX_EVENT_TYPES = 100  # Only the most common are recorded.


def _kept_type(column: str, cell: str, space: Workspace) -> str:
    """Numbers are floats, unless the column is named like an id. `COLUMN:token` and `COLUMN:float` decide instead."""
    present = f"FROM events WHERE NOT {sql_among(cell, MISSING)}"
    if not column.endswith(":float") and (
        column.endswith(":token") or re.search(r"(id|code|no|category)$", names.simplified(column))
    ):
        return "token"
    odd = f"SELECT DISTINCT {cell} {present} AND {sql_number(cell)} ISNULL"
    first = [text for (text,) in space.rows(f"{odd} LIMIT 100")]
    if all(map(is_number, first)) or column.endswith(":float"):
        numbers = column_numbers(space, "events", cell, column)
        if column.endswith(":float") or all(text in numbers for (text,) in space.rows(odd)):
            replace_cells(space, "events", cell, numbers)
    if column.endswith(":float"):
        for (text,) in space.rows(f"SELECT {cell} {present} AND isfinite({sql_number(cell)}) IS NOT true LIMIT 1"):
            raise BadRow(f"--keep {quoted(column)}: {quoted(text)} is not a number.")
        return "float"
    is_amount = f"regexp_full_match({cell}, '{_AMOUNT}')"
    other, share = space.row(
        f"SELECT min({cell}) FILTER (NOT {is_amount}), avg(({is_amount} AND '.' IN {cell})::INT) {present}"
    )
    if other and share > _MOSTLY:
        advice = f"Fix that cell, or take the column as text with --keep {column}:token."
        raise Ambiguous(f"--keep {quoted(column)} has amounts, but also {quoted(other)}.", advice, column=column)
    return "token" if other or share is None else "float"


def type_kept_columns(request: Request, space: Workspace) -> None:
    """Choose the field, such as `price:float`, of each kept column. They are written in this order."""
    fields: dict[str, str] = {}
    for number, column in enumerate(request.keep):
        name = names.field_name(column)
        while name in (*reserved_fields(), *(field.partition(":")[0] for field in fields)):
            name = f"kept_{name}"
        fields[f"{name}:{_kept_type(column, f'keep{number}_cell', space)}"] = column
    space.summary.plan["kept"] = fields
    space.summary.decided["keep"] = [
        re.sub(":(token|float)$", "", column) + ":" + field.partition(":")[2] for field, column in fields.items()
    ]


def order_ties(request: Request, timed: bool, space: Workspace) -> None:
    """Renumber the rows by time and then by `--order-by`, because training keeps the file's order among equal times."""
    keys = []
    for number, column in enumerate(request.order_by):
        cell = f"order{number}_cell"
        replace_cells(space, "events", cell, column_numbers(space, "events", cell, column))
        moment = f"coalesce(TRY_CAST({cell} AS TIMESTAMP), TRY_CAST('1970-01-01 ' || {cell} AS TIMESTAMP))"
        value = f"coalesce({sql_number(cell)}, epoch({moment}))"
        count, example = space.row(f"SELECT count(*), min(coalesce({cell}, '')) FROM events WHERE {value} IS NULL")
        if count:
            space.progress.warn(
                f"--order-by {quoted(column)}: {quoted(example)} is not a number or a time. "
                f"Such cells ({count:,}) come after the others, in alphabetical order."
            )
        keys += [value, cell]  # The text separates whole numbers that are too long for a float.
    first = "ns" if timed else "list_position(['train', 'valid', 'test'], part::VARCHAR)"
    space.rows(
        f"""CREATE OR REPLACE TABLE events AS
            SELECT * EXCLUDE (place) REPLACE (place AS row, {"ns" if timed else "place"} AS ns)
            FROM (SELECT *, row_number() OVER (ORDER BY {first}, {", ".join(keys)}, row) - 1 AS place FROM events)"""
    )


def event_titles(space: Workspace) -> Features:
    """Each item's first title that is not blank, among the events that are kept."""

    def rows() -> Iterator[tuple[object, ...]]:
        first = "SELECT min(row) FROM events WHERE title_cell NOTNULL GROUP BY item"
        yield from space.stream(f"SELECT item, title_cell FROM events WHERE row IN ({first}) ORDER BY row")

    return Features({"title": "token"}, rows())


def _number(cell: str) -> str:
    """SQL for a number, or for a word such as `yes` as one."""
    words = " ".join(f"WHEN '{word}' THEN {value}" for word, value in _BOOLEANS.items())
    return f"coalesce(TRY_CAST({cell} AS DOUBLE), CASE lower({cell}) {words} END)"


def _is_nested(cell: str) -> str:
    """SQL that finds JSON objects and lists, and Parquet's structs. An id such as `[deleted]` is none of these."""
    return f"if(ascii({cell}) IN (91, 123), json_valid({cell}) OR starts_with({cell}, '{{'''), false)"


def _is_rounded(cell: str) -> str:
    return f"if('+' IN {cell} OR '.' IN {cell}, regexp_full_match({cell}, '{ROUNDED}'), false)"


def _by_source(loaded: list[LoadedFile], attribute: str) -> str:
    """SQL for an attribute of each row's EventFile."""
    values = [getattr(part.layout.source, attribute) for part in loaded]
    constants = (literal(v) if isinstance(v, str) else "NULL" if v is None else v for v in values)
    cases = (f"WHEN row < {part.end} THEN {constant}" for part, constant in zip(loaded, constants, strict=True))
    return f"CASE {' '.join(cases)} END"


def _interpret(loaded: list[LoadedFile], times: Times, timed: bool, space: Workspace) -> None:
    breaks = " OR ".join(f"contains({column}, chr({code}))" for column in _IDS for code in (0, 9, 10, 13))
    values = {role: f"if(isfinite({role}_value), {role}_value, NULL)" for role in _FLOATS}
    tests = {
        _EMPTY: "is_empty",
        _NO_ITEM: "item IS NULL",
        "no time": f"{timed} AND time IS NULL",
        _NO_USER: '"user" IS NULL',
        "tab or line break in an id": breaks,
        **{problem: _is_nested(CELLS[role]) for problem, role in _NESTED.items()},
        **{problem: _is_rounded(CELLS[role]) for problem, role in _ROUNDED.items()},
        "unreadable time": f"{timed} AND ns IS NULL",
    }
    for role in _FLOATS:
        tests[f"{role} is not a number"] = f"{values[role]} IS NULL AND NOT {sql_among(f'{role}_cell', MISSING)}"
    numbers = [f"{_number(f'{role}_cell')} AS {role}_value" for role in _FLOATS]
    values |= {role: sql_token(f"{role}_cell") for role in _TOKENS}
    values["label"] = f"if({_by_source(loaded, 'label_is_count')}, sign({values['label']}), {values['label']})"
    values["domain"] = f"coalesce({values['domain']}, {_by_source(loaded, 'domain')})"
    values |= {role: f"NULL::{NO_TEXT}" for role in _TOKENS if role not in space.summary.columns}
    parts = ", ".join(map(literal, dict.fromkeys(part.layout.source.part for part in loaded)))
    problems = ", ".join(map(literal, [*tests, *IMPLAUSIBLE]))
    extras = [f"{extra}_cell" for extra in loaded[0].layout.extras if extra.startswith(("title", "order", "keep"))]
    optional = ", ".join([*(f'{sql} AS "{role}"' for role, sql in values.items()), *extras])
    space.rows(
        f"""CREATE TABLE events AS
            SELECT row, "user", item, ns, {optional}, {_by_source(loaded, "part")}::ENUM({parts}) AS part,
                CASE {" ".join(f"WHEN {test} THEN '{reason}'" for reason, test in tests.items())} END::ENUM({problems})
                    AS problem
            FROM (SELECT *, {times.nanoseconds} AS ns, {", ".join(numbers)} FROM {times.relation})
            WHERE excluded IS NULL"""
    )


def _refuse_first_bad_row(loaded: list[LoadedFile], space: Workspace) -> None:
    bad = f"problem NOT IN {_EMPTY, _NO_USER, _NO_ITEM}"
    if found := space.rows(f"SELECT row, problem FROM events WHERE {bad} ORDER BY row LIMIT 1"):
        (row, problem), hint, shown = found[0], "", ""
        roles = dict.fromkeys(["unreadable time", *IMPLAUSIBLE], "time") | _NESTED | _ROUNDED
        if role := (roles | {f"{role} is not a number": role for role in _FLOATS}).get(problem):
            (value,) = space.row(f"SELECT {CELLS[role]} FROM raw WHERE rowid = ?", row)
            hint, shown = f"See {'--time-format' if role == 'time' else flag(role)}.", f": {quoted(value)}"
        if problem in _ROUNDED:
            hint, shown = (
                "",
                f"{shown} in the column {quoted(space.summary.columns[_ROUNDED[problem]])}. {ROUNDED_ADVICE[:-1]}",
            )
        part = next(part for part in loaded if row < part.end)
        raise malformed(part.layout.table.location(row - part.first), problem + shown, hint, reason=problem)


def read_events(plan: Plan, request: Request, space: Workspace, of_requests: bool = False) -> None:
    """Fill `events` (row, user, item, ns, the optional roles, part) with the good rows.

    In a file of requests, one user may have most rows. The table `named` then has every user, with the `first` row.
    """
    layouts = [first := open_events(plan.events[0], request, space)]
    layouts += [open_events(source, request, space, first) for source in plan.events[1:]]
    if request.format == "table":  # A public format knows how its files differ.
        check_agreement(layouts, space.progress)
    loaded = load_cells(layouts, request, space)
    timed = "time" in space.summary.columns
    with space.progress.task("Checking rows", None):
        times, columns = Times("row"), space.summary.columns
        if timed:
            time_format = request.time_format or plan.time_format
            times = read_times(space, time_format, columns["time"], request.usual_time_format)
            space.summary.decided["usual_time_format"] = times.format or request.usual_time_format
        for role in columns.keys() & _FLOATS:
            replace_cells(space, "raw", CELLS[role], column_numbers(space, "raw", CELLS[role], columns[role]))
        _interpret(loaded, times, timed, space)
        if timed:
            mark_implausible_times(space)
        if not request.skip_bad_rows:
            _refuse_first_bad_row(loaded, space)
        if of_requests:
            space.rows(
                'CREATE TABLE named AS SELECT "user", min(rowid) AS first FROM raw WHERE "user" NOTNULL GROUP BY 1'
            )
        drop_bad_rows("events", space)
        space.summary.plan |= {
            "times": {"read_as": times.description} if timed else None,
            "where": [str(condition) for condition in request.where],
            "order_by": list(request.order_by),
        }
        type_kept_columns(request, space)
        if request.order_by:
            order_ties(request, timed, space)
        check_events(
            replace(request, keep_all_ids=True) if of_requests else request, [part.end for part in loaded], space
        )


def filter_events(request: Request, space: Workspace) -> None:
    """In SQL, so that the events need not fit in memory."""

    def drop(reason: str, condition: str) -> int:
        count = space.row(f"DELETE FROM events WHERE {condition}")[0]
        space.summary.dropped[reason] += count
        return count

    with space.progress.task("Filtering", None):
        if request.min_rating is not None:
            if "rating" not in space.summary.columns:
                raise MissingColumn("--min-rating needs a rating column. Name it with --rating.", role="rating")
            drop("rating too low or missing", f"NOT coalesce(rating >= {literal(request.min_rating)}::DOUBLE, false)")
        if request.duplicates != "keep":
            direction = "ASC" if request.duplicates == "first" else "DESC"
            number = f'row_number() OVER (PARTITION BY "user", item ORDER BY ns {direction}, row {direction})'
            drop("duplicate", f"row IN (SELECT row FROM events QUALIFY {number} > 1)")
        while request.k_core > 1 and drop(f"outside the {request.k_core}-core", sql_outside_core(request.k_core)):
            pass


def count_event_types(space: Workspace) -> None:
    if "event" in space.summary.columns:
        counts = "SELECT event, count(*) FROM events WHERE event NOTNULL GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ?"
        space.summary.plan["event_types"] = dict(space.rows(counts, _MAX_EVENT_TYPES))
