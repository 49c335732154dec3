"""One rule for ids, numbers, dates and lists, whatever the file's format and whichever command reads it."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recbole_ext
from recbole_ext.data.dataset import Dataset
from recbole_ext.io.values import as_dates, as_numbers
from recbole_ext.runs.folder import Run
from tests.convert.support import convert, loaded, refusal, saved, written
from tests.support import copy_case, raises, recx, recx_json, refused, sequences_of


def trained(*arguments, model="Pop"):
    convert("table", *arguments)
    recx("train", "--model", model, "--dataset", "toy", "--output", "run")


def listed(*flags):
    return sorted(row["item"] for row in recx_json("recommend", "run", *flags))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$1,250.75", "5.5", "1,250", "-$3", "(4.00)"], [1250.75, 5.5, 1250, -3, -4]),
        (["1.250,75 €", "2,5", "1.250", "EUR 7", "1\xa0250,5"], [1250.75, 2.5, 1250, 7, 1250.5]),
        (["1.250", "7"], [1.25, 7]),
        (["1,250,000", "1,250", "CHF 1'200"], [1_250_000, 1250, 1200]),
        (["0,125", "1,250"], [0.125, 1.25]),
    ],
)
def test_numbers_as_spreadsheets_write_them(cells, numbers):
    assert [float(text) for text in as_numbers([*cells, "C5", "5 kg", ""], "price").values()] == numbers
    rows = "".join(f'u,a,{n},"{cell}"\n' for n, cell in enumerate(cells))
    convert("table", saved("a.csv", "user,item,time,price\n" + rows), "--keep", "price")
    assert written()[0][-1] == "price:float" and [float(row[-1]) for row in written()[1:]] == numbers


def test_numbers_and_dates_in_doubt_are_refused():
    with raises("ambiguous", column="price"):
        as_numbers(["1,250", "7"], "price")
    with raises("ambiguous"):
        as_dates(["01/02/2024"], None)
    assert as_dates(["01/02/2024 10:00", "soon"], "dayfirst") == {"01/02/2024 10:00": "2024-02-01"}


@pytest.mark.parametrize(("before", "after"), [("", ""), (".5", ".0"), ("999", "000"), ("9" * 9, "0" * 9)])
@pytest.mark.parametrize(("midnight", "day"), [(1508198400, "2017-10-17"), (978307200, "2001-01-01")])
def test_an_epoch_time_compares_with_a_date(before, after, midnight, day):
    early, late = f"{midnight - 1}{before}", f"{midnight}{after}"
    found = as_dates([early, late], None)
    assert found[early] < found[late] == day
    convert("table", saved("a.csv", f"user,item,time\nu,a,{early}\nu,b,{late}\n"), "--where", f"time<{day}")
    assert [row[1] for row in written()[1:]] == ["a"] and written()[1][2].startswith(str(midnight - 1))


def test_conditions_read_formatted_cells():
    copy_case("where-formatted-cells")
    trained("log.csv", "--item-file", "stock.csv")
    for table in ([], ["--item-file", "stock.csv"]):
        for where, expected in {"price<2000": "ABCDEF", "price>9": "B", "released>=2024-01-15": "CDEF"}.items():
            assert listed("--history", "A", "--keep-seen", *table, "--where", where) == list(expected)
    odd = saved("odd.csv", "item_id,price\nA,5 to 9\nB,1\n")
    refused("bad_row", "recommend", "run", "--history", "A", "--item-file", odd, "--where", "price<9")
    events = pd.read_csv("log.csv").merge(pd.read_csv("stock.csv"), left_on="item", right_on="item_id")
    events.drop(columns="item_id").to_csv("a.csv", index=False)
    convert("table", "a.csv", "--where", "price<9", "--where", "released<2024-01-16")
    assert {row[1] for row in written()[1:]} == {"A", "C"}


def test_a_cell_with_several_values_meets_a_condition_by_each():
    copy_case("pipe-list-filter")
    trained("interactions.csv", "--item-file", "items.csv")
    commas = saved("b.csv", pd.read_csv("items.csv").replace(r"\|", ", ", regex=True).to_csv(index=False))
    for table in ([], ["--item-file", "items.csv"], ["--item-file", commas]):
        command = "--user", "u0", "--keep-seen", *table, "--where"
        assert listed(*command, "GENRE_L2!=Heist") == ["f3", "f5", "f6"]
        assert listed(*command, "GENRE_L2=heist") == ["f1", "f2", "f4"]


def test_rows_that_continue_an_order_or_a_product_have_its_columns():
    copy_case("continuation-rows")
    command = "orders.csv", "--user", "Email", "--item", "Lineitem sku", "--where"
    assert convert("table", *command, "Financial Status=paid")["kept"] == 7
    trained(*command, "Financial Status!=refunded")
    assert len(written()) == 8
    variants = "Handle,Title,Tags,sku\nh1,Hats,clearance,bag\nh1,,,cap\nh2,Desk,,pen\nh2,,,jar\n"
    for table in ("products.csv", saved("variants.csv", variants)):
        rule = "--item-file", table, "--where", "Tags!=clearance"
        assert listed("--history", "mug", "--mask-seen", *rule) == ["jar", "pen"]


def test_a_blank_among_filled_later_rows_stays_blank():
    rows = "u,a,1,x\nu,b,1,\nu,c,2,\nu,d,2,x\n"
    convert("table", saved("a.csv", "user,item,time,coupon\n" + rows), "--where", "coupon=x")
    assert [row[1] for row in written()[1:]] == ["a", "d"]


def test_placeholders_are_missing_values():
    copy_case("not-set-item")
    events = "events.jsonl", "--user", "user_pseudo_id"
    record = convert("table", *events)
    assert (record["counts"]["items"], record["kept"], record["dropped"]) == (6, 12, {"no item id": 8})
    clean = written()
    assert convert("table", *events, "--keep-all-ids")["counts"]["items"] == 7
    duckdb.sql("COPY (FROM read_json('events.jsonl')) TO 'events.parquet'")
    assert convert("table", "events.parquet", *events[1:]) and written() == clean


def test_a_guest_is_kept_by_the_session_or_the_basket():
    rows = "7,s1,a,1\nguest,s2,b,2\n,s2,c,3\nNA,,d,4\n"
    for column in ("session_id", "basket_id"):
        assert convert("table", saved("a.csv", f"user,{column},item,time\n{rows}"))["dropped"] == {"no user id": 1}
        assert sequences_of(loaded()) == {"7": ["a"], "session:s2": ["b", "c"]}


def test_rounded_ids_are_refused():
    copy_case("rounded-ids")
    assert "'product_id'" in refusal("table", "sales.csv", code="bad_row", reason="the item id is a rounded number")
    for first, kind in ((90071992547409920, float), (2**53, float), (2**24, np.float32)):
        frame = pd.DataFrame({"user": (first + np.arange(6)).astype(kind), "item": "a", "time": 1})
        with raises("bad_row", reason="the user id is a rounded number"):
            recbole_ext.train("Pop", frame, "run")
    trained("sales.csv", "--item", "description")
    with raises("bad_argument"):
        recbole_ext.load("run").recommend(["Tea"], exclude=[4.00638e17])


def test_long_ids_in_a_dataframe_keep_their_digits():
    copy_case("dataframe-long-ids")
    recbole_ext.train("PCTM", pd.read_csv("log.csv"), "run")
    assert set(recbole_ext.load("run").users) == set(pd.read_csv("log.csv", dtype=str)["user"])


def test_a_dataframes_dates_are_the_days_of_their_own_zone():
    copy_case("dataframe-zoned-dates")
    recbole_ext.train("PCTM", pd.read_csv("log.csv"), "run")
    run = recbole_ext.load("run")
    days = pd.date_range("2024-01-01", periods=6, tz="Asia/Tokyo")
    run.set_item_table(pd.DataFrame({"item_id": list("ABCDEF"), "released": days}))
    assert sorted(entry.item for entry in run.recommend(["A"], where="released>=2024-01-02")) == list("BCDEF")


def test_whole_floats_are_the_same_ids_in_later_events():
    copy_case("on-float-user-ids")
    trained("log.csv", model="PCTM")
    found = []
    for name in ("later", "later_floats"):
        recx("convert", "table", f"{name}.csv", "--name", name)
        found.append(recx_json("evaluate", "run", "--on", name))
    atomic = Path("dataset_atomic/later/later.inter")
    atomic.write_text(pd.read_csv(atomic, sep="\t").astype({"user_id:token": float}).to_csv(sep="\t", index=False))
    found.append(recx_json("evaluate", "run", "--on", "later"))
    assert [(one["counts"]["test_cases"], one["test"]) for one in found] == [(12, found[0]["test"])] * 3


def test_a_tensor_gives_ids_and_a_mask_is_refused():
    copy_case("product-table-key")
    trained("orders.csv")
    run = recbole_ext.load("run")
    assert {entry.item for entry in run.recommend(["11"], only=torch.tensor([12, 13]))} == {"12", "13"}
    for mask in (torch.tensor([True]), np.array([False]), pd.Series([True])):
        with raises("bad_argument"):
            run.recommend(["11"], exclude=mask)


def test_a_json_list_and_an_indented_object():
    copy_case("json-array")
    assert convert("table", "plays.json")["counts"] == {"users": 2, "items": 4, "interactions": 6}
    clean, records = written(), json.loads(Path("plays.json").read_text())
    for text in (json.dumps(records), json.dumps({"page": 1, "data": records}, indent=2)):
        assert convert("table", saved("a.json", text.encode("utf-16"))) and written() == clean
    refusal("table", saved("a.json", json.dumps(records)[:-9]), code="bad_file")


def test_a_file_that_is_newest_first_has_its_ties_reversed():
    copy_case("newest-first-ties")
    convert("table", "history.csv")
    assert sequences_of(loaded(benchmark=True))["ann"] == [f"Harbour E{n}" for n in range(1, 10)]


def test_the_last_order_is_held_out_whole():
    copy_case("last-basket")
    convert("table", "baskets.csv")
    recx("train", "--model", "PCTM", "--dataset", "toy", "--output", "run")
    assert pd.read_csv("run/ranks.csv")["history_length"].tolist() == [6] * 36


def test_rows_that_were_not_clicked_are_no_events_to_predict():
    convert("table", saved("a.csv", "user,item,time,click\nu,a,1,1\nu,b,2,0\nu,c,3,1\n"))
    assert (sequences_of(loaded()), len(loaded(benchmark=True).items)) == ({"u": ["a", "c"]}, 3)


@contextmanager
def machine_zone(zone):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        yield
    time.tzset()


def in_every_format(frame, name):
    frame.to_csv(f"{name}.csv", index=False)
    frame.to_json(f"{name}.json", orient="records", date_format="iso")
    frame.to_excel(f"{name}.xlsx", index=False)
    duckdb.from_df(frame).write_parquet(f"{name}.parquet")
    return [Path(f"{name}.{suffix}") for suffix in ("csv", "json", "xlsx", "parquet")]


ITEM_IDS = st.sampled_from([["007", "7", "1e3", "-x", "é"], [1, 2, 30, 400, 10**14], [1.0, 2.0, 30.0, 400.0, 5e9]])
RULES = ["price>2.5", "price=4", "released>=2024-01-03", "stocked=true", "tags!=b", "tags=c,a"]


@pytest.mark.slow
@settings(max_examples=6)
@given(ITEM_IDS, st.integers(0, 99), st.sampled_from(["UTC", "Asia/Tokyo", "America/Los_Angeles"]))
def test_every_format_gives_the_same_data_and_the_same_matches(ids, seed, zone):
    generator, start = np.random.default_rng(seed), pd.Timestamp("2024-01-01")
    events = pd.DataFrame({"user": generator.choice([1, 2, 3, np.nan], 30), "item": [*ids] * 6})
    events["time"] = start + pd.to_timedelta(generator.integers(0, 10**6, 30), "s")
    items = pd.DataFrame({"item": ids, "price": generator.choice([1.25, 4, 1250.75, np.nan], 5)})
    items["released"] = start + pd.to_timedelta(generator.integers(0, 99, 5), "h")
    items["stocked"], items["tags"] = generator.random(5) < 0.5, generator.choice(["a|b", "b", "c|a"], 5)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), machine_zone(zone):
        found = []
        tables = zip([events, *in_every_format(events, "log")], [items, *in_every_format(items, "items")], strict=True)
        for number, (log, about) in enumerate(tables):
            if number:
                convert("table", log, "--item-file", about)
            recbole_ext.train("Pop", "toy" if number else log, f"run{number}", items=None if number else about)
            run, data = recbole_ext.load(f"run{number}"), Run(Path(f"run{number}")).data(Dataset)
            own = [data.fingerprint(), data.seconds.tolist()]
            for _ in ("stored", "fresh"):
                own += [
                    [x.item for x in run.recommend(user="1", keep_seen=True, where=rule, unknown="skip")]
                    for rule in RULES
                ]
                run.set_item_table(about)
            assert own[2 : 2 + len(RULES)] == own[2 + len(RULES) :]
            found.append(own)
        assert found == [found[0]] * 5


@pytest.mark.slow
def test_parquet_times_with_a_zone_do_not_depend_on_the_machines():
    """DuckDB reads the machine's zone once in a process."""
    duckdb.sql(
        """COPY (SELECT 'u' AS user, 'a' AS item, TIMESTAMPTZ '2024-01-01 23:00:00+00' AS time) TO 'a.parquet'"""
    )
    command = [sys.executable, "-m", "recbole_ext", "convert", "table", "a.parquet", "--name", "toy"]
    subprocess.run([*command, "--where", "time<2024-01-02"], env=os.environ | {"TZ": "Asia/Tokyo"}, check=True)
    assert written()[1][2] == "1704150000"


ODD_IDS = st.text("-=+@'\"a1,. \x1b", min_size=1, max_size=4).filter(lambda x: x == x.strip() and x != "-")


@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(ODD_IDS, min_size=4, max_size=9, unique=True))
def test_every_file_of_lists_is_read_back_with_the_same_ids(ids):
    ids = [*ids, "-Bx_9", "@C"]
    frame = pd.DataFrame(
        [(user, item, n) for user in ids[:2] for n, item in enumerate(ids)], columns=["user", "item", "time"]
    )
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        recbole_ext.train("Pop", frame, "run", {"mask_seen": False})
        run = recbole_ext.load("run")
        assert set(run.items) == set(ids)
        for name in ("sent.csv", "sent.parquet", "sent.jsonl", "sent.json"):
            recx("recommend", "run", "--all-users", "-k", 99, "--output", name)
            assert run.recommend(ids[:1], exclude=Path(name)) == []
            assert len(dict(run.recommend_histories(Path(name)))) == 2
        assert {"-Bx_9", "'@C"} <= {row["item"] for row in csv.DictReader(Path("sent.csv").read_text().splitlines())}
        assert [entry.item for entry in run.recommend(ids[:1], only=Path("run/ranks.csv"))] == ["@C"]
