"""A small network that scores each candidate from what several scorers say about it. It knows no item and no user."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recbole_ext.arrays import ranges
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.blend.base import Blend
from recbole_ext.next_item.blend.features import FEATURES, Scorers
from recbole_ext.next_item.evaluation.carts import cart_askings, has_carts
from recbole_ext.next_item.evaluation.evaluate import compute_metrics, list_length, predicting, validation_score
from recbole_ext.next_item.evaluation.protocols import Protocol, sample_of_cases
from recbole_ext.next_item.evaluation.ranking import FOLDS, Asking, rank_alternatives
from recbole_ext.next_item.evaluation.scores import checked_scores
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.progress import Progress

_HIDDEN, _RATE, _DECAY = 32, 0.01, 0.05
_EPOCHS, _LEAST_STEPS, _MOST_STEPS, _CASES_PER_STEP = 8, 60, 1000, 96
_LEAST_CASES, _MOST_CASES = 30, 40_000
_BELOW = 64.0  # An item that is no candidate keeps the network's order, this far below all candidates.


class Examples(NamedTuple):
    """The candidates of B validation cases, end to end."""

    features: Tensor  # (N, FEATURES) in float16.
    weights: Tensor  # (N) 0 but for a target.
    sizes: ndarray  # (B)
    folds: ndarray  # (B)


class Head(nn.Module):
    """One network for each fold, side by side. Each is fitted without its fold, and a list gets their mean."""

    used: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("used", torch.tensor(False))
        self.register_buffer("mean", torch.zeros(FEATURES))
        self.register_buffer("scale", torch.ones(FEATURES))
        self.inner = nn.Parameter(torch.zeros(FEATURES, FOLDS * _HIDDEN))
        self.inner_bias = nn.Parameter(torch.zeros(FOLDS * _HIDDEN))
        self.outer, self.direct = nn.Parameter(torch.zeros(FOLDS, _HIDDEN)), nn.Parameter(torch.zeros(FEATURES, FOLDS))

    def forward(self, features: Tensor) -> Tensor:
        """(N, FEATURES) to (N, FOLDS). Before it is fitted, it gives the network's own score."""
        return features[:, :1] + self._corrections(self._standardised(features)).T

    def _standardised(self, features: Tensor) -> Tensor:
        return (features - self.mean).mul_(self.scale).clamp_(-8, 8)

    def _corrections(self, x: Tensor) -> Tensor:
        """(N, FEATURES) to (FOLDS, N). In this layout, the narrow products are quicker."""
        hidden = torch.addmm(self.inner_bias[:, None], self.inner.T, x.T).relu_()
        return torch.addmm(self.direct.T @ x.T, torch.block_diag(*self.outer), hidden)

    def fit(self, examples: Examples, seed: int) -> None:
        """By a softmax over each case's candidates."""
        generator, count = np.random.default_rng(seed), len(examples.sizes)
        sample = examples.features[:: max(1, len(examples.features) // 200_000)].float()
        self.mean, self.scale = sample.mean(0), 1 / sample.std(0, correction=0).clamp(min=0.2)
        self.inner.data = torch.from_numpy(generator.normal(size=self.inner.shape) / math.sqrt(FEATURES)).float()
        steps = int(np.clip(_EPOCHS * count / _CASES_PER_STEP, _LEAST_STEPS + count // 10, _MOST_STEPS))
        optimizer = torch.optim.AdamW(self.parameters(), _RATE, weight_decay=_DECAY, fused=True)
        starts = np.cumsum(examples.sizes) - examples.sizes
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 10, 1 - step / steps)
            cases = generator.choice(count, min(count, _CASES_PER_STEP), replace=False)
            sizes = examples.sizes[cases]
            cells, rows = torch.from_numpy(ranges(starts[cases], sizes)), np.repeat(np.arange(len(cases)), sizes)
            places = torch.from_numpy(rows * sizes.max() + ranges(np.zeros_like(sizes), sizes))
            logits = torch.full((FOLDS, len(cases) * sizes.max()), -torch.inf)
            features = examples.features.index_select(0, cells)
            logits.index_copy_(1, places, features[:, 0] + self._corrections(self._standardised(features)))
            log_p = logits.view(FOLDS, len(cases), -1).log_softmax(2).flatten(1).index_select(1, places)
            weights = examples.weights[cells] * torch.from_numpy(
                examples.folds[cases][rows] != np.arange(FOLDS)[:, None]
            )
            optimizer.zero_grad()
            (-(log_p * weights).sum() / len(cases)).backward()
            optimizer.step()


class LearnedBlend(Blend):
    """It has one head for the next basket and one for the rest of a cart. Each is used only if it beats the network."""

    reads_rules = True

    def __init__(self, trained: Model, data: Dataset, ridge_items: int | None) -> None:
        super().__init__(trained)
        self._ridge_items = ridge_items
        self.reads_trend, self._with_carts = True, has_carts(data, Split.VALID)
        with torch.device("cpu"):
            self.scorers, self.next, self.cart = Scorers(data), Head(), Head()

    def count(self, data: Dataset, progress: Progress) -> None:
        self.scorers.count(data, self._with_carts, self._ridge_items)

    def take_fit_from(self, other: Any) -> None:
        self.next, self.cart, self._with_carts = other.next, other.cart, bool(other.cart.used)

    def is_used(self) -> bool:
        return bool(self.next.used)

    def _rescored(self, batch: Batch, scores: Tensor) -> Tensor:
        """In place. A validation case is scored by the network of its own fold, which was not fitted on it."""
        rows, items, features = self.scorers.candidates(batch, scores := checked_scores(scores))
        by_fold = (self.cart if batch.is_cart else self.next)(torch.from_numpy(features))
        blended = by_fold.mean(1) if batch.folds is None else by_fold[np.arange(len(rows)), batch.folds[rows]]
        scores -= _BELOW
        scores[batch.layout.tensor(rows), batch.layout.tensor(items)] = blended.clamp(min=-_BELOW / 2).to(scores.device)
        return scores

    def scorer(self) -> Scorer:
        own, used = self.trained.scorer(), {False: bool(self.next.used), True: bool(self.cart.used)}

        @torch.no_grad()
        def scores(batch: Batch) -> Tensor:
            return self._rescored(batch, own(batch)) if used[batch.is_cart] else own(batch)

        return scores

    def _examples(self, asking: Asking) -> Iterator[Examples]:
        """Of the cases that have a target among their candidates."""
        data, own = asking.data, self.trained.scorer()
        for tile in asking.tiles(
            sample_of_cases(data, data.targets(Split.VALID), _MOST_CASES, asking.settings["seed"])
        ):
            rows, items, features = self.scorers.candidates(tile.batch, checked_scores(own(tile.batch)))
            hits = np.isin(rows << 32 | items, tile.rows << 32 | data.items[tile.targets])
            useful = np.bincount(rows, hits, len(tile.batch.at)) > 0
            weights, kept = (hits / np.sqrt(np.bincount(tile.rows))[rows]).astype(np.float32), useful[rows]
            sizes, folds = np.bincount(rows, minlength=len(useful))[useful], np.asarray(tile.batch.folds)[useful]
            yield Examples(torch.from_numpy(features[kept]).half(), torch.from_numpy(weights[kept]), sizes, folds)

    def _fit(self, head: Head, askings: Sequence[Asking]) -> dict[str, Any]:
        """The first of the `askings` decides whether the head is used."""
        asking, settings = askings[0], askings[0].settings
        with predicting(self, asking):
            parts = list(zip(*(examples for one in askings for examples in self._examples(one)), strict=True))
        if not parts or sum(map(len, parts[2])) < _LEAST_CASES:
            return {"used": False}
        head.fit(Examples._make([*map(torch.cat, parts[:2]), *map(np.concatenate, parts[2:])]), settings["seed"])
        with predicting(self, asking):
            own = self.trained.scorer()

            def both(batch: Batch) -> list[Tensor]:
                return [scores := own(batch), self._rescored(batch, scores.clone())]

            targets, protocols = asking.data.targets(Split.VALID), [Protocol.of(settings, "valid")]
            rankings = rank_alternatives(both, 2, asking, targets, protocols, list_length(settings))
        alone, blended = (compute_metrics(ranking, asking.data, settings) for ranking in rankings)
        head.used.fill_(validation_score(blended, settings) > validation_score(alone, settings))
        return {"used": bool(head.used), "valid_without": alone, "valid_with": blended}

    def fit(self, asking: Asking) -> dict[str, Any]:
        report = {"model": "learned"} | self._fit(self.next, [asking])
        if self._with_carts:
            report["cart"] = self._fit(self.cart, list(cart_askings(self.trained, asking, Split.VALID).values()))
        return report
