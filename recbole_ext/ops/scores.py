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
        multiply(
            (states, 0, width),
            1,
            (panels, first * width, _PANEL),
            (scores, first, items),
            len(states),
            _PANEL,
            width,
            False,
        )


@njit(parallel=True, cache=True)
def _count(scores: np.ndarray, limits: np.ndarray, counts: np.ndarray) -> None:
    for row in prange(len(scores)):
        line, limit, count = scores[row], limits[row, 0], 0
        for item in range(len(line)):
            count += line[item] >= limit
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


def count_at_least(scores: Tensor, limits: Tensor) -> Tensor:
    """Scores (B, V) and limits (B, 1) to `(scores >= limits).sum(1)`."""
    if scores.device.type != "cpu":
        return (scores >= limits).sum(1)
    counts = torch.empty(len(scores), dtype=torch.long)
    workers()
    _count(scores.numpy(), limits.numpy(), counts.numpy())
    return counts
