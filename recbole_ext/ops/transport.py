"""Truncated Sinkhorn between K prototypes and M tokens, with the cost 1 - cosine and uniform marginals.

Both forms take unit rows (K, D) and (M, D), and return a plan (K, M) in which every prototype has mass 1/K.
"""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from recbole_ext.ops.simd import fits_kernels


def pot_plan(prototypes: Tensor, tokens: Tensor, epsilon: float, iterations: int) -> Tensor:
    import ot  # Takes a second or two.

    cost = torch.addmm(tokens.new_ones(()), prototypes, tokens.T, alpha=-1)
    supply, demand = (cost.new_full((size,), 1 / size) for size in cost.shape)
    return ot.sinkhorn(supply, demand, cost, epsilon, numItermax=iterations, stopThr=0, warn=False)


def fused_plan(prototypes: Tensor, tokens: Tensor, epsilon: float, iterations: int) -> Tensor:
    """POT's algorithm in place. POT allocates six (K, M) matrices, which costs as much as the rest of a step."""
    if not fits_kernels(tokens):
        return pot_plan(prototypes, tokens, epsilon, iterations)
    plan = (prototypes @ (tokens / epsilon).T).exp_()
    _balance(plan.numpy(), iterations)
    return plan


@njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _balance(plan: np.ndarray, iterations: int) -> None:
    """Each pass scales a row and adds it to the columns' sums while it is in cache."""
    rows, columns = plan.shape
    sums = np.zeros(columns, np.float32)
    for row in range(rows):
        for column in range(columns):
            sums[column] += plan[row, column]
    for _ in range(iterations):
        scales, sums = np.float32(1) / sums, np.zeros(columns, np.float32)
        for row in range(rows):
            line, total = plan[row], np.float32(0)
            for column in range(columns):
                total += line[column] * scales[column]
            scale = np.float32(1 / rows) / total
            for column in range(columns):
                line[column] *= scales[column] * scale
                sums[column] += line[column]


@njit(cache=True)
def _column_best(plan: np.ndarray) -> np.ndarray:
    best, where = plan[0].copy(), np.zeros(plan.shape[1], np.int32)
    for row in range(1, len(plan)):
        line = plan[row]
        for column in range(len(line)):
            where[column] = row if line[column] > best[column] else where[column]
            best[column] = line[column] if line[column] > best[column] else best[column]
    return where


def best_prototypes(plan: Tensor) -> Tensor:
    """(K, M) to `plan.argmax(0)`."""
    return torch.from_numpy(_column_best(plan.numpy())).long() if fits_kernels(plan) else plan.argmax(0)


def best_tokens(plan: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(K, M) to `plan.topk(count)`, in any order."""
    if count > 1 or not fits_kernels(plan):
        return plan.topk(count, sorted=False)
    best = torch.from_numpy(plan.numpy().argmax(1))[:, None]  # NumPy's is vectorised.
    return plan.gather(1, best), best
