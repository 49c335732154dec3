import os
import sys
from pathlib import Path

# Set before PyTorch and Numba load. Small tests gain nothing from threads; the kernels' tests ask for them.
os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}

import hypothesis
import pytest

from recbole_ext.ops.cpu import kernel
from tests import support

kernel._ANNOUNCEMENT.made = True  # Otherwise a test's messages would depend on what is in Numba's cache.

hypothesis.settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_environment(tmp_path, monkeypatch):
    """No test reads the user's data or caches, or writes into the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RECX_DATA_PATH", raising=False)
    monkeypatch.setenv("RECX_OFFLINE", "1")
    monkeypatch.setenv("RECX_HOME", str(tmp_path / "recx-home"))
    monkeypatch.setenv("RECX_DEBUG", "")


@pytest.fixture
def cycle():
    """The data set `cycle` in the default data path."""
    support.write_sequences("cycle", support.cycles())
    return "cycle"


@pytest.fixture
def module(monkeypatch, tmp_path):
    """Writes mine.py, and afterwards forgets that it and its neighbours were imported."""
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield Path("mine.py").write_text
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)
