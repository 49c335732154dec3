"""The counting models against their formulas, alone and in a blend; and training on the validation events."""

import json
from pathlib import Path

import numpy as np
import pytest

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.settings import COUNTING
from tests.support import (
    CPU,
    SMALL,
    Recorder,
    assignments,
    in_memory,
    recx,
    recx_json,
    refused,
    settings_for,
    write_sequences,
)

V = 12
SEQUENCES = [np.random.default_rng(user).integers(1, V + 1, 4 + user % 9).tolist() for user in range(40)]
DATA, TRAINED = in_memory(SEQUENCES), [sequence[:-2] for sequence in SEQUENCES]
USED = np.array([[item in sequence for item in range(V + 1)] for sequence in TRAINED], float)
HISTORY = [3, 7, 3, 9]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("recbole_ext.data.pairs._ENTRIES_AT_ONCE", 50)


def scores(name, progress=None, **settings):
    model = build_model(settings_for(model=name, **settings), DATA, CPU)
    model.fit(DATA, progress or Recorder())
    return model.scorer()(Batch.of_histories([[5], HISTORY]))[1, 1:].numpy()


def pooled(matrix, weights):
    return pytest.approx((weights @ matrix[HISTORY[::-1]])[1:], abs=1e-4)


@pytest.mark.parametrize(
    ("head", "weights"), [(None, np.array([8, 4, 2, 1]) / 15), (2, np.array([1.6 / 3, 0.8 / 3, 0.1, 0.1]))]
)
def test_pctm(head, weights):
    counts, popularity = np.zeros((V + 1, V + 1)), np.bincount(np.concatenate(TRAINED))
    for sequence in TRAINED:
        for distance in (1, 2, 3):
            np.add.at(counts, (sequence[:-distance], sequence[distance:]), 1 / np.sqrt(distance))
    matrix = np.log(1 + V * counts / 5) - 0.3 * np.log((popularity + 1) / (popularity.sum() + V))
    settings = {"pctm_window": 3, "pctm_prior": 5, "pctm_decay": 0.5, "pctm_head": head, "pctm_popularity": -0.3}
    assert scores("PCTM", **settings) == pooled(matrix, weights)


def test_ease_is_the_ridge_regression_of_each_item_on_the_others():
    matrix = np.zeros((V + 1, V + 1))
    for item in range(1, V + 1):
        others = np.delete(np.arange(V + 1), item)
        x = USED[:, others]
        matrix[others, item] = np.linalg.solve(x.T @ x + 3 * np.eye(V), x.T @ USED[:, item])
    assert scores("EASE", ease_penalty=3, ease_decay=1) == pooled(matrix, np.ones(4))


def test_item_knn():
    norms = np.sqrt(USED.sum(0))
    matrix = USED.T @ USED / (np.outer(norms, norms) + 2) * (1 - np.eye(V + 1))
    assert scores("ItemKNN", knn_shrink=2, knn_decay=0.5) == pooled(matrix, 0.5 ** np.arange(4))
    assert (scores("ItemKNN", knn_neighbours=2, knn_decay=0) > 1e-3).sum() == 2


def test_recent_pop_counts_the_end_of_the_training_events():
    times, items = (x[DATA.parts == Split.TRAIN] for x in (DATA.seconds, DATA.items))
    counts = np.bincount(items[times > times.max() - 20 * 86_400], minlength=V + 1)[1:]
    assert 0 < counts.sum() < len(items) / 2
    assert scores("RecentPop", recent_days=20) == pytest.approx(np.log1p(counts), abs=1e-4)


def test_memory_is_bounded_with_a_warning(monkeypatch):
    assert (np.abs(scores("EASE", progress := Recorder(), ease_items=5)) > 1e-4).sum() <= 5
    monkeypatch.setattr("recbole_ext.ops.sparse_rows.MOST_ENTRIES", 3 * (V + 1))
    assert (scores("PCTM", progress, pctm_decay=0) > 1e-3).sum() == 3
    assert ["ease_items" in progress.warnings[0], "keeps 3 entries" in progress.warnings[1]] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTING)
def test_a_counting_run_is_like_any_other(name, cycle):
    result = recx_json("train", "--model", name, "--dataset", cycle, "--refit", "--output", "run", "--set", "topk=1")
    assert len(result["protocols"]) == 6 and (name != "PCTM" or result["test"]["recall@1"] == 1)
    assert recx_json("evaluate", "run")["test"] == result["test"]
    assert len(recx_json("recommend", "run", "--history", "i3 i4", "-k", 3)) == 3
    Path("run/best.safetensors").unlink()
    assert recx_json("train", "--resume", "run")["test"] == result["test"]
    assert len(recx_json("tune", "--model", name, "--dataset", cycle, "--trials", 2)["trials"]) == 2
    assert "Report" in recx("report", "run").stdout
    for setting in ("epochs=5", "learning_rate=0.1", "ease_penalty=1" if name != "EASE" else "knn_decay=1"):
        command = "train", "--model", name, "--dataset", cycle, "--set", setting
        refused("bad_setting", *command, unused=[setting.partition("=")[0]])


@pytest.mark.parametrize("model", ["SASRec", "NARM"])
def test_a_blend_is_chosen_on_validation_stored_and_served(model, cycle):
    options = SMALL | {"epochs": 1}
    runs = {"alone": (model, options), "blend": (model, options | {"blend": "PCTM"}), "counts": ("PCTM", {})}
    alone, result, _ = (recbole_ext.train(name, cycle, run, given) for run, (name, given) in runs.items())
    blend = result["blend"]
    assert blend["valid_by_weight"]["0"] == alone["valid"]["ndcg@10"] < result["valid"]["ndcg@10"]
    assert result["valid"]["ndcg@10"] == max(blend["valid_by_weight"].values())
    assert recbole_ext.load("blend").evaluate()["test"] == result["test"]
    own, both, counted = ({x.item: x.score for x in recbole_ext.load(run).recommend(["i2", "i3"], 99)} for run in runs)
    assert both == pytest.approx({item: own[item] + blend["weight"] * counted[item] for item in own}, abs=1e-4)


def test_the_test_events_change_no_blend():
    found = []
    for last in (1, 2):
        write_sequences("toy", [[1, 2, *sequence, last] for sequence in SEQUENCES[:1] * 2 + SEQUENCES])
        found.append(recbole_ext.train("GRU4Rec", "toy", f"run{last}", {"epochs": 1, "blend": "ItemKNN"})["blend"])
    assert found[0] == found[1]


@pytest.mark.parametrize(("model", "options"), [("PCTM", {}), ("GRU4Rec", {"blend": "PCTM", "blend_weight": 50})])
def test_fit_validation_learns_from_the_validation_events_and_not_the_test_events(model, options):
    """Half of the users are tested on a transition that only validation events show, and half on one that none do."""
    start = [[10 + user % 7, 20 + user % 5] for user in range(30)]
    write_sequences(
        "toy", [[*start[user], *([1, 2, 3], [4, 1, 2], [4, 1, 2], [5, 6, 7])[user % 4]] for user in range(28)]
    )
    train = ["train", "--model", model, "--dataset", "toy", *assignments(epochs=1, topk=1, pctm_decay=0, **options)]
    plain = recx_json(*train, "--output", "run")
    assert "fit_validation True" in recx("train", "--resume", "run", "--set", "fit_validation=true").stdout
    result = json.loads(Path("run/result.json").read_text())
    assert (plain["test"]["recall@1"], result["test"]["recall@1"]) == (0, 0.5) and result["valid"] == plain["valid"]
    assert result["protocol"]["fit_validation"] and "fit_validation" not in result["valid_protocol"]
    run = recbole_ext.load("run")
    assert run.evaluate()["test"] == result["test"] and run.evaluate(valid=True)["valid"] == plain["valid"]
    assert run.recommend(["i1"], 1)[0].item == "i2"


def test_new_and_repeated_targets_are_scored_apart():
    write_sequences("toy", [[1, 1, 1, 1], [1, 2, 3, 1], [2, 1, 1, 4]])
    groups = recbole_ext.train("PCTM", "toy", "run", {"topk": 3})["test_by_repeat"]
    assert [(group["cases"], group["recall@3"]) for group in groups.values()] == [(1, 0), (2, 1)]
