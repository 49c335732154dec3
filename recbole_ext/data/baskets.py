"""Groups a log's events into baskets, in a form that does not depend on the order of their lines in the file."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.arrays import first_of_each_pair, run_numbers, run_starts, stable_order
from recbole_ext.data.dataset import BASKETS, Dataset, Split
from recbole_ext.data.events import GIVEN, Events
from recbole_ext.io.ids import MappedIds, ids_at, in_name_order


def by_name(codes: np.ndarray, tokens: Sequence[str]) -> tuple[np.ndarray, Any]:
    """The same ids, numbered in the order of their names."""
    ordered = ids_at(tokens, order := in_name_order(tokens))
    if isinstance(ordered, MappedIds):
        ordered.order = mapped.arange(len(order))
    return mapped.take(mapped.inverse(order), codes), ordered


def _changes(*keys: np.ndarray) -> np.ndarray:
    """Numbers the runs of rows that agree in all keys."""
    return run_numbers(functools.reduce(np.add, map(run_numbers, keys))).astype(np.int32)


def _dated_by_last_line(events: Events, ids: np.ndarray) -> None:
    """A basket is known only once it is complete, so all its lines get the time of its last."""
    lines = stable_order([events.order, ids, events.users])
    lines = lines[ids[lines] > 0]
    baskets = _changes(events.users[lines], ids[lines])
    last = lines[np.append(run_starts(baskets)[1:], len(lines))[baskets] - 1]
    for values in (events.order, *([] if events.times is None else [events.times])):
        values[lines] = values[last]


def _with_basket_starts(events: Events) -> Events:
    """Sorted, and with a mask of each basket's first line."""
    keys = [events.order, *([] if events.parts is None else [events.parts]), events.users]
    if (ids := events.columns.pop(GIVEN, None)) is not None:
        _dated_by_last_line(events, ids)
        keys.insert(0, ids)
    order = stable_order([*events.columns.values(), events.items, *keys])
    events = events.reordered(order)
    events.columns[BASKETS] = np.diff(_changes(*(key[order] for key in keys)), prepend=-1) > 0
    return events


def in_basket_order(events: Events) -> Events:
    """Sorted by user, basket and item, with the column `baskets` of a `Dataset`. It takes over the arrays.

    A basket is a user's events with one value of the basket column or, where there is none, with one time.
    """
    users, user_tokens = by_name(events.users, events.user_tokens)
    items, item_tokens = by_name(events.items, events.item_tokens)
    events = replace(events, users=users, user_tokens=user_tokens, items=items, item_tokens=item_tokens)
    if GIVEN in events.columns:
        events.columns[GIVEN] = by_name(events.columns[GIVEN], events.basket_tokens)[0]
    events = events.user_by_user(_with_basket_starts)
    if not (starts := events.columns.pop(BASKETS)).all():
        starts[0] = False  # The first has the number 0.
        events.columns[BASKETS] = mapped.running_sums(starts, np.int32)
    return events


def with_distinct_targets(data: Dataset) -> Dataset:
    """Where a basket has an item on several lines, the later ones are only history."""

    def parts(shard: Dataset) -> np.ndarray:
        lines, own = np.flatnonzero(shard.parts != Split.CONTEXT), shard.parts.copy()
        own[lines[~first_of_each_pair(shard.basket_of(lines), shard.items[lines])]] = Split.CONTEXT
        return own

    return data if data.baskets is None else replace(data, parts=data.by_shard(parts))
