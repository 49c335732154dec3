import csv
import io
import json
import shutil
from pathlib import Path

import pytest

import recbole_ext
from recbole_ext.data.dataset import Dataset
from tests.support import CASES, HEADER, SMALL, cycles, recx, recx_json, write_file, write_sequences


@pytest.fixture
def latest():
    """A run that was moved, and whose data set is gone."""
    shutil.copytree(CASES / "recommend-latest", "dataset_atomic/recommend-latest")
    settings = SMALL | {"epochs": 1, "MAX_ITEM_LIST_LENGTH": 3, "mask_seen": True}
    recbole_ext.train("STARRec", "recommend-latest", "first", settings)
    shutil.rmtree("dataset_atomic")
    return Path("first").rename("moved")


def test_every_user_gets_one_list_from_their_whole_history(latest):
    run = recbole_ext.load(latest)
    lists = dict(run.recommend_users())
    histories = {"long": "abcde", "three": "cef", "two": "bf", "one": "g"}
    assert list(lists) == list(histories)
    for user, history in histories.items():
        assert {entry.item for entry in lists[user]} == set("abcdefg") - set(history)
        alone = run.recommend(list(history))
        assert [entry.score for entry in lists[user]] == pytest.approx([entry.score for entry in alone], abs=1e-5)
    assert len(run.recommend(["a", "b"], keep_seen=True)) == 7


def test_formats_agree(latest):
    command = ["recommend", latest, "--user", "one", "two", "--user", "long", "-k", 2]
    records = recx_json(*command)
    assert sorted((record["user"], record["rank"]) for record in records) == [
        (u, r) for u in ("long", "one", "two") for r in (1, 2)
    ]
    assert [json.loads(line) for line in recx(*command, "--format", "jsonl").stdout.splitlines()] == records
    rows = list(csv.DictReader(io.StringIO(recx(*command, "--format", "csv").stdout)))
    assert rows == [{key: str(value) for key, value in record.items()} for record in records]
    assert [line.split()[2] for line in recx(*command).stdout.splitlines()[1:]] == [r["item"] for r in records]
    assert recx_json("recommend", latest, "--history", "a b c d e f g") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--history", "a zzz"], "item 'zzz'"),
        (["--history", " "], "empty"),
        (["--user", "one", "nobody", "--format", "csv"], "user 'nobody'"),
        ([], "--user"),
    ],
)
def test_bad_requests(latest, arguments, message):
    result = recx("recommend", latest, *arguments, status=2)
    assert message in result.stderr and not result.stdout


def test_users_text_stays_text():
    write_file("toy", f"{HEADER}\nu\tmy item\t1\nu\t=1+1\t2\nu\t-7\t3\n")
    write_file("toy", "item_id:token\ttitle:token\n=1+1\t[bold]\x1b[2Jx\n-7\t@SUM(A1)\n", "item")
    recbole_ext.train("SASRec", "toy", "run", {"epochs": 1, "mask_seen": True})
    command = ["recommend", "run", "--history", '"my item"']
    assert {record["title"] for record in recx_json(*command)} == {"[bold]\x1b[2Jx", "@SUM(A1)"}
    assert "[bold]\\x1b[2Jx" in recx(*command).stdout
    rows = csv.DictReader(io.StringIO(recx(*command, "--format", "csv").stdout))
    assert {(row["item"], row["title"]) for row in rows} == {
        ("'=1+1", "[bold]\\x1b[2Jx"),
        ("-7", "'@SUM(A1)"),
    }


@pytest.mark.slow
def test_a_refit_serves_from_all_events_and_is_never_scored():
    # Item 22 follows 21 only in the held-out events.
    write_sequences("toy", [[*sequence, 21, 22] for sequence in cycles()])
    options = SMALL | {"epochs": 12, "eval_step": 0, "learning_rate": 0.01, "dropout_prob": 0.0}
    before = recbole_ext.train("Mamba4Rec", "toy", "run", options)
    assert recbole_ext.load("run").recommend(["i3", "i21"])[0].item != "i22"
    assert recx_json("train", "--resume", "run", "--refit")["test"] == before["test"]
    assert recbole_ext.load("run").recommend(["i3", "i21"])[0].item == "i22"
    assert recx_json("evaluate", "run")["test"] == before["test"]


def test_all_users_stream(latest, monkeypatch):
    run = recbole_ext.load(latest)
    expected = [(user, [entry.item for entry in entries]) for user, entries in run.recommend_users()]
    read, seen_by = [], Dataset.items_seen_by
    monkeypatch.setattr(Dataset, "items_seen_by", lambda data, user: read.append(user) or seen_by(data, user))
    monkeypatch.setattr("recbole_ext.serving.lists._QUERIES_AT_ONCE", 3)
    lists = run.recommend_users()
    first = next(lists)
    assert read == [1, 2, 3]
    assert [(user, [entry.item for entry in entries]) for user, entries in (first, *lists)] == expected
