"""The SuperLink and the nodes of a simulation, each in a process that ends when its parent does.

`python -m ...processes PID ROLE ARGUMENT...` is such a process.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from recbole_ext.errors import ProcessFailed, RecxError
from recbole_ext.federated.flower.connection import LOOPBACK, Connection
from recbole_ext.machine import end_with

_START_SECONDS = 120


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


class Service:
    """`role` is link or node. Both take a port and a path: that of the secret, or the site's folder."""

    def __init__(self, role: str, port: int, path: Path, log: Path, variables: dict[str, str]) -> None:
        self._role, self._log, self._environment = role, log, os.environ | variables
        self._command = [sys.executable, "-m", __name__, str(os.getpid()), role, str(port), str(path)]
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = psutil.Popen(self._command, env=self._environment, start_new_session=True, **streams)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> RecxError:
        lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        return ProcessFailed("\n  ".join([f"Flower's {self._role} stopped.", *lines]))

    def wait_for(self, path: Path) -> None:
        """Until it has written this file."""
        deadline = time.monotonic() + _START_SECONDS
        while not (path.exists() and path.stat().st_size):
            if not self.is_running() or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.05)

    def close(self) -> None:
        with suppress(psutil.Error):
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.Error):  # It may have ended already.
                    process.kill()
            self._process.wait()


def _main(parent: str, role: str, port: str, path: str) -> None:
    from recbole_ext.progress import SILENT

    end_with(int(parent))
    if role == "link":
        from recbole_ext.federated.flower.link import serve_link

        serve_link(LOOPBACK, int(port), None, (), False, SILENT, Path(path))
    else:
        from recbole_ext.federated.flower.node import run_node
        from recbole_ext.federated.flower.site_folder import SiteFolder

        run_node(Connection(f"{LOOPBACK}:{port}", True), SiteFolder(Path(path)), None, SILENT)


if __name__ == "__main__":
    _main(*sys.argv[1:])
