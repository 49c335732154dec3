"""Data sets of any size, made in memory."""

import numpy as np

from recbole_ext.data.dataset import Dataset
from recbole_ext.data.splits import leave_one_out


def generated(lengths: np.ndarray, items: int, *, clicks: bool = False) -> Dataset:
    """A user for each length. An item's chance falls with the square root of its rank."""
    generator, offsets = np.random.default_rng(0), np.concatenate([[0], lengths.cumsum()])
    events = (generator.random(offsets[-1]) ** 2 * items).astype(np.int32) + 1
    users, tokens = (["", *map(str, range(count))] for count in (len(lengths), items))
    parts = leave_one_out(offsets, "valid_and_test")
    data = Dataset(users, tokens, [""] * len(tokens), np.arange(1, len(users)), offsets, events, parts)
    if not clicks:
        return data
    features = generator.integers(1, 20, (len(tokens), 4))
    features[0] = 0
    labels = generator.integers(2, size=len(events), dtype=np.int8)
    return data.with_columns(clicks=labels, item_features=features, user_features=np.ones((len(users), 1), np.int64))
