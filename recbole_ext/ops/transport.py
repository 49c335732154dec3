"""Truncated Sinkhorn between K prototypes and M tokens, with the cost 1 - cosine and uniform marginals.

All forms take unit rows (K, D) and (M, D), and return a plan (K, M) in which every prototype has mass 1/K.
"""

import numpy as np
import torch
from torch import Tensor

from recbole_ext.ops.cpu.kernel import Floats, Ints, dot, fits_kernels, kernel
from recbole_ext.ops.scores import best_items


def pot_plan(prototypes: Tensor, tokens: Tensor, epsilon: float, iterations: int) -> Tensor:
    import ot  # Takes a second or two.

    cost = torch.addmm(tokens.new_ones(()), prototypes, tokens.T, alpha=-1)
    supply, demand = (cost.new_full((size,), 1 / size) for size in cost.shape)
    return ot.sinkhorn(supply, demand, cost, epsilon, numItermax=iterations, stopThr=0, warn=False)


def plain_plan(prototypes: Tensor, tokens: Tensor, epsilon: float, iterations: int) -> Tensor:
    """POT's algorithm without its checks of convergence, each of which makes the host wait for a GPU."""
    plan = (prototypes @ (tokens / epsilon).T).exp_()
    for _ in range(iterations):
        plan /= plan.sum(0)
        plan /= plan.sum(1, keepdim=True) * len(plan)
    return plan


def fused_plan(prototypes: Tensor, tokens: Tensor, epsilon: float, iterations: int) -> Tensor:
    """POT's algorithm in place. POT allocates six (K, M) matrices, which costs as much as the rest of a step."""
    if not fits_kernels(tokens):
        return plain_plan(prototypes, tokens, epsilon, iterations)
    plan = (prototypes @ (tokens / epsilon).T).exp_()
    _balance(1, plan, *plan.shape, iterations, plan.sum(0), torch.empty(plan.shape[1]))
    return plan


@kernel
def _balance(
    worker: int, workers: int, plan: Floats, rows: int, columns: int, iterations: int, sums: Floats, scales: Floats
) -> None:
    """For one worker. `sums` starts as the columns' sums. A pass adds each row to them while it is in cache."""
    for _ in range(iterations):
        for column in range(columns):
            scales[column], sums[column] = np.float32(1) / sums[column], 0
        for row in range(rows):
            line = plan + row * columns
            scale = np.float32(1 / rows) / dot(line, scales, columns)
            for column in range(columns):
                line[column] *= scales[column] * scale
                sums[column] += line[column]


@kernel
def _column_best(worker: int, workers: int, plan: Floats, rows: int, columns: int, best: Floats, where: Ints) -> None:
    """For one worker. `best` starts as the first row, and `where` as zeros."""
    for row in range(1, rows):
        line = plan + row * columns
        for column in range(columns):
            where[column] = np.int32(row) if line[column] > best[column] else where[column]
            best[column] = line[column] if line[column] > best[column] else best[column]


def best_prototypes(plan: Tensor) -> Tensor:
    """(K, M) to `plan.argmax(0)`."""
    if not fits_kernels(plan):
        return plan.argmax(0)
    _column_best(
        1, plan.contiguous(), *plan.shape, plan[0].clone(), where := torch.zeros(plan.shape[1], dtype=torch.int32)
    )
    return where.long()


def best_tokens(plan: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(K, M) to `plan.topk(count)`, in any order."""
    return best_items(plan, count) if fits_kernels(plan) else plan.topk(count, sorted=False)
