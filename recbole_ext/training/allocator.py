"""Keeps freed memory in the process. By default glibc gives back a step's tensors, and the next step faults them in."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.


def reuse_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.
        library.mallopt(_TRIM_THRESHOLD, 128 * 2**20)
