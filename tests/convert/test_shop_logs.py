"""--where, --session, --order-by, --event and --keep, and the layouts of the public shop logs."""

import pytest

from tests.convert.support import convert, loaded, refusal, saved, warnings, written
from tests.support import CASES, sequences_of

RETAILROCKET = CASES / "event-type" / "events.csv"


def test_retailrocket():
    record = convert("table", RETAILROCKET)
    assert written()[0][-1] == "event:token"
    assert record["plan"]["event_types"] == {"view": 3, "addtocart": 1, "transaction": 1}
    record = convert("table", RETAILROCKET, "--where", "event=view")
    assert sequences_of(loaded()) == {"5": ["70", "71"], "6": ["72"]}
    assert (record["rows"], record["dropped"]) == (5, {"does not meet event=view": 2})


def test_diginetica():
    rows = ["2;7;d;50;2016-05-09", "1;7;b;900;2016-05-09", "1;7;a;80;2016-05-09", "7;NA;y;10;2016-05-09"]
    path = saved("a.csv", "\n".join(["session_id;user_id;item_id;timeframe;eventdate", *rows, "7;NA;x;9;2016-05-09"]))
    assert not warnings("table", path, "--session", "session_id", "--order-by", "session_id", "--order-by", "timeframe")
    assert sequences_of(loaded()) == {"7": ["a", "b", "d"], "session:7": ["x", "y"]}


def test_taobao():
    path = saved("a.csv", "1,22,2520377,pv,1511544070\n1,23,2520771,buy,1511561733\n1,24,149192,pv,-1553400454\n")
    columns = "--columns", "user,item,category,behavior_type,timestamp"
    refusal("table", path, code="bad_file", flag="--columns")
    assert "before 1971" in refusal("table", path, *columns)
    convert("table", path, *columns, "--keep", "category", "--where", "timestamp>=1511539200")
    assert written() == [
        ["user_id:token", "item_id:token", "timestamp:float", "event:token", "category:token"],
        ["1", "22", "1511544070", "pv", "2520377"],
        ["1", "23", "1511561733", "buy", "2520771"],
    ]


def test_sessions_name_anonymous_users():
    convert("table", CASES / "anonymous-user" / "views.csv", "--session", "session_id")
    assert sorted(map(len, sequences_of(loaded()).values())) == [2, 2, 3, 3]


def test_a_session_never_gets_a_users_id():
    path = saved("a.csv", "user,visit,item,time\nsession:1,9,a,1\n1,9,b,2\n,1,c,3\nNULL,1,d,4\n")
    assert convert("table", path)["dropped"] == {"no user id": 2}
    convert("table", path, "--session", "visit")
    assert sequences_of(loaded()) == {"session:1": ["a"], "1": ["b"], "_session:1": ["c", "d"]}


def test_rows_that_fail_a_condition_are_not_checked():
    path = saved("a.csv", "user,item,time,kind\n,,13/13/2024,ad\nu,a,31/01/2024,it's\nu,b,01/31/2024,old\nu,c,,new\n")
    refusal("table", path, "--where", "kind!=ad,old", code="bad_row", where="a.csv, line 5", reason="no time")
    assert convert("table", path, "--where", "kind=it's")["dropped"] == {"does not meet kind=it's": 3}


def test_conditions_that_may_not_do_what_was_meant():
    assert "no row has 'views'" in warnings("table", RETAILROCKET, "--where", "event!=views")
    mixed = saved("a.csv", "user,item,time,event\nu,a,1,view\nu,b,2,View\n")
    assert convert("table", mixed, "--where", "event=view")["kept"] == 2
    refusal("table", RETAILROCKET, "--where", "evnt=view", code="missing_column", column="evnt")
    refused = refusal("table", RETAILROCKET, "--where", "event>0", code="no_data")
    assert "5 dropped: does not meet event>0" in refused


@pytest.mark.parametrize("cells", [("9", "10"), ("9:00", "10:00"), ("A", "B"), (str(2**62), str(2**62 + 1))])
@pytest.mark.parametrize("options", [[], ["--no-time"]])
def test_order_by_orders_ties_before_duplicates_are_dropped(cells, options):
    path = saved("a.csv", f"user,item,time,n\nu,a,5,\nu,b,5,{cells[1]}\nu,a,5,{cells[0]}\n")
    convert("table", path, "--order-by", "n", "--duplicates", "first", *options)
    assert sequences_of(loaded()) == {"u": ["a", "b"]}


def test_kept_columns_get_a_type_and_a_name_of_their_own():
    path = saved("a.csv", 'user,item,time,Unit Price,zip,position,note\nu,a,1,2.50,01,3,"x\ny"\nu,b,2,NA,2,4,\n')
    keep = [f"--keep={column}" for column in ("Unit Price", "zip", "position:token", "note")]
    convert("table", path, *keep, "--item-file", saved("i.csv", "item,note\na,n\n"))
    assert [row[3:] for row in written()] == [
        ["unit_price:float", "zip:token", "kept_position:token", "note:token"],
        ["2.5", "01", "3", "x y"],
        ["", "2", "4", ""],
    ]
    assert written("item")[0][1] == "item_note:token"
    assert "is not a number" in refusal("table", path, "--keep", "note:float", code="bad_row")


def test_a_column_called_event_may_be_the_item():
    convert("table", saved("a.csv", "user,event,time\nu,concert,1\n"), "--item", "event")
    assert written()[1] == ["u", "concert", "1"]


def test_decimal_commas_are_numbers():
    path = saved("a.csv", "user;item;time;price\nu;a;1;10,5\nu;b;1;2,25\nu;c;1;0,5\n")
    assert not warnings("table", path, "--where", "price>1", "--keep", "price", "--order-by", "price")
    assert [row[3] for row in written()] == ["price:float", "2.25", "10.5"]
