"""Training a large item table in time that does not grow with it: a step reads and updates only a few rows."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recbole_ext import registry
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.training.optimizers import WeightAverage
from recbole_ext.ops.cpu.kernel import Doubles, Floats, Longs, fits_kernels, kernel, share, workers

_FROM_ITEMS = 50_000  # A smaller table is stepped whole as quickly.
_HORIZON = 170  # After this many steps, 0.9^n of the momentum is left: below float32's rounding.
_MOST_STEPS, _LEAST_LOG = 4096, -500  # Past either, all rows are brought up to date.
# What is kept of each step. The last three are since the first: the logarithms of what is left of a weight and of a
# mean, and the mean of a weight that starts at 1 and only decays.
_SIZE, _ROOT, _SHRINK, _SHARE, _LOG_WEIGHT, _LOG_MEAN, _MEAN, _FIELDS = range(8)


def sparse_table(model: nn.Module, settings: NextItemSettings) -> nn.Embedding | None:
    """The item table, if it is large and a step reads few of its rows."""
    # A user's model may read the table in other ways than by looking rows up.
    if not isinstance(model, PackedRecommender) or registry.find(settings["model"]).origin != "recx":
        return None
    few_rows = model.n_items >= _FROM_ITEMS and (model.softmax_samples or model.loss_type == "BPR")
    return model.item_embedding if few_rows and model.item_embedding.weight.requires_grad else None


def can_defer(table: nn.Embedding, settings: NextItemSettings) -> bool:
    """Whether `LazyAdam` gives what the optimiser would."""
    plain = settings["learner"] == "adamw" or (settings["learner"] == "adam" and not settings["weight_decay"])
    shrinks = settings["weight_decay"] * settings["learning_rate"] < 1
    return plain and shrinks and not settings["clip_grad_norm"]["max_norm"] and fits_kernels(table.weight)


@kernel
def _catch_up(
    worker: int,
    workers: int,
    weight: Floats,
    first: Floats,
    second: Floats,
    means: Floats,
    width: int,
    done: Longs,
    rows: Longs,
    count: int,
    now: int,
    steps: Doubles,
    rule: Doubles,
    scratch: Floats,
) -> None:
    """Take the distinct `rows` through the `steps` up to `now`, with no gradient. `done` has each row's last step."""
    beta1, beta2, eps, averages = rule[0], rule[1], np.float32(rule[2]), rule[3] > 0
    size, mean = scratch + 2 * worker * width, scratch + (2 * worker + 1) * width
    begin, end = share(count, worker, workers)
    for index in range(begin, end):
        row = rows[index]
        last, missed, done[row] = done[row], now - done[row], now
        if not missed:
            continue
        w, m, v, moving = weight + row * width, first + row * width, second + row * width, False
        for j in range(width):
            size[j], mean[j], moving = np.sqrt(v[j]), means[row * width + j], moving | (m[j] != 0)
        stopped, momentum_left, root_left = last + (min(missed, _HORIZON) if moving else 0), 1.0, 1.0
        for step in range(last + 1, stopped + 1):
            own, momentum_left, root_left = steps + step * _FIELDS, momentum_left * beta1, root_left * np.sqrt(beta2)
            step_size, denominator_scale = np.float32(own[_SIZE] * momentum_left), np.float32(own[_ROOT] * root_left)
            shrink, part = np.float32(own[_SHRINK]), np.float32(own[_SHARE])
            for j in range(width):
                w[j] = w[j] * shrink - m[j] * step_size / (size[j] * denominator_scale + eps)
                mean[j] += part * (w[j] - mean[j])
        then, latest = steps + stopped * _FIELDS, steps + now * _FIELDS  # From then on, the weights have only decayed.
        of_weight, of_mean = (
            np.exp(latest[_LOG_WEIGHT] - then[_LOG_WEIGHT]),
            np.exp(latest[_LOG_MEAN] - then[_LOG_MEAN]),
        )
        into_mean = (latest[_MEAN] - of_mean * then[_MEAN]) / np.exp(then[_LOG_WEIGHT])
        for j in range(width if averages else 0):
            means[row * width + j] = of_mean * mean[j] + into_mean * w[j]
        decay1, decay2 = np.float32(beta1**missed if missed < _HORIZON else 0), np.float32(beta2**missed)
        for j in range(width):
            w[j], m[j], v[j] = w[j] * np.float32(of_weight), m[j] * decay1, v[j] * decay2


class LazyAdam:
    """Adam or AdamW, and the weights' average, under any schedule. A row catches up when it is next read.

    Within a `with`, it takes the table over from the optimiser and the average, whose state it leaves whole.
    """

    def __init__(self, table: nn.Embedding, optimizer: torch.optim.Optimizer, average: WeightAverage) -> None:
        self._table, self._optimizer, self._average = table, optimizer, average
        self.mean = average.mean_of(table.weight)

    def __enter__(self) -> None:
        weight, self._state = self._table.weight, self._optimizer.state[self._table.weight]
        self._group = next(g for g in self._optimizer.param_groups if any(own is weight for own in g["params"]))
        if not self._state:
            self._state |= {"step": torch.zeros(()), **{k: torch.zeros_like(weight) for k in ("exp_avg", "exp_avg_sq")}}
        self._tensors = weight.detach(), self._state["exp_avg"], self._state["exp_avg_sq"]
        self._steps, self._done, self._now = np.zeros((_MOST_STEPS + 1, _FIELDS)), np.zeros(len(weight), np.int64), 0
        self._hooks = [
            self._table.register_forward_pre_hook(lambda _, inputs: self._refresh(np.unique(inputs[0].numpy()))),
            self._optimizer.register_step_pre_hook(lambda *_: self._step()),
        ]

    def __exit__(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        self._refresh_all()

    def _refresh(self, rows: ndarray) -> None:
        rule = np.array([*self._group["betas"], self._group["eps"], self.mean is not None], np.float64)
        width, means = self._table.embedding_dim, self._tensors[0] if self.mean is None else self.mean
        steps = self._done, rows.astype(np.int64), len(rows), self._now, self._steps
        _catch_up(workers(), *self._tensors, means, width, *steps, rule, torch.empty(workers(), 2, width))

    def _refresh_all(self) -> None:
        self._refresh(np.arange(len(self._done)))
        self._done[:] = self._now = 0

    def _record(self) -> ndarray:
        """Adds the step that is being taken."""
        (beta1, beta2), rate, step = self._group["betas"], self._group["lr"], int(self._state["step"].add_(1))
        shrink, part = 1 - rate * self._group["weight_decay"], self._average.next_share()
        before, self._now = self._steps[self._now], self._now + 1
        logs = before[[_LOG_WEIGHT, _LOG_MEAN]] + np.log([shrink, max(1 - part, 1e-30)])
        mean = (1 - part) * before[_MEAN] + part * np.exp(logs[0])
        self._steps[self._now] = rate / (1 - beta1**step), (1 - beta2**step) ** -0.5, shrink, part, *logs, mean
        return self._steps[self._now]

    def _step(self) -> None:
        assert self._table.weight.grad is not None
        gradient, self._table.weight.grad = self._table.weight.grad.coalesce(), None
        rows, (beta1, beta2) = gradient.indices()[0], self._group["betas"]
        self._refresh(rows.numpy())  # Another rank may have read them.
        step, (weight, first, second) = self._record(), (x.index_select(0, rows) for x in self._tensors)
        first.lerp_(gradient.values(), 1 - beta1)
        second.lerp_(gradient.values().square(), 1 - beta2)
        size: Tensor = second.sqrt().mul_(step[_ROOT]).add_(self._group["eps"])
        weight.mul_(step[_SHRINK]).addcdiv_(first, size, value=-step[_SIZE])
        for whole, part in zip(self._tensors, (weight, first, second), strict=True):
            whole.index_copy_(0, rows, part)
        if self.mean is not None:
            self.mean.index_copy_(0, rows, self.mean.index_select(0, rows).lerp_(weight, step[_SHARE]))
        self._done[rows.numpy()] = self._now
        if self._now == _MOST_STEPS or step[_LOG_WEIGHT] < _LEAST_LOG:
            self._refresh_all()
