"""The coordinator's SuperLink. It passes messages on and runs no app, and only its own user can start a run on it.

Flower's program `flower-superlink` lets anyone submit an app, and runs it. So recx builds the same server from Flower's
parts, with a secret for the Control and Runtime APIs, and without the process that would run apps.
"""

import secrets
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.common.constant import (
    ACCESS_TOKEN_KEY,
    ISOLATION_MODE_PROCESS,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    TRANSPORT_TYPE_GRPC_RERE,
)
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig
from flwr.superlink.main import create_app
from flwr.superlink.servicer.fleet import fleet_handlers

from recbole_ext.errors import BadArgument, BadFile, ProcessFailed
from recbole_ext.federated.flower.connection import HEARTBEAT_SECONDS, is_loopback, secret_file
from recbole_ext.files import make_folder, open_private, writing
from recbole_ext.progress import Progress


@dataclass(frozen=True)
class Certificates:
    """The files that a SuperLink needs for TLS."""

    authority: Path
    certificate: Path
    key: Path


class _OnlyCoordinator(NoOpControlAuthnPlugin):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def validate_tokens_in_metadata(self, metadata: Sequence[tuple[str, str | bytes]]) -> Any:
        if secrets.compare_digest(str(dict(metadata).get(ACCESS_TOKEN_KEY, "")).encode(), self._secret):
            return super().validate_tokens_in_metadata(metadata)
        return False, None


def _public_key(path: Path) -> bytes:
    try:
        if isinstance(key := load_ssh_public_key(path.read_bytes()), ec.EllipticCurvePublicKey):
            return public_key_to_bytes(key)
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise BadFile(f"{path} is not a public ECDSA key. Make one with: ssh-keygen -t ecdsa -b 384", path=path)


def _app(host: str, port: int, secure: bool, secret: str, allowed: set[bytes]) -> Any:
    setattr(fleet_handlers, "HEARTBEAT_MIN_INTERVAL", HEARTBEAT_SECONDS)  # noqa: B010
    unused: Any = dict.fromkeys(("health_server_address", "event_log_plugin", "fleet_event_log_plugin", "certificates"))
    unused |= dict.fromkeys(
        ("artifact_provider", "fleet_api_address", "ssl_ca_certfile", "ssl_certfile", "ssl_keyfile")
    )
    unused |= dict.fromkeys(("enable_event_log", "simulation", "runtime_dependency_install"), False)
    config = SuperLinkLifespanConfig(
        control_address="",
        host=host,
        port=port,
        insecure=not secure,
        superexec_auth_secret=secret.encode(),
        authn_plugin=_OnlyCoordinator(secret),
        enable_supernode_auth=bool(allowed),
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        database=FLWR_IN_MEMORY_DB_NAME,
        isolation=ISOLATION_MODE_PROCESS,
        **unused,
    )
    app = create_app(config, SuperLinkLifespan)
    for key in allowed:
        app.state.linkstate_factory.state().create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, HEARTBEAT_SECONDS)
    return app


def serve_link(
    host: str,
    port: int,
    tls: Certificates | None,
    allowed: Sequence[Path],
    insecure: bool,
    progress: Progress,
    secret_path: Path | None = None,
) -> None:
    """Run a SuperLink until it is interrupted. With `allowed` public keys, only their nodes can join."""
    if not (tls or insecure or is_loopback(host)):
        raise BadArgument(f"Serving on {host} needs --certificate, --key and --root-certificates; or --insecure.")
    if tls and insecure:
        raise BadArgument("--insecure turns TLS off, so it does not go with --root-certificates.")
    if allowed and not tls:
        raise BadArgument("Flower authenticates nodes over TLS only, so --allow needs the certificates.")
    if not allowed and not is_loopback(host):
        progress.warn("Whoever can reach this port can join as a site. Name the sites' keys with --allow.")
    secret, path = secrets.token_hex(32), secret_path or secret_file(port)
    files: Any = {"ssl_certfile": tls.certificate, "ssl_keyfile": tls.key} if tls else {}
    config = uvicorn.Config(
        _app(host, port, bool(tls), secret, {*map(_public_key, allowed)}), log_level="error", **files
    )
    with ExitStack() as stack:
        try:
            config.load()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = stack.enter_context(socket.create_server((host, port), family=family))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            raise ProcessFailed(
                f"Cannot serve on {host}:{port}{' with this certificate and key' * bool(tls)}: {error}."
            ) from error
        make_folder(path.parent)
        with writing(path):
            path.unlink(missing_ok=True)
            with open_private(path, "x") as file:
                file.write(secret.encode())
        stack.callback(path.unlink, missing_ok=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that this clean-up is done.
        progress.note(f"The SuperLink is ready at {f'[{host}]' if ':' in host else host}:{port}.")
        uvicorn.Server(config).run([listener])
