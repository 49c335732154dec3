"""Runs and a data set as released formats wrote them. Never regenerate these: they must keep opening as they are."""

import json
import shutil

import pytest

import recbole_ext
from tests.support import ROOT, recx_json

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
    assert counts == json.loads((FORMAT_1 / "STARRec" / "result.json").read_text())["counts"]
