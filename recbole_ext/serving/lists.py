"""What the runs that recommend items share: ids, rules, the fallback, and the way from scores to lists."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_ext import machine
from recbole_ext.data.dataset import ITEM_TABLE, Columns, Dataset
from recbole_ext.data.domains import find_domain
from recbole_ext.data.features import ItemTable
from recbole_ext.data.popularity import recent_popularity
from recbole_ext.display import counted
from recbole_ext.errors import BadArgument, InputError, Mismatch, Unsupported, quoted, some
from recbole_ext.io.ids import IdIndex, Ids, id_texts, ids_at, look_up
from recbole_ext.ops.scores import leave_out
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run, read_record
from recbole_ext.runs.opened import OpenedRun
from recbole_ext.serving.rules import Allowed, Rules, Where
from recbole_ext.serving.shaping import PLAIN, Amounts, Likeness, Scale, Shaping, check_diversity, favours

if TYPE_CHECKING:
    import pandas as pd

    from recbole_ext.serving.request_files import Reading

_COLUMNS = {"rank": "INTEGER", "item": "VARCHAR", "score": "DOUBLE", "title": "VARCHAR"}
_QUERIES_AT_ONCE, ENTRIES_AT_ONCE = 4096, 2**18
SCORES_AT_ONCE = 2**22
_GUEST = re.compile("_*session:")


class Recommendation(NamedTuple):
    """One entry of a list. The title is empty where the item has none."""

    item: str
    title: str
    score: float


class Explained(NamedTuple):
    """An entry with the reason for its score."""

    item: str
    title: str
    score: float
    reason: str


class Recommendations(list[Any]):
    """A list, best first. It also says which ids of the history were skipped, and whether it is a fallback."""

    unknown: tuple[str, ...] = ()
    fallback = False


Named = Iterable[tuple[str | None, Recommendations]]


def column_types(with_fallback: bool, name: str = "user", explain: bool = False) -> dict[str, str]:
    """The columns of `rows`, with their types in a Parquet file."""
    optional = ({"reason": "VARCHAR"} if explain else {}) | ({"fallback": "BOOLEAN"} if with_fallback else {})
    return {name: "VARCHAR"} | _COLUMNS | optional


def rows(lists: Named, with_fallback: bool) -> Iterator[tuple[Any, ...]]:
    for name, entries in lists:
        mark = (entries.fallback,) if with_fallback else ()
        for rank, (item, title, score, *reason) in enumerate(entries, 1):
            yield name, rank, item, round(score, 6), title, *reason, *mark


def frame(lists: Named, with_fallback: bool, name: str = "user", explain: bool = False) -> "pd.DataFrame":
    """`attrs["unknown"]` has the ids that were skipped."""
    import pandas as pd

    lists = list(lists)
    table = pd.DataFrame(rows(lists, with_fallback), columns=list(column_types(with_fallback, name, explain)))
    if table.empty:
        table = table.astype({"rank": int, "score": float} | ({"fallback": bool} if with_fallback else {}))
    table.attrs["unknown"] = list(dict.fromkeys(token for _, entries in lists for token in entries.unknown))
    return table


@dataclass(frozen=True)
class Listing:
    """How a list is cut from the scores."""

    k: int
    keep_seen: bool = False
    left_out: Tensor | None = None  # (V) a mask.
    shaping: Shaping = PLAIN
    explain: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.k, Integral):
            raise BadArgument(f"k is {quoted(self.k)}: should be a whole number.")
        if self.k < 1:
            raise BadArgument(f"k is {self.k}: should be at least 1.")
        self.shaping.check_length(self.k)


def _no_items() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Query:
    """A request for one list: after a known user's events, any new events and any cart. With none, the fallback."""

    listing: Listing
    user: int = 0
    seen: np.ndarray = field(default_factory=_no_items)  # All items of the history, with the new ones.
    added: np.ndarray = field(default_factory=_no_items)  # The items of the new events, in order.
    columns: Columns = field(default_factory=dict)  # Of the new events.
    cart: np.ndarray = field(default_factory=_no_items)
    unknown: tuple[str, ...] = ()
    swap: tuple[int, int] = (0, 0)  # To explain a score: an item of the history, and another in its place or 0.

    @property
    def is_empty(self) -> bool:
        return not len(self.seen) and not len(self.cart)

    @property
    def left_out(self) -> np.ndarray:
        """The items that this list may not hold, beside those of its listing."""
        return self.cart if self.listing.keep_seen else np.concatenate([self.seen, self.cart])


def skips(unknown: str) -> bool:
    if unknown not in ("error", "skip"):
        raise BadArgument(f"unknown is {quoted(unknown)}: should be 'error' or 'skip'.")
    return unknown == "skip"


class ListingRun(OpenedRun):
    """An opened run that recommends items to users."""

    _trained: Dataset
    _user_advice = ""
    _scale: Scale = "log"

    def __init__(self, run: Run, device: str, progress: Progress) -> None:
        super().__init__(run, device, progress)
        self.task.require_cases(self._run, self._settings)
        self._served = self._trained  # The served data may gain new items.
        self._takes_new_items = False
        self.item_table: ItemTable | None = None  # The fresh one.
        self.encoding: str | None = None  # Of the files that rules and histories are read from.

    @property
    def users(self) -> Sequence[str]:
        """The ids of the known users."""
        return self._served.user_tokens[1:]

    @property
    def items(self) -> list[str]:
        """The ids of the items that can be listed."""
        return self._served.item_tokens[1 : self._item_index.used]

    @cached_property
    def _customers(self) -> Sequence[str]:
        """The users without the sessions of guests. A conversion gives those a prefix that no other id has."""
        prefix = max((found[0] for user in self.users if (found := _GUEST.match(user))), key=len, default=None)
        if not prefix:
            return self.users
        places = np.flatnonzero(np.fromiter((not user.startswith(prefix) for user in self.users), bool))
        return ids_at(self.users, places) or self.users

    @cached_property
    def _user_index(self) -> IdIndex:
        return IdIndex(self._served.user_tokens)

    @cached_property
    def _item_index(self) -> IdIndex:
        return IdIndex(self._served.item_tokens)

    @cached_property
    def _stored_tables(self) -> list[ItemTable]:
        tables = []
        if self._run.has(path := self._run.folder / ITEM_TABLE):
            table = read_record(path)
            tables.append(ItemTable(ids=table["ids"], columns=table["columns"]))
        if any(self._served.titles):
            tables.append(ItemTable(ids=self._served.item_tokens, columns={"title": list(self._served.titles)}))
        return tables

    def _rules_with(self, fresh: ItemTable | None) -> Rules:
        date_order = (self._served.plan or {}).get("usual_time_format")
        return Rules(self._item_index, lambda: self._stored_tables, date_order, fresh)

    @cached_property
    def rules(self) -> Rules:
        return self._rules_with(None)

    def reading(self) -> "Reading":
        from recbole_ext.serving.request_files import Reading  # Imports DuckDB.

        return Reading(self._served.plan or {}, self._item_index, self.encoding, self._progress)

    def warm_up(self) -> None:
        """Reads all that any list needs from the run's folder, and runs each path once."""
        listing, _ = Listing(10), (self._stored_tables, self.name)
        self.answer([self.user_query(user, listing) for user in ["", *self.users[:16]]])
        with suppress(InputError):  # Some models serve known users only.
            self.answer([self.history_query(listing, True, self.items[:2])])
            self.answer([self.history_query(listing, True, (), cart=self.items[:2])])

    def knows(self, user: str | None = None, item: str | None = None) -> bool:
        return (user is None or user in self._user_index) and (item is None or item in self._item_index)

    def set_item_table(self, table: Any) -> None:
        """From now on, `where` reads this DataFrame's or file's columns in place of those that the run has stored."""
        from recbole_ext.serving.request_files import read_item_table  # Imports DuckDB.

        self.use_item_table(read_item_table(table, self.reading()))

    def use_item_table(self, table: ItemTable) -> None:
        rules = self._rules_with(table)
        if (missing := rules.without_fresh_row()) == len(self.items):
            raise Mismatch(f"The item table has none of this run's items, whose ids are like {some(self.items, 3)}.")
        if missing:
            self._progress.warn(f"{missing:,} items have no row in the item table, and meet no condition on it.")
        self.rules, self.item_table = rules, table

    def ids_in_rule(self, given: Ids) -> list[str] | None:
        if isinstance(given, Path) or hasattr(given, "columns"):
            from recbole_ext.serving.request_files import read_ids  # Imports DuckDB.

            return read_ids(given, self.reading())
        return None if given is None else id_texts(given, "item")

    def allowed(self, only: Ids = None, exclude: Ids = None, where: Where = None) -> np.ndarray | None:
        """(V) a mask of the items that the rules leave, or None for no rules. It warns of likely mistakes."""
        found: Allowed = self.rules.allowed(self.ids_in_rule(only), self.ids_in_rule(exclude), where)
        if found.unknown:
            names = some(map(quoted, found.unknown))
            self._progress.warn(f"This run does not know {len(found.unknown):,} items that the rules name: {names}.")
        for warning in found.warnings:
            self._progress.warn(warning)
        if found.items is not None and not found.items[1:].any():
            self._progress.warn("The rules leave no item, so every list is empty.")
        return found.items

    def listing(
        self,
        k: int,
        keep_seen: bool | None,
        allowed: np.ndarray | None,
        only_new: bool = False,
        domain: str | None = None,
        shaping: Shaping = PLAIN,
        explain: bool = False,
    ) -> Listing:
        """With None for `keep_seen`, lists keep or drop seen items as the run was scored."""
        keep_seen = not self._settings.get("mask_seen", True) if keep_seen is None else keep_seen
        data, masks = self._served, [] if allowed is None else [allowed]
        if only_new and not self._takes_new_items:
            raise BadArgument("Listing only new items needs a file of them. See --new-items.")
        if domain is not None and self._takes_new_items and data.n_items > self._trained.n_items:
            raise BadArgument("New items have no domain, so --domain does not go with --new-items.")
        if domain is not None:
            index = find_domain(data, domain)
            masks.append(data.domain_items[index])
        if only_new:
            masks.append(np.arange(data.n_items) >= self._trained.n_items)
        left_out = torch.as_tensor(~np.all(masks, axis=0), device=self._device) if masks else None
        return Listing(k, keep_seen, left_out, shaping, explain)

    @cached_property
    def _likeness(self) -> Likeness:
        return Likeness(self._served, self._stored_tables, self._item_index)

    def shaping(self, boost: Amounts, reserve: Amounts, diversity: float) -> tuple[Shaping, list[str]]:
        """With the warnings of its conditions."""
        diversity, warnings = check_diversity(diversity), list[str]()
        boosts = tuple(favours("boost", boost, self.rules, self._device, warnings))
        reserves = tuple(favours("reserve", reserve, self.rules, self._device, warnings))
        if not (boosts or reserves or diversity):
            return PLAIN, []
        return Shaping(boosts, reserves, diversity, self._likeness if diversity else None), warnings

    def _warned_shaping(self, boost: Amounts, reserve: Amounts, diversity: float) -> Shaping:
        shaping, warnings = self.shaping(boost, reserve, diversity)
        for warning in warnings:
            self._progress.warn(warning)
        return shaping

    def _listing_for(
        self,
        k: int,
        *,
        keep_seen: bool | None = None,
        only_new: bool = False,
        domain: str | None = None,
        only: Ids = None,
        exclude: Ids = None,
        where: Where = None,
        boost: Amounts = None,
        reserve: Amounts = None,
        diversity: float = 0.0,
        explain: bool = False,
    ) -> Listing:
        """From the keywords that the public methods share."""
        allowed, shaping = self.allowed(only, exclude, where), self._warned_shaping(boost, reserve, diversity)
        return self.listing(k, keep_seen, allowed, only_new, domain, shaping, explain)

    def user_query(self, user: str, listing: Listing) -> Query:
        """An unknown user gets the fallback."""
        index = self._user_index.find(user)
        return Query(listing, index, self._served.items_seen_by(index))

    def history_query(self, listing: Listing, skip: bool, history: Ids, *columns: Any, **more: Any) -> Query:
        raise NotImplementedError

    def _scores(self, queries: Sequence[Query]) -> Iterable[tuple[Sequence[int], Tensor]]:
        """Some of the queries' places at a time, with their scores (B, V)."""
        raise NotImplementedError

    def _reasons(self, query: Query, items: list[int]) -> list[str]:
        raise Unsupported(f"A run of {self._settings['model']} cannot explain its scores.")

    def _fallback_scores(self) -> np.ndarray:
        return recent_popularity(self._served, self._settings.get("recent_days", 7))

    @cached_property
    def _popularity(self) -> Tensor:
        scores = self._fallback_scores()
        scores[0] = scores[self._item_index.used :] = -np.inf
        return torch.as_tensor(scores, device=self._device)

    def cut(self, scores: Tensor, queries: Sequence[Query], scale: Scale) -> list[Recommendations]:
        """Each query's list from its row of scores (B, V). Rules apply before the top k, so lists stay full."""
        listings = [query.listing for query in queries]
        if all(listing is listings[0] for listing in listings):
            leave_out(scores, listings[0].left_out)
        else:
            for row, listing in zip(scores, listings, strict=True):
                leave_out(row, listing.left_out)
        seen = [query.left_out for query in queries]
        cells = np.repeat(np.arange(len(seen)), [len(items) for items in seen]), np.concatenate(seen, dtype=np.int64)
        rows, columns = (torch.as_tensor(x, device=scores.device) for x in cells)
        leave_out(scores, seen=(rows, columns))
        tokens, titles = self._served.item_tokens, self._served.titles
        alike, found = defaultdict(list), [Recommendations() for _ in queries]
        for place, one in enumerate(listings):  # Only a plain list is the start of a longer one.
            alike[one.shaping, one.shaping is PLAIN or one.k].append(place)
        for (shaping, _), places in alike.items():
            length = min(max(listings[place].k for place in places), len(tokens))
            boosted = shaping.boosted(scores if len(alike) == 1 else scores[places], scale)
            with machine.turn(self._settings):
                values, best = shaping.best(boosted, length)
            for place, items, row in zip(places, best.tolist(), values.tolist(), strict=True):
                own = zip(items[: listings[place].k], row, strict=False)
                found[place] += [Recommendation(tokens[item], titles[item], score) for item, score in own if item]
        return found

    def answer(self, queries: Sequence[Query]) -> list[Recommendations]:
        """The lists of many queries, which are scored together."""
        found: dict[int, Recommendations] = {}
        known = [place for place, query in enumerate(queries) if not query.is_empty]
        for places, scores in self._scores([queries[place] for place in known]):
            own = [known[place] for place in places]
            found.update(zip(own, self.cut(scores, [queries[place] for place in own], self._scale), strict=True))
        rest = (place for place, query in enumerate(queries) if query.is_empty)
        while own := list(islice(rest, max(1, SCORES_AT_ONCE // self._served.n_items))):
            popular = self.cut(self._popularity.repeat(len(own), 1), [queries[place] for place in own], "log")
            found.update(zip(own, popular, strict=True))
        for place, query in enumerate(queries):
            found[place].unknown, found[place].fallback = query.unknown, query.is_empty
            if query.listing.explain:
                found[place][:] = self._explained(query, found[place])
        return [found[place] for place in range(len(queries))]

    def _explained(self, query: Query, entries: Recommendations) -> list[Explained]:
        items = [self._item_index.find(entry.item) for entry in entries]
        reasons = ["popular now"] * len(items) if query.is_empty else self._reasons(query, items)
        return [
            Explained._make([*entry, "; ".join([reason, *query.listing.shaping.remarks(item)])])
            for entry, item, reason in zip(entries, items, reasons, strict=True)
        ]

    def _answer_all(self, named: Iterable[tuple[Any, Query]]) -> Iterator[tuple[Any, Recommendations]]:
        """A batch at a time. At the end it reports what was skipped."""
        named, fallbacks, unknown = iter(named), 0, dict[str, None]()
        for first in named:
            length = min(first[1].listing.k, self._served.n_items)
            part = [first, *islice(named, min(_QUERIES_AT_ONCE - 1, ENTRIES_AT_ONCE // length))]
            for (name, query), entries in zip(part, self.answer([query for _, query in part]), strict=True):
                fallbacks += entries.fallback
                unknown.update(dict.fromkeys(query.unknown))
                yield name, entries
        if unknown:
            self._progress.warn(f"Skipped items that this run does not know: {some(map(quoted, unknown))}.")
        if fallbacks:
            self._progress.warn(f"{counted(fallbacks, 'requests')} got the popularity fallback.")

    def recommend_users(
        self, users: Ids = None, k: int = 10, *, unknown: str = "error", as_frame: bool = False, **listing: Any
    ) -> Any:
        """Yields each user's id and best k items after their whole history. None means all users but guests."""

        def queries() -> Iterator[tuple[str, Query]]:
            chosen = self._customers if users is None else id_texts(users, "user")
            if users is None and (guests := len(self.users) - len(chosen)):
                self._progress.note(f"The {guests:,} sessions of guests get no lists.")
            look_up(() if users is None else chosen, self._user_index, "user", self._user_advice, skips(unknown))
            own = self._listing_for(k, **listing)
            yield from ((user, self.user_query(user, own)) for user in chosen)

        found = self._answer_all(queries())
        return frame(found, skips(unknown), explain=listing.get("explain", False)) if as_frame else found
