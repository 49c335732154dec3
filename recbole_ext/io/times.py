"""Builds the SQL that converts the `time` column of the table `raw` to whole nanoseconds since 1970.

Dates repeat, so Python reads each distinct date once, and SQL adds the clock time.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta

import duckdb
import pandas as pd

from recbole_ext.errors import Ambiguous, BadArgument, quoted
from recbole_ext.io.database import literal
from recbole_ext.io.names import simplified
from recbole_ext.io.workspace import Workspace

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {word: n for n, name in enumerate(_MONTHS.split(), 1) for word in (name, name[:3])} | {"sept": 9}
_FILLER = re.compile(r"\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|of|at)\b|(?<=\d)(st|nd|rd|th)\b|[年月日]")
_ORDERS = {"dayfirst": "dmy", "monthfirst": "mdy", "yearfirst": "ymd"}
_EPOCH = date(1970, 1, 1)
_SPANS = {"hours": 3600, "days": 86_400, "weeks": 604_800}  # Counted from any start, as in day 1, 2, 3.
UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DAY = 86_400 * 10**9
_EXCEL_1970 = 25_569
_RECENT = 6e8, 4.2e9  # Epoch seconds of 1989 and 2103. Within this span, a number's size tells its unit.
_MAX_DATES = 300_000  # More than the days that fit in 64-bit nanoseconds.
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_YEAR_LAST = "%d%m%Y", "%m%d%Y"
_EIGHT_DIGITS = "if(length(time) = 7, '0' || time, time)"  # A spreadsheet drops the leading zero of 01022024.
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_PARTS = ["day", "hour", "minute", "second", "fraction", "half", "zone", "sign", "zone_hour", "zone_minute", "year"]
_CLOCK = (
    r"^(.*?)(?:(?:[ _,:]+|t)(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?[\s\pZ]*(?:([ap])\.?m\.?)?\s*"
    r"((?:z|utc|gmt)?\s*(?:([-+])(\d\d?):?([0-5]\d)?)?)(?:\s+(\d{4}))?)?$"
)
# DuckDB's casts also take 1_000 and 0x10, which no export means as a time.
_NUMBER = "if(contains(time, '_') OR contains(time, 'x'), NULL, TRY_CAST(time AS DOUBLE))"


def _ambiguous(text: str, *choices: str) -> Ambiguous:
    return Ambiguous(
        text, f"Say which with --time-format {' or '.join(choices)}.", flag="--time-format", choices=choices
    )


def day_text(days: int) -> str:
    return (_EPOCH + timedelta(days)).isoformat()


def _interpretations(text: str) -> dict[str, int]:
    """Days since 1970 for each order of day, month and year that makes `text` a date."""
    plain = _FILLER.sub(" ", unicodedata.normalize("NFKC", text)).strip(" ,.")
    match = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", plain) or re.fullmatch(r"(\w+)[-/., ]+(\w+)[-/., ]+(\w+)\.?", plain)
    if not match:
        return {}
    options = {}
    for order in _ORDERS.values():
        day, month, year = (match[order.index(letter) + 1] for letter in "dmy")
        if len(year) not in (2, 4) or len(day) > 2 or (month.isdigit() and len(month) > 2):
            continue
        with suppress(ValueError, OverflowError):
            century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
            parsed = date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
            options[order] = (parsed - _EPOCH).days
    return options


def parse_dates(
    texts: Iterable[str], order_name: str | None, usual: str | None = None
) -> tuple[dict[str, int], str | None]:
    """Days since 1970 for those lower-case texts that are dates, and the order of day and month if they have one.

    `order_name` is a key of _ORDERS. Without it, the order is inferred from all texts. The `usual` one settles a doubt.
    """
    days, undecided = {}, {}
    for text in texts:
        options = _interpretations(text)
        if options and re.search(r"[a-z]{3}|^\D*\d{4}", _FILLER.sub(" ", text)):  # A month's name, or a year first.
            days[text] = options.get(_ORDERS.get(order_name or "", ""), next(iter(options.values())))
        elif options:
            undecided[text] = options
    consistent = [order for order in _ORDERS.values() if all(order in options for options in undecided.values())]
    order_name = order_name or (usual if _ORDERS.get(usual or "") in consistent else None)
    orders = [_ORDERS[order_name]] if order_name else consistent
    names = [name for name, order in _ORDERS.items() if order in orders]
    if not orders:
        examples = {tuple(options): text for text, options in undecided.items() if len(options) == 1} or undecided
        pair = " and ".join(map(quoted, list(examples.values())[:2]))
        raise _ambiguous(f"The dates {pair} differ in their order of day and month.", "dayfirst", "monthfirst")
    for text, options in undecided.items():
        meanings = {options[order] for order in orders if order in options}
        if len(meanings) > 1:
            raise _ambiguous(f"The date {quoted(text)} is ambiguous, and no other row settles its order.", *names)
        if meanings:
            days[text] = meanings.pop()
    return days, names[0] if len(names) == 1 else None


@dataclass(frozen=True)
class Times:
    """The SQL that gives each row of `raw` its timestamp."""

    nanoseconds: str  # An expression over `relation`; NULL where the time cannot be read.
    relation: str = "(SELECT rowid AS row, * FROM raw)"
    description: str = ""  # Completes the words "read as".
    format: str | None = None  # As --time-format spells it, where a later file's own cells might not show it.


def _scaled(factor: int | str) -> str:
    whole = "contains(time, '.') OR contains(time, 'e') OR contains(time, 'E')"
    exact = f"if({whole}, (time::DECIMAL(28, 9) * ({factor})::DECIMAL(10, 0))::BIGINT, time::BIGINT * {factor})"
    return f"if({_NUMBER} IS NULL, NULL, TRY({exact}))"


def _in_unit(unit: str) -> Times:
    return Times(_scaled(UNITS[unit]), description=f"{_UNIT_NAMES[unit]} since 1970")


def _by_pattern(pattern: str) -> Times:
    text = _EIGHT_DIGITS if pattern in _YEAR_LAST else "time"
    return Times(f"TRY(epoch_ns(try_strptime({text}, {literal(pattern)})))", description=f"the pattern {pattern}")


def _refuse_dates_with_year_last(space: Workspace) -> None:
    """`31012024` is also a number of seconds."""
    for pattern in _YEAR_LAST:
        is_date = f"year(try_strptime({_EIGHT_DIGITS}, '{pattern}')) BETWEEN 1970 AND 2099"
        all_dates, example = space.row(f"SELECT count(*) FILTER ({is_date}) > 0.9 * count(time), max(time) FROM raw")
        if all_dates:
            raise _ambiguous(
                f"Times such as {quoted(example)} could be dates with the year last, or seconds.", *_YEAR_LAST, "s"
            )


def _recent(factor: int) -> str:
    return f"{_NUMBER} BETWEEN {_RECENT[0] * 1e9 / factor} AND {_RECENT[1] * 1e9 / factor}"


def _numbers(space: Workspace, with_dates: bool) -> Times:
    """Reads the cells that are numbers."""
    counts = ", ".join(f"count(*) FILTER ({_recent(factor)})" for factor in UNITS.values())
    total, small, low, high, typical, *recent = space.row(
        f"""SELECT count(*), count(*) FILTER ({_NUMBER} < {_RECENT[0]}), min({_NUMBER}), max({_NUMBER}),
            approx_quantile(abs({_NUMBER}), 0.99), {counts} FROM raw WHERE isfinite({_NUMBER})"""
    )
    if not total:
        return Times("NULL")
    for digits, pattern in _COMPACT.items():
        if 1900 <= low / 10 ** (digits - 4) <= high / 10 ** (digits - 4) < 2100:
            parsed = space.row(f"SELECT count({_by_pattern(pattern).nanoseconds}) FROM raw")[0]
            if parsed > 0.9 * total:
                return _by_pattern(pattern)
    if 1e6 < low <= high < 32e6 and not with_dates:
        _refuse_dates_with_year_last(space)
    if _EXCEL_1970 < low <= high < 73_050 and not with_dates:
        raise _ambiguous(
            f"Times from {low:g} to {high:g} could be a spreadsheet's day numbers or seconds.", "excel", "s"
        )
    units = [unit for unit, count in zip(UNITS, recent, strict=True) if count]
    by_size = " ".join(f"WHEN {_recent(factor)} THEN {factor}" for factor in UNITS.values())
    if with_dates:  # In a column of dates, a number such as 2024 is a mistake.
        return Times(_scaled(f"CASE {by_size} END::BIGINT"), description="epoch numbers")
    if len(units) > 1 and small + sum(recent) >= 0.99 * total:
        space.progress.warn(f"The times mix the units {', '.join(units)}. Each is read by its size.")
        factor = f"CASE {by_size} WHEN {_NUMBER} < {_RECENT[0]} THEN {UNITS['s']} END::BIGINT"
        return Times(_scaled(factor), description=f"a mix of {' and '.join(_UNIT_NAMES[u] for u in units)} since 1970")
    return _in_unit(next((unit for unit, factor in UNITS.items() if typical * factor < 2**63), "ns"))


def _dates(space: Workspace, order_name: str | None, usual: str | None, numbers: Times) -> Times:
    pieces = f"if({_NUMBER} IS NULL, regexp_extract(lower(time), {literal(_CLOCK)}, {_PARTS}), NULL)"

    def number(part: str) -> str:
        return f"coalesce(TRY_CAST(p.{part} AS BIGINT), 0)"

    hour = f"if(p.half = '', {number('hour')}, {number('hour')} % 12 + if(p.half = 'p', 12, 0))"
    zone = f"if(p.sign = '-', -1, 1) * ({number('zone_hour')} * 60 + {number('zone_minute')})"
    seconds = f"({hour} * 60 + {number('minute')} - {zone}) * 60 + {number('second')}"
    valid = f"{number('hour')} <= if(p.half = '', 24, 12) AND {number('minute')} < 60 AND {number('second')} <= 60"
    space.rows(
        f"""CREATE OR REPLACE TABLE clocks AS
            SELECT trim(p.day || ' ' || p.year) AS day, p.zone <> '' AS zoned,
                if({valid}, ({seconds}) * {10**9} + rpad(p.fraction, 9, '0')::BIGINT, NULL) AS clock
            FROM (SELECT {pieces} AS p FROM raw)"""
    )
    commonest = f"SELECT day FROM clocks WHERE day <> '' GROUP BY day ORDER BY count(*) DESC, day LIMIT {_MAX_DATES}"
    days, order_name = parse_dates([text for (text,) in space.rows(commonest)], order_name, usual)
    frame = pd.DataFrame(days.items(), columns=["text", "days"])
    space.database.register("days", frame.astype({"text": object, "days": "int64"}))
    if space.row("SELECT count(DISTINCT zoned) FROM clocks WHERE day <> ''")[0] > 1:
        space.progress.warn("Some times name their zone and some do not. Those without one are taken as UTC.")
    relation = """(SELECT * FROM (SELECT rowid AS row, * FROM raw) POSITIONAL JOIN clocks)
        LEFT JOIN days ON day = text::VARCHAR"""
    example = max(days, key=lambda text: days[text], default=None)
    dates = f"dates ({quoted(example)} is {_EPOCH + timedelta(days[example]):%d %B %Y})" if example else ""
    description = " and ".join(filter(None, [dates, numbers.description]))
    return Times(f"coalesce(TRY(days * {_DAY} + clock), {numbers.nanoseconds})", relation, description, order_name)


def _in_format(space: Workspace, time_format: str) -> Times:
    if (name := time_format.lower()) in UNITS:
        return _in_unit(name)
    if name == "excel" or name in _SPANS:  # A spreadsheet keeps milliseconds at best.
        count, start = "TRY_CAST(replace(time, ',', '.') AS DOUBLE)", _EXCEL_1970 if name == "excel" else 0
        nanoseconds = f"TRY(round(({count} - {start}) * {_SPANS.get(name, 86_400)}000)::BIGINT * 1000000)"
        return Times(nanoseconds, description="a spreadsheet's day numbers" if start else f"numbers of {name}")
    if "%" in time_format:
        with suppress(duckdb.Error):
            space.rows(f"SELECT try_strptime('', {literal(time_format)})")
            return _by_pattern(time_format)
    choices = ", ".join([*UNITS, *_SPANS, "excel", *_ORDERS])
    raise BadArgument(f"--time-format {quoted(time_format)} is not one of {choices}, nor a pattern like %d/%m/%Y.")


def _span_in_name(space: Workspace, column: str) -> str | None:
    """Small numbers under a heading such as `day` or `week_no` count those, and not seconds."""
    named = re.search(r"(hour|day|date|week)s?(no|num|number|id|index)?$", simplified(column))
    if named and space.row(f"SELECT max(abs({_NUMBER})) < {_EXCEL_1970} FROM raw")[0]:
        return named[1].replace("date", "day") + "s"
    return None


def read_times(space: Workspace, time_format: str | None, column: str = "", usual: str | None = None) -> Times:
    """`column` is the heading. The `usual` format is that of an earlier file, and is used if it fits this one."""
    name = time_format and time_format.lower()
    if time_format and name not in _ORDERS:
        return replace(_in_format(space, time_format), format=time_format)
    for likely in filter(None, () if name else (None if usual in _ORDERS else usual, _span_in_name(space, column))):
        times = read_times(space, likely)
        if space.row(f"SELECT count({times.nanoseconds}) = count(time) FROM raw")[0]:
            return times
    texts, numbers = space.row(f"SELECT count(time) - count({_NUMBER}), count({_NUMBER}) FROM raw")
    of_numbers = _numbers(space, with_dates=texts >= numbers) if numbers else Times("NULL")
    return _dates(space, name, usual, of_numbers) if texts else of_numbers


def as_seconds(nanoseconds: str) -> str:
    """SQL for exact decimal seconds, with no trailing zeros."""

    def with_digits(count: int) -> str:
        units, last_digit = f"{nanoseconds} // {10 ** (9 - count)}", f"{10.0**-count:.{count}f}"
        return f"(({units})::DECIMAL({max(18, 10 + count)}, 0) * {last_digit})::VARCHAR"

    cases = (f"WHEN {nanoseconds} % {10 ** (9 - count)} = 0 THEN {with_digits(count)}" for count in range(10))
    return f"CASE {' '.join(cases)} END"
