"""Adam on a large item table, at the cost of the rows that a step touches.

Adam moves a row for a while after its last gradient. Those moves depend only on the row's two moments, so they can
wait until the row is next read. The weights are those of dense Adam, up to rounding.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recbole_ext.ops.kernel import Doubles, Floats, Longs, kernel, share, workers

_HORIZON = 170  # After this many steps, 0.9^n of the momentum is left: below float32's rounding.


@kernel
def _catch_up(
    worker: int,
    workers: int,
    weight: Floats,
    first: Floats,
    second: Floats,
    width: int,
    done: Longs,
    rows: Longs,
    count: int,
    now: int,
    rule: Doubles,
    scratch: Floats,
) -> None:
    """Take the distinct `rows` through the steps up to `now`, with no gradient. `done` has each row's last step."""
    rate, beta1, beta2, eps = rule[0], rule[1], rule[2], np.float32(rule[3])
    size, moved = scratch + 2 * worker * width, scratch + (2 * worker + 1) * width
    begin, end = share(count, worker, workers)
    for index in range(begin, end):
        row = rows[index]
        last, missed, done[row] = done[row], now - done[row], now
        w, m, v, moving, used = weight + row * width, first + row * width, second + row * width, False, False
        for j in range(width if missed else 0):
            size[j], moved[j] = np.sqrt(v[j]), 0
            moving, used = moving | (m[j] != 0), used | (v[j] != 0)
        if moving or used:
            left1, left2, power1, root2 = beta1**last, beta2**last, 1.0, 1.0
            for _ in range(min(missed, _HORIZON) if moving else 0):
                left1, left2, power1, root2 = left1 * beta1, left2 * beta2, power1 * beta1, root2 * np.sqrt(beta2)
                push, spread = np.float32(rate * power1 / (1 - left1)), np.float32(root2 / np.sqrt(1 - left2))
                for j in range(width):
                    moved[j] += push / (size[j] * spread + eps)
            decay1, decay2 = np.float32(beta1**missed if missed < _HORIZON else 0), np.float32(beta2**missed)
            for j in range(width):
                w[j], m[j], v[j] = w[j] - m[j] * moved[j], m[j] * decay1, v[j] * decay2


class LazyAdam:
    """Within a `with`, it takes the table over from the optimiser, whose state it keeps and leaves whole."""

    def __init__(self, table: nn.Embedding, optimizer: torch.optim.Optimizer) -> None:
        self._table, self._optimizer = table, optimizer
        self._group = next(g for g in optimizer.param_groups if any(weight is table.weight for weight in g["params"]))

    def __enter__(self) -> None:
        weight, self._state = self._table.weight, self._optimizer.state[self._table.weight]
        if not self._state:
            self._state |= {"step": torch.zeros(()), **{k: torch.zeros_like(weight) for k in ("exp_avg", "exp_avg_sq")}}
        self._tensors = weight.detach(), self._state["exp_avg"], self._state["exp_avg_sq"]
        self._done = np.full(len(weight), int(self._state["step"]))
        self._table.sparse = True
        self._hooks = [
            self._table.register_forward_pre_hook(lambda _, inputs: self._refresh(np.unique(inputs[0].numpy()))),
            self._optimizer.register_step_pre_hook(lambda *_: self._step()),
        ]

    def __exit__(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        self._table.sparse = False
        self._refresh(np.arange(len(self._done)))

    def _refresh(self, rows: ndarray) -> None:
        rule = np.array([self._group["lr"], *self._group["betas"], self._group["eps"]], np.float64)
        width, now = self._table.embedding_dim, int(self._state["step"])
        steps, scratch = (self._done, rows.astype(np.int64), len(rows), now), torch.empty(workers(), 2, width)
        _catch_up(len(scratch), *self._tensors, width, *steps, rule, scratch)

    def _step(self) -> None:
        """Every row with a gradient was read, so it is up to date."""
        assert self._table.weight.grad is not None
        gradient, self._table.weight.grad = self._table.weight.grad.coalesce(), None
        rows, (beta1, beta2), step = gradient.indices()[0], self._group["betas"], int(self._state["step"].add_(1))
        weight, first, second = (x.index_select(0, rows) for x in self._tensors)
        first.lerp_(gradient.values(), 1 - beta1)
        second.lerp_(gradient.values().square(), 1 - beta2)
        size: Tensor = (second / (1 - beta2**step)).sqrt_().add_(self._group["eps"])
        weight.addcdiv_(first, size, value=-self._group["lr"] / (1 - beta1**step))
        for whole, part in zip(self._tensors, (weight, first, second), strict=True):
            whole.index_copy_(0, rows, part)
        self._done[rows.numpy()] = step
