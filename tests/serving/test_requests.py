"""Ids, histories and rules as people really give them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recbole_ext
from recbole_ext import InputError
from recbole_ext.errors import BadArgument
from tests.daily_logs import days, write_log
from tests.io.workbook_files import workbook
from tests.support import HEADER, ROOT, Recorder, raises, write_file, write_sequences

IDS = ["007", "7", "12", "13", "5.0", "item", "book", "a,b", "a b", "[x]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run in which each of IDS follows the one before it."""
    root = tmp_path_factory.mktemp("odd")
    rows = [
        f"{user}.0\t{IDS[(user + step) % 10]}\t{1_700_000_000 + step}\tview" for user in range(10) for step in range(5)
    ]
    (root / "odd").mkdir()
    (root / "odd" / "odd.inter").write_text("\n".join([f"{HEADER}\tevent:token", *rows]))
    recbole_ext.train("PCTM", "odd", root / "run", {"data_path": str(root), "target_events": "view"})
    return root / "run"


@pytest.fixture
def progress():
    return Recorder()


@pytest.fixture
def run(folder, progress):
    return recbole_ext.load(folder, progress=progress)


def written(text):
    (path := Path("file.csv")).write_text(text, encoding="utf-8")
    return path


def left(run, **rules):
    return {entry.item for entry in run.recommend(["7"], 99, keep_seen=True, **rules)}


def test_a_whole_number_finds_its_id_with_or_without_decimals(run):
    assert left(run, only=written("item_id,why\n12.0,old\n5,old\n7.00,old\n")) == {"12", "5.0", "7"}
    assert left(run, only=np.array([12, 5], np.float32)) == {"12", "5.0"}
    [(name, entries)] = run.recommend_users([3], unknown="skip")
    assert name == "3" and not entries.fallback
    assert run.recommend(["07", "7.5", "13.0"], unknown="skip").unknown == ("07", "7.5")


def test_arguments_of_the_wrong_kind_get_a_message(run):
    table = pd.DataFrame({"item": ["7"]})  # Its column is named as an item is.
    for call in (
        lambda: run.recommend(table),
        lambda: run.similar(table),
        lambda: list(run.recommend_users(table, unknown="skip")),
        lambda: run.recommend(7),
        lambda: run.recommend(["7"], 2.5),
        lambda: run.recommend(["7"], only=12),
        lambda: run.recommend(["7"], where=table["item"] == "7"),
        lambda: run.recommend_histories({"ann": None}),
        *(lambda events=events: run.recommend(["7"], events=events) for events in (5, [["view"]], "v")),
    ):
        with pytest.raises(InputError):
            call()
    assert dict(run.recommend_histories(pd.Series({"ann": ["7"]}))) == {"ann": run.recommend(["7"])}


def test_times_in_another_unit_are_refused(run):
    assert run.recommend(["7"], times=[1.8e9], events=[None]) == run.recommend(["7"])
    for times in ([1.8e12], [10**400], np.array(["2024-01-31"], "datetime64[D]"), pd.to_datetime(["2024"], utc=True)):
        with pytest.raises(BadArgument, match="epoch seconds"):
            run.recommend(["7"], times=times)


@pytest.mark.slow
def test_files_of_ids_lose_no_id(run, progress):
    for text, expected in {
        "007\n7\nbook\n12\n": {"007", "7", "book", "12"},
        '[x]\na,b\na b\n"old,7"\n': {"[x]", "a,b", "a b"},
        "12,\n13,\n": {"12", "13"},
        '["007",\n 12]': {"007", "12"},
        "item_id\n7\n\n12\n\n": {"7", "12"},
        "item\n7\n": {"item", "7"},
    }.items():
        assert left(run, only=written(text)) == expected, text
    assert left(run, only=workbook("ids.xlsx", S=[["007"], [12]])) == {"007", "12"}
    for text in (
        "007, 7,gone",
        "007 7 gone",
        "['007', '7']",
        "Artikel;Grund\n12;alt\n",
        ",0\n0,12\n1,13\n",
        "[[12]]",
    ):
        with pytest.raises(InputError, match="on each line"):
            left(run, exclude=written(text))


def test_histories_in_other_spellings(run, progress):
    expected = [run.recommend(["book", "12"])]
    cells = "book 12", '"book, 12"', "\"['book', '12']\"", "['book' '12']"
    lists = run.recommend_histories(written("buyer,history\n" + "".join(f"u,{cell}\n" for cell in cells)))
    assert [entries for _, entries in lists] == expected * 4 and "'buyer'" in progress.notes[-1]
    assert dict(run.recommend_histories(written("[x]\nbook\n")))["2"] == run.recommend(["book"])
    list(run.recommend_histories(written('{"user": 2, "history": [7]}\n{"history": [7]}')))
    assert "Several histories are named '2'" in progress.warnings[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("7,12\n7,13\n", "give it a header"),
        ("user,history,times\nu,7 12,2 1\n", "oldest first"),
        ('{"history": [7, null]}', "not null"),
        ("buyer,item\nu,7\n", "one column named user"),
        ("user,item,time\nu,7,\n", "line 2: no time. Fix or remove"),
        ("user,item,time\nu,7,01/02/2024\n", "2024-01-31"),
    ],
)
def test_faulty_histories_get_advice_that_applies(run, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        run.recommend_histories(written(text), unknown="skip")
    assert "--" not in str(refusal.value)


def test_cells_that_a_condition_cannot_read_are_reported(run, progress):
    rows = ["7,5,1,acme,\"['red', 'big']\"", '12,"1,250.00",5,acme,[]', "13.0,ask,0,other,['big']"]
    run.set_item_table(written("\n".join(["item,price,in_stock,brand,tags", *rows])))
    for where, expected, warning in [
        ("price>1", {"7", "12"}, "false of 'ask'"),
        ("in_stock=true", {"7"}, "'5' as neither"),
        ("brand!=other,Acne", {"7", "12"}, "no item has 'Acne'"),
    ]:
        assert left(run, where=where) == expected and warning in progress.warnings[-1]
    progress.warnings.clear()
    assert left(run, where=["tags=big", "brand=acme,other"]) == {"7", "13"} and not progress.warnings
    with raises("ambiguous", column="price"):
        run.set_item_table(written("item,price,price\n7,1,2\n"))


def test_items_without_stored_columns_are_reported(progress):
    write_sequences("log", [[1, 2, 3, 1]])
    write_file("log", "item_id:token\tprice:float\ni1\t1\ni2\t5\n", "item")
    recbole_ext.train("PCTM", "log", "run")
    [entry] = recbole_ext.load("run", progress=progress).recommend(["i1"], where="price>1")
    assert entry.item == "i2" and "1 items have no row" in progress.warnings[-1]


def test_dataframes_with_unusual_columns():
    log = pd.DataFrame([row[:3] for row in days()], columns=[0, "item", "time"])
    log["time"] = pd.to_datetime(log["time"], unit="s").dt.to_period("s")
    log["band"] = pd.cut(log.index, 2)
    for table, message in [
        (pd.concat([log, log["item"]], axis=1), "two columns named 'item'"),
        (log.assign(time=log["time"].shift()), r"row 1: no time\. Fix or remove such rows\.$"),
        (log["item"], "not Series"),
    ]:
        with pytest.raises(InputError, match=message):
            recbole_ext.train("PCTM", table, "run", columns={"user": 0})
    recbole_ext.train("PCTM", log[: 14 * 23], "run", columns={"user": 0})
    run = recbole_ext.load("run")
    assert run.evaluate(on=log, columns={"user": 0})["test"] == run.evaluate(on=write_log("later", days()))["test"]
    assert run.recommend_users([], as_frame=True)["score"].dtype == float


def test_a_blank_file_of_new_items_gives_the_ordinary_list():
    stored = ROOT / "tests" / "stored" / "format-1" / "M2Rec"
    expected = list(recbole_ext.load(stored).recommend_users())
    assert list(recbole_ext.load(stored, new_items=written("")).recommend_users()) == expected
