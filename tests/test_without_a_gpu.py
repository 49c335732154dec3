"""What happens on a GPU that does not work, and with several. PyTorch is made to count some."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from recbole_ext import progress
from recbole_ext.ops import scan
from recbole_ext.runs.environment import choose_device
from recbole_ext.studies import runner
from tests.support import Recorder, raises, recx_json, settings_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@pytest.fixture
def said():
    token = progress.CURRENT.set(recorder := Recorder())
    yield recorder
    progress.CURRENT.reset(token)


def test_a_gpu_that_cannot_compute_is_named_and_passed_over(said, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device(settings_for(device="auto")).type == "cpu" and "built for CUDA" in said.warnings[0]
    with raises("unsupported"):
        choose_device(settings_for(device="cuda"))
    report = recx_json("doctor")
    assert report["gpus"] == [] and report["unusable_gpus"][0].startswith("GPU 0") and all(report["checks"].values())


def test_triton_is_used_only_if_it_can_launch(said, monkeypatch):
    monkeypatch.setattr(scan, "find_spec", lambda _: True)
    monkeypatch.setitem(sys.modules, "recbole_ext.ops.cuda.scan", SimpleNamespace(triton_scan=None))
    monkeypatch.setattr(scan, "_triton_problem", scan._triton_problem.__wrapped__)
    assert scan.scan_name(torch.device("cuda")) == "reference" and "Python.h" in said.warnings[0]


@pytest.mark.parametrize(("visible", "taken"), [(None, "0 1 2 0"), ("4,GPU-b,7", "4 GPU-b 7 4")])
def test_the_jobs_of_a_study_each_take_a_gpu(visible, taken, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for slot, expected in enumerate(taken.split()):
        monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
        runner._take_gpu(slot)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == expected
