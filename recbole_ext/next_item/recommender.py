"""A trained run, ready to recommend for known users and new histories, and to be scored again."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine, registry
from recbole_ext.config.settings import Layer
from recbole_ext.data.catalogue import data_settings
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.replay import Replay
from recbole_ext.data.settings import DAY, duration
from recbole_ext.errors import BadArgument, BadSetting, InputError, NoData, Unsupported, quoted, some
from recbole_ext.io.ids import Ids, id_text, id_texts, look_up
from recbole_ext.next_item import vectors
from recbole_ext.next_item.baselines.simple import trending_scores
from recbole_ext.next_item.blend.loading import load_model
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import EVERY_CASE, Protocol, with_chosen_cases
from recbole_ext.next_item.evaluation.scores import checked_scores
from recbole_ext.next_item.histories import Histories
from recbole_ext.next_item.later_events import report_on
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.new_items import with_new_items
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.task import weight_files, written_weights
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.serving import lists
from recbole_ext.serving.lists import SCORES_AT_ONCE, Listing, ListingRun, Query, skips
from recbole_ext.serving.rules import Where

_USERS_AT_ONCE = 4096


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
    def _replay(self) -> Replay:
        """Without `refresh`, it counts the events that the served weights were trained on."""
        return Replay(self._served.all_for_training(max(written_weights(self._run, self._settings))), self._settings)

    @cached_property
    def _histories(self) -> Histories:
        return Histories(self._served, self._replay, self._settings, self._device)

    @cached_property
    def _fallback_half_life(self) -> float:
        """The one that validation chose for Trending, if it did."""
        result = self._run.result() if self._run.result_file.exists() else {}
        chosen = result.get("baseline", {}).get("trend_half_life", self._settings["trend_half_life"])
        return duration(chosen) or self._settings["recent_days"] * DAY

    def _fallback_scores(self) -> np.ndarray:
        if not self._replay.refresh:
            return super()._fallback_scores()
        return trending_scores(self._replay, self._replay.now, self._fallback_half_life)

    def _tested_model(self, settings: NextItemSettings, part: Split) -> Model:
        """Refitted weights have seen the held-out events, so they are never scored."""
        *_, weights = (path for trained, path in weight_files(self._run, self._settings).items() if trained < part)
        return self._model(weights, self._trained, settings)

    def _report(self, settings: NextItemSettings, part: Split) -> dict[str, Any]:
        data, protocols = self._trained, [Protocol.of(settings, part.name.lower())]
        model = self._tested_model(settings, part)
        if changed := [key for key in EVERY_CASE if settings.get(key) != self._settings.get(key)]:
            if settings["single_domain"]:
                raise BadSetting(f"{changed[0]} chooses among the cases of all domains, and this run has only one.")
            data = with_chosen_cases(data, settings)
        [outcome] = evaluate(model, data, part, protocols, settings, self._device, self._progress)
        return outcome.report(data, settings)

    def _report_on(self, settings: NextItemSettings) -> dict[str, Any]:
        *_, weights = written_weights(self._run, settings).values()
        own: Any = {"dataset": self._settings["dataset"], "data_path": self._settings["data_path"]}
        load = partial(self._model, weights, settings=settings | own)
        report = report_on(load, self._fallback_half_life, self._served, settings, self._device, self._progress)
        report["protocol"]["weights"] = weights.name
        return report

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
        with data_settings(on, None, columns, lambda: self._trained.plan, self._progress) as data:
            place = {key: value for key, value in data.items() if key != "dataset"}
            return OpenedRun.evaluate(ruled, *settings, place, valid=valid, on=data["dataset"])

    def history_query(
        self,
        listing: Listing,
        skip: bool,
        history: Ids,
        times: Any = None,
        events: Any = None,
        *,
        user: Any = None,
        cart: Ids = None,
        baskets: Sequence[Any] | None = None,
    ) -> Query:
        """With `user`, the history follows that user's known events. Neighbours with one of `baskets` are a basket."""
        history, cart = (id_texts(() if ids is None else ids, "item") for ids in (history, cart))
        found = np.array(
            look_up([*history, *cart], self._item_index, "item", " --unknown skip skips it.", skip), np.int64
        )
        [known] = [0] if user is None else look_up([user], self._user_index, "user", self._user_advice, skip)
        if not len(found) and user is None and not skip:
            raise BadArgument("The history is empty. Give at least one item id, or --unknown skip for popular items.")
        unknown = tuple(dict.fromkeys(token for token, item in zip([*history, *cart], found, strict=True) if not item))
        items, in_cart = found[: len(history)], np.setdiff1d(found[len(history) :], [0])
        columns, added = self._histories.columns(items, times, events, baskets, bool(len(in_cart))), items[items > 0]
        seen = np.concatenate([self._served.items_seen_by(known), added])
        return Query(listing, known, seen, added, columns, in_cart, unknown)

    def _scores(self, queries: Sequence[Query]) -> Iterator[tuple[Sequence[int], Tensor]]:
        for places, batch in self._histories.batches(queries, self._serving_model):
            with machine.turn(self._settings), torch.no_grad():
                scores = checked_scores(self._scorer(batch))
            yield places, scores

    def recommend(
        self,
        history: Sequence[str] = (),
        k: int = 10,
        *,
        user: str | None = None,
        cart: Sequence[str] | None = None,
        keep_seen: bool | None = None,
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

        `times` are their epoch seconds, and `events` their event types. With `user`, they follow that user's known
        events. With `cart`, the list is the rest of a basket that has those items.
        """
        listing = self.listing(k, keep_seen, self.allowed(only, exclude, where), only_new, domain)
        query = self.history_query(listing, skips(unknown), history, times, events, user=user, cart=cart)
        found = list(self._answer_all([(user, query)]))
        return lists.frame(found, skips(unknown)) if as_frame else found[0][1]

    def recommend_histories(
        self,
        histories: Any,
        k: int = 10,
        *,
        keep_seen: bool | None = None,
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

            named = read_histories(histories, self.reading())
        reads_types = self._settings["EVENT_FIELD"] in (self._settings.get("side_features") or ())
        if not (reads_types or self._settings.get("use_events")) and any("events" in own for _, own in named):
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
        allowed = self.allowed(only, exclude, where)
        listing = self.listing(k, False, self._learned if allowed is None else allowed & self._learned)
        chosen = np.flatnonzero(self._learned).tolist() if items is None else look_up(items, self._item_index, "item")
        if unlearned := [self._served.item_tokens[item] for item in chosen if not self._learned[item]]:
            raise NoData(
                f"This model has no training event of {some(map(quoted, unlearned))}, so it knows nothing alike.",
                "A run with --refit has learned all its items.",
                ids=unlearned,
            )
        rows = max(
            1, min(SCORES_AT_ONCE // self._served.n_items, lists.ENTRIES_AT_ONCE // min(k, self._served.n_items))
        )
        parts = (np.array(chosen[start : start + rows]) for start in range(0, len(chosen), rows))
        nearest = (entries for part in parts for entries in self._nearest(part, listing))
        found = zip((self._served.item_tokens[item] for item in chosen), nearest, strict=True)
        return lists.frame(found, False, "source") if as_frame else found

    @cached_property
    def _learned(self) -> np.ndarray:
        """(V) a mask of the items that the served weights know by their events or their text."""
        data = self._served.all_for_training(max(written_weights(self._run, self._settings)))
        learned = np.bincount(data.items[data.in_training()], minlength=data.n_items) > 0
        return learned if data.text is None else learned | data.text.any(1)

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
        batches = (batch for part in parts for _, batch in self._histories.batches(part, self._serving_model))
        with machine.turn(self._settings):
            return vectors.export(
                self._serving_model, self._served, batches, self._settings, Path(output), self._scores_of_vectors
            )

    def _scores_of_vectors(self) -> dict[str, Any]:
        """The test scores of the lists that inner products alone give, and the run's own."""
        if not self._trained.counts()["test_cases"] or not self._run.result_file.exists():
            return {}
        model, protocols = self._tested_model(self._settings, Split.TEST), [Protocol.of(self._settings, "test")]
        [outcome] = evaluate(
            vectors.Products(model), self._trained, Split.TEST, protocols, self._settings, self._device
        )
        stored = self._run.result()
        return {"protocol": stored["protocol"], "test": outcome.metrics, "test_of_run": stored["test"]}
