"""What real training steps ask of an accelerator. Tensors on `meta` have no values, so reading one raises."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recbole_ext.ctr.strategy import ClickStrategy
from recbole_ext.next_item.models import mamba
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.sensing.strategies.fedali import FedAli
from tests.ctr import support as ctr
from tests.ctr.conftest import clicks  # noqa: F401
from tests.next_item.models.support import DATA, WITHOUT_WAITS, needs_gpu
from tests.sensing import support as sensing
from tests.support import ROOT, SMALL, in_memory, settings_for

META = torch.device("meta")


class Operations(TorchDispatchMode):
    """Counts those on the device that are not views. On `meta`, attention counts as its many parts."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        on_device = [x for x in tree_leaves((result, args)) if isinstance(x, torch.Tensor) and x.is_meta]
        assert not any(x.dtype == torch.float64 for x in on_device), f"mps has no float64 for {function}"
        self.count += bool(on_device) and not function.is_view and function != torch.ops.aten._unsafe_view.default
        return result


@pytest.fixture(autouse=True)
def meta_as_device(monkeypatch):
    """It has no autocast, and PyTorch does not list it among the devices with fused optimisers."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *args: False)
    for name in ("torch.optim.adam", "torch.optim.sgd"):
        monkeypatch.setattr(sys.modules[name], "_device_dtype_check_for_fused", lambda *args, **kwargs: None)


def second_step(settings, data):
    trainer, sums = Trainer(settings, data, META), {}
    share = trainer.epochs.steps(1, 0, np.random.default_rng(0))[0]
    trainer.model.train()
    trainer.train_step(share, sums)
    with Operations() as operations:
        trainer.train_step(share, sums)
    assert sums["loss"].is_meta
    return operations.count


@pytest.mark.parametrize(("name", "switches"), WITHOUT_WAITS, ids=str)
def test_a_step_reads_nothing_back_from_the_device(name, switches):
    assert second_step(settings_for(model=name, **SMALL | switches), DATA)


class OneKernel(torch.autograd.Function):
    """In place of the GPU's scan, which `meta` does not have: an operation for each result."""

    @staticmethod
    def forward(ctx, *inputs):
        ctx.inputs = inputs
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.inputs))


@pytest.mark.parametrize(("name", "most"), [("STARRec", 330), ("SASRec", 170)])
def test_a_step_has_few_operations(name, most, monkeypatch):
    """The histories and the catalogue are like Amazon Beauty's."""
    monkeypatch.setattr(mamba, "selective_scan", lambda *x: OneKernel.apply(*x[:5]))
    generator = np.random.default_rng(0)
    lengths = [60, *(4 + generator.geometric(0.2, 500))]
    data = in_memory([generator.integers(1, 12_101, length) for length in lengths])
    count = second_step(settings_for(model=name), data)
    assert most / 2 < count <= most


@pytest.mark.parametrize("options", [{}, {"preset": "paper", "local_epochs": 2, "proximal_weight": 0.1}], ids=str)
def test_click_clients_train_without_reading_back(options):
    on_cpu = ctr.federation(**options)
    strategy = ClickStrategy(on_cpu.settings, on_cpu.strategy.data, META)
    private = {name: value.expand(4, *value.shape) for name, value in strategy.initial_private().items()}
    with Operations():
        upload, _ = strategy.upload(strategy.broadcast(strategy.initial_server(), 1), np.arange(4), private)
    assert upload.loss.is_meta


@pytest.mark.parametrize("options", [{}, {"bank_update": "hard"}, {"prototypes": 512}], ids=str)
def test_fedali_clients_train_without_reading_back(options):
    sensing.write_samples(sensing.waves())
    on_cpu = sensing.federation(**options)
    strategy = FedAli(on_cpu.settings, on_cpu.strategy.data, META)
    private = {name: value[None] for name, value in strategy.initial_private().items()}
    with Operations():
        upload, _ = strategy.upload(strategy.broadcast(strategy.initial_server(), 2), np.arange(1), private)
    assert upload.loss.is_meta


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_check_of_a_gpu_passes(device):
    only = ["--only", "SASRec", "FedAvg"] if device == "cpu" else []
    command = [sys.executable, ROOT / "scripts" / "check_gpu.py", "--device", device, *only, "--datasets"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("ok  ") >= 3, done.stdout + done.stderr
