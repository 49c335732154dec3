"""A log of the new days alone, with an earlier run's events before it, and what that run knew of their items."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from recbole_ext.data.append_events import places_in, spelt_as
from recbole_ext.data.atomic import Vocabulary
from recbole_ext.data.dataset import DOMAINS, Dataset, Split
from recbole_ext.data.domains import usual_domains
from recbole_ext.data.events import GIVEN, Events
from recbole_ext.data.features import ItemTable


def _lacking(events: Events, earlier: Dataset) -> np.ndarray:
    """The earlier events that come before the log begins."""
    users = places_in(earlier.user_tokens, events.user_tokens, 0)[events.users]
    pairs = users << 32 | places_in(earlier.item_tokens, events.item_tokens, 0)[events.items]
    own, seconds = earlier.event_users().astype(np.int64) << 32 | earlier.items, events.seconds()
    if seconds is not None and earlier.seconds is not None:
        again = (earlier.seconds > (start := seconds.min()) - 1) & np.isin(own, pairs[seconds < start + 1])
        return np.flatnonzero((earlier.seconds <= start) & ~again)
    # Without times: a whole log begins as most users' earlier histories do, and is no shorter than they are.
    order = np.argsort(events.order, kind="stable")
    order = order[users[order] > 0]
    known, firsts, sizes = np.unique(users[order], return_index=True, return_counts=True)
    beginnings = own[earlier.history_end(every := np.arange(len(own))) == earlier.first_of(every)]
    whole = np.isin(pairs[order[firsts]], beginnings) & (sizes >= np.bincount(earlier.event_users())[known])
    return every[:0] if seconds is not None or earlier.seconds is not None or 2 * whole.sum() > len(whole) else every


def with_earlier_events(events: Events, earlier: Dataset, vocabularies: Mapping[str, Vocabulary]) -> Events:
    """`vocabularies` are those of the log's token columns, which gain the earlier values."""
    if not len(rows := _lacking(events, earlier)):
        return events
    users, items, names = map(Vocabulary, (events.user_tokens, events.item_tokens, events.basket_tokens))
    old_users = users.encode(spelt_as(events.user_tokens, earlier.user_tokens))[earlier.event_users()[rows]]
    old_items = items.encode(spelt_as(events.item_tokens, earlier.item_tokens))[earlier.items[rows]]
    tokens = earlier.column_tokens | {DOMAINS: earlier.domain_tokens}
    columns = {}
    for name, new in events.columns.items():
        old = earlier.columns.get(name)
        if name == GIVEN:
            baskets, old = np.unique(earlier.basket_of(rows), return_inverse=True)
            old = names.encode([f"\t{basket}" for basket in baskets])[old]
        elif old is None or (name in tokens) != (name in vocabularies):
            old = np.full(len(rows), np.nan if new.dtype.kind == "f" else 0)
        else:
            old = vocabularies[name].encode(tokens[name])[old[rows]] if name in tokens else old[rows]
        columns[name] = np.concatenate([old.astype(new.dtype), new])
    times, order = (
        None,
        np.concatenate([earlier.basket_of(rows) - len(earlier.items) + events.order.min(), events.order]),
    )
    if (seconds := events.seconds()) is not None and earlier.seconds is not None:
        times = np.concatenate([earlier.seconds[rows], seconds])
        order = np.unique(times, return_inverse=True)[1].astype(np.int64)
    ids = np.concatenate([old_users, events.users]), np.concatenate([old_items, events.items])
    wanted = np.append(np.ones(len(rows), bool), events.wanted)
    parts = None if events.parts is None else np.append(np.full(len(rows), Split.TRAIN, np.int8), events.parts)
    return Events(users.tokens, items.tokens, *ids, order, times, wanted, parts, columns, names.tokens)


def earlier_domains(earlier: Dataset, tokens: list[str], given: list[str]) -> list[str]:
    """Each item's domain, where `given` has none."""
    if earlier.domains is None:
        return given
    names = ["", *(earlier.domain_tokens[domain] for domain in usual_domains(earlier)[1:])]
    return [own or names[place] for own, place in zip(given, places_in(earlier.item_tokens, tokens, 0), strict=True)]


def _with_rows(table: ItemTable | None, earlier: ItemTable, wanted: set[str]) -> ItemTable:
    rows = [row for row, token in enumerate(earlier["ids"]) if token in wanted]
    ids, columns = (table["ids"], table["columns"]) if table else ([], {name: [] for name in earlier["columns"]})
    more = {name: [old[row] if (old := earlier["columns"].get(name)) else "" for row in rows] for name in columns}
    return ItemTable(
        ids=[*ids, *(earlier["ids"][row] for row in rows)],
        columns={name: [*own, *more[name]] for name, own in columns.items()},
    )


def with_earlier_rows(data: Dataset, earlier: Dataset, listed: Mapping[str, set[str]]) -> Dataset:
    """The titles and columns of the items and users that have no row in the log's side files, which are `listed`."""
    tokens = dict(data.column_tokens)
    for side in ("user", "item"):
        ids, table = getattr(data, f"{side}_tokens"), dict(getattr(data, f"{side}_columns"))
        places = places_in(getattr(earlier, f"{side}_tokens"), ids, 0)
        rows = np.flatnonzero((places > 0) & [token not in listed.get(side, ()) for token in ids])
        for name in table.keys() & earlier.named(f"{side}_columns").keys():
            new, old = table[name].copy(), getattr(earlier, f"{side}_columns")[name][places[rows]]
            if new.ndim == old.ndim and (name in tokens) == (name in earlier.column_tokens):
                if name in tokens:
                    old = (known := Vocabulary(tokens[name])).encode(earlier.column_tokens[name])[old]
                    tokens[name] = known.tokens
                new[rows] = np.pad(old, [(0, 0), (0, new.shape[1])])[:, : new.shape[1]] if new.ndim > 1 else old
                table[name] = new
        data = replace(data, **{f"{side}_columns": table})  # type: ignore[arg-type]
    titles = [own or earlier.titles[place] for own, place in zip(data.titles, places, strict=True)]
    unlisted = {data.item_tokens[row] for row in rows}
    items = (
        _with_rows(data.item_table, earlier.item_table, unlisted)
        if earlier.item_table and unlisted
        else data.item_table
    )
    return replace(data, titles=titles, column_tokens=tokens, item_table=items)
