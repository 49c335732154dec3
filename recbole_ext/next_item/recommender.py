"""A trained run, ready to recommend for known users and new histories, and to be scored again."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine, registry
from recbole_ext.config.settings import Layer
from recbole_ext.data.catalogue import data_settings
from recbole_ext.data.dataset import DOMAINS, SECONDS, Columns, Dataset, Split, rows_of
from recbole_ext.data.domains import usual_domains
from recbole_ext.errors import BadArgument, BadSetting, InputError, Unsupported, quoted, some
from recbole_ext.io.ids import Ids, id_text, id_texts, look_up
from recbole_ext.next_item import vectors
from recbole_ext.next_item.baselines.blend import load_model
from recbole_ext.next_item.batches import Batch, Windows, make_batch
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import EVERY_CASE, Protocol, with_chosen_cases
from recbole_ext.next_item.evaluation.ranking import checked_scores, tiles
from recbole_ext.next_item.later_events import report_on
from recbole_ext.next_item.loading import event_codes, wanted_columns
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.new_items import with_new_items
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.task import weight_files, written_weights
from recbole_ext.ops.layout import ranges
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.serving import lists
from recbole_ext.serving.lists import SCORES_AT_ONCE, Listing, ListingRun, Query, skips
from recbole_ext.serving.rules import Where

_MOST_SECONDS = 1e11  # The year 5138 or, in milliseconds, 1973.
_USERS_AT_ONCE = 4096


def _as_seconds(times: Any, length: int) -> np.ndarray:
    with suppress(TypeError, ValueError, OverflowError):
        seconds = np.array(times, np.float64)
        is_sound = seconds.shape == (length,) and np.isfinite(seconds).all() and (seconds[1:] >= seconds[:-1]).all()
        if is_sound and np.asarray(times).dtype.kind != "M":  # A datetime would become a count of its own unit.
            return seconds
    raise BadArgument(f"Give {length} times in epoch seconds, one for each item of the history, oldest first.")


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

    def columns(self, items: np.ndarray, times: Any, events: Any) -> Columns:
        """Of a new history's events. `items` has 0 for an unknown one, which gets no row."""
        columns = self._event_types(events, items)
        if times is not None:
            columns[SECONDS] = self._seconds(times, len(items))
        if items.any() and (names := sorted(self._required_columns - columns.keys())):
            raise Unsupported(f"This model reads {some(names)} of each event, so it serves known users only.")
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
                last = (
                    np.searchsorted(served.sequence_users, owners.astype(served.sequence_users.dtype), side="right") - 1
                )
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
                replace(served, sequence_users=owners, offsets=offsets, items=items, parts=parts, columns=columns),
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


class Recommender(ListingRun):
    """A next-item run that recommends for known users and for new histories."""

    _settings: NextItemSettings
    _user_advice = " For a new user, give their history, or --unknown skip for popular items."

    def __init__(
        self, run: Run, device: str, new_items: Path | None, progress: Progress, encoding: str | None = None
    ) -> None:
        super().__init__(run, device, progress)
        if new_items:
            self._takes_new_items = True
            with machine.turn(self._settings):
                self._served = with_new_items(self._trained, new_items, encoding, self._settings, progress)

    def _model(self, weights: Path, data: Dataset, settings: NextItemSettings) -> Model:
        return load_model(weights, settings, data, self._device, data.n_items - self._trained.n_items, self._progress)

    @cached_property
    def _serving_model(self) -> Model:
        *_, weights = written_weights(self._run, self._settings).values()
        if weights != (wanted := [*weight_files(self._run, self._settings).values()][-1]):
            self._progress.warn(f"There is no {wanted} yet, so the model that has not seen the latest events answers.")
        return self._model(weights, self._served, self._settings | {"embedding_noise": 0.0})

    @cached_property
    def _scorer(self) -> Scorer:
        return self._serving_model.scorer()

    @cached_property
    def _histories(self) -> Histories:
        return Histories(self._served, self._settings, self._device)

    def _report(self, settings: NextItemSettings, part: Split) -> dict[str, Any]:
        """Refitted weights have seen the held-out events, so they are never scored."""
        data, protocols = self._trained, [Protocol.of(settings, part.name.lower())]
        *_, weights = (path for trained, path in weight_files(self._run, self._settings).items() if trained < part)
        model = self._model(weights, data, settings)
        if changed := [key for key in EVERY_CASE if settings.get(key) != self._settings.get(key)]:
            if settings["single_domain"]:
                raise BadSetting(f"{changed[0]} chooses among the cases of all domains, and this run has only one.")
            data = with_chosen_cases(data, settings)
        [outcome] = evaluate(model, data, part, protocols, settings, self._device, self._progress)
        return outcome.report(data, settings)

    def _report_on(self, settings: NextItemSettings) -> dict[str, Any]:
        *_, weights = written_weights(self._run, settings).values()
        own: Any = {"dataset": self._settings["dataset"], "data_path": self._settings["data_path"]}
        model = self._model(weights, self._served, settings | own)
        return report_on(model, weights, self._served, settings, self._device, self._progress)

    def evaluate(
        self,
        *settings: Layer,
        valid: bool = False,
        on: Any = None,
        columns: Mapping[str, str] | None = None,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
    ) -> dict[str, Any]:
        """Under rules, only the items that they leave are ranked, and any other target is a miss.

        `on` is a data set's name, or a DataFrame of events with the `columns` that `train` takes.
        """
        ruled = copy.copy(self)
        if (allowed := self.allowed(only, exclude, where)) is not None:
            ruled._served = self._served.with_columns(allowed=allowed)
            ruled._trained = self._trained.with_columns(allowed=allowed[: self._trained.n_items])
        with data_settings(on, None, columns, self._progress) as data:
            place = {key: value for key, value in data.items() if key != "dataset"}
            return OpenedRun.evaluate(ruled, *settings, place, valid=valid, on=data["dataset"])

    def history_query(self, listing: Listing, skip: bool, history: Ids, times: Any = None, events: Any = None) -> Query:
        history = id_texts(history, "item")
        items = np.array(look_up(history, self._item_index, "item", " --unknown skip skips it.", skip), np.int64)
        if not len(items) and not skip:
            raise BadArgument("The history is empty. Give at least one item id, or --unknown skip for popular items.")
        unknown = tuple(dict.fromkeys(token for token, item in zip(history, items, strict=True) if not item))
        return Query(listing, 0, items[items > 0], self._histories.columns(items, times, events), unknown)

    def _scores(self, queries: Sequence[Query]) -> Iterator[tuple[Sequence[int], Tensor]]:
        for places, batch in self._histories.batches(queries):
            with machine.turn(self._settings), torch.no_grad():
                scores = checked_scores(self._scorer(batch))
            yield places, scores

    def recommend(
        self,
        history: Sequence[str],
        k: int = 10,
        *,
        keep_seen: bool = False,
        only_new: bool = False,
        domain: str | None = None,
        times: Sequence[float] | None = None,
        events: Sequence[str] | None = None,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
        unknown: str = "error",
        as_frame: bool = False,
    ) -> Any:
        """The best k next items after these item ids, oldest first.

        `times` are their epoch seconds, and `events` their event types.
        """
        listing = self.listing(k, keep_seen, self.allowed(only, exclude, where), only_new, domain)
        found = list(self._answer_all([(None, self.history_query(listing, skips(unknown), history, times, events))]))
        return lists.frame(found, skips(unknown)) if as_frame else found[0][1]

    def recommend_histories(
        self,
        histories: Any,
        k: int = 10,
        *,
        keep_seen: bool = False,
        only_new: bool = False,
        domain: str | None = None,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
        unknown: str = "error",
        as_frame: bool = False,
    ) -> Any:
        """Yields each name and its list. `histories` maps names to item ids, or is a DataFrame or a file of events."""
        if isinstance(histories, Mapping) or (getattr(histories, "ndim", 0) == 1 and hasattr(histories, "items")):
            named: list[Any] = [(id_text(name), {"history": history}) for name, history in histories.items()]
        else:
            from recbole_ext.serving.request_files import read_histories  # Imports DuckDB.

            named = read_histories(histories, self.encoding, self._item_index, self._progress)
        if not self._settings.get("use_events") and any("events" in own for _, own in named):
            named = [(name, own | {"events": None}) for name, own in named]
            self._progress.note("This model does not read event types, so all events of a history count alike.")
        listing, queries = self.listing(k, keep_seen, self.allowed(only, exclude, where), only_new, domain), []
        for name, own in named:  # Any error comes before any list.
            try:
                queries.append((name, self.history_query(listing, skips(unknown), **own)))
            except InputError as error:
                error.message = f"The history of {quoted(name)}: {error.message}"
                raise
        found = self._answer_all(queries)
        return lists.frame(found, skips(unknown)) if as_frame else found

    def similar(
        self,
        items: Ids = None,
        k: int = 10,
        *,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
        as_frame: bool = False,
    ) -> Any:
        """Yields each item's id and the k items nearest to it. None means all items.

        The score is the cosine of two vectors or, in a model without vectors, the score after a history of one item.
        """
        if not registry.find(name := self._settings["model"]).personal:
            raise Unsupported(f"{name} ranks items by popularity alone, so it does not know which are alike.")
        listing = self.listing(k, False, self.allowed(only, exclude, where))
        chosen = look_up(self.items if items is None else items, self._item_index, "item")
        rows = max(1, SCORES_AT_ONCE // self._served.n_items)
        parts = (np.array(chosen[start : start + rows]) for start in range(0, len(chosen), rows))
        nearest = (entries for part in parts for entries in self._nearest(part, listing))
        found = zip((self._served.item_tokens[item] for item in chosen), nearest, strict=True)
        return lists.frame(found, False, "source") if as_frame else found

    def _nearest(self, items: np.ndarray, listing: Listing) -> list[lists.Recommendations]:
        if self._directions is None:
            return self.answer([self.history_query(listing, False, [self._served.item_tokens[i]]) for i in items])
        scores = checked_scores(self._directions[items] @ self._directions.T)
        return self.cut(scores, [Query(listing, 0, item) for item in items[:, None]])

    @cached_property
    def _directions(self) -> Tensor | None:
        with machine.turn(self._settings):
            return vectors.directions(self._serving_model)

    def export(self, output: str | Path) -> dict[str, Any]:
        """Writes the vectors of items and known users into a new folder. Returns what its export.json holds."""
        queries = [self.user_query(user, Listing(1)) for user in self.users]
        parts = (queries[start : start + _USERS_AT_ONCE] for start in range(0, len(queries), _USERS_AT_ONCE))
        batches = (batch for part in parts for _, batch in self._histories.batches(part))
        with machine.turn(self._settings):
            return vectors.export(
                self._serving_model, self._served, batches, self._settings, Path(output), self._progress
            )
