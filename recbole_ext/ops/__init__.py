"""Tensor functions, each with a plain reference and a fast form."""

import hashlib
import os
from pathlib import Path

import numba

from recbole_ext.files import is_writable, writable_cache

_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]  # Keys the compiled kernels.

# Numba refuses to compile a cached kernel if it can write neither beside the source nor in the home folder.
if not numba.config.CACHE_DIR and not is_writable(Path(__file__).parent / "__pycache__"):
    numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = str(writable_cache() / "numba")
