"""From settings and data to a model."""

from typing import Any

import torch

from recbole_ext import distributed, registry
from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Dataset
from recbole_ext.errors import InputError
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.models.view import DatasetView


def choose_device(settings: Settings) -> torch.device:
    if settings["device"] == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device. Use --device cpu, or see `recx doctor`.")
    if settings["device"] == "mps" and "rounds" in settings:
        raise InputError("Federated models sum in float64, which mps does not have. Use --device cpu.")
    if settings["device"] == "mps" and not torch.backends.mps.is_available():
        raise InputError("PyTorch finds no mps device. Use --device cpu.")
    automatic = "cuda" if settings["use_gpu"] and torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if settings["device"] == "auto" else settings["device"])
    if device.type != "cuda" or distributed.size() == 1:
        return device
    if (ranks := distributed.local_size()) > (gpus := torch.cuda.device_count()):
        raise InputError(f"Each of {ranks} ranks needs its own GPU, and PyTorch finds {gpus}. Lower --nproc-per-node.")
    torch.cuda.set_device(distributed.local_rank())
    return torch.device("cuda", distributed.local_rank())


def _arguments(settings: Settings, data: Dataset, device: torch.device) -> tuple[Settings, DatasetView]:
    # `SequentialRecommender` reads these two names, which no file or result depends on.
    config = settings | {"device": device, "ITEM_LIST_LENGTH_FIELD": "item_length", "NEG_PREFIX": "neg_"}
    return config, DatasetView(data, config)


def construct(settings: Settings, data: Dataset, device: torch.device) -> Any:
    """The settings' model class, built as RecBole would build it."""
    return registry.find(settings["model"]).load()(*_arguments(settings, data, device)).to(device)


def build_model(settings: Settings, data: Dataset, device: torch.device) -> Model:
    model_class = registry.find(settings["model"]).load()
    if issubclass(model_class, Model):
        return construct(settings, data, device)
    from recbole_ext.next_item.models.adapter import PrefixAdapter  # Imports RecBole's data package, which is slow.

    return PrefixAdapter(model_class, *_arguments(settings, data, device)).to(device)
