"""RecBole's `learner` setting as an optimiser, its schedule, and the moving average of the weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from recbole_ext import distributed
from recbole_ext.next_item.settings import NextItemSettings

_LAST_SHARE = 0.01  # Of the learning rate, at the end of a cosine schedule.
_LEARNERS: dict[str, Any] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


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
    steps = settings["weight_decay_epochs"] * math.ceil(targets / settings["train_batch_size"] / distributed.size())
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


class WeightAverage:
    """What is validated and kept, unless the decay is 0. Loading a checkpoint fills `state` in place."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        named = dict(model.named_parameters()) if decay else {}
        self._decay, self._weights = decay, [weight.detach() for weight in named.values()]
        self._means = [weight.clone() for weight in self._weights]
        self.state: dict[str, Tensor] = {f"of {name}": mean for name, mean in zip(named, self._means, strict=True)}
        self.state |= {"steps": torch.tensor(0)} if named else {}  # On the host, so that reading it needs no wait.

    def mean_of(self, weight: Tensor) -> Tensor | None:
        return next((mean for own, mean in zip(self._weights, self._means, strict=True) if own.is_set_to(weight)), None)

    def next_share(self) -> float:
        """Of the weights in the next average. With Adam's bias correction, the initial ones are no part of it."""
        return (1 - self._decay) / (1 - self._decay ** (int(self.state["steps"]) + 1)) if self.state else 0.0

    def update(self, but: Tensor | None = None) -> None:
        """`but` is a mean that something else keeps up to date."""
        if self.state:
            pairs = [pair for pair in zip(self._means, self._weights, strict=True) if pair[0] is not but]
            if pairs:
                get_ema_multi_avg_fn(1 - self.next_share())([x for x, _ in pairs], [x for _, x in pairs], None)
            self.state["steps"].add_(1)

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
