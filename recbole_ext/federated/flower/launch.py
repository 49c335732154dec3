"""Hands a run to Flower, and follows it. The round loop runs in the ServerApp, beside the SuperLink."""

import json
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from recbole_ext import errors
from recbole_ext.errors import ProcessFailed
from recbole_ext.federated.flower import processes
from recbole_ext.federated.flower.processes import LOOPBACK, Service
from recbole_ext.federated.flower.site_folder import SITE_VARIABLE, SiteFolder
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run

EVENTS = "events.jsonl"  # The ServerApp's reports, one [kind, content] on each line.
# Flower reads this without running it, and looks for assignments to both names.
_APP = "from recbole_ext.federated.flower import apps\nserver_app = apps.server_app\nclient_app = apps.client_app\n"
_MOST_RESTARTS = 3


def check_engine(settings: FederatedSettings) -> None:
    """Refuse a missing Flower or a bad address, before the run stores anything."""
    if settings["engine"] == "flower":
        processes.require_flower()
    if settings["flower_address"]:
        processes.connection(settings["flower_address"], settings["flower_certificates"], settings["flower_insecure"])


def shard_folder(scratch: Path, index: int) -> Path:
    return scratch / f"site-{index + 1}"


def _write_app(scratch: Path, run: Run) -> Path:
    """A Flower app that holds no code of its own: every site has recx installed."""
    import tomli_w

    config = {"run": str(run.folder.absolute()), "scratch": str(scratch), "launcher": os.getpid()}
    components = {"serverapp": "recx_app:server_app", "clientapp": "recx_app:client_app"}
    app = {"publisher": "recx", "components": components, "config": config}
    project = {"name": "recx", "version": "1.0.0", "description": "recx", "license": "", "dependencies": []}
    (folder := scratch / "app").mkdir()
    (folder / "pyproject.toml").write_text(tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}))
    (folder / "recx_app.py").write_text(_APP)
    return folder


def _start_on_loopback(scratch: Path, run: Run, count: int, stack: ExitStack) -> tuple[str, list[Service]]:
    """The address, and the SuperLink followed by the nodes."""
    port = processes.free_port()
    services, address = [processes.start_link(scratch / "link", LOOPBACK, port, ["--insecure"])], f"{LOOPBACK}:{port}"
    stack.callback(services[0].close, 0)
    services[0].wait_for_port(LOOPBACK, port)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // count))
    for index in range(count):
        site = SiteFolder.for_shard(shard_folder(scratch, index), run, index, count)
        variables = {SITE_VARIABLE: str(site.path), "OMP_NUM_THREADS": threads}
        link = processes.connection(address, None, False)
        services.append(processes.start_node(site.path / "flower", link, variables, None, logged=True))
        stack.callback(services[-1].close, 0)
    return address, services


def _keep_running(services: list[Service], restarts: list[Service], progress: Progress) -> None:
    for index, service in enumerate(services):
        if not service.is_running():
            if not index or restarts.count(service) == _MOST_RESTARTS:
                raise service.failure()
            progress.warn(f"The node of site {index} stopped, and is started again.")
            restarts.append(service)
            service.start()


def _follow(events: Path, services: list[Service], timeout: float, stack: ExitStack, progress: Progress) -> Any:
    server, read, deadline = None, 0, time.monotonic() + timeout
    restarts: list[Service] = []
    while True:
        gone = server is not None and not server.is_running()  # Asked first, so that its last events are read.
        lines = events.read_bytes()[read:].split(b"\n")[:-1]
        read += sum(len(line) + 1 for line in lines)
        for kind, text in map(json.loads, lines):
            if kind == "started":
                with suppress(psutil.NoSuchProcess):
                    stack.callback(processes.kill, server := psutil.Process(text))
            elif kind == "done":
                return text
            elif kind in ("note", "warn", "step"):
                getattr(progress, kind)(text)
            else:
                raise getattr(errors, text[0])(text[1])
        if gone:
            raise ProcessFailed("Flower's ServerApp ended before the run did. Go on with `recx train --resume`.")
        if server is None and time.monotonic() > deadline:
            raise ProcessFailed("Flower's ServerApp did not start. `recx train` must run on the SuperLink's machine.")
        _keep_running(services, restarts, progress)
        time.sleep(0.2)


def fit_on_flower(run: Run, settings: FederatedSettings, progress: Progress) -> dict[str, Any]:
    """Run the rounds on Flower, which writes the checkpoints. If the sites are real, it returns their test scores."""
    with tempfile.TemporaryDirectory(prefix="recx-flower-", ignore_cleanup_errors=True) as name, ExitStack() as stack:
        scratch, address = Path(name), settings["flower_address"]
        services: list[Service] = []
        if not address:
            address, services = _start_on_loopback(scratch, run, settings["flower_sites"], stack)
            progress.note(f"Started a SuperLink at {address}, and {settings['flower_sites']} SuperNodes.")
        link = processes.connection(address, settings["flower_certificates"], settings["flower_insecure"])
        (scratch / EVENTS).touch()
        processes.flwr(scratch / "flwr", link, "run", str(_write_app(scratch, run)))
        return _follow(scratch / EVENTS, services, min(300, 60 + settings["flower_timeout"]), stack, progress)
