from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import recbole_ext
from recbole_ext import machine, registry
from recbole_ext.errors import OutOfMemory
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.runs import environment
from scripts.benchmarks.synthetic import planted_groups, write_log
from tests.sensing.support import waves, write_samples
from tests.support import CPU, SMALL, cycles, in_memory, settings_for

LIMIT = 2**26


@pytest.fixture
def data(cycle, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: LIMIT)
    write_log(Path("dataset_atomic/clicks"), planted_groups(200, events=12), "label")
    write_samples(waves())


@pytest.mark.parametrize(
    ("model", "dataset", "settings", "cause"),
    [
        ("STARRec", "cycle", {"hidden_size": 10**6}, "the weights"),
        ("STARRec", "cycle", {"n_layers": 10**6}, "the weights"),
        ("STARRec", "cycle", {"n_experts": 1000}, "the weights"),
        ("Mamba4Rec", "cycle", {"d_state": 10**6}, "the weights"),
        ("SASRec", "cycle", {"MAX_ITEM_LIST_LENGTH": 100_000}, "the weights"),
        ("NARM", "cycle", {"hidden_size": 10**4}, "the weights"),
        ("MRFF", "clicks", {"n_groups": 10**6}, "the weights"),
        ("MRFF", "clicks", {"ffn_size": 4000}, "the private weights of 200 clients"),
        ("FedAvg", "waves", {"n_layers": 10**6}, "the weights"),
        ("FedAli", "waves", {"prototypes": 65_536}, "the weights"),
    ],
)
def test_settings_that_cannot_fit_are_refused(data, model, dataset, settings, cause):
    with pytest.raises(OutOfMemory, match=f"need at least .* for {cause}.* Lower .*{next(iter(settings))} "):
        recbole_ext.train(model, dataset, "run", settings)
    assert not Path("run").exists()


def test_a_long_window_costs_nothing_on_short_histories(data):
    assert recbole_ext.train("SASRec", "cycle", "run", SMALL | {"MAX_ITEM_LIST_LENGTH": 4000, "epochs": 1})["test"]


def test_depth_is_extrapolated_exactly(monkeypatch):
    settings, data = settings_for(**SMALL, n_layers=40), in_memory(cycles())

    def build(chosen, device):
        return build_model(chosen, data, device)

    need = 4 * sum(weight.nbytes for weight in build(settings, CPU).parameters())
    monkeypatch.setattr(machine, "memory_limit", lambda: need)
    environment.check_weights(build, 4, settings, CPU)
    monkeypatch.setattr(machine, "memory_limit", lambda: need - 1)
    with pytest.raises(OutOfMemory, match="n_layers"):
        environment.check_weights(build, 4, settings, CPU)


@pytest.mark.parametrize("entry", registry.MODELS[:-1] + registry.RECBOLE_MODELS, ids=lambda entry: entry.name)
def test_every_models_weights_can_be_counted(entry, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 1)
    settings, data = settings_for(model=entry.name, train_batch_size=9999), in_memory(cycles(), domains=True)
    columns = data.item_columns | {"class": np.ones(data.n_items, int)}
    data = replace(data, item_columns=columns, column_tokens={"class": ["", "a"]})
    with pytest.raises(environment.OutOfMemory):
        environment.check_weights(lambda chosen, device: build_model(chosen, data, device), 1, settings, CPU)


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_failed_allocation_is_a_refusal_that_loses_no_checkpoint(cycle, monkeypatch, epoch):
    train_epoch = Trainer.train_epoch
    monkeypatch.setattr(
        Trainer,
        "train_epoch",
        lambda self, now, *more: torch.empty(2**58) if now == epoch else train_epoch(self, now, *more),
    )
    with pytest.raises(OutOfMemory, match=r"more memory .* Lower "):
        recbole_ext.train("SASRec", cycle, "run", SMALL | {"epochs": 2})
    assert Path("run").exists() == Path("run/last.safetensors").exists() == (epoch == 2)


def test_limits_of_control_groups(tmp_path):
    files = {"a/b/memory.max": "max", "a/memory.max": "5", "memory/c/memory.limit_in_bytes": "7"}
    for name, text in (files | {"own": "4:memory:/c\n3:cpu:/\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sorted(machine._cgroup_limits(tmp_path / "own", tmp_path)) == [5, 7]
