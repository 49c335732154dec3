"""Whole commands, each in a fresh process."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Self

import psutil

from benchmarks.timing import seconds

RECX = sys.executable, "-m", "recbole_ext"


def command_seconds(*command: object, **environment: str) -> float:
    def run() -> None:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
        if done.returncode:
            sys.exit(done.stderr)

    return seconds(run)


class Watched:
    """A recx command, which is killed when the `with` ends. It gets its `seconds` and its `peak_mb` of private memory.

    Private memory is what Linux calls anonymous. It leaves out mapped files, whose pages the system can take back.
    """

    def __init__(self, *arguments: object, package: Path | None = None) -> None:
        """`package` is a folder that another version is installed in."""
        variables = os.environ | ({"PYTHONPATH": str(package), "PYTHONSAFEPATH": "1"} if package else {})
        self.peak_mb, self._started = 0.0, time.perf_counter()
        self._process = subprocess.Popen(
            [*RECX, *map(str, arguments)], stdout=PIPE, stderr=PIPE, text=True, env=variables
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        with suppress(psutil.Error):
            own = psutil.Process(self._process.pid)
            while True:
                sizes = (one.memory_info() for one in (own, *own.children(recursive=True)))
                self.peak_mb = max(self.peak_mb, sum(x.rss - getattr(x, "shared", 0) for x in sizes) / 2**20)
                time.sleep(0.02)

    def until(self, pattern: str) -> re.Match[str]:
        """The first line of its messages that has the pattern."""
        said = []
        for line in self._process.stderr or ():
            if found := re.search(pattern, line):
                return found
            said.append(line)
        sys.exit("".join(said))

    def output(self) -> str:
        printed, said = self._process.communicate()
        return sys.exit(said) if self._process.returncode else printed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started
        self._process.kill()
        self._process.communicate()


def installed(commit: str, folder: Path) -> Path:
    """A folder with that commit of this repository, for `Watched`. It uses this environment's libraries."""
    source = f"git+{Path(__file__).parents[2].as_uri()}@{commit}"
    options = "--no-deps", "--target", str(target := folder / commit)
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True)
    return target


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
