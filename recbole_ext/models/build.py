"""From settings and data to a model."""

import torch

from recbole_ext import registry
from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Dataset
from recbole_ext.errors import InputError
from recbole_ext.models.interface import Model


class DatasetView:
    """The part of RecBole's `Dataset` that models' constructors read."""

    def __init__(self, data: Dataset, settings: Settings) -> None:
        self.data = data
        self.user_num, self.item_num = data.n_users, data.n_items
        self._sizes = {settings["USER_ID_FIELD"]: data.n_users, settings["ITEM_ID_FIELD"]: data.n_items}

    def num(self, field: str) -> int:
        return self._sizes[field]


def choose_device(settings: Settings) -> torch.device:
    if settings["device"] == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device. Use --device cpu, or see `recx doctor`.")
    automatic = "cuda" if settings["use_gpu"] and torch.cuda.is_available() else "cpu"
    return torch.device(automatic if settings["device"] == "auto" else settings["device"])


def build_model(settings: Settings, data: Dataset, device: torch.device) -> Model:
    # `SequentialRecommender` reads these two names; batches here do not use them.
    config = settings | {"device": device, "ITEM_LIST_LENGTH_FIELD": "item_length", "NEG_PREFIX": "neg_"}
    return registry.find(settings["model"]).load()(config, DatasetView(data, settings)).to(device)
