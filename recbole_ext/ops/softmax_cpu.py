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
def _by_block(rows: ndarray, columns: ndarray, kinds: ndarray, items: int) -> tuple[ndarray, ndarray, ndarray]:
    """A counting sort of cells by their block of items: where each block starts, places in the logits, and kinds.

    All are unsigned, which spares Numba's test for negative indices.
    """
    bounds, size, tile = np.zeros(items // BLOCK + 2, np.uintp), np.uintp(BLOCK), np.uintp(TILE)
    counts, ends = bounds[2:], bounds[1:]
    for column in columns:
        counts[np.uint32(column) // size] += np.uintp(1)
    for block in range(2, len(bounds)):
        bounds[block] += bounds[block - 1]
    cells, sorted_kinds = np.empty(len(rows), np.uintp), np.empty(len(rows), np.uint8)
    for cell in range(len(rows)):
        column = np.uint32(columns[cell])
        place = ends[column // size]
        cells[place], sorted_kinds[place] = column * tile + np.uint32(rows[cell]) % tile, kinds[cell]
        ends[column // size] = place + np.uintp(1)
    return bounds, cells, sorted_kinds


@njit(cache=True)
def _tile(
    hidden: ndarray,
    table: ndarray,
    bias: ndarray,
    targets: ndarray,
    logits: ndarray,
    sparse: tuple[ndarray, ...],
    results: tuple[ndarray, ...],
) -> None:
    """One tile: hidden, dhidden (TILE, D); targets, losses (at most TILE); logits (V, TILE) is scratch.

    `sparse` has the rows, columns and kinds of the tile's cells that get an offset, and the amount for each kind.
    """
    items, width = table.shape
    (cell_rows, columns, kinds, amounts), (losses, dhidden, dtable, damounts) = sparse, results
    bounds, cells, cell_kinds = _by_block(cell_rows, columns, kinds, items)
    flat = logits.reshape(-1)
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
        for cell in range(bounds[block // BLOCK], bounds[block // BLOCK + 1]):
            flat[cells[cell]] += amounts[cell_kinds[cell]]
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
    scaled, inverse = np.zeros((TILE, width), np.float32), np.float32(1) / sums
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
        for cell in range(bounds[block // BLOCK], bounds[block // BLOCK + 1]):
            damounts[cell_kinds[cell]] += flat[cells[cell]] * inverse[cells[cell] % np.uintp(TILE)]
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
    for cell in range(len(columns)):
        if columns[cell] == targets[np.uint32(cell_rows[cell]) % np.uintp(TILE)]:
            losses[cell_rows[cell] % TILE] -= amounts[kinds[cell]]
            damounts[kinds[cell]] -= 1


@njit(parallel=True, cache=True)
def cross_entropy(
    inputs: tuple[ndarray, ...], sparse: tuple[ndarray, ...], logits: ndarray, outputs: tuple[ndarray, ...]
) -> None:
    """Fill `losses` (M), and add the gradients of their sum to dhidden, dtable (W, V, D) and damounts (W, K).

    hidden is padded to a multiple of TILE rows, table and bias to one of BLOCK, and D to one of LANES.
    logits (W, V, TILE) is scratch space for the W workers. `starts` has each tile's first cell.
    """
    (hidden, table, bias, targets), (starts, rows, columns, kinds, amounts) = inputs, sparse
    (losses, dhidden, dtable, damounts), count = outputs, len(logits)
    for worker in prange(count):
        for start in range(np.intp(worker) * TILE, len(targets), count * TILE):
            tile, own = slice(start, start + TILE), slice(starts[start // TILE], starts[start // TILE + 1])
            cells, scratch = (rows[own], columns[own], kinds[own], amounts), logits[worker]
            results = losses[tile], dhidden[tile], dtable[worker], damounts[worker]
            _tile(hidden[tile], table, bias, targets[tile], scratch, cells, results)
