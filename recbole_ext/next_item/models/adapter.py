"""Any RecBole sequential model under recx's trainer, on padded prefixes that are sliced batch by batch."""

from collections.abc import Mapping
from typing import Any

import torch
from recbole.data.interaction import Interaction
from recbole.data.transform import construct_transform
from torch import Tensor

from recbole_ext import compat
from recbole_ext.data.view import DatasetView
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import uniform_negatives
from recbole_ext.next_item.models.interface import Loss, Model, Scorer
from recbole_ext.next_item.settings import NextItemSettings

_PAIRS_AT_ONCE = 4096  # For a model that has only `predict`.


class LenientConfig(dict):
    """Like RecBole's `Config`, gives None for a key that is not set. It remembers which those were."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.unset: list[str] = []

    def __missing__(self, key: str) -> None:
        self.unset.append(key)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


class PrefixAdapter(Model):
    """Wraps a class that was written for RecBole."""

    @compat.printing_to_stderr()
    def __init__(self, model_class: type, settings: NextItemSettings, dataset: DatasetView) -> None:
        super().__init__()
        compat.allow_metrics()
        config = LenientConfig(settings)
        self._dataset, self._transform = dataset, construct_transform(config)  # This adds keys that models read.
        self._left_padded, self._suffix = config["INVERSE_ITEM_SEQ"], config["LIST_SUFFIX"]
        config.unset.clear()
        try:
            self.inner = model_class(config, dataset)
        except (TypeError, ValueError, AttributeError, KeyError, NotImplementedError) as error:
            unset = f" It read these settings, which have no value: {', '.join(config.unset)}." if config.unset else ""
            raise InputError(f"{settings['model']} could not be built: {error}.{unset}") from error
        compat.fix_model(self.inner)

    def _interaction(self, batch: Batch) -> Interaction:
        inner, layout = self.inner, batch.layout
        fields = {inner.ITEM_SEQ: layout.pad(batch.items, inner.max_seq_length)}
        fields[inner.ITEM_SEQ_LEN] = layout.tensor(layout.lengths)
        for name in self._dataset.data.named("columns"):
            fields[name + self._suffix] = layout.pad(batch.columns[name], inner.max_seq_length)
            fields |= {name: batch.target_columns[name]} if batch.target_columns else {}
        if batch.users is not None and batch.users.all():
            fields[inner.USER_ID] = batch.users
        return Interaction(fields)

    @compat.printing_to_stderr()
    def batch_loss(self, batch: Batch) -> Loss:
        assert batch.targets is not None
        interaction = self._interaction(batch)
        interaction[self.inner.POS_ITEM_ID] = batch.targets
        interaction[self.inner.NEG_ITEM_ID] = uniform_negatives(batch.targets, self._dataset.item_num)
        losses = self.inner.calculate_loss(self._transform(self._dataset, interaction).to(batch.layout.device))
        parts = losses if isinstance(losses, tuple) else [losses]
        return Loss(torch.stack([torch.as_tensor(part, device=batch.layout.device).sum() for part in parts]).sum())

    def scorer(self) -> Scorer:
        return self._scores

    @torch.no_grad()
    @compat.printing_to_stderr()
    def _scores(self, batch: Batch) -> Tensor:
        interaction, count = self._interaction(batch), self._dataset.item_num
        if self._left_padded:  # SHAN trains on left-padded rows, and its full ranking reads the other field.
            interaction = self._transform(self._dataset, interaction)
            interaction[self.inner.ITEM_SEQ] = interaction[self._left_padded]
        try:
            try:
                return self.inner.full_sort_predict(interaction).reshape(len(batch.at), -1)[:, :count].clone()
            except NotImplementedError:
                pairs = torch.arange(len(batch.at) * count, device=batch.layout.device).split(_PAIRS_AT_ONCE)
                scores = [self._predict(interaction, part // count, part % count) for part in pairs]
                return torch.cat(scores).view(-1, count)
        except KeyError as error:
            if error.args == (self.inner.USER_ID,):
                raise InputError("This model has weights for each user, so it cannot serve a new history.") from error
            raise

    def _predict(self, interaction: Interaction, rows: Tensor, items: Tensor) -> Tensor:
        pairs = interaction[rows]
        pairs[self.inner.ITEM_ID] = items
        return self.inner.predict(pairs).flatten()
