"""Items in order of how often they occur in the training events."""

from typing import Any, cast

import torch
from torch import Tensor

from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.inputs import train_counts
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.settings import NextItemSettings


class Pop(PackedRecommender):
    """An item's vector is its count, and every state is 1."""

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        super().__init__(config, dataset, width=1)
        self.item_embedding.weight.requires_grad_(False).copy_(train_counts(dataset)[:, None])

    def wants_text_in_items(self, config: NextItemSettings) -> bool:
        if unusable := [key for key in ("use_text", "use_events", "cosine_temperature") if cast(Any, config)[key]]:
            raise InputError(f"Pop only counts items, so it cannot use {unusable[0]}.")
        return False

    def encode(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch.at), 1, device=batch.layout.device)

    def batch_loss(self, batch: Batch) -> Loss:
        """The cross-entropy of the counts' shares, to compare with. Nothing is learned from it."""
        counts = self.item_embedding.weight[:, 0]
        return Loss((counts.sum() / counts[batch.targets]).log().mean().requires_grad_())
