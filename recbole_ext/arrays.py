"""Operations on NumPy arrays of indices that several layers need."""

from collections.abc import Iterator, Sequence

import numpy as np

_CHUNK = 2**20


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All of range(start, start + length), concatenated."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def stable_order(keys: Sequence[np.ndarray]) -> np.ndarray:
    """The last key decides first. NumPy sorts numbers many times faster than it sorts indices by them.

    So where a whole key and a row's place fit into 64 bits together, they are sorted as one number.
    """
    count = len(keys[0])
    order: np.ndarray = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    place_bits = count.bit_length()
    for key in keys if count else ():
        if key.dtype.kind != "i" or (int(key.max()) - int(key.min())).bit_length() + place_bits > 63:
            order = order[np.argsort(key[order], kind="stable")]
            continue
        packed, least = np.empty(count, np.int64), np.int64(key.min())
        for start in range(0, count, _CHUNK):
            part = key[order[start : start + _CHUNK]] - least
            packed[start : start + _CHUNK] = part << place_bits | np.arange(start, start + len(part))
        packed.sort()
        for start in range(0, count, _CHUNK):  # In place, to save memory.
            packed[start : start + _CHUNK] = order[packed[start : start + _CHUNK] & 2**place_bits - 1]
        order[:] = packed
    return order


def first_of_each_pair(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """A mask of the first event of each user and item."""
    order, mask = (
        stable_order([items] if (users[1:] >= users[:-1]).all() else [users, items]),
        np.ones(len(users), bool),
    )
    users, items = users[order], items[order]
    mask[order[1:]] = (users[1:] != users[:-1]) | (items[1:] != items[:-1])
    return mask


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal neighbours starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])


def run_numbers(values: np.ndarray) -> np.ndarray:
    """For each value, the number of its run of equal neighbours, from 0."""
    return np.cumsum(np.append(False, values[1:] != values[:-1])[: len(values)])


def groups(sizes: np.ndarray, budget: int) -> Iterator[slice]:
    """Consecutive runs whose sizes sum to at most `budget`. One larger than that goes alone."""
    totals = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        before = totals[start] - sizes[start]
        end = max(start + 1, int(np.searchsorted(totals, before + budget, side="right")))
        yield slice(start, end)
        start = end
