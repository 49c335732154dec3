"""The selective scan as CPU kernels.

A worker walks whole sequences, 16 channels at a time. The backward pass recomputes one sequence's
states for those channels, so its scratch space is length x states x 16 and stays in cache.

Arrays: u, delta, y (T, E), with E a multiple of 16; a (N, E); b, c (T, N); offsets (B+1).
`shares` (W+1) gives worker w the sequences shares[w] to shares[w+1].
"""

import numpy as np
from numba import njit, prange
from numpy import ndarray

from recbole_ext.ops.simd import LANES, LOG2_E, exp2, fma, load, load_splat, splat, store, total


@njit(parallel=True, cache=True)
def forward(
    u: ndarray, delta: ndarray, a: ndarray, b: ndarray, c: ndarray, offsets: ndarray, shares: ndarray, y: ndarray
) -> None:
    states, channels = a.shape
    for worker in prange(len(shares) - 1):
        state = np.empty(states * LANES, np.float32)
        for sequence in range(shares[worker], shares[worker + 1]):
            for e in range(0, channels, LANES):
                for n in range(states):
                    store(state, n * LANES, splat(0))
                for t in range(offsets[sequence], offsets[sequence + 1]):
                    step = load(delta, t * channels + e)
                    drive = step * load(u, t * channels + e)
                    rate = step * splat(LOG2_E)
                    out = splat(0)
                    for n in range(states):
                        decay = exp2(rate * load(a, n * channels + e))
                        h = fma(decay, load(state, n * LANES), drive * load_splat(b, t * states + n))
                        store(state, n * LANES, h)
                        out = fma(h, load_splat(c, t * states + n), out)
                    store(y, t * channels + e, out)


@njit(parallel=True, cache=True)
def backward(inputs: tuple[ndarray, ...], longest: int, dy: ndarray, gradients: tuple[ndarray, ...]) -> None:
    """Fill du and ddelta, and add to db, dc and da, which has one (N, E) slice per worker."""
    (u, delta, a, b, c, offsets, shares), (du, ddelta, da, db, dc) = inputs, gradients
    states, channels = a.shape
    row = states * LANES
    for worker in prange(len(shares) - 1):
        history = np.empty((longest + 1) * row, np.float32)
        decays = np.empty(longest * row, np.float32)
        carried, own_da = np.empty(row, np.float32), da[worker]
        # Summing across lanes is slow, so it waits until all channels are done.
        db_lanes, dc_lanes = np.zeros(longest * row, np.float32), np.zeros(longest * row, np.float32)
        for sequence in range(shares[worker], shares[worker + 1]):
            first, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
            for e in range(0, channels, LANES):
                for n in range(states):
                    store(history, n * LANES, splat(0))
                    store(carried, n * LANES, splat(0))
                for i in range(length):
                    t = first + i
                    step = load(delta, t * channels + e)
                    drive = step * load(u, t * channels + e)
                    rate = step * splat(LOG2_E)
                    for n in range(states):
                        at = i * row + n * LANES
                        decay = exp2(rate * load(a, n * channels + e))
                        store(decays, at, decay)
                        h = fma(decay, load(history, at), drive * load_splat(b, t * states + n))
                        store(history, at + row, h)
                for i in range(length - 1, -1, -1):
                    t = first + i
                    step, signal = load(delta, t * channels + e), load(u, t * channels + e)
                    drive = step * signal
                    upstream = load(dy, t * channels + e)
                    ddrive, dstep = splat(0), splat(0)
                    for n in range(states):
                        at = i * row + n * LANES
                        dh = fma(upstream, load_splat(c, t * states + n), load(carried, n * LANES))
                        store(dc_lanes, at, fma(upstream, load(history, at + row), load(dc_lanes, at)))
                        store(db_lanes, at, fma(dh, drive, load(db_lanes, at)))
                        ddrive = fma(dh, load_splat(b, t * states + n), ddrive)
                        dprevious = dh * load(decays, at)
                        store(carried, n * LANES, dprevious)
                        dexponent = dprevious * load(history, at)
                        dstep = fma(dexponent, load(a, n * channels + e), dstep)
                        store(own_da, n * channels + e, fma(dexponent, step, load(own_da, n * channels + e)))
                    store(du, t * channels + e, ddrive * step)
                    store(ddelta, t * channels + e, fma(ddrive, signal, dstep))
            for i in range(length):
                for n in range(states):
                    at = i * row + n * LANES
                    db[first + i, n], dc[first + i, n] = total(load(db_lanes, at)), total(load(dc_lanes, at))
                    store(db_lanes, at, splat(0))
                    store(dc_lanes, at, splat(0))
