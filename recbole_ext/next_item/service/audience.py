"""The users who are likeliest to take an item.

Scores order the items of one user, and say nothing across users. So each becomes the item's share of the user's next
events, and is multiplied by how many events the user has had of late.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from recbole_ext.data.dataset import Dataset, Split

COLUMNS = {"item": "VARCHAR", "rank": "INTEGER", "user": "VARCHAR", "score": "DOUBLE"}
_HALF_LIFE = 0.5  # As a share of the log's span. It was chosen on an earlier month of Online Retail.


class Prospect(NamedTuple):
    """A user, with a score that is proportional to their expected events of the item."""

    user: str
    score: float


def activity(data: Dataset) -> np.ndarray:
    """(users) their events, of which the earlier weigh less."""
    weights = (data.parts != Split.CONTEXT).astype(float)
    if data.seconds is not None:
        weights *= np.exp2((data.seconds - data.seconds.max()) / max(_HALF_LIFE * np.ptp(data.seconds), 1))
    return np.bincount(data.event_users(), weights, data.n_users)


def shares(
    scored: Iterable[tuple[Sequence[int], Tensor]], users: int, items: list[int], log_scores: bool
) -> np.ndarray:
    """(users, items) from the rows (V) of some users at a time."""
    found = np.zeros((users, len(items)), np.float32)
    for places, scores in scored:
        odds = (scores - scores.amax(1, keepdim=True)).exp() if log_scores else scores.clamp(min=0)
        found[places] = (odds[:, items] / odds.sum(1, keepdim=True).clamp(min=1e-30)).cpu().numpy()
    return found


def best(users: Sequence[str], scores: np.ndarray, k: int) -> list[Prospect]:
    """A negative score marks a user who is left out."""
    order = np.argsort(-scores, kind="stable")[:k]
    return [Prospect(users[place], float(scores[place])) for place in order.tolist() if scores[place] >= 0]


def rows(found: Iterable[tuple[str, list[Prospect]]]) -> Iterator[tuple[Any, ...]]:
    for item, prospects in found:
        yield from ((item, rank, user, float(f"{score:.6g}")) for rank, (user, score) in enumerate(prospects, 1))


def frame(found: Iterable[tuple[str, list[Prospect]]]) -> Any:
    import pandas as pd

    return pd.DataFrame(rows(found), columns=list(COLUMNS))
