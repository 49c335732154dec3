"""What a model's constructor reads from its data set, be that recx's or RecBole's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.config.kinds import fields_of
from recbole_ext.config.properties import overall
from recbole_ext.config.schema import task_schema
from recbole_ext.config.settings import resolve
from recbole_ext.data.loading import open_file
from recbole_ext.data.view import DatasetView
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.settings import NextItemSettings, TextSettings
from recbole_ext.next_item.text.vectors import text_matrix
from recbole_ext.progress import SILENT
from recbole_ext.tasks import task_named


def train_counts(dataset: Any) -> Tensor:
    """(items) how often each occurs in training."""
    if isinstance(dataset, DatasetView):
        return torch.from_numpy(dataset.data.train_counts)
    return torch.as_tensor(np.bincount(dataset.inter_feat[dataset.iid_field], minlength=dataset.item_num))


def has_times(config: NextItemSettings, dataset: Any) -> bool:
    if isinstance(dataset, DatasetView):
        return dataset.data.seconds is not None
    return config["TIME_FIELD"] in dataset.field2type


def text_of(config: Any, dataset: Any) -> Tensor:
    """(items, W) each item's text vector."""
    if isinstance(dataset, DatasetView):
        assert dataset.data.text is not None
        return torch.from_numpy(dataset.data.text)
    given = {key: config[key] for key in (*fields_of(TextSettings), "dataset", "ITEM_ID_FIELD") if key in config}
    settings = resolve([given], schema=task_schema(task_named("next_item")))
    tokens = [str(token) for token in dataset.field2id_token[dataset.iid_field]]
    file = open_file(Path(config["data_path"]), "item", settings)
    return torch.from_numpy(text_matrix(file, tokens, settings, SILENT)[0])


class SideColumns(nn.Module):
    """Item or user columns by name, with a row for each id. They follow the model to its device."""

    def __init__(self, names: Sequence[str], table: Any) -> None:
        super().__init__()
        self.names = [name for name in names if name in table]
        for index, name in enumerate(self.names):
            self.register_buffer(f"column_{index}", table[name], persistent=False)

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(f"column_{self.names.index(name)}")


class Domains:
    """How many domains there are and, under RecBole's own loaders, where a batch's labels come from."""

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        self._field = config["DOMAIN_FIELD"] or overall()["DOMAIN_FIELD"]
        self._list_field = self._field + config["LIST_SUFFIX"]
        self._by_item = None
        if isinstance(dataset, DatasetView):
            self.count = len(dataset.data.domain_tokens)
        else:
            self.count = dataset.num(self._field) - 1 if self._field in dataset.field2type else 0
            if dataset.item_feat is not None and self._field in dataset.item_feat:
                self._by_item = dataset.get_item_feature()[self._field].long()
        if not self.count:
            raise InputError(
                f"{config['model']} needs a `{self._field}` column among the events or items, and {config['dataset']} "
                "has none. Add one with `recx convert --domain`, or name it with DOMAIN_FIELD."
            )

    def of_interaction(self, interaction: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The labels of the tokens, and of the targets. RecBole numbers them from 1."""
        if self._by_item is None:
            targets = interaction[self._field] if self._field in interaction else None  # noqa: SIM401
            labels = batch.layout.unpad(interaction[self._list_field])
        else:
            by_item = self._by_item.to(batch.items.device)
            labels, targets = by_item[batch.items], None if batch.targets is None else by_item[batch.targets]
        return (labels - 1).clamp(min=0), None if targets is None else (targets - 1).clamp(min=0)
