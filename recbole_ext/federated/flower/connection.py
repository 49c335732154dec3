"""How a SuperLink is reached: its address, TLS, proxies, and the secret that only its coordinator has."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from recbole_ext.errors import BadArgument, Unsupported, quoted
from recbole_ext.files import cache_folder

LOOPBACK = "127.0.0.1"
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
HEARTBEAT_SECONDS, LOST_AFTER_SECONDS = 1, 8  # A node that is silent for that long counts as offline.


def require_flower() -> None:
    """Call this before Flower is imported, which reads these variables once."""
    if not find_spec("flwr"):
        raise Unsupported("Flower is not installed. Add it with: pip install 'recbole-ext[flower]'")
    os.environ.update(QUIET)
    os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")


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


@dataclass(frozen=True)
class Connection:
    """To a SuperLink. `authority` is the file of its root certificates."""

    address: str
    insecure: bool
    authority: str | None = None

    @classmethod
    def to(cls, address: str, certificates: str | Path | None, insecure: bool) -> "Connection":
        """Off loopback it uses TLS, unless `insecure` says otherwise."""
        host = split_address(address)[0]
        if not certificates:
            return cls(address, insecure or is_loopback(host))
        if insecure:
            raise BadArgument("--insecure turns TLS off, so it does not go with --root-certificates.")
        if not Path(certificates).is_file():
            raise BadArgument(f"There is no file of root certificates {certificates}.")
        return cls(address, False, str(Path(certificates).absolute()))

    def certificates(self) -> bytes | None:
        return Path(self.authority).read_bytes() if self.authority else None

    @contextmanager
    def proxies(self) -> Iterator[None]:
        """Make HTTP clients within this. On loopback they then see no proxy, so none can stop them."""
        if not is_loopback(split_address(self.address)[0]):
            yield
            return
        hidden = {name: os.environ.pop(name) for name in [*os.environ] if name.lower().endswith("_proxy")}
        os.environ["no_proxy"] = "*"  # For the system's own settings.
        try:
            yield
        finally:
            del os.environ["no_proxy"]
            os.environ.update(hidden)


def secret_file(port: int) -> Path:
    """Where `recx flower link` leaves its secret for `recx train`. Only their common user may read it."""
    return cache_folder() / "flower" / f"link-{port}.secret"
