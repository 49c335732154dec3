"""Softmax cross-entropy and both its gradients as one CPU kernel.

A worker takes TILE targets at a time and holds their logits as (items, TILE). With targets along the
vector lanes, maxima and sums need no shuffles, and the item table needs no repacking. The three matrix
products are written out here, not sent to BLAS, so that each block is used while it is in cache.
"""

import numpy as np
from numba import njit, prange
from numpy import ndarray

from recbole_ext.ops.matmul_cpu import multiply
from recbole_ext.ops.simd import LANES, LOG2_E, exp2, load, load_splat, maximum, splat, store

TILE = 96  # Targets per tile: a multiple of LANES and of the 6 rows that `multiply` takes at once.
BLOCK = 48  # Items per block: a multiple of 6.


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
    peak = np.full(TILE, -np.inf, np.float32)
    for block in range(0, items, BLOCK):
        for n in range(block, block + BLOCK):
            for r in range(0, TILE, LANES):
                store(logits, n * TILE + r, load_splat(bias, n))
        multiply(table, block * width, width, 1, transposed, 0, logits, block * TILE, TILE, BLOCK, TILE, width)
        for n in range(block, block + BLOCK):
            for r in range(0, TILE, LANES):
                store(peak, r, maximum(load(peak, r), load(logits, n * TILE + r)))
    for r in range(len(targets)):
        losses[r] = peak[r] - logits[targets[r], r]

    sums = np.zeros(TILE, np.float32)
    for block in range(0, items, BLOCK):
        for r in range(0, TILE, LANES):
            top, partial = load(peak, r), splat(0)
            for n in range(block, block + BLOCK):
                weight = exp2((load(logits, n * TILE + r) - top) * splat(LOG2_E))
                store(logits, n * TILE + r, weight)
                partial = partial + weight
            store(sums, r, load(sums, r) + partial)

    # The logits' gradient is (weight - sum at the target) / sum. The division goes on the small side.
    scaled = np.zeros((TILE, width), np.float32)
    for r in range(len(targets)):
        losses[r] += np.log(sums[r])
        logits[targets[r], r] -= sums[r]
        for d in range(width):
            scaled[r, d] = hidden[r, d] / sums[r]
    for block in range(0, items, BLOCK):
        multiply(logits, block * TILE, 1, TILE, table, block * width, dhidden, 0, width, TILE, width, BLOCK)
        multiply(logits, block * TILE, TILE, 1, scaled, 0, dtable, block * width, width, BLOCK, width, TILE)
    for r in range(len(targets)):
        for d in range(width):
            dhidden[r, d] /= sums[r]


@njit(parallel=True, cache=True)
def cross_entropy(
    hidden: ndarray,
    table: ndarray,
    bias: ndarray,
    targets: ndarray,
    logits: ndarray,
    losses: ndarray,
    dhidden: ndarray,
    dtable: ndarray,
) -> None:
    """Fill `losses` (M), and add the gradients of their sum to dhidden and to dtable (W, V, D).

    hidden is padded to a multiple of TILE rows, table and bias to one of BLOCK, and D to one of LANES.
    logits (W, V, TILE) is scratch space for the W workers.
    """
    count = len(logits)
    for worker in prange(count):
        for start in range(np.intp(worker) * TILE, len(targets), count * TILE):
            end = start + TILE
            _tile(
                hidden[start:end],
                table,
                bias,
                targets[start:end],
                logits[worker],
                losses[start:end],
                dhidden[start:end],
                dtable[worker],
            )
