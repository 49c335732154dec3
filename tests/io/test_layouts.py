import json
import math
import shutil
from datetime import datetime
from pathlib import Path

import duckdb
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recbole_ext.io import json_lines
from recbole_ext.io.lines import encoding_of
from tests.convert.support import arrays, convert, loaded, refusal, saved, written
from tests.io.workbook_files import Padded, workbook
from tests.support import recx, sequences_of

quick = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
IDS = st.text("ab07e.'\\é", min_size=1, max_size=4)
HISTORIES = st.dictionaries(IDS.map("u{}".format), st.lists(IDS, min_size=1, max_size=4), min_size=1, max_size=4)
SEQUENCES = "1 10 11 12 13\n2 11 14 10\n3 15 10 12 16 11\n"
OTTO = [
    {"session": 1, "events": [{"aid": 5, "ts": 1659304800025, "type": "clicks"}, {"aid": 6, "ts": 1659304900000}]},
    {"session": 2, "events": []},
    {"session": 3, "events": [{"aid": 5, "ts": 1659305000000, "type": "carts"}]},
]
HEADER = ["user_id", "item_id", "timestamp"]


def said(kind, *arguments):
    return " ".join(recx("convert", kind, *arguments, "--name", "toy", "--force").output.split())


def rows():
    return written()[1:]


def written_pairs():
    return [row[:2] for row in rows()]


def pairs(histories):
    return [[user, item] for user, items in histories.items() for item in items]


def json_file(records, write=json.dumps):
    return saved("a.jsonl", "".join(write(record) + "\n" for record in records))


@pytest.mark.parametrize(
    "text",
    [
        SEQUENCES,
        SEQUENCES.replace(" ", ","),
        SEQUENCES.replace(" ", ", "),
        SEQUENCES.replace(" ", "\t").replace("\n", "\t\t\r\n\n"),
        SEQUENCES.replace(" ", "  "),
        "1\t10 11 12 13\n2\t11 14 10\n3\t15 10 12 16 11",
        "1 10,11,12,13\n2 11,14,10\n3 15,10,12,16,11",
        "user_id items\n" + SEQUENCES,
        "Exported in 2024\n\n" + SEQUENCES,
    ],
)
def test_one_user_on_each_line(text):
    record = convert("sequences", saved("seqs.txt", text))
    assert record["counts"] == {"users": 3, "items": 7, "interactions": 12}
    assert sequences_of(loaded())["2"] == ["11", "14", "10"]


@pytest.mark.parametrize("separator", " ,\t")
@pytest.mark.parametrize("flags", [[], ["--columns", "user,item", "--no-time", "--skip-bad-rows"]])
def test_a_table_of_sequences_gets_advice(separator, flags):
    assert "recx convert sequences" in refusal(
        "table", saved("a.txt", SEQUENCES.replace(" ", separator)), *flags, code="bad_file"
    )


@pytest.mark.parametrize("line", ['4 "10 11"', "4 [10, 11]", "4,10,11", "4 10,11"])
def test_a_bad_sequence_is_named_or_counted(line):
    path = saved("a.txt", f"{SEQUENCES}\n{line}\n5 10\n")
    refusal("sequences", path, code="bad_row", where="a.txt, line 5")
    record = convert("sequences", path, "--skip-bad-rows")
    assert (record["rows"], record["kept"]) == (14, 13)


def test_a_named_user_above_numbers_is_not_a_title():
    assert convert("sequences", saved("a.txt", "ann 10 11\n" + SEQUENCES))["kept"] == 14


def test_sequences_ignore_no_flag_and_refuse_a_table():
    path = saved("a.txt", SEQUENCES)
    assert "--columns" in refusal("sequences", path, "--columns", "user,item")
    assert "--time-format" in refusal("sequences", path, "--time-format", "s")
    convert("sequences", path, "--item-file", saved("i.csv", "item_id,title\n10,Ten\n"))
    assert written("item")[1] == ["10", "Ten"]
    assert "recx convert table" in refusal("sequences", saved("b.txt", "1 10 5 99\n1 11 4 100\n2 9 4 101\n"))


@pytest.mark.slow
@quick
@given(histories=HISTORIES, separator=st.sampled_from(" ,\t"))
def test_sequences_come_back_in_order(histories, separator):
    text = "\n".join(separator.join([user, *items]) for user, items in histories.items())
    convert("sequences", saved("a.txt", text))
    assert written_pairs() == pairs(histories)


def test_a_list_of_events_gives_one_row_for_each():
    record = convert("table", json_file(OTTO), "--item", "aid")
    assert [row[:3] for row in rows()] == [
        ["1", "5", "1659304800.025"],
        ["1", "6", "1659304900"],
        ["3", "5", "1659305000"],
    ]
    assert record["dropped"] == {"empty row": 1}


@pytest.mark.parametrize(
    ("events", "where"),
    [([{"aid": 1, "ts": 1659305000000}, {"aid": 7}], "line 4, event 2: "), ([{"aid": [1]}], "line 4, event 1: ")],
)
def test_a_bad_event_is_named(events, where):
    assert where in refusal(
        "table", json_file([*OTTO, {"session": 4, "events": events}]), "--item", "aid", code="bad_row"
    )


def test_two_lists_of_events_need_a_choice():
    path = json_file([{"user": "u", "time": 1, "views": [{"item": "a"}], "buys": [{"item": "b", "time": 2}]}])
    message = refusal("table", path, code="ambiguous")
    assert "'views', 'buys'" in message and "'views.item'" in message
    convert("table", path, "--item", "buys.item")
    assert rows() == [["u", "b", "2"]]


def test_an_unrelated_list_is_not_expanded():
    edits = [{"user": "x", "item": "y", "time": 5}] * 2
    assert convert("table", json_file([{"user": "u", "item": "a", "ts": 1, "edits": edits}]))["kept"] == 1
    convert("table", json_file([{"user": "u", "item": "a", "edits": edits}]), "--no-time")
    assert written_pairs() == [["u", "a"]]


def test_lists_in_side_files_and_sensor_tables():
    items = saved("i.jsonl", json.dumps({"shelf": "s", "stock": [{"item_id": 5, "title": "Five"}]}))
    convert("table", saved("a.csv", "user,item,time\nu,5,1\n"), "--item-file", items)
    assert written("item")[1] == ["5", "s", "Five"]
    readings = [{"time_ms": 50 * n, "x": n} for n in range(16)]
    flat = [reading | {"label": "walk", "seen": [{"device": "a"}, {"device": "b"}]} for reading in readings]
    for records in ([{"label": "walk", "readings": readings}], flat):
        convert("sensors", json_file(records), "--window", 8, "--overlap", 0)
        assert arrays()["x"].ravel().tolist() == list(range(16))


@pytest.mark.slow
@quick
@given(histories=HISTORIES, write=st.sampled_from([json.dumps, repr]))
def test_lists_come_back_in_order(histories, write):
    records = [{"user": user, "a/b": [{"item": item} for item in items]} for user, items in histories.items()]
    convert("table", json_file(records, write), "--no-time")
    assert written_pairs() == pairs(histories)


def test_python_literals():
    line = "{u'username': u'gamer1', u'product_id': u'%s', u'date': u'2019-04-0%s', u'early': False}\n"
    convert("table", saved("reviews.json", line % (900, 2) + line % (901, 5)))
    assert rows() == [["gamer1", "900", "1554163200"], ["gamer1", "901", "1554422400"]]


@pytest.mark.parametrize(
    "value", ["open('ran', 'w')", "{1, 2}", "1j", "'cut", "-" * 10**5 + "1", "1+" * 10**5 + "1"], ids=range(6)
)
def test_a_literal_is_never_executed(value):
    path = saved("a.json", f"{{'user': 1, 'item': 2, 'time': 3}}\n{{'user': 1, 'time': 3, 'item': {value}}}\n")
    refusal("table", path, code="bad_row", where="a.json, line 2")
    assert convert("table", path, "--skip-bad-rows")["dropped"] == {"malformed row": 1}
    assert not Path("ran").exists()


def test_a_long_literal_is_refused():
    refusal(
        "table", saved("a.json", "{'a': [" + "1," * json_lines.MAX_LITERAL + "]}"), code="over_limit", limit=2097152
    )


@pytest.mark.parametrize("end", [";", "; ", ",;", ",", "|"])
def test_a_terminator_ends_sensor_rows(end):
    lines = [
        f"{4 + n // 32},{'Stroll' if n % 32 < 16 else 'Run'},{7 * 10**12 + n * 5 * 10**7},{math.sin(n):.2f},9.5,{n}.5"
        for n in range(64)
    ]
    flags = "--columns", "user,activity,timestamp,x,y,z", "--time-format", "ns", "--window", 8, "--overlap", 0
    convert("sensors", saved("plain.txt", "\n".join(lines)), *flags)
    expected = arrays()["x"]
    record = convert("sensors", saved("raw.txt", "".join(f"{line}{end}\n" for line in lines)), *flags)
    assert (record["kept"], record["rate"]) == (64, 20)
    assert record["counts"] == {"samples": 8, "classes": 2, "subjects": 2}
    np.testing.assert_array_equal(arrays()["x"], expected)


@pytest.mark.parametrize("header", ["time,user,item", "time,user,item;"])
def test_a_terminator_is_not_part_of_an_id(header):
    assert "';' at the end" in said("table", saved("a.csv", f"{header}\n1,u,a;\n2,u,b;\n3,u,a"))
    assert [row[1] for row in rows()] == ["a", "b", "a"]


def test_a_separator_at_the_end_and_a_quoted_terminator():
    convert("table", saved("a.tbl", "u|a|\nu|b|\n"), "--columns", "user,item", "--no-time")
    assert written_pairs() == [["u", "a"], ["u", "b"]]
    convert("table", saved("a.csv", 'user,item\nu,"a;"\nu,"b;"\n'), "--no-time")
    assert written_pairs() == [["u", "a;"], ["u", "b;"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252"])
def test_usual_encodings_need_no_flag(encoding, monkeypatch):
    monkeypatch.setattr("recbole_ext.io.lines._BLOCK", 8)  # The first letter that is not ASCII is in a later block.
    path = saved("e.txt", ("\ufeff" * ("e" in encoding) + "user_id\titem_id\ttime\nu\té\t1\n").encode(encoding))
    assert encoding_of(path) == encoding[:6]
    monkeypatch.setattr("recbole_ext.io.lines._BLOCK", 999)
    assert convert("table", path)["encodings"] == [encoding[:6]] and rows() == [["u", "é", "1"]]
    refusal("table", path, "--encoding", "ascii", code="bad_file", encoding="ascii")


@given(text=st.text("abXY_ éüß€ñ™°²—日Ж½£µÃ§\n", min_size=1, max_size=12))
def test_utf8_is_never_taken_for_another_encoding(text):
    assert encoding_of(saved("e.txt", f"user,item\nu,{text}".encode())) == "utf-8"


def test_a_workbook_keeps_ids_and_dates():
    sheet = [
        [],
        [None, "Sales by user"],
        [None, "Customer ID", "StockCode", "InvoiceDate"],
        [None, 17850.0, "007", datetime(2010, 12, 1, 8, 26)],
        [],
        [None, 123456789012345, 1.5, datetime(2010, 12, 2)],
    ]
    workbook("a.xlsx", Empty=[], Sales=sheet)
    convert("table", shutil.make_archive("download", "zip", base_dir="a.xlsx"))
    assert rows() == [["17850", "007", "1291191960"], ["123456789012345", "1.5", "1291248000"]]
    refusal(
        "table",
        workbook("b.xlsx", Sales=[*sheet, [None, 1, "Total"]]),
        code="bad_row",
        where="b.xlsx, sheet 'Sales', row 7",
        reason="no time",
    )


def test_sheets_are_joined_or_named():
    first, second = [HEADER, ["u", "a", 1]], [HEADER[::-1], [2, "b", "u"]]
    path = workbook("a.xlsx", ["Old"], Notes=[["Read me"]], May=first, Bare=[HEADER], June=second, Old=first)
    output = said("table", path)
    assert rows() == [["u", "a", "1"], ["u", "b", "2"]]
    assert "not read: 'Notes'" in output and "'Old' is hidden" in output and "'June' are read as one" in output
    other = [[*HEADER, "rating"], ["u", "b", 2, 5]]
    assert "'May', 'June' have different columns" in refusal(
        "table", workbook("b.xlsx", May=first, June=other), code="ambiguous"
    )


def test_workbooks_as_side_files_and_sensor_tables():
    items = workbook("i.xlsx", Items=[["item_id", "title"], [5, 'A "five",\nreally']])
    convert("table", workbook("a.xlsx", S=[["u", 5, 1]]), "--columns", "user,item,time", "--item-file", items)
    assert loaded().titles[1] == 'A "five", really'
    readings = [["time_s", "label", "x"], *([n / 20, "walk", n] for n in range(16))]
    convert("sensors", workbook("s.xlsx", S=readings), "--window", 8, "--overlap", 0)
    assert arrays()["x"].ravel().tolist() == list(range(16))


def test_formats_keep_their_zeros_and_errors_are_said():
    sheet = [[], [None, *HEADER, "rating"], [None, 7, Padded(7), 1, "#N/A"], [None, Padded(1234), 7, 2, 5]]
    assert "#N/A" in said("table", workbook("a.xlsx", Empty=[], S=sheet))
    assert rows() == [["7", "007", "", "1"], ["1234", "7", "5", "2"]]


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ([], "is empty"),
        ('<row r="1"><c r="A1"><v>1</v></c></row><row r="999999"><c r="XFD999999"><v>1</v></c></row>', "limit"),
        ('<row r="1"><c r="A1"><v>1</c>', "Cannot read"),
    ],
)
def test_workbooks_that_are_refused(sheet, message):
    assert message in refusal("table", workbook("a.xlsx", S=sheet))


@pytest.mark.slow
@quick
@given(events=st.lists(st.tuples(IDS | st.integers(0, 10**15), IDS | st.just('a,"b')), min_size=1, max_size=5))
def test_a_workbook_returns_its_ids(events):
    convert("table", workbook("a.xlsx", S=[["user", "item"], *events]), "--no-time")
    assert [[user, item.strip('"').replace('""', '"')] for user, item in written_pairs()] == [
        [str(u), i] for u, i in events
    ]


def test_parts_are_read_in_natural_order():
    for number in (1, 10, 2):
        saved(f"parts/part-{number}.csv", f"user,item\nu,i{number}\n")
    convert("table", "parts", "--no-time")
    assert [row[1] for row in rows()] == ["i1", "i2", "i10"]


def test_temporary_and_hidden_files_are_skipped():
    for name in ("part-0.csv", "_temporary/0/part-1.csv", ".old/part-0.csv", "_copy.csv"):
        saved(f"out/{name}", "user,item,time\nu,a,1\n")
    for name in ("_SUCCESS", ".part-0.csv.crc", "part-2.csv"):
        saved(f"out/{name}", "")
    output = said("table", "out")
    assert len(rows()) == 1
    assert "_temporary/0/part-1.csv" in output and ".old/part-0.csv" in output and "crc" not in output
    assert "_copy.csv" in output and "_SUCCESS" not in output


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_folder_names_give_columns(form, archive):
    for number, value in enumerate(["__HIVE_DEFAULT_PARTITION__", "books", "it's%2Ffilm"], 1):
        path = saved(f"t/date=2024-01-31/domain={value}/p.{form}", "")
        duckdb.sql(f"""COPY (SELECT 'u' AS user, 'a' AS item, {number} AS "time") TO 'p.{form}'""")
        Path(f"p.{form}").replace(path)
    output = said("table", shutil.make_archive("t", archive, "t") if archive else "t")
    assert rows() == [["u", "a", "1", ""], ["u", "a", "2", "books"], ["u", "a", "3", "it's/film"]]
    assert output.count("'date' in the folders' names is not used") == 1


def test_a_folder_can_give_any_role_but_no_default_channel():
    saved("t/user=u/date=2024-01-31/p.csv", "item,time\na,5\n,\n")
    convert("table", "t", "--time", "date")
    assert rows() == [["u", "a", "1706659200"]]
    saved("s/year=2024/subject=7/p.csv", "time_ms,label,x\n" + "".join(f"{50 * n},walk,{n}\n" for n in range(16)))
    assert convert("sensors", "s", "--window", 8)["channels"] == ["x"]
    assert arrays()["subjects"].tolist() == ["7"]
