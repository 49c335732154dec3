"""Why an item has its score. The history is scored again without each of its items, so this holds for any model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset
from recbole_ext.serving.lists import Query

_LATEST = 20  # The items of a history that are tried, beside those that are listed.
_LEAST_EFFECT = 0.1  # A cause raises the item's odds by about this share.
_POPULAR_SHARE = 0.1


def _effects(scores: Tensor, items: list[int], log_scores: bool) -> np.ndarray:
    """(1 + J, V) to (J, items): how far each item falls from the first row to each other."""
    falls = scores[0, items] - scores[1:, items]
    if not log_scores:
        return (falls / scores[0, items].abs().clamp(min=1e-9)).cpu().numpy()
    shares = scores.log_softmax(1)[:, items]  # A change of all scores alike moves no item.
    return torch.minimum(falls, shares[0] - shares[1:]).cpu().numpy()


def reasons(
    query: Query,
    items: list[int],
    score: Callable[[Sequence[Query]], Tensor],
    log_scores: bool,
    popularity: Tensor,
    data: Dataset,
) -> list[str]:
    """For the listed `items`. `score` gives a row (V) for each query."""
    history = list(dict.fromkeys(np.concatenate([query.seen, query.cart])[::-1].tolist()))
    causes = list(dict.fromkeys([*history[:_LATEST], *set(history).intersection(items)]))
    # A history cannot be empty, so its only item gives way to the most popular other one.
    stand_in = 0 if len(history) > 1 else next((x for x in popularity.topk(2)[1].tolist() if x != history[0]), 0)
    effects = _effects(score([query, *(replace(query, swap=(x, stand_in)) for x in causes)]), items, log_scores)
    listable, found = int(popularity.isfinite().sum()), []
    for item, own in zip(items, effects.T, strict=True):
        if own.max() < _LEAST_EFFECT:
            is_popular = (popularity > popularity[item]).sum() < max(_POPULAR_SHARE * listable, len(items))
            found.append("popular now" if is_popular else "no single item of the history decides")
        elif (cause := causes[own.argmax()]) == item:
            count = np.count_nonzero(query.seen == item)
            found.append(f"already in the history, {'once' if count == 1 else f'{count} times'}")
        else:
            title = f" ({data.titles[cause]})" if data.titles[cause] else ""
            found.append(f"because of {data.item_tokens[cause]}{title}")
    return found
