"""A trained model's scores plus a counting model's, with the weight chosen on validation cases."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.config.kinds import AUTO
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.blend.base import Blend
from recbole_ext.next_item.evaluation.evaluate import compute_metrics, list_length, validation_score
from recbole_ext.next_item.evaluation.protocols import Protocol, sample_of_cases
from recbole_ext.next_item.evaluation.ranking import Asking, rank_alternatives
from recbole_ext.next_item.models.interface import Model, Scorer, build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.progress import Progress

_STEPS = (0.125, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0)  # Weights that are tried, relative to equal spreads.
_MOST_CASES, _CASES_FOR_SPREAD = 50_000, 64


class WeightedBlend(Blend):
    """For a `blend` that names a counting model."""

    weight: Tensor

    def __init__(self, trained: Model, settings: NextItemSettings, data: Dataset, device: torch.device) -> None:
        super().__init__(trained)
        self.counts: Any = build_model(settings | {"model": settings["blend"] or ""}, data, device)
        self.register_buffer("weight", torch.zeros((), dtype=torch.float64, device="cpu"))
        self.reads_trend |= self.counts.reads_trend

    def count(self, data: Dataset, progress: Progress) -> None:
        self.counts.fit(data, progress)

    def take_fit_from(self, other: Any) -> None:
        self.weight.copy_(other.weight)
        if hasattr(self.counts, "half_life"):
            self.counts.half_life.copy_(other.counts.half_life)

    def scorer(self) -> Scorer:
        own, counted, weight = self.trained.scorer(), self.counts.scorer(), self.weight.item()
        return (lambda batch: own(batch).float().add_(counted(batch), alpha=weight)) if weight else own

    def is_used(self) -> bool:
        return bool(self.weight)

    def fit(self, asking: Asking) -> dict[str, Any]:
        self.counts.choose(asking)
        given, report = asking.settings["blend_weight"], {}
        if given == AUTO:
            given, report["valid_by_weight"] = self._best_weight(asking)
        self.weight.fill_(given)
        return {"model": asking.settings["blend"], "weight": given} | report

    @torch.no_grad()
    def _best_weight(self, asking: Asking) -> tuple[float, dict[str, float]]:
        """With the validation score of each weight that was tried. 0 is among them, so a blend cannot do worse."""
        data, settings = asking.data, asking.settings
        targets = sample_of_cases(data, data.targets(Split.VALID), _MOST_CASES, settings["eval_seed"])
        own, counted = self.trained.eval().scorer(), self.counts.scorer()
        batches = [tile.batch for tile in asking.tiles(targets[:: -(-len(targets) // _CASES_FOR_SPREAD)])]
        torch.manual_seed(settings["eval_seed"])
        spreads = [_spread(torch.cat([scorer(batch) for batch in batches])) for scorer in (own, counted)]
        weights = [0.0, *(float(f"{spreads[0] / max(spreads[1], 1e-9) * step:.2g}") for step in _STEPS)]

        def alternatives(batch: Batch) -> Iterator[Tensor]:
            first, second = own(batch).float(), counted(batch)
            return (torch.add(first, second, alpha=weight) for weight in weights)

        protocols, metric = [Protocol.of(settings, "valid")], settings["valid_metric"].lower()
        rankings = rank_alternatives(alternatives, len(weights), asking, targets, protocols, list_length(settings))
        found = [compute_metrics(ranking, data, settings) for ranking in rankings]
        best = weights[int(np.argmax([validation_score(metrics, settings) for metrics in found]))]
        return best, {f"{weight:g}": metrics[metric] for weight, metrics in zip(weights, found, strict=True)}


def _spread(scores: Tensor) -> float:
    """How far a history's tenth best score lies above its median one. The very best may be offsets of seen items."""
    ordered = scores[:, 1:].float().sort(1, descending=True).values
    return (ordered[:, min(9, ordered.shape[1] // 4)] - ordered[:, ordered.shape[1] // 2]).mean().item()
