"""What a server tells Prometheus."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from recbole_ext.io.values import plain
from recbole_ext.serving.journal import Event

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)
_MOST_LISTS, _MOST_ITEMS = 100_000, 50  # That are remembered until their users' next events.


class Metrics:
    def __init__(self, run: Callable[[], tuple[str, float | None]], of_workers: bool) -> None:
        """`run` gives the served run's name and when it was finished. Workers add up their counts through files."""
        self._run, own = run, CollectorRegistry()
        self._counts: Any = MultiProcessCollector(None) if of_workers else own
        self.requests = Counter("recx_requests", "Requests.", ["path", "status"], registry=own)
        self.seconds = Histogram("recx_request_seconds", "Their latency.", ["path"], registry=own, buckets=_SECONDS)
        self.lists = Counter("recx_lists", "Lists that were served.", registry=own)
        self.fallbacks = Counter("recx_fallbacks", "Those of them that were of recent popularity.", registry=own)
        self.events = Counter("recx_events", "Events that were written.", registry=own)
        self.reloads = Counter("recx_reloads", "Runs that were loaded while serving.", ["outcome"], registry=own)
        self._judged = Counter("recx_events_after_list", "Events that were next after a user's list.", registry=own)
        self._held = Counter("recx_events_in_list", "Those of them whose item that list held.", registry=own)
        self._open = OrderedDict[str, tuple[tuple[str, ...], float | None]]()  # A list, and the time of what followed.

    def note_list(self, user: str | None, items: Iterable[str], fallback: bool) -> None:
        self.lists.inc()
        self.fallbacks.inc(fallback)
        if user is not None:
            self._open[user := plain(user)] = tuple(items)[:_MOST_ITEMS], None
            self._open.move_to_end(user)
            if len(self._open) > _MOST_LISTS:
                self._open.popitem(last=False)

    def judge(self, events: Iterable[Event]) -> None:
        """A user's latest list is judged by their next basket."""
        for event in events:
            if event.user in self._open:
                items, followed = self._open.pop(event.user)
                if followed in (None, event.time):
                    self._open[event.user] = items, event.time
                    self._judged.inc()
                    self._held.inc(event.item in items)

    def collect(self) -> Iterator[Any]:
        families = list(self._counts.collect())
        yield from families
        totals = {sample.name: sample.value for family in families for sample in family.samples}
        if judged := totals.get("recx_events_after_list_total"):
            share = totals["recx_events_in_list_total"] / judged
            yield GaugeMetricFamily("recx_hit_share", "The share of the next events that served lists held.", share)
        name, finished = self._run()
        age = GaugeMetricFamily("recx_model_age_seconds", "Since the served run was finished.", labels=["run"])
        age.add_metric([name], time.time() - finished if finished else 0)
        yield age

    def text(self) -> bytes:
        return generate_latest(self)
