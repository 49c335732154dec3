"""Ids, histories and rules as people really give them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recbole_ext
from recbole_ext import InputError
from tests.support import HEADER, Recorder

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
        with pytest.raises(InputError, match="epoch seconds"):
            run.recommend(["7"], times=times)
