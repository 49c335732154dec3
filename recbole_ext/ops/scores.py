"""Scoring states against every item, counting the scores that beat a target's, and finding the best."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.cpu.kernel import Floats, Longs, fits_kernels, kernel, share, workers
from recbole_ext.ops.cpu.matmul import fits_products, multiply, multiplying_kernel
from recbole_ext.ops.cpu.simd import LANES, at_least, fma, highest, load, load_splat, maximum, padded, splat, store
from recbole_ext.ops.precision import in_float32

_PANEL = 64  # Items per panel: at width 64, a panel and a tile of its scores fit the first-level cache.
_TILE = 48  # Rows of scores that are counted at a time.
_MOST_BY_KERNEL = 128  # The longest list that the kernel makes. It keeps a list sorted, so a long one is slow.


@multiplying_kernel
def _product(
    worker: int, workers: int, states: Floats, rows: int, width: int, panels: Floats, count: int, scores: Floats
) -> None:
    begin, end = share(count, worker, workers)
    for start in range(0, rows, _TILE):
        for panel in range(begin, end):
            vectors, out = panels + panel * width * _PANEL, scores + (start * count + panel) * _PANEL
            high = min(_TILE, rows - start)
            multiply(states + start * width, width, 1, vectors, _PANEL, out, count * _PANEL, high, _PANEL, width, 0)


@multiplying_kernel
def _count_products(
    worker: int,
    workers: int,
    states: Floats,
    rows: int,
    width: int,
    panels: Floats,
    count: int,
    counted: Floats,
    limits: Floats,
    lasts: Longs,
    places: Floats,
    scratch: Floats,
    lanes: Floats,
) -> None:
    """Add to lanes (W, rows, 16) the weights `counted` of the items whose score is at least the row's limit.

    `limits` (2, rows) has that for the items up to the row's `lasts`, and that for later ones. `places` counts a panel.
    """
    (begin, end), scores = share(count, worker, workers), scratch + worker * _TILE * _PANEL
    for panel in range(begin, end):
        for start in range(0, rows, _TILE):
            high, vectors = min(_TILE, rows - start), panels + panel * width * _PANEL
            multiply(states + start * width, width, 1, vectors, _PANEL, scores, _PANEL, high, _PANEL, width, 0)
            for r in range(high):
                at, last = (worker * rows + start + r) * LANES, splat(np.float32(lasts[start + r] - panel * _PANEL))
                sums, equal, above = (
                    load(lanes, at),
                    load_splat(limits, start + r),
                    load_splat(limits, rows + start + r),
                )
                for j in range(0, _PANEL, LANES):
                    limit = at_least(last, load(places, j), equal, above)
                    sums = sums + at_least(
                        load(scores, r * _PANEL + j), limit, load(counted, panel * _PANEL + j), splat(0)
                    )
                store(lanes, at, sums)


@kernel
def _cell_products(
    worker: int,
    workers: int,
    states: Floats,
    table: Floats,
    width: int,
    rows: Longs,
    items: Longs,
    count: int,
    scratch: Floats,
    out: Floats,
) -> None:
    """16 cells at a time, summed in the order of `multiply`. `count` is a multiple of 16. scratch: (W, 2, D, 16)."""
    left, (begin, end) = scratch + 2 * worker * width * LANES, share(count // LANES, worker, workers)
    right = left + width * LANES
    for first in range(begin * LANES, end * LANES, LANES):
        for lane in range(LANES):
            state, vector = states + rows[first + lane] * width, table + items[first + lane] * width
            for d in range(width):
                left[d * LANES + lane], right[d * LANES + lane] = state[d], vector[d]
        sums = splat(0)
        for d in range(0, width * LANES, LANES):
            sums = fma(load(left, d), load(right, d), sums)
        store(out, first, sums)


class ItemTable:
    """Item vectors (V, D), to be multiplied with states (M, D). No gradients.

    On the CPU the table is repacked once. Every method then sums a score in the same order, so equal
    item vectors tie exactly, and a score is the same number whichever method gives it.
    """

    def __init__(self, vectors: Tensor) -> None:
        self.vectors, self.has_kernels = vectors.contiguous(), fits_products(vectors)

    @cached_property
    def _panels(self) -> Tensor:
        return padded(self.vectors, _PANEL, 1).unflatten(0, (-1, _PANEL)).mT.contiguous()

    @in_float32
    def __call__(self, states: Tensor) -> Tensor:
        """(M, V) `states @ vectors.T`."""
        if not self.has_kernels or states.shape[1] != self.vectors.shape[1]:  # PyTorch raises if the widths differ.
            return states @ self.vectors.T
        scores = torch.empty(len(states), len(self._panels) * _PANEL)
        _product(workers(), states.contiguous(), *states.shape, self._panels, len(self._panels), scores)
        return scores[:, : len(self.vectors)]

    def at(self, states: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        """`self(states)[rows, items]` for two lists of cells, on the CPU."""
        cells = [F.pad(x, (0, -len(x) % LANES)).contiguous() for x in (rows, items)]
        out, scratch = torch.empty(len(cells[0])), torch.empty(workers(), 2, states.shape[1], LANES)
        _cell_products(len(scratch), states.contiguous(), self.vectors, states.shape[1], *cells, len(out), scratch, out)
        return out[: len(rows)]

    def count_ahead(self, states: Tensor, limits: Tensor, lasts: Tensor, counted: Tensor) -> Tensor:
        """`count_ahead` for each row of `self(states)`, among the items in the mask `counted` (V). On the CPU."""
        weights = F.pad(counted, (0, -len(counted) % _PANEL)).float()
        lanes, scratch = torch.zeros(workers(), len(states), LANES), torch.empty(workers(), _TILE, _PANEL)
        above = limits.nextafter(torch.tensor(torch.inf)).maximum(limits + torch.finfo().tiny)  # Never a denormal.
        both = torch.stack([limits, above])
        inputs = states.contiguous(), *states.shape, self._panels, len(self._panels), weights, both, lasts.contiguous()
        _count_products(len(lanes), *inputs, torch.arange(float(_PANEL)), scratch, lanes)
        return lanes.long().sum((0, 2))  # A lane counts exactly up to 2^24, so up to 2^28 items.


def leave_out(scores: Tensor, items: Tensor | None = None, seen: tuple[Tensor, Tensor] | None = None) -> None:
    """Sets scores (B, V) to -inf: those of the mask `items` (V) or (B, V), and those at the rows and columns `seen`.

    Such an item is never in a list, and as a target it is a miss. Evaluation and serving both go through here.
    """
    if items is not None and items.ndim > 1 and items.device.type == "cpu":  # Such masks are mostly empty.
        np.copyto(scores.numpy(), -np.inf, where=items.numpy())
    elif items is not None:
        scores.clamp_(max=torch.where(items, -torch.inf, torch.inf))  # Several times as fast as `masked_fill_`.
    if seen is not None:
        scores.index_put_(seen, scores.new_full((), -torch.inf))


def _rows_of(scores: Tensor) -> tuple[Tensor, int, int, int] | None:
    """For a kernel: the rows as one flat tensor, their number, their length and the distance between them."""
    (rows, items), stride = scores.shape, scores.stride(0)
    usable = fits_kernels(scores) and scores.stride(1) == 1 and rows and not scores.requires_grad
    return (scores.as_strided([(rows - 1) * stride + items], [1]), rows, items, stride) if usable else None


@kernel
def _count(
    worker: int,
    workers: int,
    flat: Floats,
    items: int,
    stride: int,
    rows: Longs,
    limits: Floats,
    lasts: Longs,
    cells: int,
    counts: Longs,
) -> None:
    begin, end = share(cells, worker, workers)
    for cell in range(begin, end):
        line, limit, count, ties = flat + rows[cell] * stride, limits[cell], np.int32(0), min(items, lasts[cell] + 1)
        for item in range(ties):
            count = np.int32(count + np.int32(line[item] >= limit))
        for item in range(ties, items):
            count = np.int32(count + np.int32(line[item] > limit))
        counts[cell] = count


def is_ahead(scores: Tensor, items: Tensor, limits: Tensor, lasts: Tensor) -> Tensor:
    """Whether a score is above its limit, or equal to it for an item up to `lasts`.

    With an item's own score and index, this says whether another item is listed no later than it.
    """
    return (scores > limits) | ((scores == limits) & (items <= lasts))


def reference_count_ahead(scores: Tensor, rows: Tensor, limits: Tensor, lasts: Tensor) -> Tensor:
    items = torch.arange(scores.shape[1], device=scores.device)
    parts = zip(*(x.split(len(scores)) for x in (rows, limits[:, None], lasts[:, None])), strict=True)
    return torch.cat([is_ahead(scores[own], items, *bounds).sum(1) for own, *bounds in parts])


def count_ahead(scores: Tensor, rows: Tensor, limits: Tensor, lasts: Tensor) -> Tensor:
    """(N) for how many items `is_ahead` holds, in each of N `rows` of the scores (B, V)."""
    if not (flat := _rows_of(scores)):
        return reference_count_ahead(scores, rows, limits, lasts)
    cells, counts = (x.contiguous() for x in (rows, limits, lasts)), torch.empty(len(rows), dtype=torch.long)
    _count(workers(), flat[0], *flat[2:], *cells, len(rows), counts)
    return counts


@kernel
def _best(
    worker: int, workers: int, flat: Floats, rows: int, items: int, stride: int, k: int, values: Floats, found: Longs
) -> None:
    """`values` starts at -inf. Most runs of 64 scores hold none that beats the list's last, and are skipped."""
    for row in range(worker, rows, workers):
        line, best, which = flat + row * stride, values + row * k, found + row * k
        for start in range(0, items, 4 * LANES):
            if start + 4 * LANES <= items:
                pairs = (
                    maximum(load(line, start), load(line, start + LANES)),
                    maximum(load(line, start + 2 * LANES), load(line, start + 3 * LANES)),
                )
                if highest(maximum(*pairs)) <= best[k - 1]:
                    continue
            for item in range(start, min(items, start + 4 * LANES)):
                if line[item] > best[k - 1]:
                    place = k - 1
                    while place and best[place - 1] < line[item]:
                        best[place], which[place] = best[place - 1], which[place - 1]
                        place -= 1
                    best[place], which[place] = line[item], item


def reference_best_items(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` breaks ties as it likes, so it only finds the last score of each list."""
    if not (count := min(k, scores.shape[1])):
        return scores[:, :0], scores[:, :0].long()
    least = scores.topk(count).values[:, -1:]
    above, level = scores > least, scores == least
    listed = above | (level & (level.cumsum(1, dtype=torch.int32) <= count - above.sum(1, keepdim=True)))
    items = listed.byte().topk(count).indices.sort().values
    values, order = scores.gather(1, items).sort(descending=True, stable=True)
    items = items.gather(1, order).masked_fill(values == -torch.inf, 0)
    return F.pad(values, (0, k - count), value=-torch.inf), F.pad(items, (0, k - count))


def best_items(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Scores and items, (B, k) each, best first. Of equal scores the lower item is first. Item 0 stands for -inf."""
    if not (0 < k <= _MOST_BY_KERNEL and (rows := _rows_of(scores))):
        return reference_best_items(scores, k)
    values, items = torch.full((len(scores), k), -torch.inf), torch.zeros(len(scores), k, dtype=torch.long)
    _best(workers(), *rows, k, values, items)
    return values, items
