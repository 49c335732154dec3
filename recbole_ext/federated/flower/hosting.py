"""The long-lived processes of a real deployment: the coordinator's SuperLink, and a site's SuperNode."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from recbole_ext import registry
from recbole_ext.config.properties import model_defaults
from recbole_ext.config.schema import task_schema
from recbole_ext.config.settings import Layer, resolve
from recbole_ext.data.locate import holds_events
from recbole_ext.errors import InputError
from recbole_ext.federated.flower import processes
from recbole_ext.federated.flower.site_folder import SITE_VARIABLE, SiteFolder
from recbole_ext.progress import Progress
from recbole_ext.tasks import task_named

_EVERY_INTERFACE = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Certificates:
    """The files that a SuperLink needs for TLS."""

    authority: Path
    certificate: Path
    key: Path


def serve_link(
    host: str, port: int, tls: Certificates | None, allowed: Sequence[Path], insecure: bool, progress: Progress
) -> None:
    """Run a SuperLink until it is interrupted. With `allowed` public keys, only their nodes can join."""
    processes.require_flower()
    own_host, local = processes.LOOPBACK if host in _EVERY_INTERFACE else host, processes.is_loopback(host)
    if not (tls or insecure or local):
        raise InputError(f"Serving on {host} needs --certificate, --key and --root-certificates; or --insecure.")
    if allowed and not tls:
        raise InputError("Flower authenticates nodes over TLS only, so --allow needs the certificates.")
    address = f"[{own_host}]:{port}" if ":" in own_host else f"{own_host}:{port}"
    link, security = processes.connection(address, str(tls.authority) if tls else None, insecure), ["--insecure"]
    if tls:
        files = {"ca-certfile": tls.authority, "certfile": tls.certificate, "keyfile": tls.key}
        security = [f"--ssl-{flag}={path}" for flag, path in files.items()]
    if not local:
        progress.warn("Whoever can reach this port can start Flower apps here and on every node. Firewall it.")
    with tempfile.TemporaryDirectory(prefix="recx-flower-", ignore_cleanup_errors=True) as home:
        security += ["--enable-supernode-auth"] if allowed else []
        with closing(processes.start_link(Path(home), host, port, security, logged=False)) as service:
            service.wait_for_port(own_host, port)
            for key in allowed:
                processes.flwr(Path(home), link, "supernode", "register", str(key))
            progress.note(f"The SuperLink is ready at {address}.")
            service.wait()


def site_settings(layers: list[Layer], progress: Progress) -> dict[str, Any]:
    """The settings that a site gives itself, checked. The server chooses the model, so any model's are accepted."""
    given = {str(key).lower() for layer in layers for key in layer} | {"data_path"}
    if of_server := sorted(given & {"noise_multiplier", "privacy_delta"}):
        raise InputError(f"The server adds the Gaussian noise, so give {of_server[0]} to `recx train`, not to a node.")
    task = task_named("ctr" if holds_events(layers, progress) else "sensing")
    models = [entry for entry in registry.ALL_MODELS if entry.task == task.name]
    defaults = {key: value for entry in models for key, value in model_defaults(entry.name).items()}
    settings = resolve(layers, progress, task_schema(task, defaults, [entry.load() for entry in models]))
    return {key: value for key, value in settings.items() if key.lower() in given}


def serve_node(link: dict[str, Any], folder: Path, name: str, settings: dict[str, Any], key: Path | None) -> None:
    """Run a SuperNode until it is interrupted. `settings` name the site's data, and override the server's."""
    processes.require_flower()
    if key and link.get("insecure"):
        raise InputError("Flower authenticates nodes over TLS only, so --key needs --root-certificates.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", timeout=0):
            site = SiteFolder.for_own_data(folder.absolute(), name, settings)
            variables = {SITE_VARIABLE: str(site.path)}
            with closing(processes.start_node(site.path / "flower", link, variables, key, logged=False)) as service:
                service.wait()
    except filelock.Timeout:
        raise InputError(f"Another node is using {folder}.") from None
