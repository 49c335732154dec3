"""RecBole's `learner` setting as an optimiser, and the exponential moving average of the weights."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recbole_ext import distributed, registry
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.training.lazy_adam import LazyAdam

_LAZY_FROM_ITEMS = 50_000  # Items. A smaller table is stepped whole as quickly.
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
    steps = settings["weight_decay_epochs"] * math.ceil(targets / settings["train_batch_size"])
    return min(settings["weight_decay"], 1 / (settings["learning_rate"] * steps))


def set_learning_rates(optimizer: torch.optim.Optimizer, settings: NextItemSettings, epochs_done: float) -> None:
    """The schedule is a function of the epochs alone, so a checkpoint needs no state for it."""
    warmup, share = settings["lr_warmup_epochs"], 1.0
    if epochs_done < warmup:
        share = epochs_done / warmup
    elif settings["lr_schedule"] == "cosine":
        elapsed = min(1, (epochs_done - warmup) / max((settings["lr_schedule_epochs"] or 0) - warmup, 1e-9))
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
    here = table.requires_grad and table.device.type == "cpu" and distributed.size() == 1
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
            torch._foreach_lerp_(self._means, self._weights, (1 - self._decay) / (1 - self._decay**steps))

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
