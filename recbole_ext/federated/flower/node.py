"""A site's node. It answers requests with the installed recx, and never fetches or runs a Flower app.

It stands in for the program `flower-supernode`, on Flower's own connection. The work is done in a second process, so
that heartbeats go on whatever that does, and so that its crash is survived.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import filelock
import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common.constant import HEARTBEAT_CALL_TIMEOUT, HEARTBEAT_PATIENCE
from flwr.supercore import heartbeat
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.run import RunNotRunningException
from flwr.supernode import fleet_http_connection

from recbole_ext.display import printable
from recbole_ext.errors import BadArgument, BadFile, BadOutput, ProcessFailed
from recbole_ext.federated.flower import secure
from recbole_ext.federated.flower.connection import HEARTBEAT_SECONDS, LOST_AFTER_SECONDS, Connection
from recbole_ext.federated.flower.exchange import ROWS, SUMS, Arrays, Packet
from recbole_ext.federated.flower.site_folder import SiteFolder
from recbole_ext.machine import end_with
from recbole_ext.progress import Progress

_BUSY_PAUSE, _IDLE_PAUSE, _BUSY_SECONDS = 0.05, 1.0, 30  # A node asks for work less often when there has been none.
_ONLINE = ".online"  # In a site's folder, until its node has signed off.


class Node:
    """Turns a request into its reply. Under secure aggregation it holds the site's sums back until they are masked."""

    def __init__(self, answer: Callable[[Packet], Packet]) -> None:
        self._answer, self._context = answer, Context(0, 0, {}, RecordDict(), {})
        self._held: Arrays | None = None

    def _take_sums(self) -> Arrays:
        """Each set of sums is masked once, so that no two totals can differ by just this site."""
        held, self._held = self._held, None
        if held is None:
            raise ProcessFailed("This node holds no sums.")
        return held

    def reply(self, message: Message) -> Message:
        try:
            if message.metadata.message_type == MessageType.TRAIN:
                return secure.reply(message, self._context, self._take_sums)
            found = self._answer(request := Packet.of(message.content))
            if request.metadata.get("masked"):
                self._held, rows = found.section(SUMS), {ROWS + name: x for name, x in found.section(ROWS).items()}
                found = Packet(found.metadata | {"layout": secure.layout_of(self._held)}, rows)
            return Message(found.content(), reply_to=message)
        except Exception as error:  # A request may be anything. The reason stays here.
            sys.stderr.write(f"Error: A request failed: {printable(f'{type(error).__name__}: {error}')}\n")
            return Message(Error(0, "The site's own log says why."), reply_to=message)


@cache
def _site(folder: Path) -> Any:
    from recbole_ext.federated.flower.site import Site  # Imports PyTorch.

    return Site(SiteFolder(folder))


def _answer(folder: Path, request: Packet) -> Packet:
    return _site(folder).answer(request)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with(parent)


@contextmanager
def _worker(folder: Path) -> Iterator[Callable[[Packet], Packet]]:
    """Answers in a process of its own, which is started again after a crash."""
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),))
    pool = start()

    def answer(request: Packet) -> Packet:
        nonlocal pool
        try:
            return pool.submit(_answer, folder, request).result()
        except BrokenProcessPool:
            pool = start()
            raise

    try:
        yield answer
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        pool.shutdown()


def _key_pair(path: Path) -> tuple[ec.EllipticCurvePrivateKey, ec.EllipticCurvePublicKey]:
    try:
        if isinstance(key := load_ssh_private_key(path.read_bytes(), None), ec.EllipticCurvePrivateKey):
            return key, key.public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise BadFile(f"{path} is not a private ECDSA key without a passphrase. Make one with ssh-keygen.", path=path)


def _beat_often() -> None:
    """Flower has no setting for this. With its own constants, a lost node goes unnoticed for a minute."""
    vars(heartbeat)["HEARTBEAT_DEFAULT_INTERVAL"] = HEARTBEAT_CALL_TIMEOUT + HEARTBEAT_SECONDS
    vars(fleet_http_connection)["HEARTBEAT_DEFAULT_INTERVAL"] = LOST_AFTER_SECONDS / HEARTBEAT_PATIENCE


def _serve_one(node: Node, calls: Any) -> bool:
    """Returns whether there was a request."""
    _, receive, send, _, _, pull_object, push_object, confirm = calls
    if not (received := receive()):
        return False
    run, tree, started = received[0].metadata.run_id, received[1], time.monotonic()
    request = pull_and_inflate_object_from_tree(
        tree, partial(pull_object, run), partial(confirm, run), return_type=Message
    )
    vars(request.metadata)["_message_id"] = tree.object_id
    reply = node.reply(request)
    vars(reply.metadata)["_message_id"] = reply.object_id
    with no_object_id_recompute():
        wanted, session = send(reply, get_object_tree(reply), time.monotonic() - started)
        push_objects(get_all_nested_objects(reply), partial(push_object, run, session), object_ids_to_push=wanted)
    return True


def run_node(link: Connection, folder: SiteFolder, key: Path | None, progress: Progress) -> None:
    """Until it is interrupted."""
    keys, online = _key_pair(key) if key else None, folder.path / _ONLINE
    _beat_often()
    if keys and online.exists():
        progress.note("This site's last node did not sign off, so this one waits until the SuperLink has missed it.")
        time.sleep(LOST_AFTER_SECONDS + HEARTBEAT_SECONDS)
    connect = partial(
        fleet_http_connection.http_request_response, link.address, link.insecure, link.certificates(), keys
    )
    try:
        with link.proxies(), connect() as calls, _worker(folder.path) as answer:
            online.touch()
            progress.note(f"The site {folder.name} is connected to {link.address}.")
            node, latest = Node(answer), time.monotonic()
            while True:
                try:
                    if _serve_one(node, calls):
                        latest = time.monotonic()
                        continue
                except (httpx.HTTPError, ObjectPullError, ObjectPushError, RunNotRunningException) as error:
                    progress.warn(f"A request or its reply was lost ({type(error).__name__}).")
                    latest -= _BUSY_SECONDS
                time.sleep(_BUSY_PAUSE if time.monotonic() - latest < _BUSY_SECONDS else _IDLE_PAUSE)
    finally:
        online.unlink(missing_ok=True)
    raise ProcessFailed(f"The connection to {link.address} has ended.")


def serve_node(
    link: Connection, folder: Path, name: str, settings: dict[str, Any], key: Path | None, progress: Progress
) -> None:
    """Run a real site's node. `settings` name the site's data, and override the server's."""
    if key and link.insecure:
        raise BadArgument("Flower authenticates nodes over TLS only, so --key needs --root-certificates.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it signs off.
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", timeout=0):
            run_node(link, SiteFolder.for_own_data(folder.absolute(), name, settings), key, progress)
    except filelock.Timeout:
        raise BadOutput(f"Another node is using {folder}.", path=folder) from None
