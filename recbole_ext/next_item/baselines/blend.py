"""A trained model's scores plus a counting model's, with the weight chosen on validation cases."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.evaluation.evaluate import compute_metrics, list_length
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import batch_for_ranking, rank_alternatives
from recbole_ext.next_item.models.interface import Model, Scorer, build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import Weights, read_weights, section, snapshot
from recbole_ext.runs.folder import explaining

PREFIX = "blend/"  # In a file of weights, the names of the counting model's tensors start like this.
_STEPS = (0.125, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0)  # Weights that are tried, relative to equal spreads.
_MOST_CASES, _CASES_FOR_SPREAD = 50_000, 64


class Blend(Model):
    """It is never trained, because the counts hold each training target's own transition."""

    def __init__(self, trained: Model, settings: NextItemSettings, data: Dataset, device: torch.device) -> None:
        super().__init__()
        self.trained, self.weight = trained, 0.0
        self.counts: Any = build_model(settings | {"model": settings["blend"] or ""}, data, device)

    def scorer(self) -> Scorer:
        own, counted = self.trained.scorer(), self.counts.scorer()
        return (lambda batch: own(batch).float().add_(counted(batch), alpha=self.weight)) if self.weight else own

    def stored(self) -> Weights:
        """What a file of weights holds beside those of the trained model."""
        tensors = snapshot(self.counts) | {"weight": torch.tensor(self.weight, dtype=torch.float64)}
        return {PREFIX + name: value for name, value in tensors.items()}

    @torch.no_grad()
    def choose_weight(
        self, data: Dataset, settings: NextItemSettings, device: torch.device, smaller_is_better: bool
    ) -> dict[str, float]:
        """Returns the validation score of each weight that was tried. 0 is among them, so a blend cannot do worse."""
        cases = data.targets(Split.VALID)
        cases = np.sort(np.random.default_rng(settings["eval_seed"]).permutation(cases)[:_MOST_CASES])
        own, counted = self.trained.eval().scorer(), self.counts.scorer()
        some = cases[:: -(-len(cases) // _CASES_FOR_SPREAD)]
        batch = batch_for_ranking(data, some, settings, device)
        torch.manual_seed(settings["eval_seed"])
        scale = _spread(own(batch)) / max(_spread(counted(batch)), 1e-9)
        weights = [0.0, *(float(f"{scale * step:.2g}") for step in _STEPS)]

        def alternatives(batch: Batch) -> Iterator[Tensor]:
            first, second = own(batch).float(), counted(batch)
            return (torch.add(first, second, alpha=weight) for weight in weights)

        protocols, metric = [Protocol.of(settings, "valid")], settings["valid_metric"].lower()
        k = list_length(settings)
        rankings = rank_alternatives(alternatives, len(weights), data, cases, protocols, settings, device, k)
        scores = [compute_metrics(ranking, data, settings)[metric] for ranking in rankings]
        self.weight = weights[int(np.argmin(scores) if smaller_is_better else np.argmax(scores))]
        return {f"{weight:g}": score for weight, score in zip(weights, scores, strict=True)}


def _spread(scores: Tensor) -> float:
    """How far a history's tenth best score lies above its median one. The very best may be offsets of seen items."""
    ordered = scores[:, 1:].float().sort(1, descending=True).values
    return (ordered[:, min(9, ordered.shape[1] // 4)] - ordered[:, ordered.shape[1] // 2]).mean().item()


def load_model(
    path: Path, settings: NextItemSettings, data: Dataset, device: torch.device, new_items: int, progress: Progress
) -> Model:
    """The model in a file of weights, with its blend if it has one. Its `new_items` last items get rows of zeros."""
    with torch.random.fork_rng(devices=[]):
        model = build_model(settings, data, device)
    weights = read_weights(path)
    with explaining(path):
        for name in weights.keys() & {"item_embedding.weight", "cloze.item_bias"} if new_items else ():
            weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, new_items))
        model.load_state_dict({name: value for name, value in weights.items() if not name.startswith(PREFIX)})
    if extra := section(weights, PREFIX):
        model = blend = Blend(model, settings, data, device)
        with explaining(path):
            blend.weight = extra.pop("weight").item()
            blend.counts.load_state_dict(extra)
    elif settings.get("blend"):
        progress.warn(f"{path} is from before the end of training, so {settings['blend']} is not yet blended in.")
    return model.eval().requires_grad_(False)
