"""Softmax cross-entropy and both its gradients as one CPU kernel.

A worker takes TILE targets at a time and holds their exponentials as (items, TILE). With targets along the
vector lanes, maxima and sums need no shuffles, and the item table needs no repacking. The three matrix
products are written out here, not sent to BLAS, so that each block is used while it is in cache.

Logits are shifted by the target's own, which is known in advance, so no block has to be rescaled. If some logit lies
far from that, the tile is done again with the true maxima.
"""

import numpy as np

from recbole_ext.ops.cpu.kernel import Doubles, Floats, Ints, Longs, dot, kernel, kernel_helper, share
from recbole_ext.ops.cpu.matmul import (
    ADD,
    WORDS,
    bf16_at,
    multiply,
    multiplying_kernel,
    pair_neighbours,
    pair_rows,
    rounded,
)
from recbole_ext.ops.cpu.simd import LANES, LOG2_E, exp2, load, load_splat, maximum, splat, store

TILE = 96  # Targets per tile: a multiple of LANES and of the 6 rows that `multiply` takes at once.
BLOCK = 96  # Items per block: the same.
_FARTHEST = 30  # Powers of two between the shift and the maximum. Within that, no product is a slow denormal.


def scratch_floats(items: int, width: int) -> int:
    """For one worker."""
    return (items + BLOCK + width + 3) * TILE


@kernel_helper
def _sort_by_block(columns: Ints, first: int, end: int, blocks: int, bounds: Longs, order: Ints) -> None:
    """A counting sort of the cells from `first` to `end`. Block b's are then order[bounds[b] : bounds[b + 1]]."""
    for block in range(blocks + 2):
        bounds[block] = first if block < 2 else 0
    for cell in range(first, end):
        bounds[np.uint32(columns[cell]) // np.uint32(BLOCK) + 2] += 1
    for block in range(2, blocks + 2):
        bounds[block] += bounds[block - 1]
    for cell in range(first, end):
        place = bounds + (np.uint32(columns[cell]) // np.uint32(BLOCK) + 1)
        order[place[0]] = cell
        place[0] += 1


@kernel_helper
def _exponentiate(logits: Floats, bias: Floats, shifts: Floats, mode: int, out: Floats) -> None:
    """One block. `shifts` (3, TILE) has the shifts, the peaks above them, both as powers of two, and the sums.

    Without WORDS, `out` is `logits`. With it, `logits` gets words that pair items, and `out` words that pair targets.
    """
    for r in range(0, TILE, 2 * LANES):
        low, high = shifts + r, shifts + (r + LANES)
        peaks, sums = (load(low, TILE), load(high, TILE)), (splat(0), splat(0))
        for n in range(0, BLOCK, 2):
            row, first, second = logits + (n * TILE + r), load_splat(bias, n), load_splat(bias, n + 1)
            a = (load(row, 0) + first) * splat(LOG2_E) - load(low, 0)
            b = (load(row, LANES) + first) * splat(LOG2_E) - load(high, 0)
            c = (load(row, TILE) + second) * splat(LOG2_E) - load(low, 0)
            d = (load(row, TILE + LANES) + second) * splat(LOG2_E) - load(high, 0)
            peaks = maximum(peaks[0], maximum(a, c)), maximum(peaks[1], maximum(b, d))
            a, b, c, d = exp2(a), exp2(b), exp2(c), exp2(d)
            sums = sums[0] + (a + c), sums[1] + (b + d)
            if mode & WORDS:
                store(logits, n // 2 * TILE + r, rounded(a, c, True))
                store(logits, n // 2 * TILE + r + LANES, rounded(b, d, True))
                store(out, (n * TILE + r) // 2, rounded(a, b, False))
                store(out, (n * TILE + TILE + r) // 2, rounded(c, d, False))
            else:
                store(row, 0, a), store(row, LANES, b), store(row, TILE, c), store(row, TILE + LANES, d)
        store(low, TILE, peaks[0]), store(low, 2 * TILE, load(low, 2 * TILE) + sums[0])
        store(high, TILE, peaks[1]), store(high, 2 * TILE, load(high, 2 * TILE) + sums[1])


@kernel
def pack(worker: int, workers: int, table: Floats, items: int, width: int, words: Floats) -> None:
    """words (2, items x width / 2) is the table in bf16: with neighbouring features paired, and with items paired."""
    begin, end = share(items // BLOCK, worker, workers)
    for first in range(begin * BLOCK * width, end * BLOCK * width, BLOCK * width):
        pair_neighbours(table + first, BLOCK * width, words + first // 2)
        pair_rows(table + first, width, BLOCK, width, words + (items * width + first) // 2)


@multiplying_kernel
def cross_entropy(
    worker: int,
    workers: int,
    hidden: Floats,
    table: Floats,
    bias: Floats,
    targets: Longs,
    count: int,
    items: int,
    width: int,
    starts: Longs,
    rows: Ints,
    columns: Ints,
    kinds: Ints,
    amounts: Floats,
    n_kinds: int,
    scales: Floats,
    terms: Floats,
    groups: Ints,
    n_groups: int,
    order: Ints,
    all_bounds: Longs,
    scratch: Floats,
    losses: Floats,
    dhidden: Floats,
    dtables: Floats,
    damounts: Doubles,
    dterms: Floats,
    words: Floats,
    mode: int,
) -> None:
    """Fill `losses` (count) and dhidden, and add to dtables (W, items, width) and damounts (W, n_kinds).

    hidden is padded to a multiple of TILE rows, `items` to one of BLOCK, and `width` to one of LANES. `rows`, `columns`
    and `kinds` are the cells that get an offset, and `starts` has each tile's first. `order` (cells), `all_bounds`
    (W, blocks + 2) and `scratch` are scratch space. With WORDS in `mode`, the products read `words` from `pack`.

    Each row's gradients are multiplied by its entry in `scales`. Its logits also get the column of `terms`
    (items, n_groups) that `groups` names, and dterms (W, items, n_groups) gets the gradient of that.
    """
    blocks, dtable = items // BLOCK, dtables + worker * items * width
    weights, bounds = scratch + worker * (items + BLOCK + width + 3) * TILE, all_bounds + worker * (blocks + 2)
    per_word = 2 if mode & WORDS else 1
    by_feature, by_item = (words, words + items * width // 2) if mode & WORDS else (table, table)
    other = (
        weights + (items + BLOCK) * TILE
    )  # First the tile's states transposed, and then those divided by their sums.
    shifts = other + width * TILE
    peaks, sums = shifts + TILE, shifts + 2 * TILE
    for start in range(worker * TILE, count, workers * TILE):
        states, dstates, real = hidden + start * width, dhidden + start * width, min(TILE, count - start)
        first, end = starts[start // TILE], starts[start // TILE + 1]
        _sort_by_block(columns, first, end, blocks, bounds, order)
        for r in range(TILE):
            for d in range(width):
                other[d * TILE + r] = states[r * width + d]
        if mode & WORDS:
            pair_rows(other, TILE, width, TILE, other)
        for r in range(real):
            target = targets[start + r]
            losses[start + r] = dot(states + r * width, table + target * width, width) + bias[target]
            if n_groups:
                losses[start + r] += terms[target * n_groups + groups[start + r]]
                dterms[(worker * items + target) * n_groups + groups[start + r]] -= scales[start + r]
        for cell in range(first, end):
            if columns[cell] == targets[rows[cell]]:
                losses[rows[cell]] += amounts[kinds[cell]]
                damounts[worker * n_kinds + kinds[cell]] -= scales[rows[cell]]
        for r in range(TILE):
            shifts[r] = losses[start + r] * LOG2_E if r < real else np.float32(np.inf)

        for attempt in range(2):
            for r in range(TILE):
                peaks[r], sums[r] = -np.inf, 0
            for block in range(blocks):
                at, kept = block * BLOCK * width // per_word, weights + block * BLOCK * TILE // per_word
                logits, depth = weights + items * TILE if mode & WORDS else kept, width // per_word
                multiply(by_feature + at, depth, 1, other, TILE, logits, TILE, BLOCK, TILE, depth, mode)
                for place in range(bounds[block], bounds[block + 1]):
                    cell = order[place]
                    logits[(columns[cell] - block * BLOCK) * TILE + rows[cell] - start] += amounts[kinds[cell]]
                for n in range(BLOCK if n_groups else 0):
                    own, line = terms + (block * BLOCK + n) * n_groups, logits + n * TILE
                    for r in range(real):
                        line[r] += own[np.uint32(groups[start + r])]
                _exponentiate(logits, bias + block * BLOCK, shifts, mode, kept)
                adding = mode | (ADD * (block > 0))
                multiply(logits, 1, TILE, by_item + at, width, dstates, width, TILE, width, BLOCK // per_word, adding)
            far = False
            for r in range(real):
                far |= abs(peaks[r]) > _FARTHEST
            if attempt or not far:
                break
            for r in range(real):
                shifts[r] += peaks[r]

        # The logits' gradient is weight / sum, minus 1 at the target. The division is applied to the smaller matrices.
        for r in range(TILE):
            peaks[r] = scales[start + r] / sums[r] if r < real else np.float32(0)
            for d in range(0, width, LANES):
                store(other, r * width + d, load(states, r * width + d) * load_splat(peaks, r))
        if mode & WORDS:
            pair_rows(other, width, TILE, width, other)
        for block in range(blocks):
            depth, dvectors = TILE // per_word, dtable + block * BLOCK * width
            kept = weights + block * BLOCK * depth
            multiply(kept, depth, 1, other, width, dvectors, width, BLOCK, width, depth, mode | ADD)
            for place in range(bounds[block], bounds[block + 1]):
                cell = order[place]
                at = np.intp(columns[cell]) * TILE + rows[cell] - start
                weight = bf16_at(weights, at) if mode & WORDS else weights[at]
                damounts[worker * n_kinds + kinds[cell]] += weight * peaks[rows[cell] - start]
            for r in range(real if n_groups else 0):  # By row, so that no sum waits for the one before.
                own = dterms + ((worker * items + block * BLOCK) * n_groups + groups[start + r])
                for n in range(BLOCK):
                    at = (block * BLOCK + n) * TILE + r
                    own[n * n_groups] += (bf16_at(weights, at) if mode & WORDS else weights[at]) * peaks[r]
        for r in range(real):
            target, scale = targets[start + r] * width, load_splat(scales, start + r)
            losses[start + r] = shifts[r] / LOG2_E + np.log(np.float64(sums[r])) - losses[start + r]
            for d in range(0, width, LANES):
                at = r * width + d
                store(dstates, at, load(dstates, at) * load_splat(peaks, r) - scale * load(table, target + d))
                store(dtable, target + d, load(dtable, target + d) - scale * load(states, at))
