"""`recx serve` and `flower`, which run until they are interrupted."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from recbole_ext.errors import Unsupported

from . import options
from .terminal import TerminalProgress

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True)
_authority = click.option("--root-certificates", "authority", type=_FILE, help="The CA that signed the certificate.")
_insecure = click.option("--insecure", is_flag=True, help="Allow plain HTTP off loopback.")


@click.command()
@options.run_folder
@click.option("--host", default="127.0.0.1", show_default=True, help="The server has no authentication.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="For scoring.")
@options.keep_seen
@options.rules
@options.new_items
@options.trusted_model
@options.device
def serve(run: Path, host: str, port: int, threads: int, **flags: Any) -> None:
    """Answer HTTP requests for lists or predictions.

    The rules apply to every request. Their files are read again when they change.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise Unsupported("Serving needs FastAPI and uvicorn. Install them with: pip install 'recbole-ext[serve]'")
    from recbole_ext.api import load
    from recbole_ext.serving.http import server
    from recbole_ext.serving.http.routes import RuleFlags

    opened = load(run, **options.take_loading(flags))
    server.serve(opened, RuleFlags(**flags), host, port, threads, TerminalProgress())


@click.group()
def flower() -> None:
    """Serve a federation of real sites. `recx train --engine flower --address` then trains on it."""


@flower.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(1, 65535), default=9092, show_default=True)
@_authority
@click.option("--certificate", type=_FILE, help="This server's TLS certificate.")
@click.option("--key", type=_FILE, help="Its private key.")
@click.option("--allow", "allowed", type=_FILE, multiple=True, help="A site's public key. Then no other node can join.")
@_insecure
def link(host: str, port: int, allowed: tuple[Path, ...], insecure: bool, **files: Any) -> None:
    """Run the coordinator's SuperLink, until Ctrl-C."""
    from recbole_ext.federated.flower.processes import Certificates, serve_link

    if any(files.values()) != all(files.values()):
        raise click.UsageError("--root-certificates, --certificate and --key go together.")
    serve_link(host, port, Certificates(**files) if files["key"] else None, allowed, insecure, TerminalProgress())


@flower.command()
@click.option("--address", required=True, metavar="HOST:PORT", help="The SuperLink.")
@click.option("--dataset", required=True, metavar="NAME", help="This site's own data.")
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="For private state.")
@click.option("--name", help="This site's name at the server.  [default: that of the data set]")
@_authority
@click.option("--key", type=_FILE, help="This site's private key.")
@_insecure
@options.settings(options.device)
def node(
    address: str, output: Path, name: str | None, authority: Path | None, key: Path | None, insecure: bool, **flags: Any
) -> None:
    """Run a site's SuperNode on its own data, until Ctrl-C. Settings given here win over the server's."""
    from recbole_ext.federated.flower.processes import connection, serve_node, site_settings

    server = connection(address, str(authority) if authority else None, insecure)
    settings = site_settings(options.layers(**flags), TerminalProgress())
    serve_node(server, output, name or settings["dataset"], settings, key)
