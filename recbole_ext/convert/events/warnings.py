"""Warns where the events in the table `events` suggest that a column was misread."""

import itertools
import re
from datetime import UTC, datetime, timedelta

from recbole_ext.convert.events.cells import MISSING
from recbole_ext.convert.request import Request
from recbole_ext.errors import quoted, some
from recbole_ext.io import names
from recbole_ext.io.filters import WHOLE_FLOAT
from recbole_ext.io.workspace import Workspace

_PLACEHOLDER = f"lower(id) IN {MISSING} OR lower(id) IN ('guest', 'anonymous', 'unknown', 'undefined', '(not set)')"
_LARGE_SHARE, _TIMES_MEDIAN = 0.1, 50  # A user with both so large a share and so many events is suspect.
_ORDER = re.compile(r"time|clock|hour|offset|elapsed|seq|step|position|rank|index|order(?!id|no|num|date)|line")
_YEAR = 365 * 86_400 * 10**9


def _check_anonymous(total: int, space: Workspace) -> None:
    large = f"size >= {_LARGE_SHARE * total} AND size >= {_TIMES_MEDIAN} * (SELECT median(size) FROM ids)"
    suspects = f"FROM ids WHERE size > 1 AND ({_PLACEHOLDER} OR {large}) ORDER BY size DESC, id LIMIT 1"
    if found := space.rows(suspects):
        (user, size), column = found[0], space.summary.columns["user"]
        session = next((c for c in space.summary.plan["unused"] if "session" in names.simplified(c)), "COLUMN")
        blank = space.row(f"SELECT lower(?) IN {MISSING}", user)[0]
        remedy = f"name those users by their session with --session {session}, or " if blank else ""
        space.warn(
            f"The user {quoted(user)} has {size:,} of {total:,} events, which become one sequence.",
            f"If these are anonymous visitors, {remedy}drop them with --where {quoted(f'{column}!={user}', 200)}.",
        )


def _check_ids(role: str, total: int, space: Workspace) -> int:
    """Returns how many ids there are."""
    space.rows(f'CREATE TABLE ids AS SELECT "{role}" AS id, count(*) AS size FROM events GROUP BY 1')
    if role == "user":
        _check_anonymous(total, space)
    floats = f"SELECT id, split_part(id, '.', 1) AS whole FROM ids WHERE regexp_full_match(id, '{WHOLE_FLOAT}')"
    count, example = space.row(f"SELECT count(*), min(id) FROM ({floats}) WHERE whole IN (SELECT id FROM ids)")
    if count:
        space.progress.warn(
            f"Some {role} ids ({count:,}) are written in two ways, such as {quoted(example.partition('.')[0])} and "
            f"{quoted(example)}. Ids are text, so each counts as two {role}s. If they are one, export the column "
            f"{quoted(space.summary.columns[role])} as whole numbers."
        )
    (distinct,) = space.row("SELECT count(*) FROM ids")
    space.rows("DROP TABLE ids")
    return distinct


def _check_ties(total: int, users: int, space: Workspace) -> None:
    (moments,) = space.row('SELECT count(*) FROM (SELECT 1 FROM events GROUP BY hash("user", ns))')
    if 2 * (total - moments) <= total - users:
        return
    share = space.summary.plan["tied_share"] = (total - moments) / (total - users)
    if likely := [column for column in space.summary.plan["unused"] if _ORDER.search(names.simplified(column))]:
        space.warn(
            f"{share:.0%} of a user's consecutive events have equal times, so their order is not known.",
            f"If an unused column ({some(map(quoted, likely))}) holds their order, name it with --order-by.",
        )


def _moment(nanoseconds: int) -> str:
    return f"{datetime(1970, 1, 1) + timedelta(seconds=nanoseconds // 10**9)}"


def _check_span(space: Workspace) -> None:
    span = f"SELECT min(ns), max(ns), 2 * count(*) FILTER (ns > {10 * _YEAR}) > count(*) FROM events"
    first, last, mostly_recent = space.row(span)
    space.summary.plan["times"] |= {"first": _moment(first), "last": _moment(last)}
    next_year = int(datetime.now(UTC).timestamp()) * 10**9 + _YEAR
    tests = {"more than a year in the future": f"ns > {next_year}"}
    if mostly_recent:  # Otherwise the times are counters or offsets.
        tests["before 1971, long before the others"] = f"ns < {_YEAR}"
    for what, test in tests.items():
        count, example = space.row(f"SELECT count(*), min(ns) FROM events WHERE {test}")
        if count:
            space.warn(
                f"Some times ({count:,}) are {what}, such as {_moment(example)}.",
                "If they are misread, use --time-format. If they are wrong, drop their rows with --where.",
            )


def _check_overlap(timed: bool, space: Workspace) -> None:
    """Without times, a repeated item cannot be told from a copied row, so only a majority is suspect."""
    sizes = dict(space.rows("SELECT part, count(*) FROM events GROUP BY 1"))
    key = '"user", item, ns' if timed else '"user", item'
    words = {"train": "training", "valid": "validation", "test": "test"}
    for earlier, later in itertools.combinations([part for part in words if part in sizes], 2):
        rows = "(FROM events WHERE part = ?)"
        (count,) = space.row(f"SELECT count(*) FROM {rows} SEMI JOIN {rows} USING ({key})", later, earlier)
        if count > (0 if timed else sizes[later] / 2):
            space.progress.warn(
                f"{count:,} of the {sizes[later]:,} rows of --{later} are also {words[earlier]} rows, with the same "
                f"{'user, item and time' if timed else 'user and item'}. Scores on them will be too high. "
                f"Remove them from the {words[earlier]} file."
            )


def warn_of_misreading(request: Request, space: Workspace) -> None:
    (total,) = space.row("SELECT count(*) FROM events")
    if not total:
        return
    timed = "time" in space.summary.columns
    users = _check_ids("user", total, space)
    _check_ids("item", total, space)
    if timed:
        _check_span(space)
    if timed and request.format == "table" and not request.order_by:
        _check_ties(total, users, space)
    if request.test:
        _check_overlap(timed, space)
