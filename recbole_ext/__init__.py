"""recx: fast, trustworthy sequential recommenders on RecBole.

The names in `__all__` are the public API. They load on first use, which keeps
PyTorch out of `recx --help`.
"""

import importlib
from typing import Any

_HOMES = {
    "train": "api",
    "resume": "api",
    "load": "api",
    "promote": "api",
    "Recommender": "next_item.service.recommender",
    "ClickPredictor": "ctr.predictor",
    "Classifier": "sensing.inference.classifier",
    "Prediction": "sensing.inference.classifier",
    "SensingStrategy": "sensing.strategies.fedavg",
    "ClientContext": "sensing.strategies.fedavg",
    "ClickModel": "ctr.base",
    "ALP": "sensing.models.alp",
    "Recommendation": "serving.lists",
    "Recommendations": "serving.lists",
    "PackedRecommender": "next_item.models.base",
    "Batch": "next_item.batches",
    "Loss": "next_item.models.interface",
    "batch_mean": "next_item.models.interface",
    "compare": "studies.stats.comparison",
    "register": "bridge",
    "Progress": "progress",
    "RecxError": "errors",
    "InputError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
