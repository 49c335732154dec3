"""Optuna's journal of a search, made to survive `kill -9` and a full disk."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend, JournalStorage

from recbole_ext.errors import InputError, RecxError
from recbole_ext.progress import Progress


class _NoLock:
    """The search holds its folder's lock, which ends with the process. Optuna's own lock file would outlive it."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _Backend(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        lock: Any = _NoLock()
        super().__init__(str(path), lock)
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        try:
            super().append_logs(logs)
        except OSError as error:
            advice = "Finished trials are kept. Make room, and run the same command again."
            raise RecxError(f"Could not write {self._path}: {error.strerror}. {advice}") from error


def _whole_lines(path: Path) -> tuple[bytes, bytes]:
    """The journal's whole lines, and a last one that was written only in part."""
    content = path.read_bytes() if path.exists() else b""
    *lines, torn = content.split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            json.loads(line)["op_code"]
        except (ValueError, LookupError, TypeError):
            advice = "Delete that line and all after it to go on from the earlier trials, or use another --output."
            raise InputError(f"{path} is damaged at line {number}. {advice}") from None
    return content.removesuffix(torn), torn


@contextmanager
def read_journal(path: Path) -> Iterator[JournalStorage]:
    """A copy, which needs no lock and no right to write."""
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_bytes(_whole_lines(path)[0])
        yield JournalStorage(_Backend(copy))


def open_journal(path: Path, progress: Progress) -> JournalStorage:
    """Call this with the folder locked. A last line that was written only in part is dropped."""
    whole, torn = _whole_lines(path)
    if torn:
        progress.warn(f"The last record in {path} was cut short, and is dropped. Its trial is tried again.")
        os.truncate(path, len(whole))
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)  # An earlier release may have left it.
    return JournalStorage(_Backend(path))
