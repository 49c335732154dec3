"""How the library reports what it is doing. It never prints."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Progress:
    """Ignores every report. Subclass it to show them."""

    def note(self, text: str) -> None:
        """A step is done."""

    def warn(self, text: str) -> None:
        """Work goes on, but not quite as the user may expect."""

    def unused(self, keys: Collection[str], text: str) -> None:
        """These settings have no effect, as the text says."""
        self.warn(text)

    def step(self, entry: dict[str, Any]) -> None:
        """An epoch or a round is saved. `entry` is its part of the result's `history`."""

    @contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Callable[[float], None]]:
        """Long work. Yields a function that takes the amount done since its last call."""
        yield lambda amount: None


class Relay(Progress):
    """Passes each report to `send` as a pair of its kind and its content, so that another process can show it."""

    def __init__(self, send: Callable[[tuple[str, Any]], None]) -> None:
        self._send = send

    def note(self, text: str) -> None:
        self._send(("note", text))

    def warn(self, text: str) -> None:
        self._send(("warn", text))

    def step(self, entry: dict[str, Any]) -> None:
        self._send(("step", entry))


SILENT = Progress()
CURRENT = ContextVar("progress", default=SILENT)  # For code that is too deep in a model to be given a `Progress`.
