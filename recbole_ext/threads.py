"""Lets PyTorch's threads sleep while they wait, but only while another program wants the cores.

A waiting OpenMP thread spins, which is fastest on an idle machine. On a busy machine it spins on the core that the
thread it waits for would need, and training takes tens of times as long.

GNU OpenMP reads its spin count once, when PyTorch loads it. But while it manages more threads than there are cores,
it spins only 100 times (see GOMP_SPINCOUNT in its manual). So a second team of threads, which sleeps, turns spinning
off at any time, and ending that team turns it on again. No result changes.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_INTERVAL = 0.2  # Seconds between two looks.
_BUSY_SHARE = 0.15  # The machine is busy if this process's threads wait for a core for this share of the time.
_QUIET_LOOKS = 10  # Spinning starts again after so many looks at a machine that is not busy.


def _seconds_waited() -> float:
    """How long this process's threads have waited for a core so far."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # The thread has ended.
            total += int(path.read_bytes().split()[1])
    return total / 1e9


def _is_busy() -> bool:
    before = _seconds_waited()
    time.sleep(_INTERVAL)
    return _seconds_waited() - before > _BUSY_SHARE * _INTERVAL


@contextmanager
def without_spinning() -> Iterator[None]:
    """Holds a sleeping team. OpenMP frees a team when the thread that started it ends."""
    openmp, done = ctypes.CDLL(None), threading.Event()

    def hold_team() -> None:
        nothing = ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p)
        openmp.GOMP_parallel(nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
        done.wait()

    threading.Thread(target=hold_team, name="recx-sleeping-team", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def follow_load(is_busy: Callable[[], bool]) -> None:
    """Runs for ever. `is_busy` takes the time of one look."""
    while True:
        if is_busy():
            with without_spinning():
                while any(is_busy() for _ in range(_QUIET_LOOKS)):
                    pass


@functools.cache
def share_cores() -> None:
    """Call this after PyTorch is imported. A user's own choice of how threads wait is left alone."""
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if not chosen and Path("/proc/self/schedstat").exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=follow_load, args=(_is_busy,), name="recx-load", daemon=True).start()
