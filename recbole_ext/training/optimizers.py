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
    """A module exempts its own parameters from weight decay by naming them in `no_weight_decay`."""
    exempt = {getattr(module, name) for module in model.modules() for name in getattr(module, "no_weight_decay", ())}
    groups = [
        {
            "params": [p for p in model.parameters() if p not in exempt],
            "weight_decay": settings["weight_decay"],
        },
        {"params": [p for p in model.parameters() if p in exempt], "weight_decay": 0.0},
    ]
    return _LEARNERS[settings["learner"]](groups, lr=settings["learning_rate"])
