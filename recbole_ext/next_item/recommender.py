"""A trained run, ready to recommend for known users and new histories, and to be scored again."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine, mapped, registry
from recbole_ext.config.settings import Layer
from recbole_ext.data.append_events import with_items
from recbole_ext.data.catalogue import data_settings
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.replay import LiveReplay, Replay
from recbole_ext.data.settings import DAY, duration
from recbole_ext.errors import BadArgument, BadSetting, InputError, NoData, Unsupported, quoted, some
from recbole_ext.io.ids import Ids, id_text, id_texts, look_up
from recbole_ext.next_item import vectors
from recbole_ext.next_item.baselines.comparison import best_baseline
from recbole_ext.next_item.baselines.simple import trending_scores
from recbole_ext.next_item.blend.loading import load_model
from recbole_ext.next_item.evaluation.evaluate import Outcome, evaluate, known_at_test
from recbole_ext.next_item.evaluation.protocols import EVERY_CASE, Protocol, with_chosen_cases
from recbole_ext.next_item.evaluation.ranking import Ranking
from recbole_ext.next_item.evaluation.scores import checked_scores
from recbole_ext.next_item.histories import Histories
from recbole_ext.next_item.later_events import Served, lists_new_items, ranks_on, report_on
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.new_items import with_new_items
from recbole_ext.next_item.service import audience, reasons
from recbole_ext.next_item.service.live import LiveEvents
from recbole_ext.next_item.service.shaped_scores import ShapedLists, each_option
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.task import weight_files, written_weights
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import share_memory
from recbole_ext.runs.folder import Run
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.serving import lists
from recbole_ext.serving.journal import Event
from recbole_ext.serving.lists import SCORES_AT_ONCE, Listing, ListingRun, Query, skips
from recbole_ext.serving.rules import Where
from recbole_ext.serving.shaping import PLAIN, Amounts, Favour, Shaping

_USERS_AT_ONCE = 4096
_LEAST_ROOM = 256  # For items that are not known yet.


class Recommender(ListingRun):
    """A next-item run that recommends for known users and for new histories."""

    _settings: NextItemSettings
    _user_advice = " For a new user, give their history, or --unknown skip for popular items."
    live: LiveEvents | None = None
    _has_room = False
    _shaped: ShapedLists | None = None  # While it is scored with boosts and the like.

    def __init__(
        self, run: Run, device: str, new_items: Path | None, progress: Progress, encoding: str | None = None
    ) -> None:
        super().__init__(run, device, progress)
        if new_items:
            self._takes_new_items = True
            with machine.turn(self._settings):
                self._served = with_new_items(self._trained, new_items, encoding, self._settings, progress)

    @property
    def data(self) -> Dataset:
        return self._trained

    @property
    def settings(self) -> NextItemSettings:
        return self._settings

    @property
    def _scale(self) -> Any:  # type: ignore[override]
        return "log" if self._serving_model.log_scores else "linear"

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

    def _counted(self) -> Dataset:
        """Its training events are those of the served weights."""
        return self._served.all_for_training(max(written_weights(self._run, self._settings)))

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._counted(), self._settings)

    @cached_property
    def _histories(self) -> Histories:
        return Histories(self._served, self._replay, self._settings, self._device)

    def go_live(self, events: Sequence[Event]) -> None:
        """From now on it takes events, starting with these. Call this before it is used in any other way."""
        if self._settings["refresh"] and self._served.seconds is not None:
            if lists_new_items(self._settings):
                known = self._served.item_tokens
                new = len({event.item for event in events}.difference(known))
                room = new + max(_LEAST_ROOM, (len(known) + new) // 16)
                self._served, self._has_room = with_items(self._served, [*known, *[""] * room]), True
            self._replay = LiveReplay(self._counted(), self._settings)
        self._histories.check_live()
        ids = self._user_index, self._item_index
        self.live = LiveEvents(self._served, ids, self._histories, self._replay, self._settings)
        self.take(events)
        self.live.count(always=True)

    def take(self, events: Sequence[Event]) -> bool:
        """Returns whether it has gained items."""
        assert self.live
        for token in (new := self.live.add(events)):
            self.rules.match_new_item(token)
        return bool(new)

    @property
    def is_crowded(self) -> bool:
        """Whether it will soon have no room for new items."""
        index = self._item_index
        return self._has_room and index.size - index.used < _LEAST_ROOM // 2

    def share_weights(self, folder: Path) -> None:
        share_memory(self._serving_model, folder)

    def warm_up(self) -> None:
        super().warm_up()
        _ = self._learned, self._directions

    @cached_property
    def _serves_new_users(self) -> bool:
        try:
            self._score_rows([self.history_query(Listing(1), True, self.items[:1], [self._histories.end])])
        except InputError:
            return bool(self._settings.get("use_events"))
        return True

    def _with_live_events(self, user: str | None, query: Query) -> Query:
        if self.live is None or user is None or not (query.user or self._serves_new_users):
            return query
        return self.live.continued(user, query)

    def user_query(self, user: str, listing: Listing) -> Query:
        return self._with_live_events(user, super().user_query(user, listing))

    def answer(self, queries: Sequence[Query]) -> list[lists.Recommendations]:
        if self.live and self.live.count():
            vars(self).pop("_popularity", None)
        return super().answer(queries)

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
        model = self._shaped.of(model, settings) if self._shaped else model
        [outcome] = evaluate(model, data, part, protocols, settings, self._device, self._progress)
        return self._with_options(outcome.report(data, settings))

    def _with_options(self, report: dict[str, Any]) -> dict[str, Any]:
        report["protocol"] |= self._shaped.shaping.described() if self._shaped else {}
        return report

    def _as_served(self, weights: Path, settings: NextItemSettings) -> Served:
        own: Any = {"dataset": self._settings["dataset"], "data_path": self._settings["data_path"]}
        load = partial(self._model, weights, settings=settings | own)
        served = Served(self._served, load, self._fallback_half_life, settings, self._device)
        return served._replace(shaped=partial(self._shaped.of, settings=settings)) if self._shaped else served

    @property
    def _as_listed(self) -> Any:
        """The settings under which ranks are places in the served lists."""
        whole = self._settings["eval_args"] | {"mode": {"valid": "full", "test": "full"}}
        return self._settings | {"eval_args": whole, "equal_scores": "as_listed"}

    @cached_property
    def tested(self) -> Outcome:
        """The test cases in the lists of the model that was not fitted on them."""
        settings = self._as_listed
        with machine.turn(settings):
            model, protocols = self._tested_model(settings, Split.TEST), [Protocol.of(settings, "test")]
            return evaluate(model, self._trained, Split.TEST, protocols, settings, self._device)[0]

    def baseline(self) -> dict[str, Any]:
        """As result.json has it for a served log."""
        with machine.turn(self._settings):
            stored = self._run.result().get("baseline")
            return stored or best_baseline(self.tested, self._trained, self._as_listed, self._device)

    def ranks_of(self, other: "Recommender", part: Split) -> Ranking:
        """Of the other run's test cases, by this run's model that was trained up to `part`."""
        served = self._as_served(weight_files(self._run, self._settings)[part], self._as_listed)
        data = known_at_test(other.data, other.settings)
        with machine.turn(self._settings):
            return ranks_on(served, data, other.settings["dataset"], self._progress)

    def _report_on(self, settings: NextItemSettings) -> dict[str, Any]:
        *_, weights = written_weights(self._run, settings).values()
        report = report_on(self._as_served(weights, settings), self._progress)
        report["protocol"]["weights"] = weights.name
        return self._with_options(report)

    def evaluate(
        self,
        *settings: Layer,
        valid: bool = False,
        on: Any = None,
        columns: Mapping[str, str] | None = None,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
        boost: Amounts = None,
        reserve: Amounts = None,
        diversity: float = 0.0,
    ) -> dict[str, Any]:
        """Under rules, only the items that they leave are ranked, and any other target is a miss.

        `on` is a data set's name, or a DataFrame of events with the `columns` that `train` takes.
        """
        ruled, shaping = copy.copy(self), self._warned_shaping(boost, reserve, diversity)
        if (allowed := self.allowed(only, exclude, where)) is not None:
            ruled._served = self._served.with_columns(allowed=allowed)
            ruled._trained = self._trained.with_columns(allowed=allowed[: self._trained.n_items])
        with data_settings(on, None, columns, lambda: self._trained.plan, self._progress) as data:
            place = {key: value for key, value in data.items() if key != "dataset"}
            scored = partial(OpenedRun.evaluate, ruled, *settings, place, valid=valid, on=data["dataset"])
            if shaping is PLAIN:
                return scored()
            options = {}
            for name, own in each_option(shaping):
                ruled._shaped = ShapedLists(own, self._likeness)
                report = scored()
                options[name] = report["valid" if valid else "test"] | ruled._shaped.measures(len(self.items))
            return report | {"options": options}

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
        items, in_cart = found[: len(history)], np.array(sorted({*found[len(history) :]} - {0}), np.int64)
        columns, added = self._histories.columns(items, times, events, baskets, bool(len(in_cart))), items[items > 0]
        seen = np.concatenate([self._served.items_seen_by(known), added])
        query = Query(listing, known, seen, added, columns, in_cart, unknown)
        return self._with_live_events(None if user is None else id_text(user), query)

    def _scores(self, queries: Sequence[Query]) -> Iterator[tuple[Sequence[int], Tensor]]:
        for places, batch in self._histories.batches(queries, self._serving_model):
            with machine.turn(self._settings), torch.no_grad():
                scores = checked_scores(self._scorer(batch))
            scores[:, self._item_index.used :] = -torch.inf
            yield places, scores

    def _score_rows(self, queries: Sequence[Query]) -> Tensor:
        places, rows = zip(*self._scores(queries), strict=True)
        return torch.cat(rows)[np.concatenate(places).argsort()]

    def _reasons(self, query: Query, items: list[int]) -> list[str]:
        log_scores = self._serving_model.log_scores
        return reasons.reasons(query, items, self._score_rows, log_scores, self._popularity, self._served)

    def audience(self, items: Ids, k: int = 100, *, keep_seen: bool | None = None, as_frame: bool = False) -> Any:
        """Yields each item's id and the k users who are likeliest to take it. Guests are left out."""
        chosen, users = look_up(items, self._item_index, "item"), self._customers
        mask = torch.zeros(self._served.n_items, dtype=torch.bool, device=self._device)
        mask[chosen] = True
        listing = self.listing(k, keep_seen, None, shaping=Shaping((Favour("", 2.0, mask),)))
        queries = [self.user_query(user, listing) for user in users]
        found = audience.shares(self._scores(queries), len(users), chosen, self._serving_model.log_scores)
        found *= audience.activity(self._served)[[query.user for query in queries], None]
        for row, query in zip(found, queries, strict=True) if not listing.keep_seen else ():
            row[np.isin(chosen, query.seen)] = -1
        named = [
            (self._served.item_tokens[item], audience.best(users, own, k))
            for item, own in zip(chosen, found.T, strict=True)
        ]
        return audience.frame(named) if as_frame else iter(named)

    def recommend(
        self,
        history: Sequence[str] = (),
        k: int = 10,
        *,
        user: str | None = None,
        cart: Sequence[str] | None = None,
        times: Sequence[float] | None = None,
        events: Sequence[str] | None = None,
        unknown: str = "error",
        as_frame: bool = False,
        **listing: Any,
    ) -> Any:
        """The best k next items after these item ids, oldest first.

        `times` are their epoch seconds, and `events` their event types. With `user`, they follow that user's known
        events. With `cart`, the list is the rest of a basket that has those items.
        """
        own = self._listing_for(k, **listing)
        query = self.history_query(own, skips(unknown), history, times, events, user=user, cart=cart)
        found = list(self._answer_all([(user, query)]))
        return lists.frame(found, skips(unknown), explain=own.explain) if as_frame else found[0][1]

    def recommend_histories(
        self, histories: Any, k: int = 10, *, unknown: str = "error", as_frame: bool = False, **options: Any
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
        listing, queries = self._listing_for(k, **options), []
        for name, own in named:  # Any error comes before any list.
            try:
                queries.append((name, self.history_query(listing, skips(unknown), **own)))
            except InputError as error:
                error.message = f"The history of {quoted(name)}: {error.message}"
                raise
        found = self._answer_all(queries)
        return lists.frame(found, skips(unknown), explain=listing.explain) if as_frame else found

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
        found = self.nearest(items, k, self.allowed(only, exclude, where))
        return lists.frame(found, False, "source") if as_frame else found

    def nearest(self, items: Ids, k: int, allowed: np.ndarray | None) -> Iterator[tuple[str, lists.Recommendations]]:
        if not registry.find(name := self._settings["model"]).personal:
            raise Unsupported(f"{name} ranks items by popularity alone, so it does not know which are alike.")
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
        return zip((self._served.item_tokens[item] for item in chosen), nearest, strict=True)

    @cached_property
    def _learned(self) -> np.ndarray:
        """(V) a mask of the items that the served weights know by their events or their text."""
        data = self._counted()
        learned = mapped.tally(data.items, data.n_items, data.in_training()) > 0
        return learned if data.text is None else learned | data.text.any(1)

    def _nearest(self, items: np.ndarray, listing: Listing) -> list[lists.Recommendations]:
        if self._directions is None:
            return self.answer([self.history_query(listing, False, [self._served.item_tokens[i]]) for i in items])
        scores = checked_scores(self._directions[items] @ self._directions.T)
        return self.cut(scores, [Query(listing, 0, item) for item in items[:, None]], "linear")

    @cached_property
    def _directions(self) -> Tensor | None:
        with machine.turn(self._settings):
            return vectors.directions(self._serving_model)

    def export(self, output: str | Path, onnx: bool = False) -> dict[str, Any]:
        """Writes the vectors of items and known users into a new folder. Returns what its export.json holds.

        With `onnx`, the folder also gets the encoder that makes a user's vector from a history.
        """
        queries = [self.user_query(user, Listing(1)) for user in self.users]
        parts = (queries[start : start + _USERS_AT_ONCE] for start in range(0, len(queries), _USERS_AT_ONCE))
        batches = (batch for part in parts for _, batch in self._histories.batches(part, self._serving_model))
        with machine.turn(self._settings):
            return vectors.export(
                self._serving_model, self._served, batches, self._settings, Path(output), self._scores_of_vectors, onnx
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
