"""A stable sort by several keys, for tens of millions of events. `np.lexsort` is the reference."""

from collections.abc import Sequence

import numpy as np

_CHUNK = 2**20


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
