"""Cases for the rest of a cart: a random half of a held-out basket is given, and the other half is predicted."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from recbole_ext.arrays import ranges, run_numbers, run_starts
from recbole_ext.data.dataset import Dataset, Split, rows_of
from recbole_ext.errors import InputError
from recbole_ext.next_item.evaluation.evaluate import predicting
from recbole_ext.next_item.evaluation.protocols import sample_of_cases
from recbole_ext.next_item.evaluation.ranking import Asking
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.own_items import LOOKBACK

_MOST_CARTS = 5000
_LEAST_CARTS = 20  # With fewer in a part, carts are neither fitted nor scored.


def cart_targets(data: Dataset, part: Split) -> np.ndarray:
    """The targets of the cases that have at least two."""
    baskets = run_numbers(data.basket_of(targets := data.targets(part)))
    return targets[np.bincount(baskets)[baskets] > 1]


def has_carts(data: Dataset, part: Split) -> bool:
    return data.baskets is not None and data.count_cases(cart_targets(data, part)) >= _LEAST_CARTS


def _asking_for_carts(asking: Asking, part: Split, with_user: bool) -> Asking:
    """Its data has a sequence for each cart: any history, then the cart as a basket, and then the rest as targets.

    A cart's named columns are blank, because a request for one has only items.
    """
    data, seed = asking.data, asking.settings["eval_seed"]
    lines = sample_of_cases(data, cart_targets(data, part), _MOST_CARTS, seed)
    cart_of = run_numbers(data.basket_of(lines))
    starts, sizes = run_starts(cart_of), np.bincount(cart_of)
    shuffled = np.lexsort((np.random.default_rng(seed).random(len(lines)), cart_of))
    is_rest = np.argsort(shuffled) - starts[cart_of] >= sizes[cart_of] // 2
    ends = data.history_end(lines[starts])
    lengths = np.minimum(ends - data.first_of(ends), LOOKBACK) * with_user
    history = ranges(ends - lengths, lengths)
    stage = np.concatenate([np.zeros(len(history), int), 1 + is_rest])  # History, cart or rest.
    order = np.lexsort((stage, np.concatenate([np.repeat(np.arange(len(ends)), lengths), cart_of])))
    events, stage = np.concatenate([history, lines])[order], stage[order]
    columns = rows_of(data.columns, events)
    for name, values in data.named("columns").items():
        columns[name][stage > 0] = (
            np.nan if values.dtype.kind == "f" and name in (asking.settings.get("side_features") or ()) else 0
        )
    carts = replace(
        data,
        sequence_users=data.sequence_users[data.sequence_of(ends)] * with_user,
        offsets=np.append(0, np.cumsum(lengths + sizes)),
        items=data.items[events],
        parts=np.where(stage == 2, part, Split.CONTEXT).astype(np.int8),
        columns=columns,
    ).with_columns(baskets=3 * data.basket_of(events) + stage, skipped=None, periods=None)
    if data.domains is not None:
        vars(carts)["domain_items"] = data.domain_items
    return replace(asking, data=carts, is_cart=True)


def cart_askings(model: Model, asking: Asking, part: Split) -> dict[str, Asking]:
    """For a known user's cart and, unless the model serves known users only, for a visitor's."""
    found = {"known user": _asking_for_carts(asking, part, True)}
    visitors = _asking_for_carts(asking, part, False)
    with suppress(InputError), predicting(model, asking):
        model.scorer()(next(visitors.tiles(visitors.data.targets(part))).batch)
        found["visitor"] = visitors
    return found
