"""Scoring states against every item, and counting the scores that beat a target's."""

from collections.abc import Callable

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from recbole_ext.ops.matmul_cpu import multiply
from recbole_ext.ops.precision import in_float32
from recbole_ext.ops.simd import padded, workers

_PANEL = 96  # Items per panel: at width 64, a panel fits the first-level cache.


@njit(parallel=True, cache=True)
def _product(states: np.ndarray, panels: np.ndarray, scores: np.ndarray) -> None:
    width, items = states.shape[1], scores.shape[1]
    for panel in prange(len(panels)):
        first = np.intp(panel) * _PANEL
        vectors, out = (panels, first * width, _PANEL), (scores, first, items)
        multiply((states, 0, width), 1, vectors, out, len(states), _PANEL, width, False)


@njit(parallel=True, cache=True)
def _count(flat: np.ndarray, stride: int, items: int, limits: np.ndarray, counts: np.ndarray) -> None:
    """The rows are slices of a flat array, because only loops that are known to be contiguous are vectorised."""
    for row in prange(len(counts)):
        line, limit, count = flat[np.intp(row) * stride :][:items], limits[row, 0], np.int32(0)
        for item in range(len(line)):
            count = np.int32(count + np.int32(line[item] >= limit))
        counts[row] = count


def table_product(table: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from states (M, D) to `states @ table.T`, for a table (V, D). No gradients.

    On the CPU the table is repacked once. Every score is then summed in the same order, so equal
    item vectors tie exactly.
    """
    if table.device.type != "cpu" or table.dtype != torch.float32:
        return in_float32(lambda states: states @ table.T)
    count, width = table.shape
    panels = padded(table, _PANEL, 1).reshape(-1, _PANEL, width).transpose(0, 2, 1).copy()

    @in_float32
    def product(states: Tensor) -> Tensor:
        rows = padded(states, 1, 1)
        scores = torch.empty(len(rows), len(panels) * _PANEL)
        workers()
        _product(rows, panels, scores.numpy())
        return scores[:, :count]

    return product


def leave_out(scores: Tensor, items: Tensor | None = None, seen: tuple[Tensor, Tensor] | None = None) -> None:
    """Sets scores (B, V) to -inf: those of the mask `items` (V), and those at the rows and columns `seen`.

    Such an item is never in a list, and as a target it is a miss. Evaluation and serving both go through here.
    """
    if items is not None:
        scores.masked_fill_(items, -torch.inf)
    if seen is not None:
        scores.index_put_(seen, scores.new_full((), -torch.inf))


def count_at_least(scores: Tensor, limits: Tensor) -> Tensor:
    """Scores (B, V) and limits (B, 1) to `(scores >= limits).sum(1)`."""
    if scores.device.type != "cpu" or scores.stride(1) != 1 or not len(scores):
        return (scores >= limits).sum(1)
    counts = torch.empty(len(scores), dtype=torch.long)
    workers()
    (rows, items), stride = scores.shape, scores.stride(0)
    _count(scores.as_strided([(rows - 1) * stride + items], [1]).numpy(), stride, items, limits.numpy(), counts.numpy())
    return counts


def best_items(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Scores and items, (B, k) each, best first. Item 0 fills up for those at -inf."""
    values, items = scores.topk(min(k, scores.shape[1]))
    items = items.masked_fill(values == -torch.inf, 0)
    extra = (0, k - items.shape[1])
    return torch.nn.functional.pad(values, extra, value=-torch.inf), torch.nn.functional.pad(items, extra)
