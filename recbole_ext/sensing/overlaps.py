"""Finds samples that repeat others, by their values alone: a file does not say where its windows came from."""

from collections.abc import Iterator

import numpy as np

_STRETCH_VALUES, _LEAST_STEPS = 48, 4  # A stretch is long enough not to occur twice by chance.
_VALUES_AT_ONCE = 2**21


def _hashes(values: np.ndarray) -> np.ndarray:
    """(..., K) unsigned integers to (...). The sums wrap around."""
    factors = np.random.default_rng(0).integers(2**63, size=values.shape[-1], dtype=np.uint64) * 2 + 1
    hashes = values @ factors
    return hashes ^ (hashes >> 32)


def _step_hashes(x: np.ndarray, rows: np.ndarray, kind: np.dtype) -> Iterator[np.ndarray]:
    """(n, T) for each batch of these rows. An image's steps are its lines of pixels."""
    for batch in np.array_split(rows, len(rows) * x[0].size // _VALUES_AT_ONCE + 1):
        with np.errstate(over="ignore"):
            bits = x[batch].astype(kind).view(f"u{kind.itemsize}")
        yield _hashes(bits.reshape(len(batch), x.shape[1], x[0, 0].size))


def repeats(x: np.ndarray, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(N) which samples of `x` equal one of `known[rows]` or, as windows, begin or end inside one.

    A stretch in which no value changes shows nothing: it may be padding, or a sensor that was off.
    """
    found = np.zeros(len(x), bool)
    if not len(x) or not len(rows):
        return found
    kind = np.dtype(np.float16 if np.float16 in (x.dtype, known.dtype) else np.float32)
    length = min(x.shape[1], max(_LEAST_STEPS, _STRETCH_VALUES // x.shape[-1])) if x.ndim == 3 else x.shape[1]
    steps = np.concatenate(list(_step_hashes(x, np.arange(len(x)), kind)))
    ends = np.stack([steps[:, :length], steps[:, -length:]])
    whole, probes, varies = _hashes(steps), _hashes(ends), (ends != ends[..., :1]).any(-1)
    for theirs in _step_hashes(known, rows, kind):
        stretches = _hashes(np.lib.stride_tricks.sliding_window_view(theirs, length, axis=1))
        found |= np.isin(whole, _hashes(theirs)) | (np.isin(probes, stretches) & varies).any(0)
    return found
