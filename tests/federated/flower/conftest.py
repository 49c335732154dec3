import os

import pytest

from recbole_ext.federated.flower.connection import QUIET
from tests.federated.flower.support import write_clicks
from tests.sensing.support import waves, write_samples

os.environ |= QUIET  # Before any test imports Flower.


@pytest.fixture(autouse=True)
def data_sets():
    write_clicks(), write_samples(waves())


@pytest.fixture
def grid(monkeypatch):
    from tests.federated.flower.grid import Grid

    def on_loopback(scratch, folders, stack, progress):
        grid.nodes.clear()
        for folder in folders:
            grid.join(folder)
        return grid, lambda: None

    grid = Grid()
    monkeypatch.setattr("recbole_ext.federated.flower.exchange._PAUSE", 0)
    monkeypatch.setattr("recbole_ext.federated.flower.launch._on_loopback", on_loopback)
    monkeypatch.setattr("recbole_ext.federated.flower.launch._of_coordinator", lambda settings, stack: grid)
    monkeypatch.setattr("recbole_ext.ctr.scores._RESAMPLES", 3)
    return grid
