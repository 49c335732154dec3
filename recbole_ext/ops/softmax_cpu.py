"""Softmax cross-entropy and both its gradients as one CPU kernel.

A worker takes TILE targets at a time and holds their logits as (items, TILE). With targets along the
vector lanes, maxima and sums need no shuffles, and the item table needs no repacking. The three matrix
products are written out here, not sent to BLAS, so that each block is used while it is in cache.
"""

import numpy as np
from numba import njit, prange
from numpy import ndarray

from recbole_ext.ops.matmul_cpu import multiply
from recbole_ext.ops.simd import LANES, LOG2_E, exp2, fma, load, load_splat, maximum, splat, store

TILE = 96  # Targets per tile: a multiple of LANES and of the 6 rows that `multiply` takes at once.
BLOCK = 48  # Items per block: a multiple of 6.
_LOWEST = -1e30  # The initial running maximum. With -inf, a first block of removed items would give NaN.
_MIN_EXPONENT = -36  # The lowest power of two that rescales a block. It keeps products above the slow denormals.


@njit(inline="always")
def _after(array: ndarray, block: int) -> tuple[ndarray, int, int]:
    """Where the next block of rows lies. These arrays are larger than the cache."""
    return array, (block + BLOCK) * array.shape[1], BLOCK * array.shape[1]


@njit(cache=True)
def _tile(
    hidden: ndarray,
    table: ndarray,
    bias: ndarray,
    targets: ndarray,
    logits: ndarray,
    losses: ndarray,
    dhidden: ndarray,
    dtable: ndarray,
) -> None:
    """One tile: hidden, dhidden (TILE, D); targets, losses (at most TILE); logits (V, TILE) is scratch."""
    items, width = table.shape
    transposed = np.empty((width, TILE), np.float32)
    for r in range(TILE):
        for d in range(width):
            transposed[d, r] = hidden[r, d]
    # Each block is shifted by the running maximum while it is in cache, and is rescaled when it is read again.
    peaks, sums = np.full((items // BLOCK + 1, TILE), _LOWEST, np.float32), np.zeros(TILE, np.float32)
    for block in range(0, items, BLOCK):
        part, before = (logits, block * TILE, TILE), block // BLOCK * TILE
        rows, ahead = (table, block * width, width), (_after(logits, block), _after(table, block))
        multiply(rows, 1, (transposed, 0, TILE), part, BLOCK, TILE, width, False, ahead)
        for r in range(0, TILE, LANES):
            top = other = load(peaks, before + r)
            for n in range(block, block + BLOCK, 2):
                top = maximum(top, load(logits, n * TILE + r) + load_splat(bias, n))
                other = maximum(other, load(logits, (n + 1) * TILE + r) + load_splat(bias, n + 1))
            top, partial = maximum(top, other), splat(0)
            for n in range(block, block + BLOCK):
                weight = exp2((load(logits, n * TILE + r) + load_splat(bias, n) - top) * splat(LOG2_E))
                store(logits, n * TILE + r, weight)
                partial = partial + weight
            store(sums, r, fma(load(sums, r), exp2((load(peaks, before + r) - top) * splat(LOG2_E)), partial))
            store(peaks, before + TILE + r, top)

    # The logits' gradient is weight / sum, minus 1 at the target. The division is applied to the smaller matrix.
    scaled = np.zeros((TILE, width), np.float32)
    for r in range(len(targets)):
        for d in range(width):
            scaled[r, d] = hidden[r, d] / sums[r]
    for block in range(0, items, BLOCK):
        factors = peaks[block // BLOCK + 1]
        for r in range(0, TILE, LANES):
            drop = (load(factors, r) - load(peaks, items // BLOCK * TILE + r)) * splat(LOG2_E)
            store(peaks, r, exp2(maximum(drop, splat(_MIN_EXPONENT))))
        for n in range(block, block + BLOCK):
            for r in range(0, TILE, LANES):
                store(logits, n * TILE + r, load(logits, n * TILE + r) * load(peaks, r))
        rows, gradients = (table, block * width, width), (dtable, block * width, width)
        ahead = _after(logits, block), _after(table, block)
        multiply((logits, block * TILE, 1), TILE, rows, (dhidden, 0, width), TILE, width, BLOCK, True, ahead)
        ahead = _after(dtable, block), (dtable, 0, 0)
        multiply((logits, block * TILE, TILE), 1, (scaled, 0, width), gradients, BLOCK, width, TILE, True, ahead)
    for r, target in enumerate(targets):
        losses[r] = peaks[-1, r] + np.log(sums[r]) - bias[target] - np.sum(hidden[r] * table[target])
        for d in range(width):
            dhidden[r, d] = dhidden[r, d] / sums[r] - table[target, d]
            dtable[target, d] -= hidden[r, d]


@njit(parallel=True, cache=True)
def cross_entropy(
    hidden: ndarray, table: ndarray, bias: ndarray, targets: ndarray, logits: ndarray, outputs: tuple[ndarray, ...]
) -> None:
    """Fill `losses` (M), and add the gradients of their sum to dhidden and to dtable (W, V, D).

    hidden is padded to a multiple of TILE rows, table and bias to one of BLOCK, and D to one of LANES.
    logits (W, V, TILE) is scratch space for the W workers.
    """
    (losses, dhidden, dtable), count = outputs, len(logits)
    for worker in prange(count):
        for start in range(np.intp(worker) * TILE, len(targets), count * TILE):
            tile = slice(start, start + TILE)
            _tile(hidden[tile], table, bias, targets[tile], logits[worker], losses[tile], dhidden[tile], dtable[worker])
