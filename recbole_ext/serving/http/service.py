"""The run that answers now. It follows the link, and takes in the file of events."""

import gc
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from recbole_ext.errors import Mismatch, NoData, Unsupported
from recbole_ext.next_item.service.recommender import Recommender
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.serving import journal
from recbole_ext.serving.http.batcher import Batcher
from recbole_ext.serving.http.metrics import Metrics
from recbole_ext.serving.http.standing_rules import RuleFlags, StandingRules
from recbole_ext.serving.lists import ListingRun

_LOOK_EVERY, _RETRY_AFTER = 0.25, 60.0  # Seconds.
Version = tuple[Path, float | None]  # A run's folder, and when it was finished.


@dataclass(frozen=True)
class Options:
    """As `recx serve` takes them."""

    run: Path
    rules: RuleFlags = RuleFlags()  # noqa: RUF009
    events: Path | None = None
    request_log: Path | None = None
    key: str | None = None
    threads: int = 1
    shared: Path | None = None  # A folder that the workers have in common.


def _version(run: Path) -> Version:
    folder = run.resolve()
    with suppress(OSError):
        return folder, Run(folder).result_file.stat().st_mtime
    return folder, None


def sweep() -> None:
    """Frees a run that is no longer served. Later collections skip what is left, and so do not delay requests."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


class Loaded:
    """A run that is warmed up, with its rules and its events."""

    def __init__(self, service: "Service", version: Version, earlier: "Loaded | None") -> None:
        options, progress = service.options, service.progress
        self.opened: Any = service.load(version[0])
        self.version, self.name, self._metrics = version, self.opened.name, service.metrics
        if earlier and type(self.opened) is not type(earlier.opened):
            raise Mismatch("It is a run of another task, which takes other requests.")
        self.journal = None
        if options.events:
            if not isinstance(self.opened, Recommender):
                raise Unsupported("--events goes with a next-item run. Other runs learn from new data by training.")
            self.journal = journal.Journal(options.events, progress)
            self.opened.go_live(self.journal.read())
        if options.shared and isinstance(self.opened, Recommender):
            self.opened.share_weights(options.shared / "weights" / self.name[-8:])
        if isinstance(self.opened, ListingRun):
            self.standing: StandingRules = StandingRules(
                self.opened, options.rules, progress, earlier.standing if earlier else None
            )
            self.batcher = Batcher(self.opened)
        elif options.rules != RuleFlags():
            raise Unsupported("Rules go with a run that lists items, and this is a sensing run.")
        self.opened.warm_up()
        self.catch_up(judge=False)

    def catch_up(self, judge: bool = True) -> None:
        """Takes in the events that any worker has written."""
        if self.journal and (events := self.journal.read()):
            if self.opened.take(events):
                self.standing.cover_new_items()
            if judge:
                self._metrics.judge(events)

    @property
    def is_full(self) -> bool:
        return bool(self.journal and (self.journal.held >= 2 * journal.LEAST_HELD or self.opened.is_crowded))


class Service:
    """A request takes `current` once, and is answered by that run even if another replaces it meanwhile."""

    def __init__(self, load: Callable[[Path], Any], options: Options, progress: Progress) -> None:
        self.load, self.options, self.progress = load, options, progress
        self.metrics = Metrics(lambda: (self.current.name, self.current.version[1]), options.shared is not None)
        self.current: Loaded = Loaded(self, _version(options.run), None)
        self._failures: dict[Version, float] = {}
        self._loads = 1

    def _replace(self, version: Version) -> bool:
        if time.monotonic() < self._failures.get(version, 0):
            return False
        try:
            if version[1] is None:
                Run.open(version[0])
                raise NoData("It is not finished.")
            loaded = Loaded(self, version, self.current)
        except Exception as error:  # Whatever is wrong with a new run must not end the service.
            self._failures = dict([*self._failures.items()][-8:]) | {version: time.monotonic() + _RETRY_AFTER}
            self.metrics.reloads.labels("failed").inc()
            self.progress.warn(f"{version[0]} cannot be served, so {self.current.name} goes on. {error}")
            return False
        earlier, self.current, self._loads = self.current, loaded, self._loads + 1
        self.metrics.reloads.labels("done").inc()
        if earlier.name != loaded.name:
            self.progress.note(f"Now serving {loaded.name}.")
            if self.options.shared:
                shutil.rmtree(self.options.shared / "weights" / earlier.name[-8:], ignore_errors=True)
        return True

    def look(self) -> None:
        """Loads the run that the link now names. A run that holds too many events or items is loaded again."""
        version = _version(self.options.run)
        if not (version != self.current.version and self._replace(version)) and self.current.is_full:
            self._replace(self.current.version)

    def follow(self, stopped: threading.Event) -> None:
        """For a thread of its own."""
        torch.set_num_threads(self.options.threads)
        swept = self._loads
        while not stopped.wait(_LOOK_EVERY):
            if swept != self._loads:  # The earlier run's last requests have been answered by now.
                swept = self._loads
                sweep()
            with suppress(OSError):  # Such as a message to a terminal that is closed.
                self.look()
