"""The server's socket, and the processes that answer on it."""

import ipaddress
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from recbole_ext.errors import BadArgument, BadOutput, ProcessFailed, RecxError
from recbole_ext.progress import Progress

Work = Callable[[Path | None, Callable[[], socket.socket]], None]  # It gets the workers' folder, and a way to listen.
_SPAWN = multiprocessing.get_context("spawn")  # OpenMP does not survive a fork.
_RESTART_AFTER = 1.0  # Seconds.
_BACKLOG = 2048


def _cannot_listen(host: str, port: int, error: Exception) -> BadOutput:
    return BadOutput(f"Cannot listen on {host}, port {port}: {error}. See --host and --port.")


def check_exposure(host: str, port: int, is_guarded: bool) -> None:
    try:
        addresses = [found[4][0] for found in socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)]
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    if not is_guarded and not all(ipaddress.ip_address(address).is_loopback for address in addresses):
        raise BadArgument(
            f"Anyone who can reach {host or 'this machine'} could read any user's list.",
            "Set RECX_API_KEY to a secret, or give --no-auth if a gateway checks the requests.",
            flag="--no-auth",
        )


def _bound(host: str, port: int, among_others: bool = False) -> socket.socket:
    """It does not listen yet, so a client is refused, and does not wait, while the run is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each answer is delayed.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, among_others)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def _in_worker(work: Work, shared: Path, listener: socket.socket, parent: Connection) -> None:
    def listen() -> socket.socket:
        """Linux spreads connections evenly over several sockets. On one, the first worker to wake would take all."""
        host, port = listener.getsockname()[:2]
        (own := _bound(host, port, among_others=True) if sys.platform == "linux" else listener).listen(_BACKLOG)
        parent.send(None)
        return own

    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            work(shared, listen)
        except RecxError as error:
            parent.send(error)


class _Workers:
    def __init__(self, work: Work, shared: Path, listener: socket.socket) -> None:
        self._arguments, self.processes = (work, shared, listener), list[Any]()

    def start(self, count: int) -> None:
        """Returns once they are ready, or raises the error of one."""
        pipes = [_SPAWN.Pipe(duplex=False) for _ in range(count)]
        for _, sender in pipes:
            self.processes.append(_SPAWN.Process(target=_in_worker, args=(*self._arguments, sender)))
            self.processes[-1].start()
            sender.close()
        for receiver, _ in pipes:
            try:
                error = receiver.recv()
            except EOFError:
                error = ProcessFailed("A worker ended before it was ready.")
            if error:
                raise error

    def keep(self, count: int, progress: Progress) -> None:
        """Replaces any that end, for ever."""
        while True:
            self.processes = [process for process in self.processes if process.is_alive()]
            if len(self.processes) >= count:
                wait([process.sentinel for process in self.processes])
                progress.warn("A worker has ended. Another takes its place.")
                time.sleep(_RESTART_AFTER)
                continue
            try:
                self.start(count - len(self.processes))
            except RecxError as error:
                progress.warn(f"A new worker could not start: {error}")
                time.sleep(10 * _RESTART_AFTER)

    def stop(self) -> None:
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.join()


def serve(work: Work, host: str, port: int, count: int, progress: Progress) -> None:
    """Until the process is interrupted or terminated."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is sent to ask for a reload, which comes by itself.
    with _bound(host, port) as listener:

        def announce() -> None:
            address, chosen = listener.getsockname()[:2]
            url = f"http://{f'[{address}]' if ':' in address else address}:{chosen}"
            progress.note(f"Serving on {url} (its OpenAPI page is {url}/docs). Stop with Ctrl-C.")

        def listen() -> socket.socket:
            try:
                listener.listen(_BACKLOG)
            except OSError as error:  # Another server has started there meanwhile.
                raise _cannot_listen(host, port, error) from error
            announce()
            return listener

        progress.note("Warming up.")
        if count == 1:
            return work(None, listen)
        with tempfile.TemporaryDirectory(prefix="recx-serve-") as folder:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
            Path(folder, "weights").mkdir()
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            workers = _Workers(work, Path(folder), listener)
            try:
                workers.start(count)
                announce()
                workers.keep(count, progress)
            finally:
                workers.stop()
