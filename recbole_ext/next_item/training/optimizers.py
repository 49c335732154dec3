"""RecBole's `learner` setting as an optimiser, Adam for a large item table, and the moving average of the weights."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from recbole_ext import distributed, registry
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.cpu.kernel import Doubles, Floats, Longs, fits_kernels, kernel, share, workers

_HORIZON = 170  # After this many steps, 0.9^n of the momentum is left: below float32's rounding.
_LAZY_FROM_ITEMS = 50_000  # Items. A smaller table is stepped whole as quickly.
_LAST_SHARE = 0.01  # Of the learning rate, at the end of a cosine schedule.
_LEARNERS: dict[str, Any] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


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
            beta1_power, beta2_power, momentum_left, root_left = beta1**last, beta2**last, 1.0, 1.0
            for _ in range(min(missed, _HORIZON) if moving else 0):
                beta1_power, beta2_power = beta1_power * beta1, beta2_power * beta2
                momentum_left, root_left = momentum_left * beta1, root_left * np.sqrt(beta2)
                step_size = np.float32(rate * momentum_left / (1 - beta1_power))
                denominator_scale = np.float32(root_left / np.sqrt(1 - beta2_power))
                for j in range(width):
                    moved[j] += step_size / (size[j] * denominator_scale + eps)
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


def build_optimizer(model: nn.Module, settings: NextItemSettings) -> torch.optim.Optimizer:
    """A module may name parameters in `no_weight_decay`, and may set `own_learning_rate` for all it holds."""
    exempt: set[nn.Parameter] = set()
    rates: dict[nn.Parameter, float] = {}
    for module in model.modules():
        exempt |= {getattr(module, name) for name in getattr(module, "no_weight_decay", ())}
        if rate := getattr(module, "own_learning_rate", None):
            rates |= dict.fromkeys(module.parameters(), rate)
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for weight in model.parameters():
        groups.setdefault((rates.get(weight) or settings["learning_rate"], weight in exempt), []).append(weight)
    options = [
        {"params": weights, "lr": rate, "peak_lr": rate, "weight_decay": 0.0 if plain else settings["weight_decay"]}
        for (rate, plain), weights in groups.items()
    ]
    betas = {"betas": (0.9, settings["adam_beta2"])} if "adam" in settings["learner"] else {}
    return _LEARNERS[settings["learner"]](options, **betas)


def limited_decay(settings: NextItemSettings, targets: int) -> float:
    """AdamW shrinks weights at every step, so a decay that suits a small data set would erase a large one's."""
    if not settings["weight_decay_epochs"] or settings["learner"] != "adamw":
        return settings["weight_decay"]
    steps = settings["weight_decay_epochs"] * math.ceil(targets / settings["train_batch_size"])
    return min(settings["weight_decay"], 1 / (settings["learning_rate"] * steps))


def schedule_length(settings: NextItemSettings) -> int:
    return max(settings.get("lr_schedule_epochs") or 0, settings.get("epochs", 0))


def set_learning_rates(optimizer: torch.optim.Optimizer, settings: NextItemSettings, epochs_done: float) -> None:
    """The schedule is a function of the epochs alone, so a checkpoint needs no state for it."""
    warmup, share = settings["lr_warmup_epochs"], 1.0
    if epochs_done < warmup:
        share = epochs_done / warmup
    elif settings["lr_schedule"] == "cosine":
        elapsed = min(1, (epochs_done - warmup) / max(schedule_length(settings) - warmup, 1e-9))
        share = _LAST_SHARE + (1 - _LAST_SHARE) * (1 + math.cos(math.pi * elapsed)) / 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * share


def lazy_updates(
    model: nn.Module, optimizer: torch.optim.Optimizer, settings: NextItemSettings
) -> AbstractContextManager[None]:
    """The context to train an epoch in. It defers the item table's updates where that is exact and saves time."""
    # A user's model may read the table in other ways than by looking rows up.
    if not isinstance(model, PackedRecommender) or registry.find(settings["model"]).origin != "recx":
        return nullcontext()
    few_rows = model.n_items >= _LAZY_FROM_ITEMS and (model.softmax_samples or model.loss_type == "BPR")
    reads_all = settings["weight_decay"] or settings["weight_average"] or settings["clip_grad_norm"]["max_norm"]
    constant = settings["lr_schedule"] == "constant" and not settings["lr_warmup_epochs"]
    plain = "adam" in settings["learner"] and constant and not reads_all
    table = model.item_embedding.weight
    here = table.requires_grad and fits_kernels(table) and distributed.size() == 1
    return LazyAdam(model.item_embedding, optimizer) if few_rows and plain and here else nullcontext()


class WeightAverage:
    """What is validated and kept, unless the decay is 0. Loading a checkpoint fills `state` in place."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        named = dict(model.named_parameters()) if decay else {}
        self._decay, self._weights = decay, [weight.detach() for weight in named.values()]
        self._means = [weight.clone() for weight in self._weights]
        self.state: dict[str, Tensor] = {f"of {name}": mean for name, mean in zip(named, self._means, strict=True)}
        self.state |= {"steps": torch.tensor(0)} if named else {}  # On the host, so that reading it needs no wait.

    def update(self) -> None:
        """With Adam's bias correction, so that the initial weights are no part of the average."""
        if self.state:
            steps = int(self.state["steps"].add_(1))
            share = (1 - self._decay) / (1 - self._decay**steps)
            get_ema_multi_avg_fn(1 - share)(self._means, self._weights, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        pairs = zip(self._weights, self._means, strict=True)
        current = [(weight.detach(), weight.detach().clone(), mean) for weight, mean in pairs]
        try:
            for weight, _, mean in current:
                weight.copy_(mean)
            yield
        finally:
            for weight, saved, _ in current:
                weight.copy_(saved)
