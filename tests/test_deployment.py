"""recx inside other programs, and where it may not write."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import recbole_ext
from recbole_ext.user_models import importing
from tests.support import SMALL

THREADS = """
from concurrent.futures import ThreadPoolExecutor
import numba, recbole_ext

try:
    numba.get_num_threads()
except ValueError:
    raise SystemExit(77)
runs = [recbole_ext.load("run"), recbole_ext.load("run")]

def ask(number):
    run = runs[number % 2]
    return run.evaluate()["test"] if number % 20 == 0 else run.recommend([f"i{1 + number % 20}"] * 9, k=3)

with ThreadPoolExecutor(6) as pool:
    assert list(pool.map(ask, range(200))) == list(map(ask, range(200)))
"""
# Permissions do not bind root, so this refuses the temporary files by which both Numba and recx test a folder.
READ_ONLY = """
import os, tempfile
usual = tempfile.TemporaryFile

def refusing(*arguments, dir=None, **options):
    if dir and "recx-cache-" not in str(dir):
        raise PermissionError(dir)
    return usual(*arguments, dir=dir, **options)

tempfile.TemporaryFile = refusing
import torch
from recbole_ext.ops.scores import best_items
print(best_items(-(torch.arange(40.0)[None] - 3).abs(), 1)[1].item())
"""


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_many_threads_get_the_lists_of_one(cycle, layer):
    recbole_ext.train("STARRec", cycle, "run", SMALL | {"epochs": 1})
    environment = os.environ | {"NUMBA_THREADING_LAYER": layer, "OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", THREADS], env=environment, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(f"Numba's layer {layer} is not installed")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_kernels_compile_with_no_writable_install_or_home():
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    Path("tmp").mkdir()
    environment["TMPDIR"] = str(Path("tmp").absolute())
    done = subprocess.run([sys.executable, "-c", READ_ONLY], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "3", done.stderr
    assert not list(Path("tmp").glob("recx-cache-*"))


def test_a_users_class_trains_with_a_read_only_cache(module, cycle, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("RECX_HOME", "file/home")
    monkeypatch.setattr(importing, "_unrecorded", set())
    module("from recbole_ext.models import GRU4Rec\nclass Mine(GRU4Rec): pass")
    result = recbole_ext.train("mine:Mine", cycle, "run", {"epochs": 1})
    assert recbole_ext.load("run").evaluate()["test"] == result["test"]
