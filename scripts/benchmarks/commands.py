"""Whole commands, each in a fresh process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import seconds

RECX = sys.executable, "-m", "recbole_ext"


def command_seconds(*command: object, **environment: str) -> float:
    def run() -> None:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
        if done.returncode:
            sys.exit(done.stderr)

    return seconds(run)


@contextmanager
def busy_process() -> Iterator[None]:
    """It calls `setsid`, so that Linux gives it as large a share of the cores as all our threads together."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def first_and_second_train(folder: Path) -> tuple[float, float]:
    """With an empty cache of kernels, and then with the cache that this has filled."""
    train = *RECX, "train", "--model", "STARRec", "--dataset", "ml-100k", "--device", "cpu", "--set", "epochs=10"
    cache = str(folder / "kernels")
    first, second = (command_seconds(*train, "--output", folder / name, NUMBA_CACHE_DIR=cache) for name in "ab")
    return first, second


def recommend_and_import(run: Path, user: str) -> tuple[float, float]:
    """The fastest of five turns each, after one that fills the caches."""
    commands = (*RECX, "recommend", run, "--user", user, "--device", "cpu"), (sys.executable, "-c", "import torch")
    ours, theirs = zip(*[[command_seconds(*command) for command in commands] for _ in range(6)][1:], strict=True)
    return min(ours), min(theirs)
