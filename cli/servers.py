"""`recx serve` and `flower`, which run until they are interrupted, and `promote`, which chooses the served run."""

import os
import shlex
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from recbole_ext.display import protocol_in_full
from recbole_ext.errors import BadOutput, Unsupported
from recbole_ext.federated.flower.connection import Connection, require_flower
from recbole_ext.user_models import importing

from . import options
from .terminal import TerminalProgress, print_json, print_line

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True)
_WRITTEN = click.Path(dir_okay=False, path_type=Path)
_KEPT_OUT = 3
_authority = click.option("--root-certificates", "authority", type=_FILE, help="The CA that signed the certificate.")
_insecure = click.option("--insecure", is_flag=True, help="Allow plain HTTP off loopback.")


def _work(loading: dict[str, Any], chosen: dict[str, Any], rules: dict[str, Any], shared: Any, listen: Any) -> None:
    from recbole_ext.api import load
    from recbole_ext.serving.http import server
    from recbole_ext.serving.http.service import Options
    from recbole_ext.serving.http.standing_rules import RuleFlags

    progress, own = TerminalProgress(), Options(**chosen, rules=RuleFlags(**rules), shared=shared)
    server.work(partial(load, **loading, progress=progress), own, progress, listen)


@click.command()
@options.run_folder
@click.option("--events", type=_WRITTEN, help="Take events, and keep them in this file of JSON lines.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Off loopback, it needs RECX_API_KEY.")
@click.option("--no-auth", is_flag=True, help="Listen off loopback without a key, behind a gateway that checks.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, show_default=True, help="Processes.")
@click.option("--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="For scoring, in each.")
@click.option("--request-log", type=_WRITTEN, help="Append a line of JSON for each request to this file.")
@options.keep_seen
@options.rules
@options.shaping
@options.new_items
@options.trusted_model
@options.device
def serve(host: str, no_auth: bool, port: int, workers: int, **flags: Any) -> None:
    """Answer HTTP requests for lists or predictions.

    RUN may be the link of `recx promote`, which the server follows. The rules apply to every request, and their files
    are read again when they change.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise Unsupported("Serving needs more packages. Install them with: pip install 'recbole-ext[serve]'")
    from recbole_ext.serving.http import workers as processes

    key = os.environ.get("RECX_API_KEY", "").strip() or None
    if key and no_auth:
        raise click.UsageError("RECX_API_KEY is set, so requests need that key. Unset it, or leave out --no-auth.")
    processes.check_exposure(host, port, bool(key) or no_auth)
    chosen = {name: flags.pop(name) for name in ("run", "events", "request_log", "threads")}
    if log := chosen["request_log"]:
        _check_log(log, chosen["events"])
    progress = (loading := options.take_loading(flags)).pop("progress")
    processes.serve(partial(_work, loading, chosen | {"key": key}, flags), host, port, workers, progress)


def _check_log(log: Path, events: Path | None) -> None:
    start = b""
    if log.is_file():
        with log.open("rb") as file:
            start = file.read(8)
    if start not in (b"", b'{"time":') or (events and events.resolve() == log.resolve()):
        raise BadOutput(f"{log} is for other data than a request log. Give --request-log a new file.", path=log)


@click.command()
@options.run_folder
@click.option("--link", required=True, type=click.Path(path_type=Path), help="The link that `recx serve` follows.")
@click.option("--force", is_flag=True, help="Repoint the link without a comparison, as when going back.")
@options.trusted_model
@options.as_json
def promote(run: Path, link: Path, force: bool, model: str | None, as_json: bool) -> None:
    """Make a run the live one, unless it is worse.

    The exit status is 0 if the link now names RUN, and 3 if the comparison has kept it out.
    """
    from recbole_ext.api import promote as decide

    found = decide(run, link, force=force, model=model, progress=TerminalProgress())
    if as_json:
        print_json(found)
    else:
        print_line(f"{link} now names {run}." if found["promoted"] else f"{link} still names {found['previous']}.")
        print_line(found["reason"])
        if protocol := found["scores"].get("protocol"):
            print_line(f"Protocol: {protocol_in_full(protocol)}")
        if found["previous"]:
            aim, other = ("To go back", found["previous"]) if found["promoted"] else ("To serve it anyway", str(run))
            print_line(f"{aim}: {shlex.join(['recx', 'promote', other, '--link', str(link), '--force'])}")
    if not found["promoted"]:
        raise click.exceptions.Exit(_KEPT_OUT)


@click.group()
def flower() -> None:
    """Serve a federation of real sites. `recx train --engine flower --address` then trains on it."""


@flower.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(1, 65535), default=9092, show_default=True, help="The port to listen on.")
@_authority
@click.option("--certificate", type=_FILE, help="This server's TLS certificate.")
@click.option("--key", type=_FILE, help="Its private key.")
@click.option("--allow", "allowed", type=_FILE, multiple=True, help="A site's public key. Then no other node can join.")
@_insecure
def link(host: str, port: int, allowed: tuple[Path, ...], insecure: bool, **files: Any) -> None:
    """Run the coordinator's SuperLink, until Ctrl-C."""
    require_flower()
    from recbole_ext.federated.flower.link import Certificates, serve_link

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
@options.trusted_model
@options.settings(options.device)
def node(
    address: str, output: Path, name: str | None, authority: Path | None, key: Path | None, insecure: bool, **flags: Any
) -> None:
    """Run a site's node on its own data, until Ctrl-C. Settings given here win over the server's.

    It runs only built-in models, and the classes that this user has allowed with --model and --network.
    """
    require_flower()
    from recbole_ext.federated.flower.node import serve_node
    from recbole_ext.federated.flower.site_folder import site_settings

    server, progress = Connection.to(address, authority, insecure), TerminalProgress()
    importing.trust(flags.pop("model"))
    settings = site_settings(options.layers(**flags), progress)
    serve_node(server, output, name or settings["dataset"], settings, key, progress)
