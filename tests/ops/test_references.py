"""`kernels: reference` calls no compiled kernel, and gives the same results up to rounding."""

import pytest

import recbole_ext
from recbole_ext.next_item.training import sparse_table
from recbole_ext.ops.cpu.kernel import Kernel
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing.support import TINY, waves, write_samples
from tests.support import SMALL, cycles, write_sequences

WIDE = SMALL | {"epochs": 1, "train_batch_size": 400, "inner_size": 64}
RUNS = [
    ("STARRec", "cycle", WIDE | {"preset": "quick", "inner_size": 128}),
    ("M2Rec", "cycle", WIDE | {"use_text": False, "softmax_samples": 8}),
    ("SASRec", "cycle", WIDE | {"uniform_negatives": 4, "metrics": ["ItemCoverage"]}),
    ("GRU4Rec", "cycle", WIDE | {"softmax_samples": 8}),
    ("EASE", "cycle", {}),
    ("MRFF", "clicks", CLICKS | {"rounds": 1}),
    ("FedAli", "waves", TINY | {"rounds": 1}),
]


def forbid_kernels(monkeypatch):
    monkeypatch.setattr(Kernel, "__call__", lambda self, *_: pytest.fail(f"{self._function.__name__} was called"))


@pytest.mark.parametrize(("model", "dataset", "settings"), RUNS, ids=[run[0] for run in RUNS])
def test_a_run_without_kernels(model, dataset, settings, monkeypatch):
    write_sequences("cycle", cycles(items=150)), write_clicks(), write_samples(waves())
    monkeypatch.setattr(sparse_table, "_FROM_ITEMS", 1)
    fast = recbole_ext.train(model, dataset, "fast", settings)
    forbid_kernels(monkeypatch)
    plain = recbole_ext.train(model, dataset, "plain", settings | {"kernels": "reference"})
    assert (plain["history"][0]["loss"] or 0) == pytest.approx(fast["history"][0]["loss"] or 0, rel=1e-3)
    for ours, theirs in zip(plain.get("protocols", [plain]), fast.get("protocols", [fast]), strict=True):
        assert ours["test"] == pytest.approx(theirs["test"], abs=0.02)
    assert recbole_ext.load("plain").evaluate()["test"] == plain["test"]
    assert recbole_ext.load("fast").evaluate({"kernels": "reference"})["test"] == pytest.approx(fast["test"], abs=0.02)


def test_the_variable_switches_off_the_kernels_of_any_run(cycle, monkeypatch):
    recbole_ext.train("STARRec", cycle, "run", WIDE | {"preset": "quick"})
    fast = recbole_ext.load("run").recommend(["i1", "i2"], 5)
    forbid_kernels(monkeypatch)
    monkeypatch.setenv("RECX_KERNELS", "reference")
    plain = recbole_ext.load("run").recommend(["i1", "i2"], 5)
    assert [(x.item, pytest.approx(x.score, abs=1e-4)) for x in fast] == [(x.item, x.score) for x in plain]
