"""The rules that a server applies to every request. They follow their files."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recbole_ext.errors import RecxError
from recbole_ext.progress import Progress
from recbole_ext.runs.listing import ListingRun

_CHECK_EVERY = 1.0  # Seconds.


@dataclass(frozen=True)
class RuleFlags:
    """As `recx serve` takes them."""

    only: Path | None = None
    exclude: Path | None = None
    where: tuple[str, ...] = ()
    item_file: Path | None = None
    encoding: str | None = None


class StandingRules:
    """If a changed file cannot be read, the earlier rules stay in force."""

    def __init__(self, opened: ListingRun, flags: RuleFlags, progress: Progress) -> None:
        self._opened, self._flags, self._progress = opened, flags, progress
        opened.encoding = flags.encoding or opened.encoding
        self._checked, self._versions = time.monotonic(), self._file_versions()
        self._read()

    def _file_versions(self) -> list[tuple[int, ...] | None]:
        flags, versions = self._flags, list[tuple[int, ...] | None]()
        for path in filter(None, (flags.only, flags.exclude, flags.item_file)):
            try:
                versions.append(((status := path.stat()).st_ino, status.st_size, status.st_mtime_ns))
            except OSError:
                versions.append(None)
        return versions

    def _read(self) -> None:
        if self._flags.item_file:
            self._opened.set_item_table(self._flags.item_file)
        self._allowed = self._opened.allowed(self._flags.only, self._flags.exclude, self._flags.where)

    def allowed(self) -> np.ndarray | None:
        """(V) a mask of the items that may be listed now, or None for all."""
        if time.monotonic() - self._checked >= _CHECK_EVERY:
            self._checked, before, self._versions = time.monotonic(), self._versions, self._file_versions()
            if self._versions != before:
                earlier = self._opened.rules
                try:
                    self._read()
                    self._progress.note("A file of the rules has changed, and was read again.")
                except (RecxError, OSError) as error:
                    self._opened.rules = earlier
                    self._progress.warn(f"{error} The earlier rules stay in force.")
        return self._allowed
