"""A conversion decides once. Later files are read as the training data was."""

import json
import os
import threading
from pathlib import Path

import pandas as pd
import pytest

import recbole_ext
from tests.convert.support import arrays, convert, refusal, saved, written
from tests.support import ROOT, copy_case, recx, recx_json, refused

EXPORT = "Kunde;Artikel;Tag;Art;Preis\n"
FLAGS = "--user", "Kunde", "--item", "Artikel", "--time", "Tag", "--where", "Art!=Rückgabe", "--keep", "Preis"


def export(name, *rows, encoding="cp850"):
    return saved(name, (EXPORT + "".join(f"{row}\n" for row in rows)).encode(encoding))


def first_items(*flags):
    return {row["user"]: row["item"] for row in recx_json("recommend", "run", "-k", 1, *flags)}


@pytest.fixture
def shop():
    """Ä, B and C follow each other. The dates have the day first."""
    rows = [f"{user};{item};{13 + day}/01/2024;Kauf;1,5" for user in range(6) for day, item in enumerate("ÄBC")]
    convert("table", export("a.csv", *rows, "1;B;20/01/2024;Rückgabe;1,5"), *FLAGS, "--encoding", "cp850")
    recx("train", "--model", "PCTM", "--dataset", "toy", "--output", "run")


@pytest.mark.parametrize("plan", ["dataset_atomic/toy/conversion.json", "dataset_atomic/toy", "run"])
def test_a_plan_repeats_a_conversion(shop, plan):
    later = export("b.csv", "1;Ä;01/02/2024;Kauf;2", "1;B;02/02/2024;Rückgabe;3")
    recx("convert", "table", later, "--name", "later", "--plan", plan)
    assert Path("dataset_atomic/later/later.inter").read_text().splitlines()[1:] == ["1\tÄ\t1706745600\t2"]
    assert recx_json("convert", "table", later, "--name", "all", "--plan", plan, "--where", "Preis>0")["kept"] == 2
    refusal("table", saved("c.csv", "user,item,time\n1,a,1\n"), "--plan", plan, code="missing_column")
    refusal("sensors", later, "--plan", plan, code="mismatch")
    refusal("table", later, "--plan", later, code="bad_file")


def test_histories_item_tables_and_dataframes_are_read_by_the_runs_plan(shop):
    rows = "x;B;01/03/2024;Kauf;1", "x;Ä;02/01/2024;Kauf;1", "y;Ä;01/02/2024;Kauf;1", "y;B;02/02/2024;Rückgabe;1"
    for encoding in ("cp850", "utf-8"):
        assert first_items("--histories", export("b.csv", *rows, encoding=encoding)) == {"x": "C", "y": "B"}
    stock = saved("c.csv", "Artikel;Ab\nB;02/03/2024\nC;03/02/2024\n")
    assert first_items("--history", "Ä", "--item-file", stock, "--where", "Ab<2024-03-01") == {None: "C"}
    frame = pd.DataFrame({"Kunde": ["1"], "Artikel": ["Ä"], "Tag": ["01/02/2024"]})
    assert recbole_ext.load("run").evaluate(on=frame)["counts"]["later_events"] == 1


def test_histories_are_grouped_by_the_training_datas_user():
    copy_case("histories-forget-columns")
    convert("table", "log.csv", "--user", "visit_id")
    recx("train", "--model", "PCTM", "--dataset", "toy", "--output", "run")
    assert first_items("--histories", "live.csv") == {"s90": "a3", "s91": "b3"}


def test_a_history_is_ordered_by_its_times_whatever_their_heading():
    copy_case("histories-time-unused")
    convert("table", "log.csv")
    recx("train", "--model", "PCTM", "--dataset", "toy", "--output", "run")
    assert first_items("--histories", "visits.csv", "--keep-seen") == {"ann": "D"}
    renamed = saved("b.csv", Path("visits.csv").read_text().replace("click_time", "seen"))
    refused("missing_column", "recommend", "run", "--histories", renamed, role="time")


def test_histories_without_a_header_and_with_baskets():
    rows = "".join(f"{user},{basket},{item}\n" for user in range(4) for basket, item in ("1a", "1b", "2c", "3d"))
    convert("table", saved("a.csv", rows), "--columns", "user,basket,item", "--no-time")
    recx("train", "--model", "PCTM", "--dataset", "toy", "--output", "run")
    lists = recx_json("recommend", "run", "--histories", saved("b.csv", "x,1,a\nx,1,b\ny,5,b\ny,5,a\n"))
    assert [row | {"user": "y"} for row in lists if row["user"] == "x"] == [row for row in lists if row["user"] == "y"]


def test_a_pipe_is_read_like_a_file(shop):
    def pipe(name, text):
        os.mkfifo(name)
        threading.Thread(target=Path(name).write_text, args=[text], daemon=True).start()
        return name

    assert first_items("--histories", pipe("p", "user,item\nx,Ä\n"), "--exclude", pipe("q", "B\n")) == {"x": "C"}
    assert convert("table", pipe("r", "user,item,time\nu,a,1\n"))["kept"] == 1


def test_a_sensing_run_carries_the_plan_of_its_data():
    rows = [f"{n / 10},{n // 400},{n // 200 % 2},{n % 7 * (1 + n // 200 % 2)}" for n in range(800)]
    table = saved("r.csv", "\n".join(["time,subject,label,force", *rows]))
    convert("sensors", table, "--window", 8, "--overlap", 0, "--rate", 10)
    recx("train", "--model", "FedRidge", "--dataset", "toy", "--set", "ridge_kernels=16", "--output", "run")
    recx("convert", "sensors", table, "--name", "again", "--plan", "run")
    assert arrays()["x"].shape == (100, 8, 1) and (arrays("again")["x"] == arrays()["x"]).all()


def test_a_plan_repeats_a_conversion_of_sensor_tables():
    copy_case("time-text-as-channel")
    convert("sensors", "wrist.csv", "--window", 16, "--overlap", 0, "--channels", "y-axis (g)")
    recx("convert", "sensors", "wrist.csv", "--name", "again", "--plan", "dataset_atomic/toy")
    assert arrays()["x"].shape == (4, 16, 1) and (arrays("again")["x"] == arrays()["x"]).all()


def test_a_data_set_without_a_stored_plan_still_gives_its_columns(shop):
    record = json.loads(Path("dataset_atomic/toy/conversion.json").read_text())
    clean = written()
    saved("old.json", json.dumps({key: value for key, value in record.items() if key != "options"}))
    assert convert("table", "a.csv", "--plan", "old.json", "--encoding", "cp850") and written() == clean
    stored = ROOT / "tests" / "stored" / "format-1-55f45b3"
    recx("convert", "sensors", stored / "wearer.csv", "--name", "new", "--plan", stored / "wrist")
    assert arrays("new")["x"].shape[1:] == tuple(json.loads((stored / "wrist/conversion.json").read_text())["shape"])
