"""From settings and data to a model."""

import torch

from recbole_ext import registry
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.view import model_arguments
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.settings import NextItemSettings


def build_model(settings: NextItemSettings, data: Dataset, device: torch.device) -> Model:
    model_class = registry.find(settings["model"]).load()
    if issubclass(model_class, Model):
        return model_class(*model_arguments(settings, data, device)).to(device)
    from recbole_ext.next_item.models.adapter import PrefixAdapter  # Imports RecBole's data package, which is slow.

    return PrefixAdapter(model_class, *model_arguments(settings, data, device)).to(device)
