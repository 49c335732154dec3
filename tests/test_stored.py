"""Folders as released formats wrote them. Never regenerate these: they must keep opening as they are."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import recbole_ext
from recbole_ext.config.settings import Pinned
from recbole_ext.runs.migrate import migrate
from recbole_ext.tasks import resolve, restore
from tests.support import ROOT, Recorder, assignments, recx, recx_json, refused

FIRST, SECOND = (ROOT / "tests" / "stored" / name for name in ("format-1", "format-1-55f45b3"))
SCORES = json.loads((FIRST / "scores.json").read_text())
ANSWERS = json.loads((SECOND / "answers.json").read_text())
TUNED = ["--model", "GRU4Rec", "--dataset", "log", *assignments(epochs=2, embedding_size=4, hidden_size=4)]


def copy(folder):
    return Path(shutil.copytree(folder, folder.name))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.fixture
def own_class(module):
    module((SECOND / "mine.py").read_text())
    return "mine:Last"


@pytest.mark.parametrize("model", SCORES)
def test_a_run_of_the_first_release_scores_recommends_and_resumes(model):
    before, stored = contents(folder := copy(FIRST / model)), result_in(folder)
    run = recbole_ext.load(folder, progress=(progress := Recorder()))
    assert run.evaluate()["test"] == pytest.approx(stored["test"], abs=1e-5)
    [(_, listed)] = run.recommend_users(["0"], k=3, keep_seen=False)
    assert {entry.item: entry.score for entry in listed} == pytest.approx(SCORES[model], abs=1e-3)
    assert contents(folder) == before and not progress.warnings
    longer = recbole_ext.resume(folder, {"rounds" if model == "MRFF" else "epochs": 2})["history"]
    assert len(longer) == 2 and longer[0] == stored["history"][0]


@pytest.mark.parametrize("name", ["blend", "warm", "interrupted", "PCTM", "Pop", "own", "MRFF"])
def test_a_run_of_the_second_release_gives_its_scores_and_lists(name, own_class):
    before, progress = contents(folder := copy(SECOND / name)), Recorder()
    run = recbole_ext.load(folder, model=own_class, progress=progress)
    assert run.evaluate()["test"] == pytest.approx(ANSWERS[name]["test"], abs=1e-5)
    for user, listed in run.recommend_users(["u0", "u7"], k=3, keep_seen=False):
        assert {entry.item: entry.score for entry in listed} == pytest.approx(ANSWERS[name]["lists"][user], abs=1e-3)
    assert contents(folder) == before and len(progress.warnings) == (name == "interrupted")


@pytest.mark.parametrize(("name", "client"), [("FedAli", None), ("personalized", "c")])
def test_a_sensing_run_gives_its_scores_and_reads_a_recording_by_its_plan(name, client):
    run = recbole_ext.load(copy(SECOND / name))
    assert run.evaluate()["test"] == pytest.approx(ANSWERS[name]["test"])
    found = [prediction for _, prediction in run.predict_file(SECOND / "wearer.csv", client)][::6]
    assert found == [(label, pytest.approx(probability, abs=1e-3)) for label, probability in ANSWERS[name]["labels"]]


def test_a_sensing_run_is_personalized():
    recbole_ext.load(copy(SECOND / "FedAli")).personalize(SECOND / "wearer.csv", "c", "new", epochs=2)
    assert recbole_ext.load("new").clients == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["blend", "warm", "Pop", "own", "MRFF", "FedAli"])
def test_a_run_of_the_second_release_trains_longer(name, own_class):
    history = result_in(folder := copy(SECOND / name))["history"]
    steps = {"rounds" if name in ("MRFF", "FedAli") else "epochs": len(history) + 1}
    longer = recbole_ext.resume(folder, steps | ({"model": own_class} if name == "own" else {}))
    assert [entry["loss"] for entry in longer["history"][:-1]] == [entry["loss"] for entry in history]
    assert recbole_ext.load(folder).evaluate()["test"] == longer["test"]


def test_an_interrupted_run_ends_as_it_would_have():
    history = recbole_ext.resume(copy(SECOND / "interrupted"))["history"]
    assert [entry["loss"] for entry in history] == pytest.approx(ANSWERS["interrupted"]["losses"], rel=1e-5)


@pytest.mark.parametrize(
    ("run", "dataset"), [(FIRST / "STARRec", "log"), (SECOND / "blend", "later"), (SECOND / "warm", "later")]
)
def test_a_new_run_starts_from_a_stored_one(run, dataset):
    before, command = contents(folder := copy(run)), ["train", "--dataset", dataset, "--data-path", run.parent]
    result = recx_json(*command, "--from", folder, "--set", "epochs=2")
    assert contents(folder) == before and result["protocol"]["split"] == "leave-one-out"
    if run.name == "blend":  # That is how the stored run `warm` was made.
        assert result["test"] == pytest.approx(ANSWERS["warm"]["test"], abs=1e-5)


def test_stored_data_sets_load():
    for root, dataset, run in ((FIRST, "log", "STARRec"), (SECOND, "log", "blend"), (SECOND, "wrist", "FedAli")):
        counts = recx_json("data", "show", dataset, "--data-path", root)["counts"]
        assert counts.items() >= result_in(root / run)["counts"].items()


@pytest.mark.slow
@pytest.mark.parametrize("root", [FIRST, SECOND])
def test_a_stored_study_is_compared_reported_and_extended(root):
    copy(root / "study")
    [stored], [found] = (
        comparison["comparisons"]
        for comparison in (json.loads((root / "comparison.json").read_text()), recx_json("compare", "study"))
    )
    for key in ("difference", "interval", "p_value"):
        assert found[key] == pytest.approx(stored[key])
    assert "GRU4Rec" in recx("report", "study", "--format", "markdown").stdout
    command = ["study", root / "study.yaml", "--output", "study", "--data-path", root]
    assert recx_json(*command)["trained"] == 0
    extended = recx_json(*command, "--seed", 3, "--variant", "GRU4Rec")
    assert extended["trained"] == 1 and extended["variants"][1]["seeds"] == [1, 2, 3]


@pytest.mark.slow
def test_a_study_keeps_the_preset_that_it_began_with():
    command = ["study", FIRST / "preset-study.yaml", "--output", copy(FIRST / "preset-study"), "--data-path", FIRST]
    assert recx_json(*command)["trained"] == 0
    assert recx_json(*command, "--seed", 2, "--seed", 3, "--shard", "1/2")["trained"] == 1
    old, new = (
        yaml.safe_load(Path(f"preset-study/runs/shop/sasrec/seed-{n}/settings.yaml").read_text()) for n in (1, 2)
    )
    assert {key for key in old if old[key] != new[key]} == {"seed", "data_path"}
    assert new["blend"] is None


def test_a_search_of_the_first_release_goes_on():
    """It has three finished trials, and one that was interrupted and does not count."""
    trials = recx_json("tune", *TUNED, "--data-path", FIRST, "--output", copy(FIRST / "tuning"), "--trials", 4)[
        "trials"
    ]
    assert [trial["valid"] for trial in trials[:3]] == [0.752223, 0.602191, 0.757701] and len(trials) == 4
    assert recx_json("train", "--config", FIRST / "tuning" / "best.yaml", "--dry-run")["learning_rate"] == 0.00031


def test_a_search_of_the_second_release_goes_on():
    command = ["tune", *TUNED, "--preset", "quick", "--data-path", SECOND, "--output", copy(SECOND / "tuning")]
    trials = recx_json(*command, "--trials", 4)["trials"]
    assert [trial["valid"] for trial in trials[:3]] == ANSWERS["tuning"] and len(trials) == 4
    best = recx_json("train", "--config", SECOND / "tuning" / "best.yaml", "--dry-run")
    assert best.items() >= trials[1]["settings"].items()


@pytest.mark.slow
def test_a_sensing_search_of_the_second_release_keeps_its_network_and_its_space():
    command = ["tune", "--model", "FedAvg", "--dataset", "digits", *assignments(rounds=1, n_clients=3, hidden_size=8)]
    found = recx_json(*command, "--output", copy(SECOND / "sensing-tuning"), "--trials", 2)
    assert [[*trial["settings"]] for trial in found["trials"]] == [
        ["learning_rate", "dropout_prob", "local_epochs"]
    ] * 2
    for best in (found["file"], SECOND / "sensing-tuning" / "best.yaml"):
        settings = recx_json("train", "--config", best, "--dry-run")
        assert (settings["network"], settings["server_adam"], settings["rounds"]) == ("transformer", False, 1)


@pytest.mark.slow
def test_a_private_run_of_the_first_release_has_no_guarantee_even_after_more_rounds():
    folder = copy(FIRST / "private")
    assert result_in(folder)["privacy"]["epsilon"] > 0
    for command in (["evaluate"], ["recommend", "--user", "u0", "--keep-seen"], ["train", "--resume"]):
        assert "no privacy guarantee" in " ".join(recx(*command, folder).output.split())
    resumed = recbole_ext.resume(folder, {"rounds": 3})
    assert resumed["privacy"]["epsilon"] is None and len(resumed["history"]) == 3 and resumed["warnings"]


def test_masked_repeats_that_the_first_release_did_not_count_as_misses_are_reported():
    folder = copy(FIRST / "repeats")
    assert "too high" in " ".join(recx("train", "--resume", folder).output.split())
    assert recbole_ext.load(folder).evaluate()["test"]["recall@10"] < result_in(folder)["test"]["recall@10"]


def released_defaults(root):
    """Each model's settings as that release resolved them, without a preset and with each."""
    record = json.loads((root / "defaults.json").read_text())
    for entry in record.values():
        shared = {key: x for key, x in record[entry["like"]]["own"].items() if key not in entry["without"]}
        for preset in ({}, *entry.get("presets", {}).values()):
            yield {key: x for key, x in (shared | entry["own"] | preset).items() if key != "preset_version"}


@pytest.mark.slow
@pytest.mark.parametrize("root", [FIRST, SECOND])
def test_a_stored_study_trains_every_model_as_its_stored_runs_were_trained(root):
    """This fails if a default changes, or a setting is added, and properties/format-1.yaml does not say so."""
    path = root / "tuning" / "tuning.json"
    pins = [Pinned(**layer) for layer in migrate(path, json.loads(path.read_text()))["defaults"]]
    for released in released_defaults(root):
        named = {key: released[key] for key in ("model", "dataset", "preset") if key in released}
        new_run, stored_run = resolve([*pins, named]), migrate(Path("settings.yaml"), released)
        assert {key: new_run[key] for key in released if key in new_run} == {
            key: value for key, value in restore(stored_run).items() if key in released and key in new_run
        }, named
        assert new_run.keys() - {"data_path"} <= stored_run.keys(), named


def test_that_report_comes_only_with_a_masked_protocol():
    command = ["compare", FIRST / "STARRec", FIRST / "STARRec"]
    assert "too high" not in recx(*command).stderr and "too high" in recx(*command, "--protocol", "full_masked").stderr


def test_a_read_only_run_goes_on_in_a_copy():
    before = contents(folder := copy(SECOND / "interrupted"))
    for path in (*before, folder):
        path.chmod(0o555)
    history = recx_json("train", "--resume", folder, "--output", "mine")["history"]
    assert [entry["loss"] for entry in history] == pytest.approx(ANSWERS["interrupted"]["losses"], rel=1e-5)
    assert contents(folder) == before and all(path.stat().st_mode & 0o200 for path in contents(Path("mine")))
    refused("bad_output", "train", "--resume", folder, "--output", "mine")
