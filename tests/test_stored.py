"""Folders as released formats wrote them. Never regenerate these: they must keep opening as they are."""

import json
import shutil

import pytest

import recbole_ext
from tests.support import ROOT, assignments, recx, recx_json

FORMAT_1 = ROOT / "tests" / "stored" / "format-1"
SCORES = json.loads((FORMAT_1 / "scores.json").read_text())


@pytest.mark.parametrize("model", SCORES)
def test_a_stored_run_scores_recommends_and_resumes(model):
    shutil.copytree(FORMAT_1 / model, "run")
    stored, run = json.loads((FORMAT_1 / model / "result.json").read_text()), recbole_ext.load("run")
    assert run.evaluate()["test"] == pytest.approx(stored["test"], abs=1e-5)
    [(_, listed)] = run.recommend_users(["0"], k=3)
    assert {entry.item: entry.score for entry in listed} == pytest.approx(SCORES[model], abs=1e-3)
    longer = recbole_ext.resume("run", {"rounds" if model == "MRFF" else "epochs": 2})["history"]
    assert len(longer) == 2 and longer[0] == stored["history"][0]


def test_a_stored_data_set_loads():
    counts = recx_json("data", "show", "log", "--data-path", FORMAT_1)["counts"]
    assert counts.items() >= json.loads((FORMAT_1 / "STARRec" / "result.json").read_text())["counts"].items()


def test_a_stored_study_is_compared_reported_and_extended():
    shutil.copytree(FORMAT_1 / "study", "study")
    [stored], [found] = (
        comparison["comparisons"]
        for comparison in (json.loads((FORMAT_1 / "comparison.json").read_text()), recx_json("compare", "study"))
    )
    for key in ("difference", "interval", "p_value"):
        assert found[key] == pytest.approx(stored[key])
    assert "GRU4Rec" in recx("report", "study", "--format", "markdown").stdout
    command = ["study", FORMAT_1 / "study.yaml", "--output", "study", "--data-path", FORMAT_1]
    assert recx_json(*command)["trained"] == 0
    assert recx_json(*command, "--seed", 3, "--variant", "GRU4Rec")["trained"] == 1


def test_a_stored_search_goes_on():
    """It has three finished trials, and one that was interrupted and does not count."""
    shutil.copytree(FORMAT_1 / "tuning", "tuning")
    given = ["--model", "GRU4Rec", "--dataset", "log", *assignments(epochs=2, embedding_size=4, hidden_size=4)]
    trials = recx_json("tune", *given, "--data-path", FORMAT_1, "--output", "tuning", "--trials", 4)["trials"]
    assert [trial["valid"] for trial in trials[:3]] == [0.752223, 0.602191, 0.757701]
    assert len(trials) == 4
    assert recx_json("train", "--config", FORMAT_1 / "tuning" / "best.yaml", "--dry-run")["learning_rate"] == 0.00031
