"""From requests for lists to batches: a known user's events, then new events, and then a cart."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from recbole_ext import registry
from recbole_ext.arrays import ranges, run_numbers
from recbole_ext.data.dataset import BASKETS, DOMAINS, SECONDS, Columns, Dataset, rows_of
from recbole_ext.data.domains import usual_domains
from recbole_ext.data.replay import Replay
from recbole_ext.errors import BadArgument, Unsupported, quoted, some
from recbole_ext.io.ids import id_text
from recbole_ext.next_item.batches import Batch, make_batch, windows_before
from recbole_ext.next_item.evaluation.ranking import tiles
from recbole_ext.next_item.loading import event_codes, wanted_columns
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.serving.lists import Listing, Query

_MOST_SECONDS = 1e11  # The year 5138 or, in milliseconds, 1973.


def _as_seconds(times: Any, length: int) -> np.ndarray:
    with suppress(TypeError, ValueError, OverflowError):
        seconds = np.array(times, np.float64)
        is_sound = seconds.shape == (length,) and np.isfinite(seconds).all() and (seconds[1:] >= seconds[:-1]).all()
        if is_sound and np.asarray(times).dtype.kind != "M":  # A datetime would become a count of its own unit.
            return seconds
    raise BadArgument(f"Give {length} times in epoch seconds, one for each item of the history, oldest first.")


def _left_out(listings: Sequence[Listing]) -> torch.Tensor | None:
    """(V) if the lists share their rules, and otherwise (M, V)."""
    masks = [listing.left_out for listing in listings]
    if (first := next((mask for mask in masks if mask is not None), None)) is None or all(x is first for x in masks):
        return first
    return torch.stack([torch.zeros_like(first) if mask is None else mask for mask in masks])


class Histories:
    """Checks the event columns of new histories, and packs new and known ones into batches."""

    def __init__(self, data: Dataset, replay: Replay, settings: NextItemSettings, device: torch.device) -> None:
        self._data, self._replay, self._settings, self._device = data, replay, settings, device
        self._is_built_in = registry.find(settings["model"]).origin == "recx"

    @cached_property
    def _required_columns(self) -> set[str]:
        return self._data.columns.keys() & wanted_columns(self._settings)[0]

    @cached_property
    def _usual_domains(self) -> np.ndarray:
        return usual_domains(self._data)

    @cached_property
    def end(self) -> float:
        """The time of the log's last event. New events without times happen then."""
        return 0.0 if self._data.seconds is None else float(self._data.seconds.max())

    def _seconds(self, times: Any, length: int) -> np.ndarray:
        seconds = _as_seconds(times, length)
        if (large := np.abs(seconds) > max(_MOST_SECONDS, 10 * abs(self.end))).any():  # Its own may be of any size.
            raise BadArgument(f"The time {seconds[large][0]:.16g} is too large. Give epoch seconds, not milliseconds.")
        return seconds

    def _event_types(self, events: Any, items: np.ndarray) -> Columns:
        column = self._settings["EVENT_FIELD"]
        if events is None and not (items.any() and self._settings.get("use_events")):
            return {}
        if column not in self._data.columns:
            raise BadArgument("This run has no event types, so --events does not apply.")
        if isinstance(events, str) or not hasattr(events, "__len__") or len(events) != len(items):
            given = "" if events is None else f", not {quoted(events)}"
            raise BadArgument(
                f"This model reads event types. Give {len(items)} with --events, one for each item{given}."
            )
        return {column: event_codes(self._data, column, ["" if x is None else id_text(x) for x in events])}

    def columns(self, items: np.ndarray, times: Any, events: Any, baskets: Any, has_cart: bool) -> Columns:
        """Of new events. `items` has 0 for an unknown one, which gets no row."""
        columns = self._event_types(events, items)
        if times is not None:
            columns[SECONDS] = self._seconds(times, len(items))
        if baskets is not None:
            starts = [new is None or new != old for old, new in itertools.pairwise([None, *baskets])]
            columns[BASKETS] = np.cumsum(starts, dtype=np.int64) - 1
        missing = self._required_columns - (set() if has_cart else columns.keys())
        if (items.any() or has_cart) and missing:
            raise Unsupported(f"This model reads {some(sorted(missing))} of each event, so it serves known users only.")
        return rows_of(columns, items > 0)

    def check_live(self) -> None:
        """A live event has a time and a type, and no other column."""
        if missing := self._required_columns - {SECONDS, self._settings["EVENT_FIELD"]}:
            raise Unsupported(f"This model reads {some(sorted(missing))} of each event, so it cannot take --events.")

    def _known_events(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The events of the users' last sequences, and how many each has. User 0 has none."""
        served = self._data
        last = np.searchsorted(served.sequence_users, users.astype(served.sequence_users.dtype), side="right") - 1
        lengths = (served.offsets[last + 1] - served.offsets[last]) * (users > 0)
        return ranges(served.offsets[last], lengths), lengths

    def _new_events(self, query: Query, names: frozenset[str]) -> tuple[np.ndarray, Columns]:
        """The items and the columns `names` of its new events and its cart. What it does not give is blank."""
        items, given = np.concatenate([query.added, query.cart]), len(query.added)
        baskets = np.minimum(np.arange(len(items)), given)
        keys = query.columns.get(BASKETS, query.columns.get(SECONDS))
        if keys is not None and self._settings["tie_order"] == "basket":
            baskets[:given] = run_numbers(keys)
        columns = {BASKETS: -1 - baskets}  # The known events' baskets have other numbers.
        for name in names:
            kind = self._data.model_columns[name].dtype if name != SECONDS else np.dtype(np.float64)
            columns[name] = np.full(len(items), np.nan if kind.kind == "f" else 0, kind)
            columns[name][: len(query.columns.get(name, ()))] = query.columns.get(name, ())
        if SECONDS in names:
            latest = np.nanmax(columns[SECONDS], initial=self.end)
            columns[SECONDS] = np.nan_to_num(columns[SECONDS], nan=latest)
        if DOMAINS in names:
            columns[DOMAINS] = self._usual_domains[items]
        order = np.lexsort((items, baskets))
        return items[order], rows_of(columns, order)

    def _column_names(self, query: Query, takes_blanks: bool) -> frozenset[str]:
        """A new history alone has only the columns that it gives, so a model that needs another says so."""
        own = self._data.model_columns.keys()
        return frozenset(own if takes_blanks or query.user or not len(query.added) else own & {*query.columns, DOMAINS})

    def as_data(self, queries: Sequence[Query], names: frozenset[str]) -> Dataset:
        """With a sequence for each query."""
        served, users = self._data, np.array([query.user for query in queries])
        events, lengths = self._known_events(users)
        items, columns = served.items[events], {BASKETS: served.basket_of(events)}
        columns |= {name: served.model_columns.get(name, events)[events] for name in names}
        if new := [(row, *self._new_events(q, names)) for row, q in enumerate(queries) if len(q.added) or len(q.cart)]:
            rows = np.concatenate(
                [np.repeat(np.arange(len(users)), lengths), *(np.full(len(x), row) for row, x, _ in new)]
            )
            order, lengths = np.argsort(rows, kind="stable"), np.bincount(rows)
            items = np.concatenate([items, *(x for _, x, _ in new)])[order]
            columns = {key: np.concatenate([x, *(own[key] for *_, own in new)])[order] for key, x in columns.items()}
        if (swaps := np.array([query.swap for query in queries])).any():
            rows = np.repeat(np.arange(len(users)), lengths)
            kept = (items := np.where(items == swaps[rows, 0], swaps[rows, 1], items)) > 0
            items, columns, lengths = items[kept], rows_of(columns, kept), np.bincount(rows[kept])
        if np.diff(columns[BASKETS]).all():
            del columns[BASKETS]
        offsets, parts = np.append(0, np.cumsum(lengths)), np.zeros(len(items), np.int8)
        return replace(served, sequence_users=users, offsets=offsets, items=items, parts=parts, columns=columns)

    def batches(self, queries: Sequence[Query], model: Model) -> Iterator[tuple[list[int], Batch]]:
        """Some of the queries' places at a time, with a batch that is read at the end of their histories."""
        alike, length = defaultdict(list), self._settings["MAX_ITEM_LIST_LENGTH"]
        takes_blanks = self._is_built_in and not getattr(getattr(model, "trained", model), "needs_times", False)
        for place, query in enumerate(queries):
            favoured = tuple(one.condition for one in query.listing.shaping.favoured) if model.reads_rules else ()
            alike[self._column_names(query, takes_blanks), bool(len(query.cart)), favoured].append(place)
        for (names, is_cart, _), places in alike.items():
            data = self.as_data([queries[place] for place in places], names)
            windows = windows_before(data, data.offsets[:-1], data.offsets[1:], length, model.pools_baskets)
            for tile in tiles(windows.lengths(data), data.n_items, self._settings, self._device):
                batch = make_batch(data, windows[tile], self._device, targets=False)
                if self._settings.get("use_target_time"):
                    batch.target_columns[SECONDS] = np.full(len(batch.at), time.time())
                if model.reads_trend:
                    batch = replace(
                        batch, replay=self._replay, moments=self._replay.moments_after(data, windows.end[tile])
                    )
                if model.reads_rules:
                    listings = [queries[place].listing for place in places[tile]]
                    favoured_items = tuple(one.items for one in listings[0].shaping.favoured)
                    batch = replace(batch, left_out=_left_out(listings), favoured=favoured_items)
                yield places[tile], replace(batch, is_cart=is_cart)
