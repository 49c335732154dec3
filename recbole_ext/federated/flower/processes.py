"""Flower's own programs, started with telemetry off and stopped with all their children.

In a real deployment, the coordinator's SuperLink and each site's SuperNode run until they are interrupted.
"""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import filelock
import psutil

from recbole_ext import registry
from recbole_ext.config.settings import Layer, layered
from recbole_ext.data.catalogue import named_folder
from recbole_ext.errors import BadArgument, BadOutput, ProcessFailed, RecxError, Unsupported, quoted
from recbole_ext.federated.flower.site_folder import SITE_VARIABLE, SiteFolder
from recbole_ext.federated.task import FederatedTask
from recbole_ext.progress import Progress
from recbole_ext.tasks import all_tasks, task_of

LOOPBACK = "127.0.0.1"
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
_CONNECTION = "recx"
_START_SECONDS, _STOP_SECONDS = 120, 5
_EVERY_INTERFACE = ("0.0.0.0", "::")


def require_flower() -> None:
    if not find_spec("flwr"):
        raise Unsupported("Flower is not installed. Add it with: pip install 'recbole-ext[flower]'")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def split_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    raise BadArgument(f"The address {quoted(address)} should be HOST:PORT, with no http://.")


def connection(address: str, certificates: str | None, insecure: bool) -> dict[str, Any]:
    """A SuperLink's entry in Flower's config.toml. Off loopback it uses TLS, unless `insecure` says otherwise."""
    host = split_address(address)[0]
    if not certificates:
        return {"address": address, "insecure": insecure or is_loopback(host)}
    if insecure:
        raise BadArgument("--insecure turns TLS off, so it does not go with --root-certificates.")
    if not Path(certificates).is_file():
        raise BadArgument(f"There is no file of root certificates {certificates}.")
    return {"address": address, "root-certificates": str(Path(certificates).absolute())}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def _proxy_variables(*own_hosts: str) -> dict[str, str]:
    """The user's proxies, with this machine exempt. Flower's HTTP client would send even loopback to a proxy."""
    proxies = getproxies()  # On macOS these may be the system's, which Python stops reading once no_proxy is set.
    exempt = ",".join(filter(None, [proxies.get("no"), LOOPBACK, "localhost", "::1", *own_hosts]))
    return {f"{scheme}_proxy": url for scheme, url in proxies.items()} | {"no_proxy": exempt, "NO_PROXY": exempt}


def _proxy_variables_for(link: dict[str, Any]) -> dict[str, str]:
    """A SuperLink on another machine is still reached through the user's proxy."""
    host = split_address(link["address"])[0]
    return _proxy_variables(host) if is_loopback(host) else _proxy_variables()


def _environment(home: Path) -> dict[str, str]:
    """A private FLWR_HOME keeps out the user's own connections, whose default is a hosted service."""
    home.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return os.environ | QUIET | {"FLWR_HOME": str(home), "PATH": path, "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25"}


def flwr(home: Path, link: dict[str, Any], *arguments: str) -> dict[str, Any]:
    """Run a `flwr` command on the SuperLink `link`, and return its answer."""
    import tomli_w

    environment = _environment(home) | _proxy_variables_for(link)
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": _CONNECTION, _CONNECTION: link}}))
    command = ["flwr", *arguments, _CONNECTION, "--format", "json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        answer = {"error-message": done.stderr or done.stdout}
    if not answer.get("success"):
        reason = " ".join(str(answer.get("error-message")).split())
        raise ProcessFailed(f"`flwr {arguments[0]}` failed on the SuperLink at {link['address']}: {reason}")
    return answer


def kill(process: psutil.Process) -> None:
    with suppress(psutil.Error):  # It may have ended already.
        process.kill()


class Service:
    """A SuperLink or a SuperNode. It also ends if this process is killed."""

    def __init__(self, command: list[str], home: Path, variables: dict[str, str], logged: bool) -> None:
        self.name, self._log = command[0], home / "log.txt" if logged else None
        self._command = [sys.executable, "-m", f"{__package__}.tethered", str(os.getpid()), *command]
        self._environment = _environment(home) | variables
        self.start()

    def start(self) -> None:
        with self._log.open("ab") if self._log else open(2, "wb", closefd=False) as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = psutil.Popen(self._command, env=self._environment, start_new_session=True, **streams)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> RecxError:
        lines = self._log.read_text(errors="replace").strip().splitlines()[-3:] if self._log else []
        return ProcessFailed("\n  ".join([f"{self.name} stopped.", *lines]))

    def wait_for_port(self, host: str, port: int) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((host, port), timeout=1):
                return
            time.sleep(0.1)
        raise self.failure()

    def wait(self) -> None:
        if self._process.wait():
            raise self.failure()

    def close(self, patience: float = _STOP_SECONDS) -> None:
        """Stop the process and its children. A node has `patience` seconds to sign off from its SuperLink."""
        with suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
            self._process.terminate()
            psutil.wait_procs([self._process], patience)
            for process in family:
                kill(process)
            self._process.wait()


def start_link(home: Path, host: str, port: int, security: list[str], logged: bool = True) -> Service:
    command = ["flower-superlink", "--host", host, "--port", str(port), *security]
    return Service(command, home, _proxy_variables(host), logged)


def start_node(home: Path, link: dict[str, Any], variables: dict[str, str], key: Path | None, logged: bool) -> Service:
    command = ["flower-supernode", "--superlink", link["address"], "--host", LOOPBACK, "--port", str(free_port())]
    command += ["--insecure"] if link.get("insecure") else []
    command += ["--root-certificates", link["root-certificates"]] if "root-certificates" in link else []
    command += ["--auth-supernode-private-key", str(key)] if key else []
    return Service(command, home, variables | _proxy_variables_for(link), logged)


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
    require_flower()
    own_host, local = LOOPBACK if host in _EVERY_INTERFACE else host, is_loopback(host)
    if not (tls or insecure or local):
        raise BadArgument(f"Serving on {host} needs --certificate, --key and --root-certificates; or --insecure.")
    if allowed and not tls:
        raise BadArgument("Flower authenticates nodes over TLS only, so --allow needs the certificates.")
    address = f"[{own_host}]:{port}" if ":" in own_host else f"{own_host}:{port}"
    link, security = connection(address, str(tls.authority) if tls else None, insecure), ["--insecure"]
    if tls:
        files = {"ca-certfile": tls.authority, "certfile": tls.certificate, "keyfile": tls.key}
        security = [f"--ssl-{flag}={path}" for flag, path in files.items()]
    if not local:
        progress.warn("Whoever can reach this port can start Flower apps here and on every node. Firewall it.")
    with tempfile.TemporaryDirectory(prefix="recx-flower-", ignore_cleanup_errors=True) as home:
        security += ["--enable-supernode-auth"] if allowed else []
        with closing(start_link(Path(home), host, port, security, logged=False)) as service:
            service.wait_for_port(own_host, port)
            for key in allowed:
                flwr(Path(home), link, "supernode", "register", str(key))
            progress.note(f"The SuperLink is ready at {address}.")
            service.wait()


def site_settings(layers: list[Layer], progress: Progress) -> dict[str, Any]:
    """The settings that a site gives itself, checked. The server chooses the model, so any model's are accepted."""
    given = {str(key).lower() for layer in layers for key in layer} | {"data_path"}
    if of_server := sorted(given & {"noise_multiplier", "privacy_delta"}):
        raise BadArgument(f"The server adds the Gaussian noise, so give {of_server[0]} to `recx train`, not to a node.")
    folder = named_folder(layers, progress)
    task = next(task for task in all_tasks() if isinstance(task, FederatedTask) and task.reads(folder))
    models = [entry for entry in registry.ALL_MODELS if isinstance(task_of(entry.name), type(task))]
    settings = layered(layers, task.schema(models), progress)
    return {key: value for key, value in settings.items() if key.lower() in given}


def serve_node(link: dict[str, Any], folder: Path, name: str, settings: dict[str, Any], key: Path | None) -> None:
    """Run a SuperNode until it is interrupted. `settings` name the site's data, and override the server's."""
    require_flower()
    if key and link.get("insecure"):
        raise BadArgument("Flower authenticates nodes over TLS only, so --key needs --root-certificates.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", timeout=0):
            site = SiteFolder.for_own_data(folder.absolute(), name, settings)
            variables = {SITE_VARIABLE: str(site.path)}
            with closing(start_node(site.path / "flower", link, variables, key, logged=False)) as service:
                service.wait()
    except filelock.Timeout:
        raise BadOutput(f"Another node is using {folder}.", path=folder) from None
