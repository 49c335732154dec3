"""Runs a federation's rounds on Flower: with real sites, or with a SuperLink and nodes that it starts on loopback."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from recbole_ext.errors import ProcessFailed
from recbole_ext.federated.flower.connection import LOOPBACK, Connection, require_flower, secret_file, split_address
from recbole_ext.federated.flower.processes import Service, free_port
from recbole_ext.federated.flower.site_folder import SiteFolder
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Strategy
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run

_MOST_RESTARTS = 3


def _connection(settings: FederatedSettings) -> Connection:
    return Connection.to(str(settings["flower_address"]), settings["flower_certificates"], settings["flower_insecure"])


def check_engine(settings: FederatedSettings) -> None:
    """Refuse a missing Flower or a bad address, before the run stores anything."""
    if settings["engine"] == "flower":
        require_flower()
    if settings["flower_address"]:
        _connection(settings)


def _keep_running(services: list[Service], restarts: list[Service], progress: Progress) -> None:
    """The first is the SuperLink."""
    for index, service in enumerate(services):
        if not service.is_running():
            if not index or restarts.count(service) == _MOST_RESTARTS:
                raise service.failure()
            progress.warn(f"The node of site {index} stopped, and is started again.")
            restarts.append(service)
            service.start()


def _on_loopback(
    scratch: Path, folders: list[SiteFolder], stack: ExitStack, progress: Progress
) -> tuple[Any, Callable[[], None]]:
    """A grid of new nodes, and a function that restarts any that have stopped."""
    from recbole_ext.federated.flower.server_app import grid_of

    port, secret = free_port(), scratch / "secret"
    threads = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // len(folders)))
    }
    services = [Service("link", port, secret, scratch / "link.log", {})]
    stack.callback(services[0].close)
    services[0].wait_for(secret)
    for folder in folders:
        services.append(Service("node", port, folder.path, folder.path / "node.log", threads))
        stack.callback(services[-1].close)
    progress.note(f"Started a SuperLink at {LOOPBACK}:{port}, and {len(folders)} nodes.")
    grid = stack.enter_context(grid_of(Connection(f"{LOOPBACK}:{port}", True), secret.read_bytes()))
    return grid, partial(_keep_running, services, [], progress)


def _of_coordinator(settings: FederatedSettings, stack: ExitStack) -> Any:
    from recbole_ext.federated.flower.server_app import grid_of

    link = _connection(settings)
    if not (secret := secret_file(port := split_address(link.address)[1])).exists():
        raise ProcessFailed(
            f"This user has no SuperLink on port {port} of this machine.",
            "Start `recx flower link` as the same user, with the same RECX_HOME. Then use `recx train --resume`.",
        )
    return stack.enter_context(grid_of(link, secret.read_bytes()))


def fit_on_flower(run: Run, settings: FederatedSettings, strategy: Strategy, progress: Progress) -> dict[str, Any]:
    """Writes the run's checkpoints. If the sites are real, it returns their test scores."""
    from recbole_ext.federated.flower import server

    with ExitStack() as stack:
        if settings["flower_address"]:
            return server.deploy(_of_coordinator(settings, stack), run, settings, strategy, progress)
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="recx-flower-", ignore_cleanup_errors=True))
        count = settings["flower_sites"]
        folders = [SiteFolder.for_shard(Path(name, f"site-{index + 1}"), run, index, count) for index in range(count)]
        grid, watch = _on_loopback(Path(name), folders, stack, progress)
        server.simulate(grid, run, settings, strategy, folders, watch, progress)
    return {}
