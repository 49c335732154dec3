"""The models that give every user the same scores. data/popularity.py does their counting."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.popularity import recent_counts
from recbole_ext.errors import BadSetting
from recbole_ext.next_item.baselines.counting import CountingModel
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.inputs import train_counts
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.progress import Progress

_NOT_IN_POP = ("use_text", "use_events", "cosine_temperature", "side_features", "repeat_term", "trend_term")


class Pop(PackedRecommender):
    """An item's vector is its count, and every state is 1."""

    log_scores = False

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        if unusable := [key for key in _NOT_IN_POP if cast(Any, config)[key]]:
            raise BadSetting(f"Pop only counts items, so it cannot use {unusable[0]}.")
        super().__init__(config, dataset, width=1)
        self.item_embedding.weight.requires_grad_(False).copy_(train_counts(dataset)[:, None])

    def encode(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch.at), 1, device=batch.layout.device)

    def batch_loss(self, batch: Batch) -> Loss:
        """The cross-entropy of the counts' shares, to compare with. Nothing is learned from it."""
        counts = self.item_embedding.weight[:, 0]
        return Loss((counts.sum() / counts[batch.targets]).log().mean().requires_grad_())


class RecentPop(CountingModel):
    """The logarithm of each item's count in the last days of the training events."""

    def count(self, data: Dataset, progress: Progress) -> tuple[np.ndarray, Iterable[Any]]:
        if data.seconds is None:
            progress.warn("This data has no timestamps, so RecentPop counts all training events, as Pop does.")
        return np.log1p(recent_counts(data, data.in_part(Split.TRAIN), self.settings["recent_days"])), ()
