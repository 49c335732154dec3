import pytest

from tests.sensing.support import waves, write_samples


@pytest.fixture(autouse=True)
def samples():
    write_samples(waves())
