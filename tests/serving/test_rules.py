import json
import os
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import recbole_ext
from tests.next_item.shop import train_shop
from tests.support import SMALL, Recorder, cycles, raises, recx, recx_json, refused


@pytest.fixture
def shop():
    train_shop()
    shutil.rmtree("dataset_atomic")
    return "run"


def listed(*flags):
    return "".join(row["item"] for row in recx_json("recommend", "run", "--user", "8", *flags))


def written(text, name="file.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def test_conditions_apply_before_the_top_k(shop):
    expected = {
        "in_stock=true": "ac",
        "In Stock=FALSE": "b",
        "in_stock!=true": "b",
        "price>2": "bc",
        "tags=red": "ac",
        "tags!=red": "bd",
        "tags=baked goods": "b",
        "title=Date,Bread": "bd",
    }
    assert {where: listed("-k", 2, "--where", where) for where in expected} == expected
    assert listed("--where", "in_stock=true", "--where", "price<5") == "a"
    refused("missing_column", "recommend", shop, "--user", 8, "--where", "x=1", column="x")
    warned = recx("recommend", shop, "--user", 8, "--where", "tags=fruits").stderr
    assert "is true of no item" in warned and "'fruit'" in warned


@pytest.mark.slow
def test_lists_of_ids_as_people_save_them(shop):
    for text in [
        "c\nd\n",
        '\ufeff"c"\r\n\r\n d \r\n',
        "item_id\nc\nd",
        "Blocked items\n\nReason;Item ID\nold;c\n;\nrecalled;d\n",
        '{"sku": "c"}\n{"sku": "d"}\n',
    ]:
        assert (listed("--only", written(text)), listed("--exclude", written(text))) == ("cd", "ab")
    assert (listed("--only", written("")), listed("--exclude", written(""))) == ("", "abcd")
    assert listed("--only", written("item_id\n")) == ""
    assert listed("--only", written("c\nd", encoding="utf-16"), "--encoding", "utf-16") == "cd"
    assert (
        "know 1 items that the rules name: 'z'"
        in recx("recommend", shop, "--user", 8, "--only", written("z\nc")).stderr
    )


def test_a_fresh_table_takes_the_place_of_stored_columns(shop):
    stock = written("SKU;In Stock;site\na;0;north\nb;1;north\nc;0;north\nc;1;south\nnew;1;north\n")
    assert listed("--item-file", stock, "--where", "in_stock=true") == "bc"
    assert listed("--item-file", stock, "--where", "in_stock=true", "--where", "site=north") == "b"
    assert listed("--item-file", stock, "--where", "in_stock=true", "--where", "price>5") == "c"
    command = "recommend", shop, "--user", 8, "--item-file"
    assert "2 items have no row" in recx(*command, stock, "--where", "site!=east").stderr
    assert "no --where" in recx(*command, stock, status=2).stderr
    assert "none of this run's items" in refused("mismatch", *command, written("id,n\nz,1\n"), "--where", "n=1")


def test_every_request_can_get_a_list(shop):
    rows = recx_json("recommend", shop, "--user", "8", "nobody", "-k", 3, "--unknown", "skip")
    assert [(row["user"], row["item"], row["fallback"]) for row in rows] == [
        *(("8", item, False) for item in "abc"),
        *(("nobody", item, True) for item in "eda"),
    ]
    run = recbole_ext.load(shop, progress=(progress := Recorder()))
    partly = run.recommend(["z", "a", "z"], unknown="skip", times=[1, 2, 3])
    assert partly == run.recommend(["a"]) and partly.unknown == ("z",) and not partly.fallback
    assert "'z'" in progress.warnings[0]
    for history in ([], ["z"]):
        popular = run.recommend(history, 2, unknown="skip", exclude=["e"])
        assert popular.fallback and [entry.item for entry in popular] == ["d", "a"]
        with pytest.raises(recbole_ext.InputError, match="--unknown skip"):
            run.recommend(history)


@pytest.mark.slow
def test_a_batch_of_histories_in_every_layout(cycle):
    recbole_ext.train("PCTM", cycle, "run")
    run = recbole_ext.load("run")
    expected = [(name, e.item) for name, items in (("1", ["i3", "i9"]), ("2", ["i5"])) for e in run.recommend(items, 2)]
    for text in [
        "i3 i9\ni5\n",
        "user,item\n1,i3\n2,i5\n1,i9\n",
        "Session;Product;Date\n1;i9;2024-02-01\n1;i3;2024-01-01\n\n2;i5;2024-01-01\n",
        '{"user": 1, "history": ["i3", "i9"]}\n{"history": ["i5"], "times": [1]}\n',
        "user,history\n1,i3 i9\n2,i5\n",
    ]:
        rows = recx_json("recommend", "run", "--histories", written(text), "-k", 2)
        assert [(row["user"], row["item"]) for row in rows] == expected
    gaps = written("user,item\nx,i3\nx,zz\ny,\n")
    rejected = recx("recommend", "run", "--histories", gaps, status=2)
    assert "history of 'x'" in rejected.stderr and not rejected.stdout
    rows = recx_json("recommend", "run", "--histories", gaps, "-k", 1, "--unknown", "skip")
    assert [(row["user"], row["fallback"]) for row in rows] == [("x", False), ("y", True)]
    assert recx_json("recommend", "run", "--histories", written("user,item\n")) == []


@pytest.mark.slow
def test_files_are_written_whole_and_keep_ids_as_text(shop):
    command = "recommend", shop, "--all-users", "-k", 2
    records = recx_json(*command)
    assert not recx(*command, "--output", "it's.parquet").stdout
    assert duckdb.read_parquet("it's.parquet").df().to_dict("records") == records
    recx(*command, "--output", "lists.jsonl")
    assert [json.loads(line) for line in Path("lists.jsonl").read_text().splitlines()] == records
    recx(*command, "--output", "lists.csv")
    before = Path("lists.csv").read_text()
    assert before == recx(*command, "--format", "csv").stdout and "'=Cherry" in before
    recx("recommend", shop, "--user", "nobody", "--output", "lists.csv", status=2)
    assert Path("lists.csv").read_text() == before
    recx(*command, "--only", written(""), "--output", "empty.parquet")
    assert duckdb.read_parquet("empty.parquet").columns == list(records[0])
    os.mkfifo("pipe.csv")
    for flags in (
        ["--format", "parquet"],
        ["--output", "x.txt"],
        ["--output", "x.csv", "--json"],
        ["--output", "a/b.csv"],
        ["--output", "x.csv.gz", "--format", "csv"],
        ["--output", "run/result.json"],
        ["--output", "pipe.csv"],
    ):
        recx(*command, *flags, status=2)
    recx("recommend", shop, "--user", "\udcff", "--unknown", "skip", "--output", "x.parquet", status=2)
    Path("link.csv").symlink_to("lists.csv")
    recx(*command, "--keep-seen", "--output", "link.csv")
    assert Path("link.csv").is_symlink() and Path("lists.csv").read_text() != before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"), [("SASRec", {"cosine_temperature": 0.1}), ("BERT4Rec", {}), ("STARRec", {"blend": "PCTM"})]
)
def test_exported_vectors_give_the_scores_and_the_similar_items(cycle, model, settings):
    recbole_ext.train(model, cycle, "run", SMALL | {"epochs": 1} | settings | {"blend_weight": 1.0})
    record = recx_json("export", "run", "--output", "vectors")
    items, users = (duckdb.read_parquet(f"vectors/{name}.parquet").df() for name in ("items", "users"))
    table = np.stack(items.vector)
    scores = dict(zip(items.item, table @ users.set_index("user").vector["u3"], strict=True))
    [(_, entries)] = recbole_ext.load("run").recommend_users(["u3"], 20, keep_seen=True)
    agree = scores == pytest.approx({entry.item: entry.score for entry in entries}, abs=1e-4)
    assert agree == (not record["not_in_vectors"]) == ("blend" not in settings)
    recx("export", "run", "--output", "run/run.json/vectors", status=2)
    assert "not empty" in refused("bad_output", "export", "run", "--output", "vectors")

    unit = table[:, :16] / np.linalg.norm(table[:, :16], axis=1, keepdims=True)
    nearest = items.item[np.argsort(-unit @ unit[0])[1:4]].tolist()
    assert [row["item"] for row in recx_json("similar", "run", "--item", items.item[0], "-k", 3)] == nearest
    assert len(recx_json("similar", "run", "--all-items", "-k", 2)) == 40


def test_models_without_vectors(shop, cycle):
    assert "popularity alone" in refused("unsupported", "similar", shop, "--item", "a")
    recbole_ext.train("PCTM", cycle, "counts")
    rows = recx_json("similar", "counts", "--item", "i3", "i7", "-k", 1)
    assert [(row["source"], row["item"]) for row in rows] == [("i3", "i4"), ("i7", "i8")]
    assert "no item vectors" in refused("unsupported", "export", "counts", "--output", "vectors")
    assert not Path("vectors").exists()


@pytest.mark.slow
def test_dataframes_in_and_out(cycle):
    rows = [(f"u{user}", item, 1000 + t) for user, items in enumerate(cycles()) for t, item in enumerate(items)]
    events = pd.DataFrame(rows, columns=["buyer", "item_id", "when"]).sample(frac=1, random_state=0)
    events["when"] = pd.to_datetime(events["when"], unit="D", utc=True)
    about = pd.DataFrame({"odd": [n % 2 == 1 for n in range(1, 21)]}, pd.Index(range(1, 21), name="item_id"))
    with raises("missing_column", role="user"):
        recbole_ext.train("PCTM", events, "run")
    result = recbole_ext.train("PCTM", events, "run", items=about, columns={"user": "buyer", "time": "when"})
    assert result["test"] == recbole_ext.train("PCTM", cycle, "from-file")["test"]
    assert recbole_ext.resume("run") == result

    run = recbole_ext.load("run")
    assert sorted(map(int, run.items)) == list(range(1, 21)) and len(run.users) == 60
    frame = run.recommend([3], 2, where="odd=true", exclude=pd.Series([5.0]), as_frame=True)
    assert list(frame) == ["user", "rank", "item", "score", "title"] and frame["item"].tolist() == ["7", "9"]
    run.set_item_table(~about)
    assert run.recommend([3], 1, where="odd=true", only=about.iloc[4:])[0].item == "6"
    new = pd.DataFrame({"user_id": ["x", "x"], "item_id": [8, 99]})
    frame = run.recommend_histories(new, 1, unknown="skip", as_frame=True)
    assert frame[["user", "item"]].values.tolist() == [["x", "9"]] and frame.attrs["unknown"] == ["99"]
    assert len(run.recommend_users(k=2, as_frame=True)) == 120
