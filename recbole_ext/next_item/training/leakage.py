"""Finds the events of a new run that an earlier run's weights were trained on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from recbole_ext.data.dataset import Dataset
from recbole_ext.data.later import places_in


def same_events(data: Dataset, earlier: Dataset, by_time: bool) -> np.ndarray:
    """(events) the index of each event in the `earlier` data, or -1.

    Events are the same if user, item and second are. Those that tie on all three are paired in their order.
    """
    import pandas as pd

    def keys(of: Dataset) -> Any:
        users = places_in(earlier.user_tokens, of.user_tokens)[of.event_users()]
        items = places_in(earlier.item_tokens, of.item_tokens)[of.items]
        seconds = np.floor(of.seconds + 1e-6) if by_time and of.seconds is not None else 0
        table = pd.DataFrame({"user": users, "item": items, "second": seconds})
        return table.assign(occurrence=table.groupby(list(table), sort=False).cumcount())

    return keys(data).merge(keys(earlier).reset_index(), how="left")["index"].fillna(-1).to_numpy(np.int64)


def leakage_warnings(result: dict[str, Any]) -> Iterator[str]:
    """`result` needs only `warm_start` and `counts`."""
    record = result.get("warm_start", {})
    for part, word in {"valid": "validation", "test": "test"}.items():
        if leaked := record.get(f"leaked_{part}_cases"):
            yield (
                f"The weights from {record['run']} were trained on {leaked:,} of this run's "
                f"{result['counts'][f'{part}_cases']:,} {word} cases, so its {word} scores are too high. "
                "Hold out only events that are later than that run's training events."
            )
