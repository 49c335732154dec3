"""`python -m ...tethered PID PROGRAM ARGUMENT...` runs one of Flower's programs until that process ends."""

import signal
import sys
import threading
from contextlib import suppress
from importlib import metadata

import psutil


def end_with(pid: int) -> None:
    """Interrupt this process, as Ctrl-C would, when the process `pid` ends."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).wait()
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    end_with(int(sys.argv[1]))
    sys.argv = sys.argv[2:]
    sys.exit(metadata.distribution("flwr").entry_points[sys.argv[0]].load()())
