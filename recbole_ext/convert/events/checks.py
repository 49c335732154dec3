"""Looks at the table `events` as a whole. Where it cannot be what was meant, it is put right or refused."""

import itertools
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from recbole_ext.convert.request import Request
from recbole_ext.errors import Ambiguous, Mismatch, quoted
from recbole_ext.io.workspace import Workspace

IMPLAUSIBLE = "the time is more than a year in the future", "the time is before 1971, long before the others"
_LARGE_SHARE, _TIMES_MEDIAN = 0.1, 50  # A user with both so large a share and so many events may stand for many.
_STEP = 'ns - lag(ns) OVER (PARTITION BY "user" ORDER BY row)'
_YEAR = 365 * 86_400 * 10**9


def mark_implausible_times(space: Workspace) -> None:
    """Only among mostly recent times. Others are counters, or are made up."""
    next_year = int(datetime.now(UTC).timestamp()) * 10**9 + _YEAR
    if space.row(f"SELECT 2 * count(*) FILTER (ns BETWEEN {10 * _YEAR} AND {next_year}) > count(ns) FROM events")[0]:
        for problem, test in zip(IMPLAUSIBLE, (f"ns > {next_year}", f"ns < {_YEAR}"), strict=True):
            space.rows(f"UPDATE events SET problem = ? WHERE problem ISNULL AND {test}", problem)


def _check_users(total: int, request: Request, space: Workspace) -> int:
    """Returns how many there are."""
    sizes = 'SELECT "user", count(*) AS size FROM events GROUP BY 1'
    users, usual, user, size = space.row(
        f'SELECT count(*), median(size), arg_max("user", size), max(size) FROM ({sizes})'
    )
    if (
        request.format == "table"
        and not request.keep_all_ids
        and size >= max(_LARGE_SHARE * total, _TIMES_MEDIAN * usual)
    ):
        raise Ambiguous(
            f"The user {quoted(user)} has {size:,} of {total:,} events, and may stand for all guests.",
            "If so, name it with --guest. If it is one user, give --keep-all-ids.",
            flag="--guest",
            choices=[user],
        )
    return users


def _check_ties(total: int, users: int, ends: Sequence[int], space: Workspace) -> None:
    """In a file that is newest first, so are the events with one time."""
    (moments,) = space.row('SELECT count(*) FROM (SELECT 1 FROM events GROUP BY hash("user", ns))')
    if 2 * (total - moments) > total - users:
        space.summary.plan["tied_share"] = (total - moments) / (total - users)
    for first, end in itertools.pairwise([0, *ends]) if moments < total else ():
        for limit in (first + 10_000, end):  # Most files show at once that they ascend.
            steps = f"SELECT {_STEP} AS step FROM events WHERE row BETWEEN ? AND ?"
            rises, falls = space.row(
                f"SELECT count(*) FILTER (step > 0), count(*) FILTER (step < 0) FROM ({steps})",
                first,
                min(limit, end) - 1,
            )
            if rises:
                break
        if falls and not rises:
            space.rows("UPDATE events SET row = ? - row WHERE row BETWEEN ? AND ?", first + end - 1, first, end - 1)
            space.note_once("The rows are newest first, so events with one time are taken in reverse order too.")


def _moment(nanoseconds: int) -> str:
    return f"{datetime(1970, 1, 1) + timedelta(seconds=nanoseconds // 10**9)}"


def _refuse_overlap(timed: bool, space: Workspace) -> None:
    """Without times, a repeated item cannot be told from a copied row, so only a majority is suspect."""
    sizes = dict(space.rows("SELECT part, count(*) FROM events GROUP BY 1"))
    key = '"user", item, ns' if timed else '"user", item'
    words = {"train": "training", "valid": "validation", "test": "test"}
    for earlier, later in itertools.combinations([part for part in words if part in sizes], 2):
        rows = "(FROM events WHERE part = ?)"
        (count,) = space.row(f"SELECT count(*) FROM {rows} SEMI JOIN {rows} USING ({key})", later, earlier)
        if count > (0 if timed else sizes[later] / 2):
            raise Mismatch(
                f"{count:,} of the {sizes[later]:,} rows of --{later} are also {words[earlier]} rows, with the same "
                f"{'user, item and time' if timed else 'user and item'}, so scores on them would be too high.",
                f"Remove them from the {words[earlier]} file. If they are real repeats, give --allow-overlap.",
                flag="--allow-overlap",
            )


def check_events(request: Request, ends: Sequence[int], space: Workspace) -> None:
    """`ends` has the row at which each file ends."""
    total, first, last = space.row("SELECT count(*), min(ns), max(ns) FROM events")
    if not total:
        return
    timed, users = "time" in space.summary.columns, _check_users(total, request, space)
    if timed:
        space.summary.plan["times"] |= {"first": _moment(first), "last": _moment(last)}
    if timed and request.format == "table" and not request.order_by:
        _check_ties(total, users, ends, space)
    if request.test and not request.allow_overlap:
        _refuse_overlap(timed, space)
