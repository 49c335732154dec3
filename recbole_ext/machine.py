"""Facts about this installation and process."""

import ctypes
import functools
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from recbole_ext import threads

_TURN = threading.RLock()
_KERNELS = ContextVar("kernels", default="auto")
_PACKAGES = ("recbole-ext", "recbole", "torch", "numpy", "numba", "pandas")


def uses_kernels() -> bool:
    """False where the setting `kernels`, or the variable RECX_KERNELS, asks for the references."""
    return "reference" not in (_KERNELS.get(), os.environ.get("RECX_KERNELS"))


@contextmanager
def kernels_of(settings: Mapping[str, Any]) -> Iterator[None]:
    token = _KERNELS.set(settings["kernels"])
    try:
        yield
    finally:
        _KERNELS.reset(token)


@contextmanager
def turn(settings: Mapping[str, Any]) -> Iterator[None]:
    """Every call of an opened run takes its turn.

    Numba's `workqueue` layer aborts the process if two threads enter it, and building a model uses PyTorch's global
    random generator.
    """
    with _TURN, kernels_of(settings):
        yield


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}


def peak_memory_mb() -> float:
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one.
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    elif sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / 2**20, 1)


def _cgroup_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """Of this process's control group and of those above it, in either version of the interface."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                yield int((root / controllers / folder / name).read_text())


def memory_limit() -> int:
    """Bytes: the machine's memory, or a lower limit on this process."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if sys.platform != "win32":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)  # Linux gives -1 for no limit.


def memory_gb() -> float:
    return round(psutil.virtual_memory().total / 2**30, 1)


@functools.cache
def prepare_for_training() -> None:
    """For training and evaluation. It changes the whole process."""
    threads.share_cores()
    # By default glibc gives a step's tensors back to the system, and the next step faults them in again.
    if platform.libc_ver()[0] == "glibc":
        library, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3  # From malloc.h.
        library.mallopt(mmap_threshold, 32 * 2**20)  # The most that it allows.
        library.mallopt(trim_threshold, 128 * 2**20)


def end_with(pid: int) -> None:
    """Ends this process when the process `pid` ends, however that does."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
