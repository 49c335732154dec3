import ctypes
import importlib
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from recbole_ext import progress
from recbole_ext.ops.cpu import kernel
from tests.support import ROOT, Recorder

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


@pytest.mark.slow
def test_a_change_anywhere_in_ops_compiles_the_kernels_again(tmp_path):
    shutil.copytree(ROOT / "recbole_ext", tmp_path / "recbole_ext", ignore=shutil.ignore_patterns("__pycache__"))
    program = (
        "import torch; from recbole_ext.ops.dropout import dropout; print(dropout(torch.ones(64), 0.5).max().item())"
    )

    def largest():
        return float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)

    assert largest() == 2
    simd = tmp_path / "recbole_ext/ops/cpu/simd.py"
    simd.write_text(simd.read_text().replace('operator.mul, "fmul"', 'operator.mul, "fadd"'))
    assert largest() == 4


def test_other_peoples_pointers_get_no_addition():
    with pytest.raises(numba.TypingError):
        numba.cfunc("float32(CPointer(float32))")(lambda x: (x + 1)[0])


@pytest.mark.parametrize("count", [0, 1, 5, 30])
def test_workers_get_exactly_their_arguments(count):
    found = []
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + count))(lambda *words: found.append(words))
    words = kernel._WORDS(*range(100, 130))
    kernel._launch(ctypes.cast(function, ctypes.c_void_p).value, 2, ctypes.addressof(words), count)
    assert sorted(found) == [(worker, 2, *range(100, 100 + count)) for worker in (0, 1)]
