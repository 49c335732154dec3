"""What a conversion of events decides, says, and doubts."""

import json
from pathlib import Path

import pytest

from tests.convert.support import convert, loaded, refusal, saved, warnings, written
from tests.support import CASES, recx, sequences_of


def test_the_plan_is_printed_and_stored():
    path = saved("a.csv", "user,sku,date,price,note\nu,a,02/01/2024,1.5,x\nu,b,31/01/2024,2,y\n")
    result = recx("convert", "table", path, "--name", "toy", "--keep", "price")
    plan = json.loads(Path("dataset_atomic/toy/conversion.json").read_text())["plan"]
    assert (plan["unused"], plan["kept"]) == (["note"], {"price:float": "price"})
    assert (plan["times"]["first"], plan["times"]["last"]) == ("2024-01-02 00:00:00", "2024-01-31 00:00:00")
    assert "Unused columns: note" in result.stdout and "'31/01/2024' is 31 January 2024" in result.stdout
    assert "Warning" not in result.stderr


def test_a_side_file_joins_on_the_events_column():
    case = CASES / "side-file-wrong-key"
    record = convert("table", case / "events.csv", "--item-file", case / "items.csv")
    assert [(row[0], row[-1]) for row in written("item")[1:]] == [("1", "One"), ("2", "Two")]
    assert record["plan"]["joined_on"] == {"item": "sku"}


def test_files_that_disagree_are_refused():
    files = sorted((CASES / "files-differ-in-user-column").glob("*.csv"))
    message = refusal("table", *files, code="mismatch")
    assert "'user_id'" in message and "'session_id'" in message and "--user" in message
    assert convert("table", *files, "--user", "session_id")["counts"]["users"] == 2
    first = saved("a.csv", "user,item,timestamp,date\nu,a,1,2024-01-01\n")
    assert "--time" in refusal("table", first, saved("b.csv", "user,item,date\nu,a,2024-01-01\n"), code="mismatch")
    assert "--item" in refusal("table", first, saved("b.csv", "user,sku,timestamp\nu,a,1\n"), code="mismatch")


def test_files_may_spell_a_column_differently_or_lack_an_optional_one():
    files = saved("a.csv", "user,item,time,rating\nu,a,1,5\n"), saved("b.csv", "time,User ID,item\n2,u,b\n")
    assert convert("table", *files)["plan"]["other_names"] == {"b.csv": {"user": "User ID"}}
    assert "--rating ''" in warnings("table", *files)
    refusal("table", files[1], saved("c.csv", "user,item,time,event\nu,a,1,buy\n"), code="mismatch", flag="--event")


def test_one_user_that_stands_for_many():
    assert convert("table", CASES / "anonymous-user" / "views.csv")["plan"]["sessions"]["rows"] == 8
    rows = "".join(f"{user},a,{time}\n" for time, user in enumerate([0] * 60 + list(range(1, 100))))
    refusal("table", path := saved("a.csv", "user,item,time\n" + rows), code="ambiguous", flag="--guest", choices=["0"])
    assert [convert("table", path, *flags)["kept"] for flags in (["--guest", 0], ["--keep-all-ids"])] == [99, 159]


def test_ids_that_differ_only_as_floats_are_one():
    convert("table", CASES / "float-ids-split" / "jan.csv", CASES / "float-ids-split" / "feb.csv")
    assert sequences_of(loaded()) == {"1": ["123", "123"]}


def test_objects_and_lists_are_not_ids():
    refusal("table", CASES / "json-object-ids" / "e.jsonl", code="bad_row", reason="the user id is an object or a list")
    refusal(
        "table",
        saved("a.csv", 'user,item,time\nu,"[1, 2]",1\n'),
        code="bad_row",
        where="a.csv, line 2",
        reason="the item id is an object or a list",
    )
    assert convert("table", saved("a.csv", "user,item,time\n[deleted],{6F96-19FF},1\n"))["kept"] == 1


def test_the_title_is_the_first_that_is_neither_blank_nor_dropped():
    convert("table", CASES / "first-title-blank" / "events.csv", "--title", "title")
    assert written("item")[1:] == [["a", "Real"]]
    path = saved("a.csv", "user,item,time,name,n\nu,a,1,damaged,-1\nu,a,2,Mug,1\nu,a,3,Cup,1\n")
    convert("table", path, "--title", "name", "--where", "n>0")
    assert written("item")[1:] == [["a", "Mug"]]


def test_tied_times_beside_an_unused_column():
    path = CASES / "date-plus-offset" / "views.csv"
    printed = recx("convert", "table", path, "--name", "toy").stdout
    assert "100% of consecutive events, which form baskets" in printed and "--order-by" in printed
    assert not warnings("table", path, "--order-by", "timeframe")
    assert sequences_of(loaded())["1"] == ["a", "b", "c"]


def test_times_that_look_like_others():
    case = CASES / "times-misread"
    refusal("table", case / "year1.csv", code="bad_row", reason="unreadable time")
    refusal("table", case / "ddmmyyyy.csv", code="ambiguous", flag="--time-format")
    for path in case / "ddmmyyyy.csv", saved("a.csv", "user,item,time\nu,first,31012024\nu,second,1022024\n"):
        convert("table", path, "--time-format", "%d%m%Y")
        assert [row[2] for row in written()[1:]] == ["1706659200", "1706745600"]
    convert("table", case / "clock.csv")
    assert sequences_of(loaded()) == {"u": ["early", "late"]}


@pytest.mark.parametrize(
    ("header", "cells", "unused"),
    [
        ("event_date,event_time", "2024-01-31,15:30", []),
        ("event_date,event_time", "2024-01-31,2024-01-31 15:30", ["event_date"]),
        ("order_date,order_time", "2024-01-31 00:00:00,3:30 PM", []),
        ("order_date,order_time", "2024-01-31 15:30,afternoon", ["order_time"]),
        ("order_date,order_time", "1706715000,15:30", ["order_time"]),
    ],
)
def test_a_time_of_day_joins_its_date(header, cells, unused):
    record = convert("table", saved("a.csv", f"user,item,{header}\nu,a,{cells}\n"))
    assert (written()[1][2], record["plan"]["unused"]) == ("1706715000", unused)


def test_a_pattern_describes_the_date_column_alone():
    path = saved("a.csv", "user,item,order_date,order_time\nu,a,31/01/2024,15:30\n")
    assert convert("table", path, "--time-format", "%d/%m/%Y")["plan"]["unused"] == ["order_time"]
    assert convert("table", path, "--time-format", "dayfirst")["columns"]["clock"] == "order_time"


@pytest.mark.parametrize(("time", "message"), [("0", "before 1971"), ("7000000000", "in the future")])
def test_implausible_times(time, message):
    rows = "".join(f"u,a,{t}\n" for t in [1706715000, 1706715001, 1706715002, 1706715003, time])
    assert message in refusal("table", path := saved("a.csv", "user,item,time\n" + rows), where="a.csv, line 6")
    assert convert("table", path, "--skip-bad-rows")["kept"] == 4


def test_test_rows_that_are_also_training_rows():
    train = saved("all.csv", "user,item,time\nu,a,1\nu,b,2\nv,a,1\nv,c,2\n")
    copied = saved("last.csv", "user,item,time\nu,b,2\nv,c,2\n")
    assert "2 of the 2 rows of --test are also training rows" in refusal("table", train, "--test", copied)
    assert convert("table", train, "--test", copied, "--allow-overlap")["kept"] == 6
    assert not warnings("table", train, "--test", saved("later.csv", "user,item,time\nu,b,3\n"))
