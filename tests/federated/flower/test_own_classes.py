"""A user's own strategy, network and click model, as docs/own-federated.md has them."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import recbole_ext
from recbole_ext.errors import Mismatch
from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.grid import AT_SITES
from tests.federated.flower.support import CLICKS, UNSEEDED, assert_same_weights, write_sensing_sites
from tests.sensing.support import TINY, waves
from tests.support import ROOT, recx, recx_json, refused, settings_for, without_timing

SOURCE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "own-federated.md").read_text(), re.DOTALL))
SENSING = TINY | {"valid_share": 0.3}
OWN = {
    "a strategy and a network": ("mine:FedBN", "waves", SENSING | {"network": "mine:Small", "filters": 6}),
    "a strategy with sums": ("mine:Balanced", "waves", SENSING),
    "a network under FedAli": ("FedAli", "waves", SENSING | {"network": "mine:Small"}),
    "a click model": ("mine:FedGRU", "clicks", {key: CLICKS[key] for key in CLICKS if key != "ffn_size"}),
}


@pytest.fixture(autouse=True)
def mine(module, monkeypatch):
    module(SOURCE)
    monkeypatch.setattr("recbole_ext.ctr.scores._RESAMPLES", 3)
    return module


def forget():
    """As on another user's machine."""
    shutil.rmtree("recx-home/trusted-models")
    del sys.modules["mine"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", OWN)
def test_it_trains_resumes_runs_on_flower_and_is_exported(kind, grid):
    model, dataset, options = OWN[kind]
    whole = recbole_ext.train(model, dataset, "whole", options | {"rounds": 3})
    recbole_ext.train(model, dataset, "cut", options | {"rounds": 2})
    assert without_timing(recbole_ext.resume("cut", {"rounds": 3})) == without_timing(whole)
    assert recx_json("evaluate", "cut")["test"] == whole["test"]
    recbole_ext.train(model, dataset, "flower", options | {"rounds": 3, "engine": "flower", "flower_sites": 3})
    assert_same_weights("flower", "whole")
    assert recbole_ext.load("whole").export("out", client="3" if dataset == "clicks" else "1/arm")["onnx"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", list(OWN)[2:])
def test_it_is_tuned_in_a_study_which_an_edit_makes_stale(kind, mine):
    model, dataset, options = OWN[kind]
    own = {key: value for key, value in options.items() if key != "network"} | {"rounds": 1}
    variants = {"built in": {"model": "FedAvg" if dataset == "waves" else "FedSASRec"}}
    variants["own"] = {"model": model} | {key: options[key] for key in options.keys() & {"network"}}
    Path("s.yaml").write_text(json.dumps({"datasets": [dataset], "settings": own, "variants": variants, "tune": 1}))
    found = recx_json("study", "s.yaml")
    assert [row["name"] for row in found["variants"]][:2] == ["built in", "own"]
    assert ("filters" in Path(f"studies/s/tuning/{dataset}/own/best.yaml").read_text()) == (dataset == "waves")
    mine(SOURCE + "\nEDITED = True\n")
    assert re.search(
        r"The source of mine:(Small|FedGRU) \(mine.py\) has changed", recx("study", "s.yaml", status=2).stderr
    )
    forget()
    assert "own" in recx("report", "studies/s", "--format", "markdown").stdout and "mine" not in sys.modules


def test_an_edit_stops_a_resume_and_another_user_must_allow_each_class(mine):
    model, dataset, options = OWN["a strategy and a network"]
    recbole_ext.train(model, dataset, "run", options)
    mine(SOURCE + "\nEDITED = True\n")
    assert "mine:FedBN (mine.py) and mine:Small" in refused("stale", "train", "--resume", "run", "--set", "rounds=3")
    forget()
    np.save("x.npy", waves()["x"][:2])
    command = "predict", "run", "x.npy", "--client", "1/arm"
    assert "--model mine:FedBN" in refused("bad_model", *command) and "mine" not in sys.modules
    assert "--network mine:Small" in refused("bad_model", *command, "--model", model)
    assert len(recx_json(*command, "--network", "mine:Small")) == 2


def test_fedbn_keeps_its_normalisation_on_the_clients_and_a_click_model_its_private_module():
    for kind, part in (
        ("a strategy and a network", "encoder.layers.1.running_mean"),
        ("a click model", "adapter.weight"),
    ):
        model, dataset, options = OWN[kind]
        recbole_ext.train(model, dataset, dataset, options)
        stored = safetensors.torch.load_file(f"{dataset}/best.safetensors")
        assert f"server/{part}" not in stored and (stored[f"clients/{part}"][0] != stored[f"clients/{part}"][1]).any()


def test_a_real_site_runs_only_a_class_that_its_user_has_allowed_and_in_the_coordinators_version(
    grid, capsys, monkeypatch
):
    write_sensing_sites(load_samples(settings_for("waves", "FedAvg", **TINY | UNSEEDED)).training_rows())
    grid.add("a"), grid.add("b")
    for number, (change, message) in enumerate(
        [({"network": "os:PathLike"}, "allow that with --network"), ({}, "different versions")]
    ):
        with monkeypatch.context() as patch, pytest.raises(Mismatch, match="cannot take part"):
            patch.setattr("recbole_ext.federated.flower.server._KEPT_BACK", change)
            patch.setattr("recbole_ext.federated.flower.site.source_digests", lambda classes: {"mine.py": "other"})
            recbole_ext.train("mine:Balanced", "agreed", f"run-{number}", TINY | UNSEEDED | AT_SITES)
        assert message in capsys.readouterr().err
    assert recbole_ext.train("mine:Balanced", "agreed", "run", TINY | UNSEEDED | AT_SITES)["test"]["global"] > 0


@pytest.mark.parametrize(("model", "dataset", "options"), [("MRFF", "clicks", CLICKS), ("FedAli", "waves", SENSING)])
def test_an_empty_subclass_is_its_base(model, dataset, options, mine):
    mine(f"from recbole_ext.models import {model}\nclass Same({model}): pass")
    ours, theirs = (recbole_ext.train(name, dataset, f"run-{len(name)}", options) for name in ("mine:Same", model))
    assert ours["test"] == theirs["test"] and ours["history"][-1]["loss"] == theirs["history"][-1]["loss"]


FAULTS = """
import torch
from torch import nn
from recbole_ext import ClickModel, SensingStrategy

class Flat(nn.Identity): pass
class Plain: pass
class Forgets(SensingStrategy):
    def remember(self, context): return {"extra": torch.zeros(1)}
class Sums(SensingStrategy):
    def summands(self, context): return {"labels": context.y.sum()}
class Buffered(ClickModel):
    def build(self, config, width): self.norm = nn.BatchNorm1d(width)
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model FedAvg --network mine:Flat", "should give features (B, D), and gave the shape (2, 32, 16)"),
        ("--model FedAvg --network mine:Plain", "not a subclass of torch.nn.Module"),
        ("--model FedAvg --network mine:Missing", "Cannot import mine:Missing"),
        ("--model mine:Flat", "use --network"),
        ("--model mine:Forgets", "`initial_private` must give it too"),
        ("--model mine:Sums --set clip_update=1", "cannot honour clip_update"),
        ("--model mine:Buffered --dataset clicks", "has the buffer norm."),
    ],
)
def test_a_faulty_class_gets_one_message(flags, message, mine):
    mine(FAULTS)
    assert message in recx("train", "--dataset", "waves", "--output", "run", *flags.split(), status=2).stderr
    assert not Path("run").exists()
