"""Events from source files into the table `events`, with a count of every row that is dropped."""

import itertools
from dataclasses import dataclass
from functools import partial

from recbole_ext.converters import names
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import ROLES, Request
from recbole_ext.converters.table import Table, malformed
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.times import Times, read_times
from recbole_ext.converters.workspace import Workspace, literal
from recbole_ext.errors import InputError, quoted

_MISSING = "('na', 'n/a', 'nan', 'null', 'none', '-')"
_TRUTH = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
_EMPTY, _ANONYMOUS = "empty row", "anonymous"
# Each reason that makes a row bad, and the cell to show with it.
_SHOWN = {
    "no user id": None,
    "no item id": None,
    "tab or line break in an id": None,
    "no time": None,
    "unreadable time": "time",
    "rating is not a number": "rating",
    "label is not a number": "label",
}


@dataclass(frozen=True)
class _Loaded:
    source: EventFile
    table: Table
    first: int  # Its rows in `raw` are first up to but not including end.
    end: int


def _open(source: EventFile, request: Request, space: Workspace) -> tuple[Table, dict[str, int | None]]:
    given = source.columns | request.columns
    is_header = partial(names.roles_found, ROLES[:3], given)
    table = open_table(source.file, is_header, space)
    if not source.file.header and not is_header(table.columns) and any(map(str.isdigit, table.columns)):
        raise InputError(f"{table.path} seems to have no header. Name its columns, as in --columns user,item,time.")
    simple = [names.simplified(column) for column in table.columns]
    usual_times = sorted(simple[index] for index in names.matches(table.columns, "time"))
    clock = simple.index("time") if "time" not in given and usual_times == ["date", "time"] else None
    if clock is not None:
        given["time"] = "date"
    found = {
        role: names.pick(table.path, table.columns, role, given.get(role), required=role in ROLES[:3])
        if given.get(role) != ""
        else None
        for role in ROLES
    }
    if found["user"] == found["item"] or None in (found["user"], found["item"]):
        raise InputError("--user and --item must name two different columns.")
    return table, found | {"clock": clock}


def _load(plan: Plan, request: Request, space: Workspace) -> list[_Loaded]:
    opened = [_open(source, request, space) for source in plan.events]
    space.rows(f"CREATE TABLE cells ({', '.join(f'{role}_ VARCHAR' for role in (*ROLES, 'clock'))})")
    loaded, end = [], 0
    for source, (table, found) in zip(plan.events, opened, strict=True):
        columns = {role: table.columns[i] for role, i in found.items() if i is not None}
        space.summary.columns = columns | space.summary.columns
        space.summary.sources.append(table.path.name)
        bad = table.load("cells", list(found.values()), request.skip_bad_rows)
        first, end = end, space.row("SELECT count(*) FROM cells")[0]
        space.summary.dropped["malformed row"] += bad
        loaded.append(_Loaded(source, table, first, end))
    if any(source.domain for source in plan.events):
        space.summary.columns.setdefault("domain", "the file's name")
    if "clock" in space.summary.columns:
        space.rows("UPDATE cells SET time_ = time_ || ' ' || clock_ WHERE clock_ NOTNULL")
    blanks = literal(" \t\n\xa0")
    # Trimming is slow, and few cells need it.
    edge = "ascii({0}) IN (9, 10, 32, 160) OR suffix({0}, ' ') OR suffix({0}, chr(160)) OR suffix({0}, chr(9))"
    trimmed = (f"nullif(if({edge.format(f'{r}_')}, trim({r}_, {blanks}), {r}_), '') AS \"{r}\"" for r in ROLES)
    space.rows(f"CREATE TABLE raw AS SELECT {', '.join(trimmed)} FROM cells; DROP TABLE cells")
    return loaded


def _number(cell: str) -> str:
    """A decimal comma is taken only where it cannot be a thousands mark."""
    comma = rf"if(regexp_full_match({cell}, '-?\d+,\d\d?'), replace({cell}, ',', '.')::DOUBLE, NULL)"
    words = " ".join(f"WHEN '{word}' THEN {value}" for word, value in _TRUTH.items())
    return f"coalesce(TRY_CAST({cell} AS DOUBLE), {comma}, CASE lower({cell}) {words} END)"


def _by_source(loaded: list[_Loaded], attribute: str) -> str:
    """SQL for an attribute of each row's EventFile."""
    values = [(part.end, getattr(part.source, attribute)) for part in loaded]
    cases = (
        f"WHEN row < {end} THEN {literal(v) if isinstance(v, str) else 'NULL' if v is None else v}" for end, v in values
    )
    return f"CASE {' '.join(cases)} END"


def _interpret(loaded: list[_Loaded], times: Times, timed: bool, space: Workspace) -> None:
    breaks = " OR ".join(
        f"contains({c}, chr({code}))" for c, code in itertools.product(('"user"', "item"), (0, 9, 10, 13))
    )
    tests = {
        _EMPTY: 'coalesce("user", item, time, rating, label, domain) IS NULL',
        _ANONYMOUS: f'"user" IS NULL AND {_by_source(loaded, "anonymous_rows")}',
        "no user id": '"user" IS NULL',
        "no item id": "item IS NULL",
        "tab or line break in an id": breaks,
        "no time": f"{timed} AND time IS NULL",
        "unreadable time": f"{timed} AND ns IS NULL",
    } | {
        f"{role} is not a number": f"NOT coalesce(isfinite({role}_value), false) AND lower({role}) NOT IN {_MISSING}"
        for role in ("rating", "label")
    }
    label = f"if({_by_source(loaded, 'label_is_count')}, sign(label_value), label_value)"
    domain = (
        rf"""coalesce(regexp_replace(nfc_normalize(domain), '[\s\x00]+', ' ', 'g'), {_by_source(loaded, "domain")})"""
    )
    space.rows(
        f"""CREATE TABLE events AS
            SELECT row, "user", item, ns, if(isfinite(rating_value), rating_value, NULL) AS rating,
                if(isfinite(label_value), {label}, NULL) AS label, {domain} AS domain,
                {_by_source(loaded, "part")} AS part,
                CASE {" ".join(f"WHEN {test} THEN '{reason}'" for reason, test in tests.items())} END AS problem
            FROM (SELECT *, {times.nanoseconds} AS ns, {_number("rating")} AS rating_value,
                {_number("label")} AS label_value FROM {times.relation})"""
    )


def _refuse_first_bad_row(loaded: list[_Loaded], space: Workspace) -> None:
    bad = f"problem NOT IN ('{_EMPTY}', '{_ANONYMOUS}')"
    for row, problem in space.rows(f"SELECT row, problem FROM events WHERE {bad} ORDER BY row LIMIT 1"):
        if role := _SHOWN[problem]:
            value = space.row(f"SELECT {role} FROM raw WHERE rowid = ?", row)[0]
            problem += f": {quoted(value)}" + (" (see --time-format)" if role == "time" else f" (see --{role})")
        part = next(part for part in loaded if row < part.end)
        raise malformed(part.table.place(row - part.first), problem)


def read_events(plan: Plan, request: Request, space: Workspace) -> None:
    """Fill `events` (row, user, item, ns, rating, label, domain, part) with the good rows."""
    loaded = _load(plan, request, space)
    timed = "time" in space.summary.columns
    with space.progress.task("Checking rows", None):
        times = read_times(space, request.time_format or plan.time_format) if timed else Times("row")
        _interpret(loaded, times, timed, space)
        if not request.skip_bad_rows:
            _refuse_first_bad_row(loaded, space)
        space.summary.dropped.update(
            dict(space.rows("SELECT problem, count(*) FROM events WHERE problem NOTNULL GROUP BY 1 ORDER BY 1"))
        )
        space.rows("DELETE FROM events WHERE problem NOTNULL; DROP TABLE raw; DROP TABLE IF EXISTS clocks")


def filter_events(request: Request, space: Workspace) -> None:
    """The filters of `data/filters.py`, out of core."""

    def drop(reason: str, condition: str) -> int:
        count = space.row(f"DELETE FROM events WHERE {condition}")[0]
        space.summary.dropped[reason] += count
        return count

    with space.progress.task("Filtering", None):
        if request.min_rating is not None:
            if "rating" not in space.summary.columns:
                raise InputError("--min-rating needs a rating column. Name it with --rating.")
            drop("rating too low or missing", f"NOT coalesce(rating >= {literal(request.min_rating)}::DOUBLE, false)")
        if request.duplicates != "keep":
            way = "ASC" if request.duplicates == "first" else "DESC"
            number = f'row_number() OVER (PARTITION BY "user", item ORDER BY ns {way}, row {way})'
            drop("duplicate", f"row IN (SELECT row FROM events QUALIFY {number} > 1)")
        rare = (
            f"{c} IN (SELECT {c} FROM events GROUP BY 1 HAVING count(*) < {request.k_core:d})"
            for c in ('"user"', "item")
        )
        condition = " OR ".join(rare)
        while request.k_core > 1 and drop(f"outside the {request.k_core}-core", condition):
            pass
