import importlib

import numpy as np
import pytest
import torch

from recbole_ext import progress
from recbole_ext.ops.cpu import kernel
from tests.support import Recorder

SOURCE = """
from recbole_ext.ops.cpu.kernel import Floats

def scale(worker: int, workers: int, x: Floats, size: int, factor: Floats) -> None:
    for i in range(worker, size, workers):
        (x + i)[0] *= factor[0]
"""


@pytest.fixture
def function(module, monkeypatch, tmp_path):
    module(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("mine").scale


def test_a_kernel_is_compiled_once_and_says_so(function, monkeypatch):
    for notes in (["Compiling the kernels that this command needs. Each is compiled only once."], []):
        monkeypatch.setattr(kernel._ANNOUNCEMENT, "made", False)
        token, x = progress.CURRENT.set(recorder := Recorder()), torch.ones(7)
        scale = kernel.Kernel(function)
        scale(1, x, 6, 2.0)
        progress.CURRENT.reset(token)
        scale(3, x.numpy(), 5, 3.0)
        assert x.tolist() == [6, 6, 6, 6, 6, 2, 1] and recorder.notes == notes


@pytest.mark.parametrize(
    "x", [torch.ones(4, 2)[:, 0], torch.ones(4).double(), np.ones(4), torch.ones(4, device="meta")]
)
def test_a_kernel_refuses_memory_that_it_would_misread(function, x):
    with pytest.raises(TypeError, match="contiguous float32"):
        kernel.Kernel(function)(1, x, 4, 2.0)
