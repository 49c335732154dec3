import os

import pytest

from recbole_ext.federated.flower.processes import QUIET
from tests.federated.flower.support import write_clicks
from tests.sensing.support import waves, write_samples

os.environ |= QUIET  # Before any test imports Flower.


@pytest.fixture(autouse=True)
def data_sets():
    write_clicks(), write_samples(waves())
