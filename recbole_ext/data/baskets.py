"""Groups a log's events into baskets, in a form that does not depend on the order of their lines in the file."""

import functools
from dataclasses import replace

import numpy as np

from recbole_ext.arrays import first_of_each_pair, run_numbers, run_starts, stable_order
from recbole_ext.data.dataset import BASKETS, Dataset, Split
from recbole_ext.data.events import Events

GIVEN = ":basket_ids"  # Among the columns of `Events`: the codes of the basket column, with 0 for a blank.


def by_name(codes: np.ndarray, tokens: list[str]) -> tuple[np.ndarray, list[str]]:
    """The same ids, numbered by length and then alphabetically, so that 9 comes before 10. The blank stays first."""
    order = sorted(range(len(tokens)), key=lambda code: (len(tokens[code]), tokens[code]))
    return np.argsort(order).astype(np.int32)[codes], [tokens[code] for code in order]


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


def in_basket_order(events: Events, basket_tokens: list[str]) -> Events:
    """Sorted by user, basket and item, with the column `baskets` of a `Dataset`. It takes over the arrays.

    A basket is a user's events with one value of the basket column or, where there is none, with one time.
    """
    users, user_tokens = by_name(events.users, events.user_tokens)
    items, item_tokens = by_name(events.items, events.item_tokens)
    events = replace(events, users=users, user_tokens=user_tokens, items=items, item_tokens=item_tokens)
    keys = [events.order, *([] if events.parts is None else [events.parts]), events.users]
    if (ids := events.columns.pop(GIVEN, None)) is not None:
        _dated_by_last_line(events, ids)
        keys.insert(0, by_name(ids, basket_tokens)[0])
    order = stable_order([*events.columns.values(), events.items, *keys])
    baskets = _changes(*(key[order] for key in keys))
    events.reorder(order)
    if baskets[-1] + 1 < len(baskets):
        events.columns[BASKETS] = baskets
    return events


def with_distinct_targets(data: Dataset) -> Dataset:
    """Where a basket has an item on several lines, the later ones are only history."""
    if data.baskets is None:
        return data
    lines, parts = np.flatnonzero(data.parts != Split.CONTEXT), data.parts.copy()
    parts[lines[~first_of_each_pair(data.basket_of(lines), data.items[lines])]] = Split.CONTEXT
    return replace(data, parts=parts)
