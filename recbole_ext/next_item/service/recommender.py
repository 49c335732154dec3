"""A trained run, ready to recommend for known users and new histories."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine, mapped, registry
from recbole_ext.data.append_events import with_items
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.replay import LiveReplay, Replay
from recbole_ext.errors import BadArgument, InputError, NoData, Unsupported, quoted, some
from recbole_ext.io.ids import Ids, id_text, id_texts, look_up
from recbole_ext.next_item.baselines.simple import trending_scores
from recbole_ext.next_item.evaluation.scores import checked_scores
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.service import audience, reasons, vectors
from recbole_ext.next_item.service.histories import Histories
from recbole_ext.next_item.service.later_events import lists_new_items
from recbole_ext.next_item.service.live import LiveEvents
from recbole_ext.next_item.service.new_items import with_new_items
from recbole_ext.next_item.service.scored_run import ScoredRun
from recbole_ext.next_item.task import weight_files, written_weights
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import share_memory
from recbole_ext.runs.folder import Run
from recbole_ext.serving import lists
from recbole_ext.serving.journal import Event
from recbole_ext.serving.lists import SCORES_AT_ONCE, Listing, Query, skips
from recbole_ext.serving.rules import Where
from recbole_ext.serving.shaping import Favour, Shaping

_USERS_AT_ONCE = 4096
_LEAST_ROOM = 256  # For items that are not known yet.


class Recommender(ScoredRun):
    """A next-item run that recommends for known users and for new histories.

    Its methods take the rules `only`, `exclude` and `where`. The first two are ids in any collection, a DataFrame or a
    `Path`, and `where` is one condition or several. The `listing` keywords are those and `keep_seen`, `only_new`,
    `domain`, `boost`, `reserve`, `diversity` and `explain`. They mean what the flags of `recx recommend` mean. `boost`
    and `reserve` also take a dict from conditions to numbers. With `as_frame=True`, lists come as one DataFrame, whose
    `attrs["unknown"]` has the ids that were skipped.
    """

    _user_advice = " For a new user, give their history, or --unknown skip for popular items."
    live: LiveEvents | None = None
    _has_room = False

    def __init__(
        self, run: Run, device: str, new_items: Path | None, progress: Progress, encoding: str | None = None
    ) -> None:
        super().__init__(run, device, progress)
        if new_items:
            self._takes_new_items = True
            with machine.turn(self._settings):
                self._served = with_new_items(self._trained, new_items, encoding, self._settings, progress)

    @property
    def _scale(self) -> Any:  # type: ignore[override]
        return "log" if self._serving_model.log_scores else "linear"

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

    def _fallback_scores(self) -> np.ndarray:
        if not self._replay.refresh:
            return super()._fallback_scores()
        return trending_scores(self._replay, self._replay.now, self._fallback_half_life)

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
