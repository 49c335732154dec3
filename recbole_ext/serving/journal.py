"""The file of a server's events: one JSON object on each line, which `recx convert table` reads.

Every process appends under a lock on the file, and learns of all events by reading it, its own too. So workers, a
restarted server and a newly loaded run all have the same events.
"""

import fcntl
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from recbole_ext.errors import BadFile, BadOutput
from recbole_ext.files import open_private, writing
from recbole_ext.io.values import plain
from recbole_ext.progress import Progress

LEAST_HELD = 250_000  # A server holds at least so many of the latest events, and starts anew at twice as many.
_START, _LONGEST_LINE = b'{"user": ', 2**16


class Event(NamedTuple):
    user: str
    item: str
    time: float | None = None  # Epoch seconds. Each event in the file has one.
    event: str | None = None
    id: str | None = None


def _parsed(line: bytes) -> Event | None:
    with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
        record = dict(json.loads(line))
        kind, key = (None if record.get(name) is None else str(record[name]) for name in ("event", "id"))
        user, item, when = plain(record["user"]), plain(record["item"]), float(record["time"])
        return Event(user, item, when, kind, key) if user and item and math.isfinite(when) else None
    return None


class Journal:
    """One reader's view of the file. It starts among the latest events, at a line that only their number decides."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress
        self._ids, self._unread, self.held = set[int](), list[Event](), 0
        self._named: int | None = None  # The file whose entry in its folder is known to be on the disk.
        if path.exists() and not path.is_file():
            raise BadOutput(f"{path} is not a plain file, so it cannot keep the events.", path=path)
        with writing(path), open_private(self._path, "a+") as file:
            first = os.pread(file.fileno(), _LONGEST_LINE, 0).partition(b"\n")
            if not _parsed(first[0]) and (first[1] or not _START.startswith(first[0][: len(_START)])):
                raise BadFile(f"{path} holds other data than a server's events. Give --events a new file.", path=path)
            with self._locked(file) as size, path.open("rb") as lines:
                self._inode = os.fstat(file.fileno()).st_ino
                fcntl.flock(file, fcntl.LOCK_UN)  # What is whole now will not change.
                starts, offset = [0], 0
                for number, line in enumerate(lines, 1):
                    if (offset := offset + len(line)) > size:
                        break
                    starts += [offset] * (number % LEAST_HELD == 0)
                self._offset = starts[max(0, len(starts) - 2)]
                self._read_to(file, size)

    @contextmanager
    def _locked(self, file: FileIO) -> Iterator[int]:
        """Yields the file's size. A line that a killed writer has left unfinished was never acknowledged, and goes."""
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            if (size := os.fstat(file.fileno()).st_size) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                last = os.pread(file.fileno(), _LONGEST_LINE, max(0, size - _LONGEST_LINE)).rpartition(b"\n")[2]
                size = size + (file.write(b"\n") or 0) if _parsed(last) else file.truncate(size - len(last))
            yield size
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)

    def _read_to(self, file: FileIO, size: int) -> None:
        if (inode := os.fstat(file.fileno()).st_ino) != self._inode or size < self._offset:  # It was moved or emptied.
            self._inode, self._offset = inode, 0
        lines = os.pread(file.fileno(), size - self._offset, self._offset).splitlines()
        events = [event for line in lines if (event := _parsed(line))]
        if broken := sum(map(bool, lines)) - len(events):
            self._progress.warn(f"{broken:,} lines of {self._path} are no events, and are skipped.")
        self._offset, self.held = size, self.held + len(lines)
        self._ids.update(hash(event.id) for event in events if event.id is not None)
        self._unread += events

    def read(self) -> list[Event]:
        """The events since the last call."""
        with suppress(OSError):  # The next write reports it.
            status = self._path.stat()
            if (status.st_ino, status.st_size) != (self._inode, self._offset):
                with open_private(self._path, "a+") as file, self._locked(file) as size:
                    self._read_to(file, size)
        events, self._unread = self._unread, []
        return events

    def append(self, events: Sequence[Event]) -> tuple[int, FileIO]:
        """All or none of the events whose ids are new. Returns their number, and the file for `sync`."""
        with writing(self._path), open_private(self._path, "a+") as file, self._locked(file) as size:
            self._read_to(file, size)
            firsts: dict[str | int, Event] = {}
            for place, event in enumerate(events):
                firsts.setdefault(place if event.id is None else event.id, event)
            new = [event for event in firsts.values() if event.id is None or hash(event.id) not in self._ids]
            text = "".join(json.dumps(event._asdict()) + "\n" for event in new).encode()
            try:
                while text:
                    text = text[file.write(text) :]
            except OSError:
                file.truncate(size)
                raise
            return len(new), FileIO(os.dup(file.fileno()))

    def sync(self, file: FileIO) -> None:
        """Waits until the file and its name are on the disk. It may run in another thread."""
        with writing(self._path), file:
            os.fsync(file.fileno())
            if self._named != (inode := os.fstat(file.fileno()).st_ino):
                folder = os.open(self._path.resolve().parent, os.O_RDONLY)
                os.fsync(folder)
                os.close(folder)
                self._named = inode
