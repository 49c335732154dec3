from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.io.times import parse_dates
from tests.convert.support import convert, refusal, saved, written

MOMENT = "1706715000"  # 2024-01-31 15:30 UTC
MIDNIGHT = "1706659200"


def table(times):
    return saved("a.tsv", "user\titem\ttime\n" + "".join(f"u\ti\t{time}\n" for time in times))


def seconds(times, *options):
    convert("table", table(times), *options)
    return [row[2] for row in written()[1:]]


def test_dates_as_people_write_them():
    times = [
        "2024-01-31T15:30:00Z",
        "2024-01-31 15:30",
        "2024-01-31T21:00:00+05:30",
        "2024-01-31 10:30:00 -0500",
        "2024-01-31 16:30:00+01",
        "2024/1/31 3:30 PM",
        "31.01.2024 15:30:00",
        "31/01/24, 15:30",
        "31-Jan-2024 15:30 UTC",
        "January 31st, 2024 at 3:30\u202fp.m.",
        "Wed, 31 Jan 2024 15:30:00 GMT",
        "Wed Jan 31 15:30:00 +0000 2024",
        "31/Jan/2024:15:30:00 +0000",
        "2024年1月31日 15:30",
        MOMENT,
    ]
    assert seconds(times) == [MOMENT] * len(times)


@pytest.mark.parametrize(
    ("times", "options", "expected"),
    [
        ([MOMENT + "123"], [], [MOMENT + ".123"]),
        ([MOMENT + "000001"], [], [MOMENT + ".000001"]),
        ([MOMENT + "000000001", MOMENT + "000000000.0"], [], [MOMENT + ".000000001", MOMENT]),
        (["1.706715e9", MOMENT + ".000000002"], [], [MOMENT, MOMENT + ".000000002"]),
        ([MOMENT + "500", MOMENT], [], [MOMENT + ".5", MOMENT]),
        (["3", "-1.5", "0"], [], ["3", "-1.5", "0"]),
        (["1500"], ["--time-format", "ms"], ["1.5"]),
        (["20240131"], [], [MIDNIGHT]),
        (["20240131153000"], [], [MOMENT]),
        (["45322.6458333333"], ["--time-format", "excel"], [MOMENT]),
        (["2024-01-31 15:30:00.123456789", "1969-12-31 23:59:59.5"], [], [MOMENT + ".123456789", "-0.5"]),
        (["1/31/2024 12:00 AM", "2/1/2024 12:00 PM"], [], [MIDNIGHT, "1706788800"]),
        (["01/02/2024", "31/01/2024"], [], ["1706745600", MIDNIGHT]),
        (["01/02/2024"], ["--time-format", "monthfirst"], ["1704153600"]),
        (["24/01/31", "24-Jan-31"], ["--time-format", "yearfirst"], [MIDNIGHT, MIDNIGHT]),
        (["01/02/2024 00h"], ["--time-format", "%d/%m/%Y %Hh"], ["1706745600"]),
    ],
    ids=str,
)
def test_times_become_exact_seconds(times, options, expected):
    assert seconds(times, *options) == expected


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["01/02/2024", "03/04/2024"], [], "is ambiguous"),
        (["24-01-31"], [], "is ambiguous"),
        (["23/12/30", "24/01/05"], [], "is ambiguous"),
        (["13/01/2024", "01/13/2024"], [], "differ in their order"),
        (["45322.5"], [], "day numbers"),
        (["2024-01-31", "2024-02-30"], [], "line 3"),
        (["2024-01-31", "2024-01-31 25:00"], [], "line 3"),
        (["2024-01-31", "2024-01-31 10:00 EST"], [], "line 3"),
        (["2024-01-31", "2024"], [], "line 3"),
        (["2024-01-31", "9999-12-31"], [], "line 3"),
        (["5", "nan"], [], "line 3"),
        (["5"], ["--time-format", "dd/mm"], "not one of"),
        (["5"], ["--time-format", "%Q"], "not one of"),
    ],
    ids=str,
)
def test_times_that_are_not_guessed(times, options, message):
    refused = refusal("table", table(times), *options)
    assert message in refused and "--time-format" in refused


@given(
    days=st.lists(st.dates(date(1970, 1, 1), date(2060, 1, 1)), max_size=5),
    pattern=st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%Y-%m-%d", "%b %d, %Y", "%A %d %B %Y", "%d-%b-%y"]),
)
def test_one_late_day_settles_the_whole_column(days, pattern):
    expected = {day.strftime(pattern).lower(): (day - date(1970, 1, 1)).days for day in [*days, date(2020, 1, 31)]}
    assert parse_dates(expected, None)[0] == expected
