"""From the histories of requests to batches for a model."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from recbole_ext.data.dataset import DOMAINS, SECONDS, Columns, Dataset, rows_of
from recbole_ext.data.domains import usual_domains
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.next_item.batches import Batch, Windows, make_batch
from recbole_ext.next_item.evaluation.ranking import tiles
from recbole_ext.next_item.event_types import event_codes
from recbole_ext.next_item.loading import wanted_columns
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import ranges
from recbole_ext.runs.ids import id_text
from recbole_ext.runs.listing import Query

_MOST_SECONDS = 1e11  # The year 5138 or, in milliseconds, 1973.


def _as_seconds(times: Any, length: int) -> np.ndarray:
    with suppress(TypeError, ValueError, OverflowError):
        seconds = np.array(times, np.float64)
        is_sound = seconds.shape == (length,) and np.isfinite(seconds).all() and (seconds[1:] >= seconds[:-1]).all()
        if is_sound and np.asarray(times).dtype.kind != "M":  # A datetime would become a count of its own unit.
            return seconds
    raise InputError(f"Give {length} times in epoch seconds, one for each item of the history, oldest first.")


class Histories:
    """Checks the event columns of new histories, and packs new and known ones into batches."""

    def __init__(self, data: Dataset, settings: NextItemSettings, device: torch.device) -> None:
        self._data, self._settings, self._device = data, settings, device

    @cached_property
    def _required_columns(self) -> set[str]:
        return self._data.columns.keys() & wanted_columns(self._settings)[0]

    @cached_property
    def _usual_domains(self) -> np.ndarray:
        return usual_domains(self._data)

    @cached_property
    def _latest_time(self) -> float:
        """The largest that a history may have. The run's own times may be counters of any size."""
        own = 0 if self._data.seconds is None else np.abs(self._data.seconds).max()
        return max(_MOST_SECONDS, 10 * own)

    def _seconds(self, times: Any, length: int) -> np.ndarray:
        seconds = _as_seconds(times, length)
        if (large := np.abs(seconds) > self._latest_time).any():
            raise InputError(f"The time {seconds[large][0]:.16g} is too large. Give epoch seconds, not milliseconds.")
        return seconds

    def _event_types(self, events: Any, items: np.ndarray) -> Columns:
        column = self._settings["EVENT_FIELD"]
        if events is None and not (items.any() and self._settings.get("use_events")):
            return {}
        if column not in self._data.columns:
            raise InputError("This run has no event types, so --events does not apply.")
        if isinstance(events, str) or not hasattr(events, "__len__") or len(events) != len(items):
            given = "" if events is None else f", not {quoted(events)}"
            raise InputError(
                f"This model reads event types. Give {len(items)} with --events, one for each item{given}."
            )
        return {column: event_codes(self._data, column, ["" if x is None else id_text(x) for x in events])}

    def columns(self, items: np.ndarray, times: Any, events: Any) -> Columns:
        """Of a new history's events. `items` has 0 for an unknown one, which gets no row."""
        columns = self._event_types(events, items)
        if times is not None:
            columns[SECONDS] = self._seconds(times, len(items))
        if items.any() and (names := sorted(self._required_columns - columns.keys())):
            raise InputError(f"This model reads {some(names)} of each event, so it serves known users only.")
        if self._data.domains is not None:
            columns[DOMAINS] = self._usual_domains[items]
        return rows_of(columns, items > 0)

    def _as_data(self, queries: Sequence[Query]) -> Iterator[tuple[np.ndarray, Dataset]]:
        """Places of queries that have the same columns, with their histories as the sequences of a data set."""
        alike, served = defaultdict(list), self._data
        for place, query in enumerate(queries):
            alike[None if query.user else frozenset(query.columns)].append(place)
        for names, places in alike.items():
            owners = np.array([queries[place].user for place in places])
            if names is None:
                last = np.searchsorted(served.owners, owners.astype(served.owners.dtype), side="right") - 1
                lengths = served.offsets[last + 1] - served.offsets[last]
                events = ranges(served.offsets[last], lengths)
                items, columns = served.items[events], rows_of(served.columns, events)
            else:
                lengths = np.array([len(queries[place].seen) for place in places])
                items = np.concatenate([queries[place].seen for place in places])
                columns = {name: np.concatenate([queries[place].columns[name] for place in places]) for name in names}
            offsets, parts = np.append(0, np.cumsum(lengths)), np.zeros(len(items), np.int8)
            yield (
                np.array(places),
                replace(served, owners=owners, offsets=offsets, items=items, parts=parts, columns=columns),
            )

    def batches(self, queries: Sequence[Query]) -> Iterator[tuple[list[int], Batch]]:
        """Some of the queries' places at a time, with a batch that is read at the end of their histories."""
        for places, data in self._as_data(queries):
            start, end = data.offsets[:-1], data.offsets[1:]
            windows = Windows(np.maximum(start, end - self._settings["MAX_ITEM_LIST_LENGTH"]), end, np.ones_like(end))
            for tile in tiles(windows.end - windows.start, data.n_items, self._settings, self._device):
                batch = make_batch(data, windows[tile], self._device, targets=False)
                if self._settings.get("use_target_time"):
                    batch.target_columns[SECONDS] = np.full(len(batch.at), time.time())
                yield places[tile].tolist(), batch
