"""A result is tied to the data, the settings and the source that made it."""

import shutil
import sys
from pathlib import Path

import pytest

import recbole_ext
from recbole_ext.next_item.task import NextItemTask
from recbole_ext.studies.plan import plan
from tests.support import SMALL, Recorder, assignments, cycles, recx, recx_json, refused, write_sequences

MODEL = """
from recbole_ext import PackedRecommender

class Base(PackedRecommender):
    defaults = {"hidden_size": 8}

    def encode(self, batch):
        from own_signs import SIGN
        return SIGN * self.embed(batch.items)[batch.at]
"""


@pytest.fixture
def own_model(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_model.py").write_text("import own_base\nclass Mine(own_base.Base): pass\n")
    Path("own_base.py").write_text(MODEL)
    Path("own_signs.py").write_text("SIGN = 1\n")
    yield "own_model:Mine"
    for name in ("own_model", "own_base", "own_signs"):
        sys.modules.pop(name, None)


def trained_study(model, seeds):
    """Trains in this process, which is quicker than the command."""
    Path("s.yaml").write_text(f"datasets: [cycle]\nseeds: {seeds}\nsettings: {{epochs: 1}}\nvariants: ['{model}']")
    folder, jobs = plan("s.yaml", Path("st"), [], {}, Recorder())
    folder.save()
    for job in jobs:
        if not job.folder.exists():
            recbole_ext.train(model, "cycle", job.folder, {"epochs": 1, "seed": job.settings["seed"]})
    return [job.folder for job in jobs]


def study(*flags, status=0):
    before = {path: path.read_bytes() for path in Path("st").rglob("*.*") if path.is_file()}
    result = recx("study", "s.yaml", "--output", "st", *flags, status=status)
    assert not status or before == {path: path.read_bytes() for path in Path("st").rglob("*.*") if path.is_file()}
    return result.stderr


def change_times():
    path = Path("dataset_atomic/cycle/cycle.inter")
    path.write_text(path.read_text().replace("\t10", "\t20"))


def test_a_study_refuses_other_data_and_loads_it_only_if_its_files_changed(cycle, monkeypatch):
    trained_study("Pop", [1, 2])
    loads, load = [], NextItemTask.load_data
    monkeypatch.setattr(NextItemTask, "load_data", lambda _, *arguments: loads.append(1) or load(*arguments))
    assert not study("--dry-run") and not loads
    path = Path("dataset_atomic/cycle/cycle.inter")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert not study("--dry-run") and len(loads) == 1
    assert "has learning_rate" in study("--seed", 3, "--set", "learning_rate=0.5", status=2)
    change_times()
    assert "cycle has changed since" in (message := study("--seed", 3, status=2)) and "in seconds" in message
    write_sequences(cycle, cycles(seed=1))
    assert "cycle has changed since" in study(status=2) and "has changed" in study("--dry-run", status=2)
    shutil.rmtree("dataset_atomic")
    assert "not checked against data sets that are not here: cycle" in study("--dry-run")


def test_runs_of_other_times_are_never_pooled_and_are_compared_with_a_warning(cycle):
    trained_study("Pop", [1])
    change_times()
    runs = trained_study("Pop", [1, 2])
    assert "differ in their data (seconds)" in refused("mismatch", "compare", "st")
    assert "differ in their data (seconds)" in recx("compare", *runs).stderr


@pytest.mark.slow
def test_an_edited_class_is_reported_and_never_pooled_resumed_or_searched_further(cycle, own_model):
    [run] = trained_study(own_model, [1])
    search = ["tune", "--model", own_model, "--dataset", cycle, "--set", "epochs=1", "--trials", 1]
    recx(*search)
    assert not recx("evaluate", run).stderr and not study("--dry-run")

    Path("own_signs.py").write_text("SIGN = -1\n")
    said = f"The source of {own_model} (own_signs.py) has changed"
    for command in (["evaluate", run], ["recommend", run, "--user", "u1"], ["compare", run, run]):
        assert said in recx(*command).stderr
    assert said in recx("train", "--resume", run).stderr
    assert said in refused("stale", "train", "--resume", run, "--set", "epochs=2")
    assert said in study("--seed", 2, status=2) and said in refused("stale", *search)
    trained_study(own_model, [1, 2])
    assert "differ in the source" in refused("mismatch", "compare", "st")


def test_a_class_that_failed_before_its_first_checkpoint_may_be_corrected(cycle, own_model):
    Path("own_signs.py").write_text("raise KeyboardInterrupt\n")
    recx("train", "--model", own_model, "--dataset", cycle, "--set", "epochs=1", "--output", "run", status=130)
    Path("own_signs.py").write_text("SIGN = 1\n")
    recx("train", "--resume", "run")
    assert not recx("evaluate", "run").stderr


def test_a_search_refuses_other_times(cycle):
    search = ["tune", "--model", "GRU4Rec", "--dataset", cycle, *assignments(**SMALL, epochs=1), "--trials", 1]
    recx_json(*search)
    change_times()
    refused("stale", *search, what="version of the data (seconds)")
