"""RecBole's `learner` setting as an optimiser."""

from functools import partial
from typing import Any

import torch
from torch import nn

from recbole_ext.config.settings import Settings

_LEARNERS: dict[str, Any] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


def build_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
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
    return _LEARNERS[settings["learner"]](
        [
            {"params": weights, "lr": rate, "weight_decay": 0.0 if is_exempt else settings["weight_decay"]}
            for (rate, is_exempt), weights in groups.items()
        ]
    )
