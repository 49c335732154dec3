"""The ServerApp and the ClientApp. PyTorch is imported only by the messages that need it."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from recbole_ext import machine
from recbole_ext.display import printable
from recbole_ext.errors import RecxError
from recbole_ext.federated.flower.exchange import Packet
from recbole_ext.federated.flower.launch import EVENTS
from recbole_ext.federated.flower.site_folder import SITE_VARIABLE, SiteFolder
from recbole_ext.federated.flower.tethered import end_with
from recbole_ext.progress import Relay
from recbole_ext.runs.folder import Run

server_app, client_app = ServerApp(), ClientApp()


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, RecxError) else f"{type(error).__name__}: {error}"


@server_app.main()
def _serve(grid: Grid, context: Context) -> None:
    run, scratch = (Path(str(context.run_config[key])) for key in ("run", "scratch"))

    def send(event: tuple[str, Any]) -> None:
        with (scratch / EVENTS).open("a") as file:
            file.write(json.dumps(event) + "\n")

    send(("started", os.getpid()))
    end_with(int(context.run_config["launcher"]))  # The launcher holds the run's lock.
    try:
        from recbole_ext.federated.flower.server import serve

        with machine.kernels_of((opened := Run.open(run)).stored_settings()):
            scores = serve(grid, opened, scratch, Relay(send))
    except Exception as error:
        send(("failed", [type(error).__name__ if isinstance(error, RecxError) else "ProcessFailed", _reason(error)]))
        raise
    send(("done", scores))


def answer(folder: SiteFolder, request: Packet) -> Packet:
    """Reply to a request. A real site does not send the reason for a failure, which could quote its data."""
    named = {"name": folder.name, "identity": folder.identity}
    if folder.shard and request.metadata["ask"] == "hello":
        return Packet(named)
    try:
        from recbole_ext.federated.flower.site import respond

        reply = respond(folder, request)
    except Exception as error:
        sys.stderr.write(f"Error: {printable(_reason(error))}\n")  # The node's log.
        return Packet(named | {"failed": _reason(error) if folder.shard else "Its own log says why."})
    return Packet(named | reply.metadata, reply.arrays)


@client_app.query()
def _reply(message: Message, context: Context) -> Message:
    reply = answer(SiteFolder(Path(os.environ[SITE_VARIABLE])), Packet.of(message.content))
    return Message(reply.content(), reply_to=message)
