"""Any RecBole sequential model under recx's trainer, on padded prefixes that are sliced batch by batch."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from recbole.data.interaction import Interaction
from recbole.data.transform import construct_transform
from recbole.utils import FeatureSource
from torch import Tensor

from recbole_ext import compat
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.recbole_view import RecBoleConfig, RecBoleDataset
from recbole_ext.errors import BadArgument, BadModel, BadSetting, Unsupported
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import uniform_negatives
from recbole_ext.next_item.models.interface import Loss, Model, Scorer
from recbole_ext.ops.layout import on_host
from recbole_ext.user_models import importing

_PAIRS_AT_ONCE = 4096  # For a model that has only `predict`.


class PrefixAdapter(Model):
    """Wraps a class that was written for RecBole."""

    @compat.printing_to_stderr()
    def __init__(self, model_class: type, settings: Any, data: Dataset, device: torch.device) -> None:
        super().__init__()
        compat.allow_metrics()
        config = RecBoleConfig(settings | {"device": device})
        self.settings_read = config.read
        self.takes_bf16 = all(base.__name__ != "FEARec" for base in model_class.__mro__)
        self._dataset = RecBoleDataset(data, config)
        self._transform = construct_transform(config)  # This adds keys that models read.
        self._left_padded, self._suffix = config["INVERSE_ITEM_SEQ"], config["LIST_SUFFIX"]
        numbers = [name for name in config["selected_features"] or () if name not in data.column_tokens]
        if skipped := [name for name in numbers if name not in config["numerical_features"]]:
            raise BadSetting(f"RecBole's layers skip the number {skipped[0]} unless numerical_features names it too.")
        before = set(config.read)
        try:
            self.inner = model_class(config, self._dataset)
        except (TypeError, ValueError, AttributeError, KeyError, NotImplementedError) as error:
            unset = ", ".join(key for key in config.read if key not in config and key not in before)
            advice = f" It read these settings, which have no value: {unset}." if unset else ""
            raise BadModel(f"{settings['model']} could not be built: {importing.describe(error)}.{advice}") from error
        compat.fix_model(self.inner)

    def _interaction(self, batch: Batch) -> Interaction:
        inner, layout = self.inner, batch.layout
        lists = {name + self._suffix: x for name, x in self._dataset.fields_of(batch.columns).items()}
        lists[inner.ITEM_SEQ] = batch.items
        fields = {name: layout.pad(x.to(layout.device), inner.max_seq_length) for name, x in lists.items()}
        fields |= self._dataset.fields_of(batch.target_columns) | {inner.ITEM_SEQ_LEN: layout.tensor(layout.lengths)}
        if batch.users is not None and on_host(batch.users).all():
            fields[inner.USER_ID] = batch.users
        if batch.targets is not None:
            fields[inner.POS_ITEM_ID] = batch.targets
        return self._dataset.join(Interaction(fields)).to(layout.device)

    @contextmanager
    def _explaining_missing_fields(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            field, dataset = str(error.args[0]), self._dataset
            source = dataset.field2source.get(field)
            if field == self.inner.USER_ID:
                raise Unsupported("This model has weights for each user, so it cannot serve a new history.") from error
            if source == FeatureSource.USER or (source and field.endswith(self._suffix)):
                advice = "Give its --times" if field == dataset.time_field + self._suffix else "Use --user"
                raise BadArgument(f"This model reads {field}, which this new history lacks. {advice}.") from error
            if source:
                raise Unsupported(f"This model reads the next event's {field}, which is unknown in ranking.") from error
            if traceback.extract_tb(error.__traceback__)[-1].filename == inspect.getfile(Interaction):
                dataset.field2type[field]  # It raises, with the fields that there are.
            raise

    @compat.printing_to_stderr()
    def batch_loss(self, batch: Batch) -> Loss:
        assert batch.targets is not None
        interaction = self._interaction(batch)
        interaction[self.inner.NEG_ITEM_ID] = uniform_negatives(batch.targets, self._dataset.item_num)
        with self._explaining_missing_fields():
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
        with self._explaining_missing_fields():
            try:
                return self.inner.full_sort_predict(interaction).reshape(len(batch.at), -1)[:, :count].clone()
            except NotImplementedError:
                pairs = torch.arange(len(batch.at) * count, device=batch.layout.device).split(_PAIRS_AT_ONCE)
                scores = [self._predict(interaction, part // count, part % count) for part in pairs]
                return torch.cat(scores).view(-1, count)

    def _predict(self, interaction: Interaction, rows: Tensor, items: Tensor) -> Tensor:
        pairs = interaction[rows]
        pairs[self.inner.ITEM_ID] = items
        return self.inner.predict(self._dataset.join(pairs).to(items.device)).flatten()
