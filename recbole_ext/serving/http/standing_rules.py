"""The rules on a server's command line, which apply to every request and follow their files."""

import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from recbole_ext.errors import Mismatch, RecxError, quoted, some
from recbole_ext.progress import Progress
from recbole_ext.serving.lists import ListingRun

_CHECK_EVERY = 1.0  # Seconds.


@dataclass(frozen=True)
class RuleFlags:
    """As `recx serve` takes them."""

    only: Path | None = None
    exclude: Path | None = None
    where: tuple[str, ...] = ()
    item_file: Path | None = None
    encoding: str | None = None
    keep_seen: bool | None = None
    boost: tuple[str, ...] = ()
    reserve: tuple[str, ...] = ()
    diversity: float = 0.0


def _version(path: Path) -> tuple[int, ...] | None:
    """None for a file that is gone, and for a pipe, which is read only once."""
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class StandingRules:
    """Each file is read again when it changes. If it is then faulty, what it said before stays in force."""

    def __init__(self, opened: ListingRun, flags: RuleFlags, progress: Progress, earlier: Self | None = None) -> None:
        """A newly loaded run starts with what the files said to the `earlier` one. They may be pipes, or faulty now."""
        self._opened, self.flags, self._progress = opened, flags, progress
        opened.encoding = flags.encoding or opened.encoding
        self._files = {key: path for key in ("item_file", "only", "exclude") if (path := getattr(flags, key))}
        self._checked, self._versions = time.monotonic(), {key: _version(path) for key, path in self._files.items()}
        self._ids: dict[str, list[str] | None]
        if earlier:
            self._versions, self._ids = dict(earlier._used), earlier._ids
            if earlier._opened.item_table:
                opened.use_item_table(earlier._opened.item_table)
        else:
            if flags.item_file:
                opened.set_item_table(flags.item_file)
            self._ids = {key: opened.ids_in_rule(self._files.get(key)) for key in ("only", "exclude")}
        self._used: dict[str, tuple[int, ...] | None] = dict(self._versions)  # The versions that are in force.
        self._allowed = opened.allowed(**self._ids, where=flags.where)
        for warning in opened.shaping(flags.boost, flags.reserve, flags.diversity)[1]:
            progress.warn(warning)

    def _read_again(self, key: str) -> None:
        opened, ids, path = self._opened, dict(self._ids), self._files[key]
        if key == "item_file":
            opened.set_item_table(path)
        else:
            ids[key] = found = opened.ids_in_rule(path) or []
            if found and not any(opened.knows(item=token) for token in found):  # Such as an error message.
                raise Mismatch(f"{path} has no item that the run knows, only {some(map(quoted, found), 3)}.")
        opened.shaping(self.flags.boost, self.flags.reserve, 0)
        self._allowed, self._ids = opened.allowed(**ids, where=self.flags.where), ids

    def cover_new_items(self) -> None:
        self._allowed = self._opened.rules.allowed(**self._ids, where=self.flags.where).items

    def allowed(self) -> np.ndarray | None:
        """(V) a mask of the items that may be listed now, or None for all."""
        if time.monotonic() - self._checked >= _CHECK_EVERY:
            self._checked, before = time.monotonic(), self._versions
            self._versions = {key: _version(path) for key, path in self._files.items()}
            for key in (key for key in self._files if self._versions[key] != before[key]):
                earlier = self._opened.rules, self._opened.item_table
                try:
                    self._read_again(key)
                    self._used[key] = self._versions[key]
                    self._progress.note(f"{self._files[key]} has changed, and was read again.")
                except (RecxError, OSError) as error:
                    self._opened.rules, self._opened.item_table = earlier
                    self._progress.warn(f"{error} The earlier rules of that file stay in force.")
        return self._allowed
