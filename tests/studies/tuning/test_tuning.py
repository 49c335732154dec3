import errno
import json
import os
from pathlib import Path

import pytest

from recbole_ext import registry
from recbole_ext.next_item import job
from recbole_ext.studies.tuning import search as tuning
from recbole_ext.studies.tuning.spaces import search_space
from recbole_ext.tasks import resolve, schema_of
from tests.sensing.support import TINY, waves, write_samples
from tests.support import ROOT, SMALL, Recorder, assignments, cycles, recx, recx_json, refused, write_sequences

FLAGS = ["--model", "GRU4Rec", "--dataset", "cycle", "--output", "t", *assignments(**SMALL, epochs=5)]


@pytest.mark.slow
def test_a_search_prunes_resumes_never_tests_and_writes_settings_that_repeat_its_best(cycle, monkeypatch):
    Path("space.yaml").write_text("learning_rate: {low: 1e-5, high: 0.05, log: true}")

    def interrupt(self, entry):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(job, "evaluate", None)
        first = recx_json("tune", *FLAGS, "--space", "space.yaml", "--trials", 3)
        with monkeypatch.context() as more:
            more.setattr(tuning._Watcher, "step", interrupt)
            recx("tune", *FLAGS, "--space", "space.yaml", status=130)
        found = recx_json("tune", *FLAGS, "--space", "space.yaml", "--trials", 9)
    assert found["trials"][:3] == first["trials"] and len(found["trials"]) == 9
    assert {trial["state"] for trial in found["trials"]} == {"complete", "pruned"}
    assert found["best"]["valid"] > found["trials"][0]["valid"]
    assert recx_json("train", "--config", "t/best.yaml")["valid"]["ndcg@10"] == found["best"]["valid"]
    refused("stale", "tune", *FLAGS, "--space", "space.yaml", "--seed", 1, what="seed")
    write_sequences(cycle, cycles(seed=1))
    assert "another version of the data" in refused("stale", "tune", *FLAGS, "--space", "space.yaml")


@pytest.mark.slow
def test_a_federated_search_starts_from_the_defaults_and_leaves_given_settings_alone():
    write_samples(waves())
    found = recx_json(
        "tune", "--model", "FedAli", "--dataset", "waves", "--trials", 2, *assignments(**TINY, valid_share=0.3)
    )
    assert found["trials"][0]["settings"] == {
        "learning_rate": 0.01,
        "local_learning_rate": 0.05,
        "dropout_prob": 0.1,
        "alp_beta": 0.2,
        "prototype_decay": 0.95,
    }


@pytest.mark.parametrize(
    "entry", [entry for entry in registry.ALL_MODELS if entry.name != "Pop"], ids=lambda entry: entry.name
)
def test_every_model_has_a_space(entry):
    layers = [{"model": entry.name, "dataset": "any"}]
    space = search_space(settings := resolve(layers, Recorder()), layers, None)
    assert space and ("learning_rate" in space) != entry.counting
    assert not [key for key in space if schema_of(entry.name).obstacles(key, settings)]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("mask_seen: [true, false]", "cannot be searched"),
        ("learning_rat: [1]", "Did you mean learning_rate"),
        ("learning_rate: {low: 2, high: 1}", "should be a list of choices"),
        ("learning_rate: [-1, 1]", "learning_rate is -1"),
    ],
)
def test_a_bad_space_is_refused(space, message, cycle):
    Path("space.yaml").write_text(space)
    assert message in refused("bad_setting", "tune", *FLAGS, "--space", "space.yaml") and not Path("t").exists()


def search(trials, *flags, status=0):
    return recx("tune", *FLAGS, "--set", "epochs=1", "--trials", trials, *flags, "--json", status=status)


def test_a_search_goes_on_after_a_stale_lock_or_a_torn_journal(cycle):
    Path("t").mkdir(), Path("t/.tuning.json.1.partial").touch()
    first, journal = json.loads(search(1).stdout)["trials"], Path("t/trials.log")
    Path("t/trials.log.lock").symlink_to(journal)
    journal.write_bytes(journal.read_bytes()[:-25])
    again = search(2)
    trials = json.loads(again.stdout)["trials"]
    assert "trials.log was cut short" in again.stderr and len(trials) == 2 and trials[:1] == first
    journal.write_bytes(damaged := journal.read_bytes().replace(b"}\n", b"\n", 1))
    assert "trials.log is damaged" in search(3, status=2).stderr and journal.read_bytes() == damaged


@pytest.mark.parametrize("name", ["trials.log", "last.safetensors"])
def test_a_full_disk_costs_no_trial(cycle, name, monkeypatch):
    def fsync(descriptor):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in Path("t").rglob(f"*{name}*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    search(1)
    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fsync)
        assert f"{name}: No space left" in search(2, status=1).stderr
    assert [trial["state"] for trial in json.loads(search(2).stdout)["trials"]] == ["complete"] * 2


@pytest.mark.parametrize(
    ("space", "count"),
    [
        ("learning_rate: [0.0003, 0.001, 0.003, 0.01]", 4),
        ("learning_rate: {low: 0.1, high: 0.101}\nnum_layers: {low: 1, high: 2}", 4),
        ("dropout_prob: {low: 0.1, high: 0.3, step: 0.1}", 3),
    ],
)
def test_no_settings_are_trained_twice_and_the_search_ends_with_its_space(cycle, space, count):
    Path("space.yaml").write_text(space)
    search(2, "--space", "space.yaml")
    found = search(9, "--space", "space.yaml")
    settings = [str(trial["settings"]) for trial in json.loads(found.stdout)["trials"]]
    assert len(settings) == len(set(settings)) == count and "Every setting in the space" in found.stderr


@pytest.mark.slow
def test_a_search_has_a_report_even_from_the_first_release():
    folder = ROOT / "tests" / "stored" / "format-1" / "tuning"
    found = recx_json("report", folder, "--output", "page.html", "--figures", "figures")
    assert (
        "0.7577" in Path("page.html").read_text() and "figures/search-scores-by-learning-rate.pdf" in found["figures"]
    )
    assert len(recx("report", folder, "--table", "trials", "--format", "csv").stdout.splitlines()) == 4
