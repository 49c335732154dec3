import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import recbole_ext
from recbole_ext import registry
from recbole_ext.data.dataset import Split
from recbole_ext.sensing.cases import confusion, macro_f1
from recbole_ext.sensing.data.loading import load_samples
from tests.sensing.support import TINY, waves, write_samples
from tests.support import ROOT, Recorder, assignments, recx, recx_json, refused, settings_for, without_timing

NO_GLOBAL = {"FedPer", "FedProto", "FedPAC", "LocalOnly"}
LEARNS = TINY | {"rounds": 4, "local_epochs": 2, "learning_rate": 0.01, "valid_share": 0.3}


def train(folder="run", model="FedAli", **settings):
    return recbole_ext.train(model, "waves", folder, LEARNS | settings)


@pytest.mark.slow
@pytest.mark.parametrize("model", [entry.name for entry in registry.SENSING_MODELS if entry.learns])
def test_every_strategy_learns_resumes_exactly_and_scores_again(model):
    whole = train("whole", model)
    assert whole["test"]["personalization"] > 90 and ("global" in whole["test"]) == (model not in NO_GLOBAL)
    train("cut", model, rounds=2)
    shutil.rmtree("dataset_atomic")
    assert without_timing(recbole_ext.resume("cut", {"rounds": 4})) == without_timing(whole)
    assert recx_json("evaluate", "cut")["test"] == whole["test"]
    assert recx_json("evaluate", "cut", "--valid")["valid"] == whole["valid"]


def test_the_scores_follow_from_each_clients_confusion_matrices():
    result = train(rounds=1, local_epochs=1, learning_rate=0.001, holdout_positions="leg")
    matrices, classes = {}, ["sit", "'=walk", "run"]
    for row in csv.DictReader(Path("run/confusion.csv").read_text().splitlines()):
        matrix = matrices.setdefault(row["score"], {}).setdefault(row["client"], np.zeros((3, 3), int))
        matrix[classes.index(row["truth"]), classes.index(row["prediction"])] = row["count"]
    counts = result["counts"]
    assert list(matrices["unseen_global"]) == ["1/leg", "2/leg", "3/leg"]
    assert {matrix.sum() for matrix in matrices["generalization"].values()} == {counts["test_cases"]}
    assert {matrix.sum() for matrix in matrices["unseen_generalization"].values()} == {counts["unseen_cases"]}
    for score, by_client in matrices.items():
        stack = np.stack(list(by_client.values()))
        expected = macro_f1(stack.sum(0)) if "global" in score else macro_f1(stack).mean()
        assert result["test"][score] == pytest.approx(expected, abs=0.006) and expected < 100
        assert result["test_confusion"][score] == stack.sum(0).tolist()
        right = 100 * np.trace(stack, axis1=1, axis2=2) / stack.sum((1, 2))  # The clients are equally large.
        assert result["test_accuracy"][score] == pytest.approx(right.mean(), abs=0.006)
        assert result["test_worst_tenth"][score] == pytest.approx(macro_f1(stack).min(), abs=0.006)
    assert not any("unseen" in name for name in result["valid"])
    assert result["test"]["mean"] == pytest.approx(
        (result["test"]["personalization"] + result["test"]["generalization"]) / 2, abs=0.011
    )


@pytest.mark.slow
def test_test_samples_never_change_the_training_or_the_round_kept():
    before, arrays = train("before"), waves()
    tested = load_samples(settings_for("waves", "FedAli", **LEARNS)).parts == Split.TEST
    arrays["x"][tested] = np.roll(arrays["x"][tested], 1, axis=2)  # Each now looks like another class.
    write_samples(arrays)
    after = train("after")
    assert without_timing(after)["history"] == without_timing(before)["history"]
    assert after["best_step"] == before["best_step"] and after["test"]["global"] < 50


@pytest.mark.slow
def test_pretraining_lowers_its_loss_and_is_not_repeated():
    progress, options = Recorder(), {"pretrain_epochs": 3, "pretrain_learning_rate": 0.003, "rounds": 2}
    whole = recbole_ext.train("FedAli", "waves", "whole", LEARNS | options, progress=progress)
    losses = [float(note.split()[-1]) for note in progress.notes if note.startswith("Pre-training")]
    assert len(losses) == 3 and losses[2] < losses[0]
    assert whole["history"][0]["loss"] != train("plain", rounds=1)["history"][0]["loss"]
    for name in ("result.json", "last.safetensors"):
        Path("whole", name).unlink()
    assert without_timing(recbole_ext.resume("whole", progress=(again := Recorder()))) == without_timing(whole)
    assert not any(note.startswith("Pre-training") for note in again.notes)


@pytest.mark.slow
def test_predictions_ignore_order_and_come_from_the_model_asked_for():
    write_samples(arrays := waves() | {"rate": np.array(50.0)})
    result = train()
    run, order = recbole_ext.load("run"), np.random.default_rng(0).permutation(216)
    labels, chances = zip(*run.predict(arrays["x"]), strict=True)
    assert (np.array(labels) == arrays["classes"][arrays["y"]]).mean() > 0.9
    assert [one.probability for one in run.predict(arrays["x"][order])] == pytest.approx(np.array(chances)[order], 1e-5)
    assert run.predict(arrays["x"][7:8])[0].probability == pytest.approx(chances[7], 1e-5)
    assert run.predict(arrays["x"][7:8], "2/leg")[0].probability != pytest.approx(chances[7], 1e-5)
    assert recx_json("evaluate", "run", "--set", "score_matching=sinkhorn")["test"] == result["test_sinkhorn"]
    tested = load_samples(settings_for("waves", "FedAli", **LEARNS)).parts == Split.TEST
    predicted = [run.classes.index(label) for label in np.array(labels)[tested]]
    assert confusion(arrays["y"][tested], np.array(predicted), 3).tolist() == result["test_confusion"]["global"]

    np.save("new.npy", arrays["x"][:3])
    assert [row["label"] for row in recx_json("predict", "run", "new.npy")] == list(labels[:3])
    np.savetxt("new.csv", arrays["x"][12:14].reshape(-1, 6), delimiter=";", header="ax;ay;az;gx;gy;gz", comments="")
    assert [row["label"] for row in recx_json("predict", "run", "new.csv")] == list(labels[12:14])
    np.savez("slow.npz", x=arrays["x"], rate=25)
    assert "has the rate 25" in refused("mismatch", "predict", "run", "slow.npz")
    np.save("wrong.npy", np.zeros((2, 5, 6)))
    assert "takes (N, 32, 6)" in refused("mismatch", "predict", "run", "wrong.npy")
    assert "no client '9'" in refused("unsupported", "predict", "run", "new.npy", "--client", 9)
    assert "recx predict" in refused("unsupported", "recommend", "run", "--all-users")


@pytest.mark.slow
def test_digits_need_no_files_and_a_private_model_needs_a_client():
    shown = recx("train", "--model", "fedper", "--dataset", "digits", "--output", "run", *assignments(**TINY)).stdout
    assert "personalization" in shown and "Dirichlet(0.1)" in shown
    Path("new").mkdir()
    Image.new("RGB", (20, 20), "white").save("new/blank.png")
    assert "no global model" in refused("unsupported", "predict", "run", "new")
    [row] = recx_json("predict", "run", "new", "--client", 3)
    assert row["sample"] == "blank.png" and row["label"] in list("0123456789")


def test_a_stored_run_of_format_1_scores_the_same_and_goes_on():
    shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "FedAli", "old")
    stored = json.loads(Path("old/result.json").read_text())
    assert recbole_ext.load("old").evaluate()["test"] == stored["test"]
    assert recbole_ext.resume("old", {"rounds": 3})["history"][:2] == stored["history"]
