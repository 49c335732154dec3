"""Loads events from the source files into the table `events`, and counts every row that is dropped."""

from dataclasses import dataclass
from functools import partial

from recbole_ext.converters import names
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.roles import ROLES, flag, optional_roles
from recbole_ext.converters.table_base import Table, drop_bad_rows, malformed
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.times import Times, read_times
from recbole_ext.converters.workspace import Workspace, literal
from recbole_ext.errors import InputError, quoted

_MISSING = "('na', 'n/a', 'nan', 'null', 'none', '-')"
_BOOLEANS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
_EMPTY, _ANONYMOUS = "empty row", "anonymous"
_IDS = '"user"', "item"
_REQUIRED = [name for name, role in ROLES.items() if role.required]
_FLOATS, _TOKENS = optional_roles("float"), optional_roles("token")
# In the table `raw`, the suffix keeps a role's name apart from SQL's keywords and from the columns of `times.py`.
_CELLS = {name: f'"{name}"' if name in _REQUIRED else f"{name}_cell" for name in ROLES}


@dataclass(frozen=True)
class _LoadedFile:
    source: EventFile
    table: Table
    first: int  # Its rows in `raw` are range(first, end).
    end: int


def _open(source: EventFile, request: Request, space: Workspace) -> tuple[Table, dict[str, int | None]]:
    given = source.columns | request.columns
    header_score = partial(names.roles_found, _REQUIRED, given)
    table = open_table(source.file, header_score, space)
    if not source.file.header and not header_score(table.columns) and any(map(str.isdigit, table.columns)):
        raise InputError(f"{table.path} seems to have no header. Name its columns, as in --columns user,item,time.")
    if (clock := names.clock_column(table.columns, given)) is not None:
        given["time"] = "date"
    found: dict[str, int | None] = dict.fromkeys(ROLES)
    for role in ROLES:
        if given.get(role) != "":
            found[role] = names.pick(table.path, table.columns, role, given.get(role), required=role in _REQUIRED)
    if found["user"] == found["item"] or None in (found["user"], found["item"]):
        raise InputError("--user and --item must name two different columns.")
    return table, found | {"clock": clock}


def _load(plan: Plan, request: Request, space: Workspace) -> list[_LoadedFile]:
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
        loaded.append(_LoadedFile(source, table, first, end))
    if any(source.domain for source in plan.events):
        space.summary.columns.setdefault("domain", "the file's name")
    if "clock" in space.summary.columns:
        space.rows("UPDATE cells SET time_ = time_ || ' ' || clock_ WHERE clock_ NOTNULL")
    blanks = literal(" \t\n\xa0")
    # Trimming is slow, and few cells need it.
    edge = "ascii({0}) IN (9, 10, 32, 160) OR suffix({0}, ' ') OR suffix({0}, chr(160)) OR suffix({0}, chr(9))"
    trimmed = (f"nullif(if({edge.format(f'{r}_')}, trim({r}_, {blanks}), {r}_), '') AS {_CELLS[r]}" for r in ROLES)
    space.rows(f"CREATE TABLE raw AS SELECT {', '.join(trimmed)} FROM cells; DROP TABLE cells")
    return loaded


def _number(cell: str) -> str:
    """SQL for a number. A comma is a decimal comma only where it cannot be a thousands separator."""
    comma = rf"if(regexp_full_match({cell}, '-?\d+,\d\d?'), replace({cell}, ',', '.')::DOUBLE, NULL)"
    words = " ".join(f"WHEN '{word}' THEN {value}" for word, value in _BOOLEANS.items())
    return f"coalesce(TRY_CAST({cell} AS DOUBLE), {comma}, CASE lower({cell}) {words} END)"


def _by_source(loaded: list[_LoadedFile], attribute: str) -> str:
    """SQL for an attribute of each row's EventFile."""
    values = [getattr(part.source, attribute) for part in loaded]
    constants = (literal(v) if isinstance(v, str) else "NULL" if v is None else v for v in values)
    cases = (f"WHEN row < {part.end} THEN {constant}" for part, constant in zip(loaded, constants, strict=True))
    return f"CASE {' '.join(cases)} END"


def _interpret(loaded: list[_LoadedFile], times: Times, timed: bool, space: Workspace) -> None:
    breaks = " OR ".join(f"contains({column}, chr({code}))" for column in _IDS for code in (0, 9, 10, 13))
    values = {role: f"if(isfinite({role}_value), {role}_value, NULL)" for role in _FLOATS}
    tests = {
        _EMPTY: f"coalesce({', '.join(_CELLS.values())}) IS NULL",
        _ANONYMOUS: f'"user" IS NULL AND {_by_source(loaded, "anonymous_rows")}',
        "no user id": '"user" IS NULL',
        "no item id": "item IS NULL",
        "tab or line break in an id": breaks,
        "no time": f"{timed} AND time IS NULL",
        "unreadable time": f"{timed} AND ns IS NULL",
    }
    for role in _FLOATS:
        tests[f"{role} is not a number"] = f"{values[role]} IS NULL AND lower({role}_cell) NOT IN {_MISSING}"
    numbers = [f"{_number(f'{role}_cell')} AS {role}_value" for role in _FLOATS]
    values |= {role: rf"regexp_replace(nfc_normalize({role}_cell), '[\s\x00]+', ' ', 'g')" for role in _TOKENS}
    values["label"] = f"if({_by_source(loaded, 'label_is_count')}, sign({values['label']}), {values['label']})"
    values["domain"] = f"coalesce({values['domain']}, {_by_source(loaded, 'domain')})"
    optional = ", ".join(f'{sql} AS "{role}"' for role, sql in values.items())
    space.rows(
        f"""CREATE TABLE events AS
            SELECT row, "user", item, ns, {optional}, {_by_source(loaded, "part")} AS part,
                CASE {" ".join(f"WHEN {test} THEN '{reason}'" for reason, test in tests.items())} END AS problem
            FROM (SELECT *, {times.nanoseconds} AS ns, {", ".join(numbers)} FROM {times.relation})"""
    )


def _refuse_first_bad_row(loaded: list[_LoadedFile], space: Workspace) -> None:
    bad = f"problem NOT IN ('{_EMPTY}', '{_ANONYMOUS}')"
    if found := space.rows(f"SELECT row, problem FROM events WHERE {bad} ORDER BY row LIMIT 1"):
        row, problem = found[0]
        cell_to_show = {"unreadable time": "time"} | {f"{role} is not a number": role for role in _FLOATS}
        if role := cell_to_show.get(problem):
            (value,) = space.row(f"SELECT {_CELLS[role]} FROM raw WHERE rowid = ?", row)
            problem += f": {quoted(value)} (see {'--time-format' if role == 'time' else flag(role)})"
        part = next(part for part in loaded if row < part.end)
        raise malformed(part.table.location(row - part.first), problem)


def read_events(plan: Plan, request: Request, space: Workspace) -> None:
    """Fill `events` (row, user, item, ns, the optional roles, part) with the good rows."""
    loaded = _load(plan, request, space)
    timed = "time" in space.summary.columns
    with space.progress.task("Checking rows", None):
        times = read_times(space, request.time_format or plan.time_format) if timed else Times("row")
        _interpret(loaded, times, timed, space)
        if not request.skip_bad_rows:
            _refuse_first_bad_row(loaded, space)
        drop_bad_rows("events", space)


def filter_events(request: Request, space: Workspace) -> None:
    """Apply the filters of `data/filters.py` in SQL, so that the events need not fit in memory."""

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
            direction = "ASC" if request.duplicates == "first" else "DESC"
            number = f'row_number() OVER (PARTITION BY "user", item ORDER BY ns {direction}, row {direction})'
            drop("duplicate", f"row IN (SELECT row FROM events QUALIFY {number} > 1)")
        rare = (f"{c} IN (SELECT {c} FROM events GROUP BY 1 HAVING count(*) < {request.k_core:d})" for c in _IDS)
        condition = " OR ".join(rare)
        while request.k_core > 1 and drop(f"outside the {request.k_core}-core", condition):
            pass
