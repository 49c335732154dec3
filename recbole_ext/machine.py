"""Facts about this installation and process."""

import platform
import sys
from importlib import metadata
from pathlib import Path

import psutil

_PACKAGES = ("recbole-ext", "recbole", "torch", "numpy", "numba", "pandas")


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


def memory_gb() -> float:
    return round(psutil.virtual_memory().total / 2**30, 1)
