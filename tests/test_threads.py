import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from recbole_ext import threads
from tests import support


def test_spinning_is_off_from_the_first_busy_look_until_many_quiet_ones(monkeypatch):
    looks, events = [False, True, *[False] * 9, True, *[False] * 11, True], []

    @contextmanager
    def recorded():
        events.append(("off", len(looks)))
        yield
        events.append(("on", len(looks)))

    monkeypatch.setattr(threads, "without_spinning", recorded)
    with pytest.raises(IndexError):
        threads.follow_load(lambda: looks.pop(0))
    assert events == [("off", 22), ("on", 2), ("off", 0)]


def wait_for(condition):
    return any(condition() or time.sleep(0.05) for _ in range(200))


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_the_sleeping_team_outnumbers_the_cores_changes_no_result_and_ends():
    process, x = psutil.Process(), torch.randn(500, 500)

    def ids():
        return {thread.id for thread in process.threads()}

    with support.threads(2):
        expected, before = (x @ x).sum(), ids()
        with threads.without_spinning():
            assert wait_for(lambda: len(ids() - before) > len(process.cpu_affinity()))
            team = ids() - before
            assert (x @ x).sum() == expected and torch.get_num_threads() == 2
        assert wait_for(lambda: len(team - ids()) > len(process.cpu_affinity()))
