"""Builds the blend that the settings name, and reads a model with its blend from a file of weights."""

from pathlib import Path

import torch

from recbole_ext.data.dataset import Dataset
from recbole_ext.next_item.blend.base import PREFIX, Blend
from recbole_ext.next_item.blend.learned import LearnedBlend
from recbole_ext.next_item.blend.weighted import WeightedBlend
from recbole_ext.next_item.models.interface import Model, build_model
from recbole_ext.next_item.settings import LEARNED, NextItemSettings
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import Weights, read_weights, section
from recbole_ext.runs.folder import explaining


def build_blend(trained: Model, settings: NextItemSettings, data: Dataset, device: torch.device) -> Blend:
    if settings["blend"] == LEARNED:
        return LearnedBlend(trained, data, settings["blend_ridge_items"])
    return WeightedBlend(trained, settings, data, device)


def _load(model: Model, weights: Weights, n_items: int, new_items: int) -> None:
    """A tensor with a row for each item gets rows for the new ones: zeros if it is learned, else padding's row."""
    for name, own in model.state_dict(keep_vars=True).items() if new_items else ():
        if name in weights and own.ndim and len(own) == n_items and len(weights[name]) == n_items - new_items:
            blank = weights[name][0] * (not isinstance(own, torch.nn.Parameter))
            weights[name] = torch.cat([weights[name], blank.expand(new_items, *own.shape[1:])])
    model.load_state_dict(weights)


def load_model(
    path: Path, settings: NextItemSettings, data: Dataset, device: torch.device, new_items: int, progress: Progress
) -> Model:
    """The model in a file of weights, with its blend if it has one. The data's `new_items` last items are new."""
    with torch.random.fork_rng(devices=[]):
        model = build_model(settings, data, device)
    weights = read_weights(path)
    own = {name: value for name, value in weights.items() if not name.startswith(PREFIX)}
    with explaining(path):
        if extra := section(weights, PREFIX):
            model = build_blend(model, settings, data, device)
            own = {f"trained.{name}": value for name, value in own.items()}
            own |= {name if name in model.state_dict() else f"counts.{name}": value for name, value in extra.items()}
        elif settings.get("blend"):
            progress.warn(f"{path} is from before the end of training, so its blend is not fitted yet.")
        _load(model, own, data.n_items, new_items)
    return model.eval().requires_grad_(False)
